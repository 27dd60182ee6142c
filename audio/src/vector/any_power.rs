//! The power spectrum of a real frame in each lane, at the sizes that [`super::power`] lacks.

use fearless_simd::prelude::*;
use realfft::num_complex::Complex64;

use super::fft::{Fft, unit};
use super::lanes::{Complex, Point, load};
use super::power::untangle;

/// The powers come first in its buffer, in order, and the transforms' points after them.
pub(crate) struct AnyPowerSpectrum {
    bins: usize,
    fft: Fft,
    /// The factors of each point of the first transform.
    weights: Vec<[f32; 2]>,
    method: Method,
}

enum Method {
    /// An even size with no prime factor above 7 is half as many complex points.
    Halved { twiddles: Vec<[f32; 2]> },
    /// Bluestein's: any size is a convolution with a chirp, whose spectrum this is.
    Chirp { response: Vec<[f32; 2]> },
}

impl AnyPowerSpectrum {
    pub(crate) fn new(size: usize, window: &[f32]) -> Self {
        let bins = size / 2 + 1;
        if let Some(fft) = Fft::new(size / 2).filter(|_| size.is_multiple_of(2)) {
            // Untangling doubles the spectrum.
            let weight = |sample: usize| window.get(sample).map_or(0.0, |weight| weight / 2.0);
            let weights = (0..size / 2).map(|n| [weight(2 * n), weight(2 * n + 1)]).collect();
            let twiddles = (0..=size / 4).map(|k| unit(k as f64 / size as f64)).collect();
            return Self { bins, fft, weights, method: Method::Halved { twiddles } };
        }
        let fft = Fft::at_least(window.len() + bins);
        let turns = |n: usize| (n * n % (2 * size)) as f64 / (2 * size) as f64;
        let weight = |(n, weight)| unit(turns(n)).map(|part| part * weight);
        let weights = window.iter().enumerate().map(weight).collect();

        let points = fft.points();
        let chirp = |n: usize| {
            let lag = if n < bins { n } else { points - n };
            Complex64::from_polar(1.0 / points as f64, std::f64::consts::TAU * turns(lag))
        };
        let response = spectrum_of(&(0..points).map(chirp).collect::<Vec<_>>());
        Self { bins, fft, weights, method: Method::Chirp { response } }
    }

    /// The length of the buffer that it computes in.
    pub(crate) fn vectors(&self) -> usize {
        self.bins + 4 * self.fft.points()
    }

    /// Leaves the power spectrum of `(samples - offset) × window` at the start of `out`.
    /// Not inlined, to keep it out of the usual sizes' loop.
    #[inline(never)]
    pub(crate) fn compute<S: Simd, const L: usize>(
        &self,
        simd: S,
        samples: &[[f32; L]],
        offset: S::f32s,
        out: &mut [[f32; L]],
    ) {
        let (powers, points) = out[..self.vectors()].split_at_mut(self.bins);
        let (first, second) = points.as_chunks_mut().0.split_at_mut(self.fft.points());
        simd.vectorize(
            #[inline(always)]
            || match &self.method {
                Method::Halved { twiddles } => {
                    let pairs = samples.as_chunks().0.iter().zip(&self.weights);
                    for (point, (pair, &[even, odd])) in first.iter_mut().zip(pairs) {
                        let Complex { re, im } = Complex::load(simd, pair);
                        Complex::<S> { re: (re - offset) * even, im: (im - offset) * odd }
                            .store(point);
                    }
                    self.fft.transform(simd, first);
                    self.untangle(simd, first, twiddles, powers);
                }
                Method::Chirp { response } => {
                    let weighted = samples.iter().zip(&self.weights);
                    for (point, (sample, &[re, im])) in first.iter_mut().zip(weighted) {
                        let sample = load(simd, sample) - offset;
                        Complex::<S> { re: sample * re, im: sample * im }.store(point);
                    }
                    first[self.weights.len()..].fill([[0.0; L]; 2]);
                    self.convolve(simd, first, response, second);
                    for (power, &at) in powers.iter_mut().zip(self.fft.positions()) {
                        Complex::load(simd, &second[at as usize]).power().store_slice(power);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn untangle<S: Simd, const L: usize>(
        &self,
        simd: S,
        points: &[Point<L>],
        twiddles: &[[f32; 2]],
        powers: &mut [[f32; L]],
    ) {
        let positions = self.fft.positions();
        for (k, &twiddle) in twiddles.iter().enumerate() {
            let mirror = positions.len() - k;
            let (low, high) = (positions[k], positions[if k == 0 { 0 } else { mirror }]);
            let (power, mirrored) = untangle(
                Complex::load(simd, &points[low as usize]),
                Complex::load(simd, &points[high as usize]),
                twiddle,
            );
            power.store_slice(&mut powers[k]);
            mirrored.store_slice(&mut powers[mirror]);
        }
    }

    #[inline(always)]
    fn convolve<S: Simd, const L: usize>(
        &self,
        simd: S,
        input: &mut [Point<L>],
        response: &[[f32; 2]],
        out: &mut [Point<L>],
    ) {
        self.fft.transform(simd, input);
        for ((point, &at), &gain) in out.iter_mut().zip(self.fft.positions()).zip(response) {
            // With the parts swapped, a forward transform is an inverse one.
            let Complex { re, im } = Complex::load(simd, &input[at as usize]).rotated(gain);
            Complex::<S> { re: im, im: re }.store(point);
        }
        self.fft.transform(simd, out);
    }
}

/// The transform of a complex signal, out of those of its two parts.
fn spectrum_of(signal: &[Complex64]) -> Vec<[f32; 2]> {
    let plan = realfft::RealFftPlanner::new().plan_fft_forward(signal.len());
    let [re, im] = [|z: &Complex64| z.re, |z: &Complex64| z.im].map(|part| {
        let mut half = plan.make_output_vec();
        plan.process(&mut signal.iter().map(part).collect::<Vec<_>>(), &mut half)
            .expect("the plan made the buffer");
        move |k: usize| half.get(k).copied().unwrap_or_else(|| half[signal.len() - k].conj())
    });
    let bins = (0..signal.len()).map(|k| re(k) + Complex64::i() * im(k));
    bins.map(|bin| [bin.re as f32, bin.im as f32]).collect()
}
