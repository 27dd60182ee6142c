//! A frame's side information, and the scale factors that it describes.

use std::ops::Range;

use super::tables::{LONG_BANDS, SHORT_BANDS};
use super::{LINES, Shape};
use crate::forks::PerProcess;
use crate::formats::bits::Bits;
use crate::formats::mp3::header::Header;

/// The bands of a short block, with each window counted apart.
pub(super) const MAX_BANDS: usize = 39;
const EIGHT_KILOHERTZ: usize = 8;

/// How one channel of one granule is coded.
#[derive(Clone, Copy, Default)]
pub(super) struct Coding {
    /// The length of its scale factors and its lines together.
    pub(super) bits: usize,
    pub(super) shape: Shape,
    /// The line at which each of the regions of pairs ends, and its table.
    pub(super) regions: [(usize, usize); 3],
    pub(super) quad_table: usize,
    pub(super) gain: i32,
    pub(super) window_gains: [i32; 3],
    pub(super) has_emphasis: bool,
    pub(super) has_coarse_factors: bool,
    pub(super) compression: u32,
    /// A bit for each group of scale factors that is kept from the first granule.
    reused: u32,
}

pub(super) struct Side {
    /// How far back in the reservoir the frame's data starts.
    pub(super) reach: usize,
    /// By granule, then by channel.
    pub(super) codings: [[Coding; 2]; 2],
}

impl Side {
    /// `None` if it holds a forbidden value.
    #[inline(always)]
    pub(super) fn read(header: Header, bytes: &[u8]) -> Option<Self> {
        let (bits, channels) = (&mut Bits::new(bytes), header.channels());
        let reach = bits.take(if header.is_mpeg_1() { 9 } else { 8 }) as usize;
        let mut codings = [[Coding::default(); 2]; 2];
        if header.is_mpeg_1() {
            bits.skip(if channels == 1 { 5 } else { 3 });
            codings[1][..channels].iter_mut().for_each(|coding| coding.reused = bits.take(4));
        } else {
            bits.skip(channels as u32);
        }
        for granule in &mut codings[..header.samples() / LINES] {
            for coding in &mut granule[..channels] {
                coding.read(header, bits)?;
            }
        }
        Some(Self { reach, codings })
    }
}

impl Coding {
    #[inline(always)]
    fn read(&mut self, header: Header, bits: &mut Bits<'_>) -> Option<()> {
        let rate = header.rate_index();
        let long_start = |band| LONG_BANDS[rate].iter().take(band).map(|&w| usize::from(w)).sum();
        self.bits = bits.take(12) as usize;
        let paired = Some(2 * bits.take(9) as usize).filter(|&lines| lines <= LINES)?;
        self.gain = bits.take(8) as i32;
        self.compression = bits.take(if header.is_mpeg_1() { 4 } else { 9 });
        let (ends, tables) = if bits.flag() {
            self.shape = Shape { window: bits.take(2) as u8, is_mixed: bits.flag() };
            let tables = [bits.take(5), bits.take(5), 0];
            self.window_gains = [bits.take(3), bits.take(3), bits.take(3)].map(|gain| gain as i32);
            // At 8 kHz, no band ends where the long part of a mixed block does.
            if self.shape.window == 0 || self.shape.is_mixed && rate == EIGHT_KILOHERTZ {
                return None;
            }
            let three_short_bands = 9 * usize::from(SHORT_BANDS[rate][0]);
            let end = if self.shape.is_short() { three_short_bands } else { long_start(8) };
            ([end, LINES, LINES], tables)
        } else {
            let tables = [bits.take(5), bits.take(5), bits.take(5)];
            let (first, second) = (bits.take(4) as usize + 1, bits.take(3) as usize + 1);
            ([long_start(first), long_start(first + second), LINES], tables)
        };
        self.regions = [0, 1, 2].map(|region| (ends[region].min(paired), tables[region] as usize));
        self.has_emphasis = header.is_mpeg_1() && bits.flag();
        self.has_coarse_factors = bits.flag();
        self.quad_table = bits.take(1) as usize;
        Some(())
    }

