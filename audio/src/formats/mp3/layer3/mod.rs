//! Layer III frames to mono samples, as ISO/IEC 11172-3 and 13818-3 define them.

mod huffman;
mod hybrid;
mod polyphase;
mod side;
mod spectrum;
mod synthesis;
mod tables;

use fearless_simd::{Level, dispatch};

use self::huffman::HUFFMAN;
use self::side::{Bands, Coding, Factors, Side};
use self::synthesis::Synthesis;
use super::header::Header;
use crate::formats::bits::Bits;
use crate::spec::Channel;

/// In a granule, which gives as many samples.
pub(super) const LINES: usize = 576;
/// How far before a frame its data can start.
pub(super) const MAX_REACH: usize = 511;
/// The reservoir is cut back to [`MAX_REACH`] when it passes this.
const RESERVOIR_LEN: usize = 4096;

type Lines = [f32; LINES];

/// The windows of a granule's inverse MDCT.
#[derive(Clone, Copy, Default, PartialEq)]
struct Shape {
    /// Normal, start, short or stop.
    window: u8,
    /// Whether the lowest subbands have the normal window all the same.
    is_mixed: bool,
}

impl Shape {
    const SHORT: u8 = 2;

    fn is_short(self) -> bool {
        self.window == Self::SHORT
    }

    /// 0 for long bands, 1 for short, and 2 for both.
    fn layout(self) -> usize {
        if self.is_short() { 1 + usize::from(self.is_mixed) } else { 0 }
    }
}

/// Why a frame became silence.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Fault {
    /// Its data starts in frames that aren't there, as after a cut.
    LacksData,
    Damaged,
}

pub(super) struct Layer3 {
    level: Level,
    channel: Channel,
    reservoir: Vec<u8>,
    synthesis: Synthesis,
}

impl Layer3 {
    /// A mono frame gives its one channel, whichever is asked for.
    pub(super) fn new(level: Level, channel: Channel) -> Self {
        Self { level, channel, reservoir: Vec::new(), synthesis: Synthesis::new(level) }
    }

    /// Keeps a frame's data for later frames, and returns how much there was before.
    pub(super) fn store(&mut self, header: Header, frame: &[u8]) -> usize {
        if self.reservoir.len() > RESERVOIR_LEN {
            self.reservoir.drain(..self.reservoir.len() - MAX_REACH);
        }
        let before = self.reservoir.len();
        self.reservoir.extend(frame.get(header.len() + header.side_len()..).unwrap_or_default());
        before
    }

    /// Samples are emitted some frames later. A faulty frame keeps its time.
    pub(super) fn decode(
        &mut self,
        header: Header,
        frame: &[u8],
        emit: &mut dyn FnMut(&[f32]),
    ) -> Result<(), Fault> {
        let before = self.store(header, frame);
        let side = frame.get(header.len()..).unwrap_or_default();
        let outcome = dispatch!(self.level, _ => self.decode_granules(header, side, before, emit));
        if outcome.is_err() {
            for _ in 0..header.samples() / LINES {
                self.synthesis.next_spectra()[0].fill(0.0);
                self.synthesis.push(Shape::default(), None, emit);
            }
        }
        outcome
    }

    /// Emits the samples that are still held.
    pub(super) fn finish(mut self, emit: &mut dyn FnMut(&[f32])) {
        self.synthesis.flush(emit);
    }

    #[inline(always)]
    fn decode_granules(
        &mut self,
        header: Header,
        side: &[u8],
        before: usize,
        emit: &mut dyn FnMut(&[f32]),
    ) -> Result<(), Fault> {
        let Side { reach, mut codings } = Side::read(header, side).ok_or(Fault::Damaged)?;
        let data = &self.reservoir[before.checked_sub(reach).ok_or(Fault::LacksData)?..];
        if codings.as_flattened().iter().map(|coding| coding.bits).sum::<usize>() > 8 * data.len() {
            return Err(Fault::Damaged);
        }
        let (mut bits, mut factors) = (Bits::new(data), [Factors::ZERO; 2]);
        for codings in &mut codings[..header.samples() / LINES] {
            let mut coded = [(bits, 0); 2];
            for channel in 0..header.channels() {
                let (coding, start) = (&mut codings[channel], bits.position);
                let is_position = channel == 1 && header.has_intensity();
                factors[channel].read(header, coding, is_position, &mut bits);
                coded[channel] = (bits, start + coding.bits);
                bits.position = start + coding.bits;
            }
            let granule = Granule { header, codings, factors: &factors, coded };
            let (first, second) = granule.mix(self.channel, self.synthesis.next_spectra());
            self.synthesis.push(first, second, emit);
        }
        Ok(())
    }
}

