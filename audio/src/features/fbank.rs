//! A filter bank over a clip or a block of one, around the kernel that does the frames.

use fearless_simd::Level;

use super::kernel::VectorKernel;
use super::recipe::Recipe;
use crate::framing::{Framing, Position};

pub(crate) struct Fbank {
    recipe: Recipe,
    kernel: VectorKernel,
    prepared: Vec<f32>,
}

impl Fbank {
    pub(super) fn new(recipe: Recipe, level: Level) -> Self {
        Self { kernel: VectorKernel::new(&recipe, level), recipe, prepared: Vec::new() }
    }

    pub(super) fn extract(&mut self, samples: &[f32], position: Position, out: &mut [f32]) {
        let mut samples = samples;
        if let Some(preparation) = self.recipe.preparation {
            let frames = out.len() / self.recipe.mel.len();
            preparation.apply(samples, self.recipe.framing, position, frames, &mut self.prepared);
            samples = &self.prepared;
        }
        self.kernel.run(&self.recipe, samples, position, out);
    }

    /// What the frames of `samples`, which were extracted last, were cut from, and how.
    pub(super) fn last_input<'a>(&'a self, samples: &'a [f32]) -> (Framing, &'a [f32]) {
        (self.recipe.framing, self.recipe.preparation.map_or(samples, |_| &self.prepared))
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::super::scalar;
    use super::*;
    use crate::spec::{FeatureKind, Features, KaldiFbank, LudwigFbank, Window};
    use crate::vector::levels;

    fn random_recipe(case: usize, below: &mut impl FnMut(usize) -> usize) -> Recipe {
        let rates = [1000, 2000, 8000, 10000, 11025, 11200, 16000, 22050, 24000, 44100, 48000];
        let windows = [Window::Povey, Window::Hamming, Window::Hann, Window::Rectangular];
        let (bands, rate, window) = (1 + below(100), rates[below(11)], windows[below(4)]);
        let window_s = [0.025, 0.04, 0.002 + below(400) as f64 / 1e4][below(3)];
        let shift_s = (window_s * [0.4, 0.5, 0.33, 1.0][below(4)]).max(0.001);
        match (case % 3, Features::librosa().kind) {
            (0, FeatureKind::LibrosaMel(mut mel)) => {
                mel.fft_points = [400, 1024, 2 + below(40), 2 + below(1200)][below(4)];
                mel.window_length = Some(mel.fft_points - below(mel.fft_points / 2));
                (mel.bands, mel.window, mel.decibels) = (bands, window, true);
                mel.hop_length = 20 + below(600);
                Recipe::librosa(&mel, rate)
            }
            (1, _) => {
                let fbank = LudwigFbank { bands, window_s, shift_s, window, ..Default::default() };
                Recipe::ludwig(&fbank, rate)
            }
            _ => {
                let mut fbank =
                    KaldiFbank { bands, snip_edges: below(2) == 0, ..Default::default() };
                let frames = &mut fbank.frames;
                (frames.window_s, frames.shift_s, frames.window) = (window_s, shift_s, window);
                frames.dither = [0.0, 0.1][below(2)];
                Recipe::kaldi(&fbank, rate)
            }
        }
        .unwrap()
    }

    #[test]
    fn every_instruction_set_agrees_with_the_literal_recipe_at_any_fft_size() {
        let levels = levels();
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let mut below = |limit: usize| random.next_u32() as usize % limit;
        let mut compared = 0;
        for case in 0..300 {
            let recipe = random_recipe(case, &mut below);
            let longest = [100, 1000, 20_000][below(3)];
            let length = 1 + below(longest);
            let samples: Vec<f32> =
                (0..length).map(|_| below(2000) as f32 / 1000.0 - 0.9).collect();
            let Some(expected) = scalar::filter_bank(&recipe, &samples) else { continue };
            compared += 1;
            for &level in &levels {
                let mut fbank = Fbank::new(recipe.clone(), level);
                let mut actual = vec![f32::NAN; expected.len()];
                // Twice, since the second run meets the first one's leftovers.
                fbank.extract(&samples, Position::default(), &mut actual);
                fbank.extract(&samples, Position::default(), &mut actual);
                for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                    // As amplitudes, since the log magnifies rounding in bands with no energy.
                    let [got, want] = [actual, expected].map(|log| (log / 2.0).exp());
                    assert!(
                        (got - want).abs() < 5e-5 * (1.0 + want),
                        "case {case}, {:?}, {length} samples, {level:?}: value {index} is {actual}, not {expected}",
                        recipe.framing
                    );
                }
            }
        }
        assert!(compared > 200);
    }
}
