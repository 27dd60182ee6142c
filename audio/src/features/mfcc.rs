//! Kaldi's mel cepstra: a cosine transform of each frame of its filter bank.

use std::f64::consts::PI;

use fearless_simd::{Level, dispatch};

use super::fbank::Fbank;
use crate::framing::Position;
use crate::spec::KaldiMfcc;

/// Coefficients are summed this many at a time, in registers.
const TILE: usize = 16;

pub(crate) struct Mfcc {
    parameters: KaldiMfcc,
    fbank: Fbank,
    /// For each tile of coefficients, each band's weights. The lifter is part of them.
    weights: Vec<Vec<[f32; TILE]>>,
    logs: Vec<f32>,
}

impl Mfcc {
    pub(super) fn new(parameters: KaldiMfcc, fbank: Fbank) -> Self {
        let (bands, lifter) = (parameters.fbank.bands, f64::from(parameters.lifter));
        let weight = |band: usize, coefficient: usize| {
            let (index, bands) = (coefficient as f64, bands as f64);
            let scale = (if coefficient == 0 { 1.0 } else { 2.0 } / bands).sqrt();
            let lift = if lifter > 0.0 { lifter / 2.0 * (PI * index / lifter).sin() } else { 0.0 };
            (scale * (1.0 + lift) * (PI * index * (band as f64 + 0.5) / bands).cos()) as f32
        };
        let tile = |first: usize| {
            (0..bands).map(|band| std::array::from_fn(|n| weight(band, first + n))).collect()
        };
        let weights = (0..parameters.coefficients).step_by(TILE).map(tile).collect();
        Self { parameters, fbank, weights, logs: Vec::new() }
    }

    pub(super) fn extract(&mut self, samples: &[f32], position: Position, out: &mut [f32]) {
        let (bands, dim) = (self.parameters.fbank.bands, self.parameters.coefficients);
        self.logs.resize(out.len() / dim * bands, 0.0);
        self.fbank.extract(samples, position, &mut self.logs);
        dispatch!(Level::new(), _ => {
            for (cepstra, logs) in out.chunks_exact_mut(dim).zip(self.logs.chunks_exact(bands)) {
                for (cepstra, weights) in cepstra.chunks_mut(TILE).zip(&self.weights) {
                    let mut sums = [0.0; TILE];
                    for (log, weights) in logs.iter().zip(weights) {
                        for n in 0..TILE {
                            sums[n] += log * weights[n];
                        }
                    }
                    cepstra.copy_from_slice(&sums[..cepstra.len()]);
                }
            }
        });
        if self.parameters.use_energy {
            self.put_energies(samples, position, out);
        }
    }

    fn put_energies(&self, samples: &[f32], position: Position, out: &mut [f32]) {
        let (framing, samples) = self.fbank.last_input(samples);
        let gain = f64::from(self.parameters.fbank.input_scale).powi(2);
        let mut frame = vec![0.0; framing.length];
        for (index, cepstra) in out.chunks_exact_mut(self.parameters.coefficients).enumerate() {
            framing.at(position).copy(samples, index..index + 1, &mut frame);
            let (sum, squares) = frame.iter().fold((0.0, 0.0), |(sum, squares), &sample| {
                (sum + f64::from(sample), squares + f64::from(sample).powi(2))
            });
            let energy = gain * (squares - sum * sum / frame.len() as f64);
            cepstra[0] = (energy as f32).max(f32::EPSILON).ln();
        }
    }
}
