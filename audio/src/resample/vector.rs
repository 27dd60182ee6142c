//! rubato's filter, applied to one block of the clip in each SIMD lane, by overlap-save.
//!
//! Each block is transformed, its spectrum is filtered and cut or extended to the new rate, and it
//! is transformed back. Real blocks are transformed as complex ones of half the length.

use fearless_simd::Level;
use fearless_simd::prelude::*;
use realfft::RealFftPlanner;
use realfft::num_complex::Complex32;

use crate::framing::{Edges, Framing, Position};
use crate::vector::fft::{Fft, unit};
use crate::vector::lanes::{Complex, Point, load, load_transposed, store_transposed};
use crate::vector::{self, Kernel, MAX_LANES, Scratch};

/// A block is this many filters long, at least and at most. One filter's length of it is overlap.
const FEWEST_FILTERS: usize = 4;
pub(super) const MOST_FILTERS: usize = 7;
/// An output block of 8 × 3 × 5 × 7 points, whose transform needs no twiddle factors. Where the
/// rates allow it, it measured a tenth faster than the shortest block, and no other did better.
const BEST_BLOCK: usize = 1680;
/// Longer filters come from odd rates, and their blocks would not stay in cache.
const MAX_FILTER: usize = 4096;

/// The weights of `a·p + b·conj(q)`. Splitting a real spectrum takes this form.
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
    /// Its point of the inverse transform.
    place: u32,
    split_and_filter: Mix,
    /// The factor with which it and the mirrored bin are joined into their two points.
    join: [f32; 2],
}

impl Bin {
    #[inline(always)]
    fn read<S: Simd, const L: usize>(&self, simd: S, input: &[Point<L>]) -> Complex<S> {
        let [p, q] = self.points;
        self.split_and_filter
            .apply(Complex::load(simd, &input[p as usize]), Complex::load(simd, &input[q as usize]))
    }
}

pub(super) struct VectorResampler {
    level: Level,
    framing: Framing,
    forward: Fft,
    /// The point of the forward transform that takes each pair of samples.
    places: Vec<u32>,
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
        let (size_in, size_out) = block_sizes(span_in, span_out);
        let (forward, mut places) = Fft::prime_factor(size_in / 2)?;
        let (inverse, bin_places) = Fft::prime_factor(size_out / 2)?;
        // What lies past a block's end goes to a spare point.
        places.resize(places.len().next_multiple_of(MAX_LANES / 2), forward.points() as u32);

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
                // The Nyquist bin has no point of its own, so it goes to a spare one.
                place: bin_places.get(k).copied().unwrap_or(k as u32),
                split_and_filter: Mix([gain * (1.0 - split), gain * (1.0 + split)]),
                join: [join.re, join.im],
            }
        };
        let bins = (0..=inverse.points()).map(bin).collect();
        // Real and imaginary parts are swapped, which makes a forward transform an inverse one.
        let slot = |sample: usize| (2 * inverse.position(sample / 2) + 1 - sample % 2) as u32;
        Some(Self {
            level,
            framing: Framing::new(size_in, size_in - span_in, Edges::Silence),
            kept: (span_out / 2..size_out - span_out / 2).map(slot).collect(),
            forward,
            places,
            inverse,
            bins,
            input: Scratch::new(size_in),
            output: Scratch::new(size_out),
            edge_blocks: Scratch::new(size_in),
        })
    }

    /// Makes `out` at least as long as the resampled clip.
    pub(super) fn resample(&mut self, samples: &[f32], out: &mut Vec<f32>) {
        self.resample_blocks(samples, Position::default(), self.framing.count(samples.len()), out);
    }

    /// How the input is cut into blocks.
    pub(super) fn framing(&self) -> Framing {
        self.framing
    }

    /// Leaves in `out` the samples that `count` blocks from `position` on give.
    pub(super) fn resample_blocks(
        &mut self,
        samples: &[f32],
        position: Position,
        count: usize,
        out: &mut Vec<f32>,
    ) {
        out.resize(count * self.kept.len(), 0.0);
        let framing = self.framing.at(position);
        vector::run(self.level, Clip { resampler: self, framing, samples, out });
    }
}

fn block_sizes(span_in: usize, span_out: usize) -> (usize, usize) {
    let fits = (FEWEST_FILTERS * span_out..=MOST_FILTERS * span_out).contains(&BEST_BLOCK)
        && (BEST_BLOCK * span_in).is_multiple_of(2 * span_out);
    let size_out = if fits { BEST_BLOCK } else { FEWEST_FILTERS * span_out };
    (size_out * span_in / span_out, size_out)
}

struct Clip<'a> {
    resampler: &'a mut VectorResampler,
    framing: Framing,
    samples: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for Clip<'_> {
    #[inline(always)]
    fn run<S: Simd, const L: usize>(self, simd: S) {
        let framing = self.framing;
        let VectorResampler {
            forward,
            places,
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
            let points = input.as_chunks_mut().0;
            for tile in 0..framing.length.div_ceil(L) {
                let samples = load_transposed(simd, &blocks, tile * L);
                for (n, &place) in places[tile * L / 2..][..L / 2].iter().enumerate() {
                    Complex::<S> { re: samples[2 * n], im: samples[2 * n + 1] }
                        .store(&mut points[place as usize]);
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
    for (low, high) in bins[..bins.len().div_ceil(2)].iter().zip(bins.iter().rev()) {
        let (x, y) = (low.read(simd, input), high.read(simd, input));
        let even = Complex::<S> { re: x.re + y.re, im: x.im - y.im };
        let (odd, [cos, sin]) = (Complex::<S> { re: x.re - y.re, im: x.im + y.im }, low.join);
        // `even + join·odd`, and the conjugate of `even - join·odd`, with their parts swapped.
        let re = odd.re.mul_add(cos, odd.im.mul_add(-sin, even.re));
        let im = odd.re.mul_add(sin, odd.im.mul_add(cos, even.im));
        Complex::<S> { re: im, im: re }.store(&mut output[low.place as usize]);
        Complex::<S> { re: even.im.mul_add(-2.0, im), im: even.re.mul_sub(2.0, re) }
            .store(&mut output[high.place as usize]);
    }
}
