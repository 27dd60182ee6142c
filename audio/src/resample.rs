//! Sample rate conversion that shifts nothing and has soxr's output length.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};

use crate::error::{Error, Result};
use crate::formats::check_length;

/// A corpus has few rates; this only bounds the memory of one that has hundreds.
const KEPT_PLANS: usize = 16;
/// The shorter side's FFT block. At this size the band edge matches soxr's HQ setting.
const MIN_BLOCK: usize = 256;

/// The length of `samples` samples at the new rate, rounded to nearest.
pub(crate) fn resampled_len(samples: usize, from: u32, to: u32) -> Result<usize> {
    let (from, to) = (u64::from(from), u64::from(to));
    check_length((samples as u64 * to + from / 2) / from)
}

/// One planned resampler for each pair of rates seen.
#[derive(Default)]
pub(crate) struct Resamplers(HashMap<(u32, u32), Fft<f32>>);

impl Resamplers {
    pub(crate) fn resample<'a>(
        &mut self,
        input: &[f32],
        (from, to): (u32, u32),
        buffer: &'a mut Vec<f32>,
    ) -> Result<&'a [f32]> {
        let failed = |cause: &dyn std::fmt::Display| {
            Error::Settings(format!("can't resample from {from} to {to} Hz: {cause}"))
        };
        let length = resampled_len(input.len(), from, to)?;
        if self.0.len() > KEPT_PLANS {
            self.0.clear();
        }
        let resampler = match self.0.entry((from, to)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (from, to) = (from as usize, to as usize);
                let plan = Fft::new(from, to, input_block(from, to), 1, FixedSync::Both);
                entry.insert(plan.map_err(|error| failed(&error))?)
            }
        };
        resampler.reset();
        // rubato rounds a float ratio up, which can overshoot its own estimate by a sample.
        let room = resampler.process_all_needed_output_len(input.len()) + 1;
        buffer.resize(room, 0.0);
        let source =
            InterleavedSlice::new(input, 1, input.len()).map_err(|error| failed(&error))?;
        let mut sink =
            InterleavedSlice::new_mut(buffer, 1, room).map_err(|error| failed(&error))?;
        resampler
            .process_all_into_buffer(&source, &mut sink, input.len(), None)
            .map_err(|error| failed(&error))?;
        Ok(&buffer[..length])
    }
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

    use super::*;

    fn tone(hz: f64, rate: u32, samples: usize) -> Vec<f32> {
        (0..samples).map(|n| (TAU * hz * n as f64 / f64::from(rate)).sin() as f32).collect()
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
        ];
        for (from, to) in pairs {
            let mut buffer = Vec::new();
            let input = tone(1234.5, from, from as usize);
            let output = resamplers.resample(&input, (from, to), &mut buffer).unwrap();
            assert_eq!(output.len(), to as usize);
            let ideal = tone(1234.5, to, output.len());
            let middle = 2000..output.len() - 2000;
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
