//! rubato's filter, applied to one block of the clip in each SIMD lane, by overlap-save.
//!
//! Each block is transformed, its spectrum is filtered and cut or extended to the new rate, and it
//! is transformed back. Real blocks are transformed as complex ones of half the length.

use fearless_simd::Level;
use fearless_simd::prelude::*;
use realfft::RealFftPlanner;
use realfft::num_complex::Complex32;

use crate::framing::{Edges, Framing};
use crate::vector::fft::{Fft, unit};
use crate::vector::lanes::{Complex, Point, load, load_transposed, store_transposed};
use crate::vector::{self, Kernel, Scratch};

/// A block is this many filters long. One filter's length of it is overlap.
pub(super) const FILTERS_PER_BLOCK: usize = 4;
/// Longer filters come from odd rates, and their blocks would not stay in cache.
const MAX_FILTER: usize = 4096;

/// The weights of `a·p + b·conj(q)`. Splitting or joining a real spectrum takes this form.
#[derive(Clone, Copy)]
struct Mix([Complex32; 2]);

impl Mix {
    #[inline(always)]
    fn apply<S: Simd>(self, p: Complex<S>, q: Complex<S>) -> Complex<S> {
        let [a, b] = self.0;
        let Complex { re, im } = p.rotated([a.re, a.im]);
        Complex {
            re: q.re.mul_add(b.re, q.im.mul_add(b.im, re)),
            im: q.re.mul_add(b.im, q.im.mul_add(-b.re, im)),
        }
    }
}

/// One bin of the new spectrum.
struct Bin {
    /// The two points of the forward transform that hold it.
    points: [u32; 2],
    split_and_filter: Mix,
    /// Makes its point of the inverse transform, out of it and the mirrored bin.
    join: Mix,
}

pub(super) struct VectorResampler {
    level: Level,
    framing: Framing,
    forward: Fft,
    inverse: Fft,
    bins: Vec<Bin>,
    /// The vectors that hold a block's output after the inverse transform, without the overlap.
    kept: Vec<u32>,
    input: Scratch,
    output: Scratch,
    edge_blocks: Scratch,
}

impl VectorResampler {
    /// The filter spans an even number of samples at each rate: `span_in` and `span_out`.
    /// `resample` is the resampler to match. Returns `None` for sizes that [`Fft`] lacks.
    pub(super) fn new(
        (span_in, span_out): (usize, usize),
        level: Level,
        resample: impl FnOnce(&[f32]) -> Option<Vec<f32>>,
    ) -> Option<Self> {
        if span_in.max(span_out) > MAX_FILTER {
            return None;
        }
        let (size_in, size_out) = (FILTERS_PER_BLOCK * span_in, FILTERS_PER_BLOCK * span_out);
        let (forward, inverse) = (Fft::new(size_in / 2)?, Fft::new(size_out / 2)?);

        // The response to an impulse in the middle of a block is the filter, delayed by half a block.
        let mut impulse = vec![0.0; size_in];
        impulse[size_in / 2] = 1.0;
        let plan = RealFftPlanner::new().plan_fft_forward(size_out);
        let mut response = plan.make_output_vec();
        plan.process(&mut resample(&impulse)?, &mut response).ok()?;

        let turned = |turns: f64| Complex32::i() * Complex32::new(unit(turns)[0], unit(turns)[1]);
        let bin = |k: usize| {
            let undelayed = if k.is_multiple_of(2) { response[k] } else { -response[k] };
            let gain = undelayed * f32::from(k <= forward.points()) / (2 * size_out) as f32;
            let (split, join) =
                (turned(k as f64 / size_in as f64), turned(-(k as f64) / size_out as f64));
            Bin {
                points: [k, forward.points().saturating_sub(k)].map(|k| forward.position(k) as u32),
                split_and_filter: Mix([gain * (1.0 - split), gain * (1.0 + split)]),
                join: Mix([1.0 + join, 1.0 - join]),
            }
        };
        let bins = (0..=inverse.points()).map(bin).collect();
        // Real and imaginary parts are swapped, which makes a forward transform an inverse one.
        let slot = |sample: usize| (2 * inverse.position(sample / 2) + 1 - sample % 2) as u32;
        Some(Self {
            level,
            framing: Framing { length: size_in, hop: size_in - span_in, edges: Edges::Silence },
            kept: (span_out / 2..size_out - span_out / 2).map(slot).collect(),
            forward,
            inverse,
            bins,
            input: Scratch::new(size_in),
            output: Scratch::new(size_out),
            edge_blocks: Scratch::new(size_in),
        })
    }

    /// Makes `out` at least as long as the resampled clip.
    pub(super) fn resample(&mut self, samples: &[f32], out: &mut Vec<f32>) {
        let length = self.framing.count(samples.len()) * self.kept.len();
        out.resize(length, 0.0);
        vector::run(self.level, Clip { resampler: self, samples, out });
    }
}

struct Clip<'a> {
    resampler: &'a mut VectorResampler,
    samples: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for Clip<'_> {
    #[inline(always)]
    fn run<S: Simd, const L: usize>(self, simd: S) {
        let VectorResampler {
            framing,
            forward,
            inverse,
            bins,
            kept,
            input,
            output,
            edge_blocks,
            ..
        } = self.resampler;
        let (input, output) = (input.vectors::<L>(), output.vectors::<L>());
        for (group, out) in self.out.chunks_mut(L * kept.len()).enumerate() {
            let indices = group * L..group * L + out.len() / kept.len();
            let blocks = framing.lanes::<L>(self.samples, indices, 1, edge_blocks);
            for (tile, columns) in
                input.as_chunks_mut::<L>().0[..framing.length.div_ceil(L)].iter_mut().enumerate()
            {
                let samples = load_transposed(simd, &blocks, tile * L);
                for n in 0..L {
                    samples[n].store_slice(&mut columns[n]);
                }
            }
            forward.transform(simd, input.as_chunks_mut().0);
            filter::<S, L>(simd, bins, input.as_chunks().0, output.as_chunks_mut().0);
            inverse.transform(simd, output.as_chunks_mut().0);

            for (tile, slots) in kept.chunks(L).enumerate() {
                let mut samples = [S::f32s::splat(simd, 0.0); L];
                for (sample, &slot) in samples.iter_mut().zip(slots) {
                    *sample = load(simd, &output[slot as usize]);
                }
                store_transposed::<S, L>(samples, slots.len(), &mut out[tile * L..], kept.len());
            }
        }
    }
}

#[inline(always)]
fn filter<S: Simd, const L: usize>(
    simd: S,
    bins: &[Bin],
    input: &[Point<L>],
    output: &mut [Point<L>],
) {
    let last = bins.len() - 1;
    for k in 0..=last / 2 {
        let pair = [&bins[k], &bins[last - k]];
        let mut values = [Complex::load(simd, &input[0]); 2];
        for (value, Bin { points: [p, q], split_and_filter, .. }) in values.iter_mut().zip(pair) {
            *value = split_and_filter.apply(
                Complex::load(simd, &input[*p as usize]),
                Complex::load(simd, &input[*q as usize]),
            );
        }
        // The Nyquist bin has no point of its own: it lands just past the transform's last.
        for (side, point) in [k, last - k].into_iter().enumerate() {
            let Complex { re, im } = pair[side].join.apply(values[side], values[1 - side]);
            Complex::<S> { re: im, im: re }.store(&mut output[point]);
        }
    }
}