    /// The bits in each scale factor of four groups, and how many each group has.
    fn groups(&mut self, header: Header, is_position: bool) -> ([u32; 4], [u8; 4]) {
        let kind = self.shape.layout();
        if header.is_mpeg_1() {
            let low = [0, 0, 0, 0, 3, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4][self.compression as usize];
            let high = [0, 1, 2, 3, 0, 1, 2, 3, 1, 2, 3, 1, 2, 3, 2, 3][self.compression as usize];
            return ([low, low, high, high], [[6, 5, 5, 5], [9, 9, 9, 9], [8, 9, 9, 9]][kind]);
        }
        // The widths are the digits of one number, in a base that differs from digit to digit.
        let mut number = self.compression >> u32::from(is_position);
        let (first, bases, counts) = match (is_position, number) {
            (false, ..400) => (0, [5, 5, 4, 4], [[6, 5, 5, 5], [9, 9, 9, 9], [6, 9, 9, 9]]),
            (false, ..500) => (400, [5, 5, 4, 1], [[6, 5, 7, 3], [9, 9, 12, 6], [6, 9, 12, 6]]),
            (false, _) => (500, [4, 3, 1, 1], [[11, 10, 0, 0], [18, 18, 0, 0], [15, 18, 0, 0]]),
            (true, ..180) => (0, [5, 6, 6, 1], [[7, 7, 7, 0], [12, 12, 12, 0], [6, 15, 12, 0]]),
            (true, ..244) => (180, [4, 4, 4, 1], [[6, 6, 6, 3], [12, 9, 9, 6], [6, 12, 9, 6]]),
            (true, _) => (244, [4, 3, 1, 1], [[8, 8, 5, 0], [15, 12, 9, 0], [6, 18, 9, 0]]),
        };
        self.has_emphasis = first == 500;
        number -= first;
        let mut widths = [0; 4];
        for (width, base) in widths.iter_mut().zip(bases).rev() {
            (*width, number) = (number % base, number / base);
        }
        (widths, counts[kind])
    }
}

/// One channel's scale factors, which in intensity stereo's right channel are positions.
pub(super) struct Factors {
    pub(super) values: [u8; MAX_BANDS],
    /// The least value in each band that is no position.
    pub(super) limits: [u8; MAX_BANDS],
}

impl Factors {
    pub(super) const ZERO: Self = Self { values: [0; MAX_BANDS], limits: [7; MAX_BANDS] };

    #[inline(always)]
    pub(super) fn read(
        &mut self,
        header: Header,
        coding: &mut Coding,
        is_position: bool,
        bits: &mut Bits<'_>,
    ) {
        let (widths, counts) = coding.groups(header, is_position);
        let mut start = 0;
        for group in 0..4 {
            let (bands, width) = (start..start + usize::from(counts[group]), widths[group]);
            start = bands.end;
            if is_position && !header.is_mpeg_1() {
                self.limits[bands.clone()].fill(((1 << width) - 1).max(1));
            }
            if coding.shape.is_short() || coding.reused & (8 >> group) == 0 {
                self.values[bands].iter_mut().for_each(|value| *value = bits.take(width) as u8);
            }
        }
        self.values[start..start + 3].fill(0);
    }
}

/// The scale factor bands of a block, in the order of its lines in the stream.
pub(super) struct Bands {
    pub(super) widths: Vec<u8>,
    /// How many are long. The rest take turns among the three short windows.
    pub(super) long: usize,
}

impl Bands {
    pub(super) fn of(header: Header, shape: Shape) -> &'static Self {
        static ALL: PerProcess<[[Bands; 3]; 9]> = PerProcess::new(|| {
            std::array::from_fn(|rate| {
                [(22, 13), (0, 0), (if rate < 3 { 8 } else { 6 }, 3)].map(|(long, first_short)| {
                    let short = SHORT_BANDS[rate][first_short..].iter().flat_map(|&w| [w; 3]);
                    let widths = LONG_BANDS[rate][..long].iter().copied().chain(short).collect();
                    Bands { widths, long }
                })
            })
        });
        &ALL[header.rate_index()][shape.layout()]
    }

    /// The lines of each band.
    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.widths.iter().scan(0, |end, &width| {
            *end += usize::from(width);
            Some(*end - usize::from(width)..*end)
        })
    }
}
