//! Reads bits, the most significant first. Past the end of the bytes there are zeros, so a caller
//! checks its position once, when it is done.

/// How many of the bits that [`Bits::peek`] gives are the stream's.
pub(super) const PEEKED: u32 = 57;

#[derive(Clone, Copy)]
pub(super) struct Bits<'a> {
    bytes: &'a [u8],
    pub(super) position: usize,
}

impl<'a> Bits<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    /// The next bits, at the top of a word.
    #[inline(always)]
    pub(super) fn peek(&self) -> u64 {
        let at = self.position / 8;
        let word = match self.bytes.get(at..at + 8).and_then(<[u8]>::first_chunk) {
            Some(word) => u64::from_be_bytes(*word),
            None => last_word(self.bytes, at),
        };
        word << (self.position % 8)
    }

    #[inline(always)]
    pub(super) fn skip(&mut self, count: u32) {
        self.position += count as usize;
    }

    /// Up to 32 bits.
    #[inline(always)]
    pub(super) fn take(&mut self, count: u32) -> u32 {
        let value = self.peek() >> 1 >> (63 - count);
        self.skip(count);
        value as u32
    }

    /// From 1 to [`PEEKED`] bits, in two's complement.
    #[inline(always)]
    pub(super) fn take_signed(&mut self, count: u32) -> i64 {
        let value = self.peek() as i64 >> (64 - count);
        self.skip(count);
        value
    }

    #[inline(always)]
    pub(super) fn flag(&mut self) -> bool {
        self.take(1) == 1
    }

    #[inline(always)]
    pub(super) fn is_past_end(&self) -> bool {
        self.position > self.bytes.len() * 8
    }
}

#[cold]
fn last_word(bytes: &[u8], at: usize) -> u64 {
    let (rest, mut word) = (bytes.get(at..).unwrap_or_default(), [0; 8]);
    word[..rest.len()].copy_from_slice(rest);
    u64::from_be_bytes(word)
}
