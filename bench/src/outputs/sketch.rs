//! A waveform in 4 kB, from which its distance to another can still be told.
//!
//! Every sample is added to one of the sums with a pseudo-random sign (a count sketch). That is
//! linear and keeps lengths, so two sketches are as far apart as their waveforms, within about 2%.

const SUMS: usize = 1024;

#[derive(Debug)]
pub(crate) struct CountSketch {
    samples: usize,
    sums: Vec<f32>,
}

fn is_negated(index: u32) -> u32 {
    let mixed = index.wrapping_mul(0x9e37_79b1);
    let mixed = (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b);
    (mixed ^ mixed >> 13).wrapping_mul(0xc2b2_ae35) >> 31
}

impl CountSketch {
    /// `bytes` are little-endian floats.
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let mut sketch = Self { samples: 0, sums: vec![0.0; SUMS] };
        sketch.add(bytes);
        sketch
    }

    /// Adds the samples that come next.
    pub(crate) fn add(&mut self, bytes: &[u8]) {
        let mut samples = bytes.as_chunks().0;
        while !samples.is_empty() {
            let start = self.samples;
            let sums = &mut self.sums[start % SUMS..];
            let some;
            (some, samples) = samples.split_at(sums.len().min(samples.len()));
            for (place, (sum, &sample)) in sums.iter_mut().zip(some).enumerate() {
                let sign = is_negated((start + place) as u32) << 31;
                *sum += f32::from_bits(u32::from_le_bytes(sample) ^ sign);
            }
            self.samples += some.len();
        }
    }

    /// The size of the difference, as a share of the larger waveform's. `None` if their lengths
    /// differ, or a sample is not a number.
    pub(super) fn distance(&self, other: &Self) -> Option<f64> {
        fn norm(values: impl Iterator<Item = f32>) -> f64 {
            values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
        }
        let difference = norm(self.sums.iter().zip(&other.sums).map(|(a, b)| a - b));
        let size = norm(self.sums.iter().copied()).max(norm(other.sums.iter().copied()));
        let share = difference / size.max(f64::MIN_POSITIVE);
        (self.samples == other.samples && share.is_finite()).then_some(share)
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    fn distance(a: &[f32], b: &[f32]) -> Option<f64> {
        let sketch = |samples: &[f32]| {
            CountSketch::of(&samples.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>())
        };
        sketch(a).distance(&sketch(b))
    }

    #[test]
    fn sketches_are_as_far_apart_as_their_waveforms() {
        let mut random = ChaCha8Rng::seed_from_u64(5);
        let mut unit = || random.next_u32() as f32 / u32::MAX as f32;
        for _ in 0..40 {
            let (len, pitch, noise) = (2 + (unit() * 5e4) as usize, unit(), 1e-3f32.powf(unit()));
            let tone: Vec<f32> = (0..len).map(|n| (n as f32 * pitch).cos()).collect();
            let noisy = tone.iter().map(|it| it + noise * (unit() - 0.5)).collect();
            let (mut shifted, mut clicked) = (tone.clone(), tone.clone());
            shifted.rotate_left(SUMS.min(len - 1));
            clicked[len / 2] += 1.0;
            for other in [noisy, shifted, clicked, tone.iter().map(|it| -it).collect()] {
                let energy = |samples: &[f32]| samples.iter().map(|it| it * it).sum::<f32>();
                let difference: Vec<f32> = tone.iter().zip(&other).map(|(a, b)| a - b).collect();
                let exact = (energy(&difference) / energy(&tone).max(energy(&other))).sqrt();
                let ratio = distance(&tone, &other).unwrap() / f64::from(exact);
                assert!((0.85..1.15).contains(&ratio), "{ratio} for {len} samples");
            }
            assert_eq!(distance(&tone, &tone), Some(0.0));
        }
    }

    #[test]
    fn a_sketch_does_not_depend_on_how_its_waveform_was_cut() {
        let mut random = ChaCha8Rng::seed_from_u64(8);
        let bytes: Vec<u8> =
            (0..9000).flat_map(|_| (random.next_u32() as f32).to_le_bytes()).collect();
        for _ in 0..20 {
            let mut sketch = CountSketch::of(&[]);
            bytes.chunks(4 * (1 + random.next_u32() as usize % 4000)).for_each(|it| sketch.add(it));
            assert_eq!(sketch.distance(&CountSketch::of(&bytes)), Some(0.0));
        }
    }

    #[test]
    fn silence_is_alike_but_other_lengths_and_nan_are_not() {
        assert_eq!(distance(&[0.0; 9], &[0.0; 9]), Some(0.0));
        assert_eq!(distance(&[1.0], &[1.0, 0.0]), None);
        assert_eq!(distance(&[f32::NAN], &[f32::NAN]), None);
    }
}
