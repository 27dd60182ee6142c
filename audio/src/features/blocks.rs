//! Frames from samples that come a block at a time, with the same bits as from the whole clip.

use super::kernel::STRETCH;
use super::recipe::framing;
use super::{Extractor, all_frames, whisper};
use crate::framing::{Framing, Position};
use crate::spec::FeatureKind;
use crate::vector::MAX_LANES;

/// The kernel then deals frames out to its lanes just as it does those of a whole clip.
const BLOCK_FRAMES: usize = MAX_LANES * STRETCH;
/// Only spectra have frames so wide that a block must have fewer.
const MOST_BLOCK_VALUES: usize = 1 << 18;

/// Holds the samples that frames still need. Its frames are not scaled or padded.
pub(crate) struct FrameStream<'a> {
    extractor: &'a mut Extractor,
    /// `None` if each sample is a frame.
    framing: Option<Framing>,
    dim: usize,
    /// Whisper's start with room for the reflection of the clip's start.
    held: Vec<f32>,
    position: Position,
    /// How many samples have been taken.
    received: usize,
    block: Vec<f32>,
}

impl<'a> FrameStream<'a> {
    pub(crate) fn new(extractor: &'a mut Extractor) -> Self {
        let is_whisper = matches!(extractor.kind, FeatureKind::WhisperMel(_));
        Self {
            framing: framing(&extractor.kind, extractor.rate),
            dim: extractor.kind.dim(extractor.rate),
            extractor,
            held: vec![0.0; if is_whisper { whisper::EDGE } else { 0 }],
            position: Position::default(),
            received: 0,
            block: Vec::new(),
        }
    }

    /// Emits the blocks of frames that no later sample can change.
    pub(crate) fn push(&mut self, mut samples: &[f32], emit: &mut dyn FnMut(&[f32])) {
        let Some(framing) = self.framing else { return emit(samples) };
        if matches!(&self.extractor.kind, FeatureKind::WhisperMel(mel) if mel.is_one_window) {
            samples = &samples[..samples.len().min(whisper::WINDOW_SAMPLES - self.received)];
        }
        self.received += samples.len();
        self.held.extend_from_slice(samples);
        let frames = self.block_frames();
        while framing.at(self.position).reach(frames) <= self.held.len() {
            self.extract(frames, emit);
        }
        let spent = framing.first_needed(self.position.frame) - self.position.sample;
        let spent = spent.min(self.held.len());
        self.held.drain(..spent);
        self.position.sample += spent;
    }

    /// Emits the frames at the clip's end.
    pub(crate) fn finish(mut self, emit: &mut dyn FnMut(&[f32])) {
        let total = match &self.extractor.kind {
            _ if self.framing.is_none() => return,
            FeatureKind::WhisperMel(mel) => {
                let len = whisper::padded_len(mel, self.received);
                self.held.resize(len + 2 * whisper::EDGE - self.position.sample, 0.0);
                whisper::reflect_end(&mut self.held);
                len / whisper::FRAMING.hop
            }
            kind => all_frames(kind, self.extractor.rate, self.received),
        };
        while self.position.frame < total {
            self.extract(self.block_frames().min(total - self.position.frame), emit);
        }
    }

    fn block_frames(&self) -> usize {
        (MOST_BLOCK_VALUES / self.dim).clamp(1, BLOCK_FRAMES)
    }

    fn extract(&mut self, frames: usize, emit: &mut dyn FnMut(&[f32])) {
        if self.position.frame == 0 && matches!(self.extractor.kind, FeatureKind::WhisperMel(_)) {
            whisper::reflect_start(&mut self.held);
        }
        self.block.resize(frames * self.dim, 0.0);
        self.extractor.transform.extract_block(&self.held, self.position, &mut self.block);
        self.position.frame += frames;
        emit(&self.block);
    }
}