struct Granule<'a> {
    header: Header,
    codings: &'a [Coding; 2],
    factors: &'a [Factors; 2],
    /// Where each channel's lines start and end.
    coded: [(Bits<'a>, usize); 2],
}

impl Granule<'_> {
    #[inline(always)]
    fn scaling(&self, channel: usize) -> (&Coding, &Factors, &Bands) {
        let coding = &self.codings[channel];
        (coding, &self.factors[channel], Bands::of(self.header, coding.shape))
    }

    /// Writes one spectrum, or two whose sounds are to be added, and returns their shapes.
    #[inline(always)]
    fn mix(&self, wanted: Channel, mut spectra: [&mut Lines; 2]) -> (Shape, Option<Shape>) {
        let (header, shapes) = (self.header, [self.codings[0].shape, self.codings[1].shape]);
        let (is_alike, is_joint) =
            (shapes[0] == shapes[1], header.has_mid_side() || header.has_intensity());
        // The channels to read, and a gain for them in quarters of a power of two.
        let (channels, gain) = match wanted {
            _ if header.channels() == 1 => (0..1, 0),
            // The mean is the mid channel over √2, so the side channel isn't even read.
            Channel::Mean if is_alike && is_joint && !header.has_intensity() => (0..1, -2),
            Channel::Mean => (0..2, -4),
            Channel::Index(_) if is_joint => (0..2, 0),
            Channel::Index(index) => (index..index + 1, 0),
        };
        for (channel, lines) in channels.clone().zip(&mut spectra) {
            let (bits, end) = self.coded[channel];
            let used = HUFFMAN.read(&self.codings[channel], bits, end, lines);
            spectrum::scale(self.scaling(channel), gain, used, lines);
        }
        let [left, right] = spectra;
        let mut mixed = (shapes[channels.start], None);
        if channels.len() == 2 {
            if header.has_intensity() {
                spectrum::undo_intensity(header, self.scaling(1), left, right);
            } else if header.has_mid_side() {
                spectrum::undo_mid_side(left, right);
            }
            match wanted {
                Channel::Mean if is_alike => {
                    left.iter_mut().zip(&*right).for_each(|(l, r)| *l += r)
                }
                Channel::Mean => mixed.1 = Some(shapes[1]),
                Channel::Index(0) => {}
                Channel::Index(_) => (*left, mixed.0) = (*right, shapes[1]),
            }
        }
        for (shape, lines) in [(Some(mixed.0), left), (mixed.1, right)] {
            if let Some(shape) = shape.filter(|shape| shape.is_short()) {
                spectrum::interleave_windows(Bands::of(header, shape), lines);
            }
        }
        mixed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vector::levels;

    fn decode(level: Level, mut bytes: &[u8]) -> Vec<f32> {
        let (mut decoder, mut all) = (Layer3::new(level, Channel::Mean), Vec::new());
        let emit = &mut |samples: &[f32]| all.extend_from_slice(samples);
        while let Some(header) = Header::parse(bytes) {
            let frame = bytes.split_off(..header.unpadded_len() + header.padding()).unwrap();
            decoder.decode(header, frame, emit).unwrap();
        }
        decoder.finish(emit);
        all
    }

    #[test]
    fn every_instruction_set_agrees() {
        let bytes = include_bytes!("../../../../../fixtures/inputs/audio/mp3_vbr_no_xing.mp3");
        let expected = decode(Level::new(), bytes);
        for level in levels() {
            let actual = decode(level, bytes);
            assert_eq!(actual.len(), 46_080);
            assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-6), "{level:?}");
        }
    }
}
