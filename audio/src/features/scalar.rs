//! A recipe followed literally, a frame at a time, for any FFT size.

use std::sync::Arc;

use realfft::num_complex::Complex32;
use realfft::{RealFftPlanner, RealToComplex};

use super::recipe::Recipe;

pub(super) struct ScalarKernel {
    fft: Arc<dyn RealToComplex<f32>>,
    frame: Vec<f32>,
    spectrum: Vec<Complex32>,
    scratch: Vec<Complex32>,
}

impl ScalarKernel {
    pub(super) fn new(recipe: &Recipe) -> Self {
        let fft = RealFftPlanner::new().plan_fft_forward(recipe.fft_size);
        Self {
            frame: fft.make_input_vec(),
            spectrum: fft.make_output_vec(),
            scratch: fft.make_scratch_vec(),
            fft,
        }
    }

    pub(super) fn run(&mut self, recipe: &Recipe, samples: &[f32], out: &mut [f32]) {
        for (index, bands) in out.chunks_exact_mut(recipe.mel.len()).enumerate() {
            let (frame, padding) = self.frame.split_at_mut(recipe.framing.length);
            recipe.framing.copy(samples, index..index + 1, frame);
            padding.fill(0.0);
            let sum = if recipe.removes_mean { frame.iter().sum() } else { 0.0 };
            let mean = sum / frame.len() as f32;
            let mut previous = frame[0] - mean;
            for (sample, weight) in frame.iter_mut().zip(&recipe.window) {
                let centred = *sample - mean;
                *sample = (centred - recipe.frame_emphasis * previous) * weight;
                previous = centred;
            }
            self.fft
                .process_with_scratch(&mut self.frame, &mut self.spectrum, &mut self.scratch)
                .expect("the plan made these buffers");
            for (value, taps) in bands.iter_mut().zip(&recipe.mel) {
                let energy: f32 =
                    taps.iter().map(|&(bin, weight)| weight * self.spectrum[bin].norm_sqr()).sum();
                *value = (energy + recipe.log_offset).max(recipe.log_floor).ln();
            }
        }
    }
}
