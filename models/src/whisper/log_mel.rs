//! Whisper's features on the model's device. They are the engine's unpadded ones, up to rounding.

use std::f64::consts::TAU;

use tch::{Device, Kind, Tensor};

use super::config::WINDOW_FRAMES;
use crate::backend::{Backend, Frozen};

pub(super) const RATE: u32 = 16_000;
pub(super) const HOP: i64 = 160;
pub(super) const WINDOW_SAMPLES: i64 = WINDOW_FRAMES * HOP;
const FFT: i64 = 400;
const BINS: i64 = FFT / 2 + 1;

pub(super) struct LogMel {
    backend: Backend,
    /// The windowed cosines and sines. At this size a product beats planning an FFT for each length.
    waves: Frozen,
    /// Twice over, for the squares of both.
    filters: Frozen,
}

impl LogMel {
    pub(super) fn new(backend: Backend, bands: i64) -> Self {
        let count = |len| Tensor::arange(len, (Kind::Double, Device::Cpu));
        let angles = count(FFT).outer(&count(BINS)) * (TAU / FFT as f64);
        let window = Tensor::hann_window(FFT, (Kind::Double, Device::Cpu)).unsqueeze(1);
        let waves = Tensor::cat(&[angles.cos(), angles.sin()], 1) * window;

        // Slaney's scale is linear up to 15 mel, at 1 kHz, and logarithmic from there.
        let per_mel = 6.4f64.ln() / 27.0;
        let mels = count(bands + 2) * ((15.0 + 8f64.ln() / per_mel) / (bands + 1) as f64);
        let corners = (&mels * (200.0 / 3.0))
            .where_self(&mels.lt(15.0), &(((&mels - 15.0) * per_mel).exp() * 1e3));
        let [left, centre, right] = [0, 1, 2].map(|start| corners.narrow(0, start, bands));
        let hertz = (count(BINS) * (f64::from(RATE) / FFT as f64)).unsqueeze(1);
        let slopes = ((&hertz - &left) / (&centre - &left))
            .minimum(&((&right - &hertz) / (&right - &centre)));
        let filters = slopes.clamp_min(0.0) * 2.0 / (right - left);
        let place = |tensor: Tensor| tensor.to_kind(Kind::Float).to(backend.device()).into();
        Self { backend, waves: place(waves), filters: place(filters.repeat([2, 1])) }
    }

    /// A whole recording, as frames × bands.
    pub(super) fn recording(&self, samples: &[f32]) -> Tensor {
        let len = samples.len() as i64;
        let signal = self.backend.upload_slice(samples).constant_pad_nd([0, padded(len) - len]);
        self.forward(&signal.unsqueeze(0)).squeeze_dim(0)
    }

    /// Clips of up to 30 s, each given in pieces, as clips × the frames of a window × bands.
    pub(super) fn windows(&self, clips: &[Vec<&[f32]>]) -> Tensor {
        let len = |pieces: &Vec<&[f32]>| pieces.iter().map(|it| it.len() as i64).sum();
        let shape = [clips.len() as i64, padded(clips.iter().map(len).max().unwrap_or(0))];
        let signals = Tensor::zeros(shape, (Kind::Float, self.backend.device()));
        for (clip, pieces) in (0..).zip(clips) {
            let mut start = 0;
            for piece in pieces {
                let mut place = signals.get(clip).narrow(0, start, piece.len() as i64);
                place.copy_(&self.backend.upload_slice(piece));
                start += piece.len() as i64;
            }
        }
        let features = self.forward(&signals).to_kind(self.backend.kind);
        let frames = features.size()[1];
        let last = features.narrow(1, frames - 1, 1);
        Tensor::cat(&[features, last.expand([-1, WINDOW_FRAMES - frames, -1], false)], 1)
    }

    /// From clips × samples to clips × frames × bands.
    fn forward(&self, signals: &Tensor) -> Tensor {
        let centred = signals.reflection_pad1d([FFT / 2, FFT / 2]);
        let frames = centred.unfold(1, FFT, HOP).narrow(1, 0, signals.size()[1] / HOP).contiguous();
        let mut logs =
            frames.matmul(&self.waves).square_().matmul(&self.filters).clamp_min_(1e-10).log10_();
        let floors = logs.amax([1, 2], true) - 8.0;
        (logs.clamp_min_tensor_(&floors) + 4.0) / 4.0
    }
}

/// A short clip is followed by silence, up to a frame that holds nothing else.
fn padded(len: i64) -> i64 {
    if len > WINDOW_SAMPLES { len } else { WINDOW_SAMPLES.min(len + 2 * FFT) }
}
