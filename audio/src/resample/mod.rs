//! Sample rate conversion that shifts nothing and has soxr's output length.
//!
//! rubato defines the result, and serves any pair of rates. For the usual pairs, [`vector`] gives
//! the same samples several times faster.

mod blocks;
mod vector;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use fearless_simd::Level;
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};

pub(crate) use self::blocks::ResampleStream;
use self::vector::VectorResampler;
use crate::error::{Error, Result};
use crate::formats::check_length;

/// A corpus has few rates, and is played at few speeds; this only bounds the memory for hundreds.
const KEPT_PLANS: usize = 64;
/// The shorter side's FFT block. At this size the band edge matches soxr's HQ setting.
const MIN_BLOCK: usize = 256;

/// The length of `samples` samples at the new rate, rounded to nearest.
pub(crate) fn resampled_len(samples: usize, from: u32, to: u32) -> Result<usize> {
    let (from, to) = (u64::from(from), u64::from(to));
    check_length((samples as u64 * to + from / 2) / from)
}

/// How many first samples give the same first `outputs`, bit for bit, as a longer clip would.
pub(crate) fn input_needed(outputs: usize, from: u32, to: u32) -> usize {
    let (from, to) = (from as usize, to as usize);
    // Rounding spreads over a block, so the last output's block must be whole.
    let block = if from == to { 0 } else { vector::MOST_FILTERS * input_block(from, to) };
    outputs.saturating_mul(from).div_ceil(to).saturating_add(block)
}

enum Plan {
    Vector(Box<VectorResampler>),
    General(Box<Fft<f32>>),
}

impl Plan {
    /// With no `level`, rubato runs.
    fn new(from: usize, to: usize, level: Option<Level>) -> std::result::Result<Self, Failure> {
        let block = input_block(from, to);
        let mut general = Fft::new(from, to, block, 1, FixedSync::Both)?;
        let response = |impulse: &[f32]| {
            let mut out = Vec::new();
            run_rubato(&mut general, impulse, &mut out).ok()?;
            out.truncate(impulse.len() * to / from);
            Some(out)
        };
        let vector = level
            .and_then(|level| VectorResampler::new((block, block * to / from), level, response));
        Ok(vector
            .map_or_else(|| Self::General(general.into()), |vector| Self::Vector(vector.into())))
    }

    /// Leaves the resampled clip, and some more, in `out`.
    fn run(&mut self, input: &[f32], out: &mut Vec<f32>) -> std::result::Result<(), Failure> {
        match self {
            Self::Vector(resampler) => resampler.resample(input, out),
            Self::General(resampler) => run_rubato(resampler, input, out)?,
        }
        Ok(())
    }
}

type Failure = Box<dyn std::error::Error>;

fn run_rubato(
    resampler: &mut Fft<f32>,
    input: &[f32],
    out: &mut Vec<f32>,
) -> std::result::Result<(), Failure> {
    resampler.reset();
    // rubato rounds a float ratio up, which can overshoot its own estimate by a sample.
    let room = resampler.process_all_needed_output_len(input.len()) + 1;
    out.resize(room, 0.0);
    let (source, mut sink) =
        (InterleavedSlice::new(input, 1, input.len())?, InterleavedSlice::new_mut(out, 1, room)?);
    resampler.process_all_into_buffer(&source, &mut sink, input.len(), None)?;
    Ok(())
}

/// One plan for each pair of rates seen.
#[derive(Default)]
pub(crate) struct Resamplers(HashMap<(u32, u32), Plan>);

impl Resamplers {
    pub(crate) fn resample<'a>(
        &mut self,
        input: &[f32],
        (from, to): (u32, u32),
        buffer: &'a mut Vec<f32>,
    ) -> Result<&'a [f32]> {
        let length = resampled_len(input.len(), from, to)?;
        self.plan(from, to)?.run(input, buffer).map_err(|cause| failed(from, to, cause))?;
        Ok(&buffer[..length])
    }

    fn plan(&mut self, from: u32, to: u32) -> Result<&mut Plan> {
        if self.0.len() > KEPT_PLANS {
            self.0.clear();
        }
        Ok(match self.0.entry((from, to)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let plan = Plan::new(from as usize, to as usize, Some(Level::new()));
                entry.insert(plan.map_err(|cause| failed(from, to, cause))?)
            }
        })
    }
}

