//! Ludwig's types that keep every bin of the spectrum, a frame at a time.

use std::sync::Arc;

use realfft::num_complex::Complex32;
use realfft::{RealFftPlanner, RealToComplex};

use super::recipe::{LUDWIG_EMPHASIS, Preparation, ludwig_fft_size, ludwig_framing, window};
use crate::error::Result;
use crate::framing::{Framing, Position};
use crate::spec::{LudwigFbank, LudwigType};

pub(crate) struct Spectrum {
    kind: LudwigType,
    framing: Framing,
    window: Vec<f32>,
    fft: Arc<dyn RealToComplex<f32>>,
    emphasised: Vec<f32>,
}

impl Spectrum {
    pub(super) fn new(kind: LudwigType, parameters: &LudwigFbank, rate: u32) -> Result<Self> {
        let framing = ludwig_framing(parameters, rate);
        Ok(Self {
            kind,
            framing,
            window: window(parameters.window, framing.length, 1.0),
            fft: RealFftPlanner::new().plan_fft_forward(ludwig_fft_size(parameters, rate)?),
            emphasised: Vec::new(),
        })
    }

    pub(super) fn extract(&mut self, samples: &[f32], position: Position, out: &mut [f32]) {
        let Self { kind, framing, window, fft, emphasised } = self;
        let dim = kind.dim(fft.len());
        Preparation::Emphasis(LUDWIG_EMPHASIS).apply(
            samples,
            *framing,
            position,
            out.len() / dim,
            emphasised,
        );
        let (mut frame, mut scratch) = (fft.make_input_vec(), fft.make_scratch_vec());
        let mut transform = |samples: &[f32], weights: &[f32], bins: &mut [Complex32]| {
            frame.fill(0.0);
            for ((slot, sample), weight) in frame.iter_mut().zip(samples).zip(weights) {
                *slot = sample * weight;
            }
            fft.process_with_scratch(&mut frame, bins, &mut scratch)
                .expect("the plan made these buffers");
        };
        let ramp: Vec<f32> = window.iter().enumerate().map(|(n, it)| n as f32 * it).collect();
        let (mut bins, mut ramped) = (fft.make_output_vec(), fft.make_output_vec());
        for (index, row) in out.chunks_exact_mut(dim).enumerate() {
            let samples = &emphasised[(position.frame + index) * framing.hop - position.sample..];
            transform(samples, window, &mut bins);
            if *kind == LudwigType::GroupDelay {
                transform(samples, &ramp, &mut ramped);
                for ((delay, x), y) in row.iter_mut().zip(&bins).zip(&ramped) {
                    *delay = (x.re * y.re + x.im * y.im) / (x.norm_sqr() + 1e-10);
                }
                continue;
            }
            let (phases, magnitudes) = row.split_at_mut(dim - bins.len());
            phases.iter_mut().zip(&bins).for_each(|(phase, bin)| *phase = bin.arg());
            magnitudes.iter_mut().zip(&bins).for_each(|(it, bin)| *it = bin.norm_sqr().sqrt());
        }
    }
}
