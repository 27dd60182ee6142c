//! The four bytes that open every MPEG audio frame.

/// MPEG-1's, which MPEG-2 halves and MPEG-2.5 quarters.
const RATES: [u32; 3] = [44_100, 48_000, 32_000];
/// For MPEG-1's layers I, II and III, then the later versions' layer I, and their II and III.
const KILOBITS: [[u16; 15]; 5] = [
    [0, 32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448],
    [0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384],
    [0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320],
    [0, 32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256],
    [0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160],
];

#[derive(Debug, Clone, Copy)]
pub(super) struct Header(u32);

impl Header {
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let header = Self(u32::from_be_bytes(*bytes.first_chunk()?));
        let is_valid = header.field(21, 11) == 0x7ff
            && header.field(19, 2) != 1
            && header.field(17, 2) != 0
            && header.field(12, 4) != 15
            && header.field(10, 2) != 3;
        is_valid.then_some(header)
    }

    fn field(self, lowest: u32, width: u32) -> usize {
        (self.0 >> lowest & ((1 << width) - 1)) as usize
    }

    /// Whether they share their version, layer and rate.
    pub(super) fn is_like(self, other: Self) -> bool {
        (self.0 ^ other.0) & 0x001e_0c00 == 0
    }

    pub(super) fn is_mpeg_1(self) -> bool {
        self.field(19, 2) == 3
    }

    pub(super) fn layer(self) -> usize {
        4 - self.field(17, 2)
    }

    /// From 0 to 8: each of [`RATES`], then their halves, then their quarters.
    pub(super) fn rate_index(self) -> usize {
        [6, 0, 3, 0][self.field(19, 2)] + self.field(10, 2)
    }

    pub(super) fn rate(self) -> u32 {
        RATES[self.field(10, 2)] >> (self.rate_index() / 3)
    }

    pub(super) fn channels(self) -> usize {
        if self.field(6, 2) == 3 { 1 } else { 2 }
    }

    pub(super) fn has_mid_side(self) -> bool {
        self.field(5, 3) == 0b011
    }

    pub(super) fn has_intensity(self) -> bool {
        self.field(6, 2) == 1 && self.field(4, 1) == 1
    }

    pub(super) fn samples(self) -> usize {
        match self.layer() {
            1 => 384,
            3 if !self.is_mpeg_1() => 576,
            _ => 1152,
        }
    }

    /// 0 in the free format, whose frames are as long as they are found to be.
    pub(super) fn bit_rate(self) -> usize {
        let row = if self.is_mpeg_1() { self.layer() - 1 } else { 2 + self.layer().min(2) };
        usize::from(KILOBITS[row][self.field(12, 4)]) * 1000
    }

    fn slot_len(self) -> usize {
        if self.layer() == 1 { 4 } else { 1 }
    }

    pub(super) fn padding(self) -> usize {
        self.field(9, 1) * self.slot_len()
    }

    /// The frame's length in bytes, less its padding.
    pub(super) fn unpadded_len(self) -> usize {
        let len = (self.samples() / 8 * self.bit_rate()) as u32 / self.rate();
        len as usize & !(self.slot_len() - 1)
    }

    /// With the checksum that may follow.
    pub(super) fn len(self) -> usize {
        if self.field(16, 1) == 0 { 6 } else { 4 }
    }

    /// That of layer III's side information, which comes next.
    pub(super) fn side_len(self) -> usize {
        [[9, 17], [17, 32]][usize::from(self.is_mpeg_1())][self.channels() - 1]
    }
}