fn failed(from: u32, to: u32, cause: Failure) -> Error {
    Error::Settings(format!("can't resample from {from} to {to} Hz: {cause}"))
}

/// rubato trims a whole number of samples of delay, which is exact only for even blocks.
fn input_block(from: usize, to: usize) -> usize {
    let (mut divisor, mut rest) = (from, to);
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    let periods = MIN_BLOCK.div_ceil(from.min(to) / divisor).next_multiple_of(2);
    periods * from / divisor
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;
    use crate::vector::levels;

    fn tone(hz: f64, rate: u32, samples: usize) -> Vec<f32> {
        (0..samples).map(|n| (TAU * hz * n as f64 / f64::from(rate)).sin() as f32).collect()
    }

    #[test]
    fn every_instruction_set_agrees_with_rubato() {
        let (mut random, levels) = (ChaCha8Rng::seed_from_u64(6), levels());
        let rates = [8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000];
        for (from, to) in
            rates.into_iter().flat_map(|from| [8000, 16000, 24000, 44100].map(|to| (from, to)))
        {
            for longest in [50, 60_000].into_iter().filter(|_| from != to) {
                let length = 1 + random.next_u32() % longest;
                let noise: Vec<f32> =
                    (0..length).map(|_| random.next_u32() as i32 as f32 / 2f32.powi(31)).collect();
                let resample = |level| {
                    let (mut plan, mut out) = (Plan::new(from, to, level).unwrap(), Vec::new());
                    assert!(level.is_none() || to != 16000 || matches!(plan, Plan::Vector(_)));
                    plan.run(&noise, &mut out).unwrap();
                    out[..resampled_len(noise.len(), from as u32, to as u32).unwrap()].to_vec()
                };
                let expected = resample(None);
                for &level in &levels {
                    let errors = resample(Some(level))
                        .into_iter()
                        .zip(&expected)
                        .map(|(a, b)| (a - b).abs());
                    let worst = errors.max_by(f32::total_cmp).unwrap_or(0.0);
                    assert!(worst < 2e-6, "{from} to {to} Hz on {level:?}: off by {worst}");
                }
            }
        }
    }

    #[test]
    fn a_tone_keeps_its_phase_and_level() {
        let mut resamplers = Resamplers::default();
        let pairs = [
            (44100, 16000),
            (48000, 16000),
            (8000, 16000),
            (22050, 16000),
            (44100, 24000),
            (11025, 48000),
            (44099, 16000),
        ];
        for (from, to) in pairs {
            let mut buffer = Vec::new();
            let input = tone(1234.5, from, from as usize);
            let output = resamplers.resample(&input, (from, to), &mut buffer).unwrap();
            assert_eq!(output.len(), to as usize);
            let ideal = tone(1234.5, to, output.len());
            let middle = output.len() / 2 - 500..output.len() / 2 + 500;
            let worst = middle.map(|n| (output[n] - ideal[n]).abs()).fold(0.0, f32::max);
            assert!(worst < 1e-4, "{from} to {to}: off by {worst}");
        }
    }

    #[test]
    fn a_tone_above_the_new_nyquist_vanishes() {
        let mut buffer = Vec::new();
        let input = tone(9000.0, 44100, 44100);
        let output = Resamplers::default().resample(&input, (44100, 16000), &mut buffer).unwrap();
        assert!(output[2000..14000].iter().all(|sample| sample.abs() < 1e-5));
    }

    #[test]
    fn a_clip_does_not_depend_on_the_one_before() {
        let (mut used, mut first, mut second) = (Resamplers::default(), Vec::new(), Vec::new());
        for samples in (1..3000).step_by(97) {
            let input = tone(700.0, 44100, samples);
            let again = used.resample(&input, (44100, 16000), &mut first).unwrap();
            let fresh =
                Resamplers::default().resample(&input, (44100, 16000), &mut second).unwrap();
            assert_eq!(again, fresh);
            assert_eq!(again.len(), (samples as f64 * 160.0 / 441.0).round() as usize);
        }
    }
}
