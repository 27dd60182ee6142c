//! The steps of a filter bank that span a whole clip, around the kernel that does the frames.

use fearless_simd::{Level, dispatch};

use super::kernel::VectorKernel;
use super::recipe::Recipe;
use super::scalar::ScalarKernel;

enum Kernel {
    Vector(VectorKernel),
    Scalar(ScalarKernel),
}

pub(crate) struct Fbank {
    recipe: Recipe,
    kernel: Kernel,
    emphasised: Vec<f32>,
}

impl Fbank {
    /// With no `level`, the scalar kernel runs.
    pub(super) fn new(recipe: Recipe, level: Option<Level>) -> Self {
        let kernel = match level.and_then(|level| VectorKernel::new(&recipe, level)) {
            Some(kernel) => Kernel::Vector(kernel),
            None => Kernel::Scalar(ScalarKernel::new(&recipe)),
        };
        Self { recipe, kernel, emphasised: Vec::new() }
    }

    pub(super) fn extract(&mut self, samples: &[f32], out: &mut [f32]) {
        if !self.recipe.normalize {
            return self.log_mel(samples, out);
        }
        // The statistics cover the frames that are cropped away too.
        let bands = self.recipe.mel.len();
        let mut all = vec![0.0; self.recipe.framing.count(samples.len()) * bands];
        self.log_mel(samples, &mut all);
        for band in 0..bands {
            let column = || all[band..].iter().step_by(bands).map(|&value| f64::from(value));
            let frames = column().len() as f64;
            let mean = column().sum::<f64>() / frames;
            // Ludwig gives NaN for a single frame; this gives zero.
            let variance =
                column().map(|value| (value - mean).powi(2)).sum::<f64>() / (frames - 1.0).max(1.0);
            for (out, value) in out[band..].iter_mut().step_by(bands).zip(column()) {
                *out = ((value - mean) / (variance.sqrt() + 1e-10)) as f32;
            }
        }
    }

    fn log_mel(&mut self, samples: &[f32], out: &mut [f32]) {
        let mut samples = samples;
        if let Some(coefficient) = self.recipe.clip_emphasis {
            let framing = self.recipe.framing;
            let needed = out.len() / self.recipe.mel.len() * framing.hop + framing.length;
            let used = &samples[..needed.min(samples.len())];
            self.emphasised.clear();
            self.emphasised.push(used[0]);
            let rest = used[1..]
                .iter()
                .zip(used)
                .map(|(sample, previous)| sample - coefficient * previous);
            dispatch!(Level::new(), _ => self.emphasised.extend(rest));
            samples = &self.emphasised;
        }
        match &mut self.kernel {
            Kernel::Vector(kernel) => kernel.run(&self.recipe, samples, out),
            Kernel::Scalar(kernel) => kernel.run(&self.recipe, samples, out),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;
    use crate::spec::Features;
    use crate::vector::levels;

    #[test]
    fn every_instruction_set_agrees_with_the_scalar_kernel() {
        let levels = levels();
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let mut vector_cases = 0;
        for case in 0..150 {
            let mut below = |limit: usize| random.next_u32() as usize % limit;
            let preset = [Features::ludwig, Features::kaldi, Features::lhotse][case % 3]();
            let features = preset.with_dim(1 + below(100)).unwrap();
            let rate = [1000, 2000, 8000, 10000, 11025, 11200, 16000, 22050, 24000, 44100, 48000]
                [below(11)];
            let longest = [100, 1000, 20_000][below(3)];
            let length = 1 + below(longest);
            let samples: Vec<f32> =
                (0..length).map(|_| below(2000) as f32 / 1000.0 - 0.9).collect();

            let recipe = Recipe::of(&features.kind, rate).unwrap().unwrap();
            let values = recipe.framing.count(length) * features.dim();
            if values == 0 {
                continue;
            }
            let mut expected = vec![f32::NAN; values];
            Fbank::new(recipe.clone(), None).extract(&samples, &mut expected);
            for &level in &levels {
                let mut fbank = Fbank::new(recipe.clone(), Some(level));
                vector_cases += usize::from(matches!(fbank.kernel, Kernel::Vector(_)));
                let mut actual = vec![f32::NAN; values];
                // Twice, since the second run meets the first one's leftovers.
                fbank.extract(&samples, &mut actual);
                fbank.extract(&samples, &mut actual);
                for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                    // The log magnifies rounding in bands with next to no energy.
                    let tolerance = 1e-4 + 1e-4 * (-expected / 2.0).exp();
                    assert!(
                        (actual - expected).abs() < tolerance.min(0.05),
                        "{features} at {rate} Hz, {length} samples, {level:?}: value {index} is {actual}, not {expected}"
                    );
                }
            }
        }
        assert!(vector_cases > 100);
    }
}
