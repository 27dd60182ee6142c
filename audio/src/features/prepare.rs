//! What is done to a whole clip before it is cut into frames.

use std::f32::consts::TAU;

use fearless_simd::{Level, dispatch};

use super::recipe::Preparation;
use crate::framing::{Framing, Position};

impl Preparation {
    /// Leaves in `out` as much of the clip, prepared, as `frames` from `position` on need.
    pub(super) fn apply(
        self,
        samples: &[f32],
        framing: Framing,
        position: Position,
        frames: usize,
        out: &mut Vec<f32>,
    ) {
        let used = &samples[..framing.at(position).reach(frames).min(samples.len())];
        out.clear();
        match self {
            Self::Emphasis(coefficient) => {
                out.push(used[0]);
                let pairs = used[1..].iter().zip(used);
                let rest = pairs.map(|(sample, previous)| sample - coefficient * previous);
                dispatch!(Level::new(), _ => out.extend(rest));
            }
            Self::Dither(deviation) => {
                let numbered = (position.sample as u64..).zip(used);
                out.extend(numbered.map(|(n, sample)| sample + deviation * gaussian(n)));
            }
        }
    }
}

/// Noise that depends on a sample's position alone, so that a job gives the same on every run.
fn gaussian(position: u64) -> f32 {
    // The SplitMix64 generator's output at that position, through the Box-Muller transform.
    let mut bits = (position + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^= bits >> 31;
    let uniform = |bits: u64| ((bits & 0xFF_FFFF) + 1) as f32 / (1 << 24) as f32;
    (-2.0 * uniform(bits >> 40).ln()).sqrt() * (TAU * uniform(bits)).cos()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_noise_is_white_with_unit_variance() {
        let mean = |value: fn(u64) -> f32| (0..100_000).map(value).sum::<f32>() / 1e5;
        assert!(mean(gaussian).abs() < 0.01);
        assert!((mean(|n| gaussian(n).powi(2)) - 1.0).abs() < 0.02);
        assert!(mean(|n| gaussian(n) * gaussian(n + 1)).abs() < 0.01);
    }
}
