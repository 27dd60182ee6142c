//! Gathers spectra until there is one for each SIMD lane, and turns them into samples together.
//!
//! Synthesis is linear, so channels are mixed as spectra and synthesised once. Only where their
//! windows differ does the second channel need an inverse MDCT of its own.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::polyphase::{self, History};
use super::{LINES, Lines, Shape, hybrid};
use crate::vector::lanes::{load, load_transposed, store_transposed};
use crate::vector::{self, Kernel, Scratch};

pub(super) const SUBBANDS: usize = 32;
pub(super) const SLOTS: usize = LINES / SUBBANDS;

/// Each lane gets the previous lane's value. The first gets `carry`, and the last's is kept there.
#[inline(always)]
pub(super) fn delayed<S: Simd, const L: usize>(simd: S, now: S::f32s, carry: &mut f32) -> S::f32s {
    let turned = match L {
        16 => now.slide::<15>(now),
        8 => now.slide::<7>(now),
        _ => now.slide::<3>(now),
    };
    let before = S::f32s::splat(simd, std::mem::replace(carry, turned[0]));
    S::mask32s::from_bitmask(simd, 1).select(before, turned)
}

/// A loop that is spelt out, because the compiler would keep it, and with it its vectors in memory.
macro_rules! for_each_slot {
    (|$slot:ident| $body:block) => {
        for_each_slot!($slot $body 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17)
    };
    ($slot:ident $body:block $($index:literal)*) => {
        $({
            let $slot: usize = $index;
            $body
        })*
    };
}
pub(super) use for_each_slot;

/// A spectrum for each lane, and what their inverse MDCT leaves for the next.
struct Layer {
    spectra: Vec<Lines>,
    shapes: Vec<Shape>,
    overlap: Lines,
    vectors: Scratch,
}

pub(super) struct Synthesis {
    level: Level,
    layers: [Layer; 2],
    history: History,
    filled: usize,
    /// A bit for each lane that uses the second layer, above one for the lane before the first.
    second_lanes: u32,
}

impl Synthesis {
    pub(super) fn new(level: Level) -> Self {
        fn lanes<S: Simd>(_: S) -> usize {
            S::f32s::LEN
        }
        let lanes = dispatch!(level, simd => lanes(simd));
        let layer = || Layer {
            spectra: vec![[0.0; LINES]; lanes],
            shapes: vec![Shape::default(); lanes],
            overlap: [0.0; LINES],
            vectors: Scratch::new(LINES),
        };
        let history = History::default();
        Self { level, layers: [layer(), layer()], history, filled: 0, second_lanes: 0 }
    }

    /// Where the next granule's spectra go.
    #[inline(always)]
    pub(super) fn next_spectra(&mut self) -> [&mut Lines; 2] {
        let [first, second] = &mut self.layers;
        [&mut first.spectra[self.filled], &mut second.spectra[self.filled]]
    }

    /// Takes the first of those, and the second too if it has a shape.
    pub(super) fn push(
        &mut self,
        first: Shape,
        second: Option<Shape>,
        emit: &mut dyn FnMut(&[f32]),
    ) {
        self.layers[0].shapes[self.filled] = first;
        self.layers[1].shapes[self.filled] = second.unwrap_or_default();
        self.filled += 1;
        self.second_lanes |= u32::from(second.is_some()) << self.filled;
        if self.filled == self.layers[0].shapes.len() {
            self.flush(emit);
        }
    }

    /// Unless every lane is filled, nothing may be pushed after this.
    pub(super) fn flush(&mut self, emit: &mut dyn FnMut(&[f32])) {
        if self.filled > 0 {
            vector::run(self.level, &mut *self);
            emit(self.layers[0].spectra[..self.filled].as_flattened());
            self.second_lanes >>= std::mem::take(&mut self.filled);
        }
    }
}

/// The first `A × B` vectors, as a table.
#[inline(always)]
fn table<const L: usize, const A: usize, const B: usize>(
    scratch: &mut Scratch,
) -> &mut [[[f32; L]; B]; A] {
    &mut scratch.vectors().as_chunks_mut().0.as_chunks_mut().0[0]
}

impl Kernel for &mut Synthesis {
    /// The samples replace the first layer's spectra.
    #[inline(always)]
    fn run<S: Simd, const L: usize>(self, simd: S) {
        let has_second = self.second_lanes != 0;
        if has_second {
            let unused = (0..L).filter(|lane| self.second_lanes & (2 << lane) == 0);
            unused.for_each(|lane| self.layers[1].spectra[lane].fill(0.0));
        }
        for layer in &mut self.layers[..1 + usize::from(has_second)] {
            let rows: [&[f32]; L] = std::array::from_fn(|lane| &layer.spectra[lane][..]);
            let squares = layer.vectors.vectors::<L>()[..LINES].as_chunks_mut::<L>().0;
            for (index, square) in squares.iter_mut().enumerate() {
                let lines = load_transposed(simd, &rows, index * L);
                for line in 0..L {
                    lines[line].store_slice(&mut square[line]);
                }
            }
            let subbands = table(&mut layer.vectors);
            hybrid::transform::<S, L>(simd, &layer.shapes, subbands, &mut layer.overlap);
        }
        let [first, second] = &mut self.layers;
        if has_second {
            let others = &second.vectors.vectors::<L>()[..LINES];
            for (sum, other) in first.vectors.vectors::<L>().iter_mut().zip(others) {
                (load(simd, sum) + load(simd, other)).store_slice(sum);
            }
        }
        let (subbands, samples) = (table(&mut first.vectors), table(&mut second.vectors));
        polyphase::synthesise::<S, L>(simd, subbands, &mut self.history, samples);
        let out = &mut first.spectra[..L];
        for (index, square) in samples.as_flattened().as_chunks::<L>().0.iter().enumerate() {
            let mut values = [S::f32s::splat(simd, 0.0); L];
            for at in 0..L {
                values[at] = load(simd, &square[at]);
            }
            store_transposed::<S, L>(values, L, &mut out.as_flattened_mut()[index * L..], LINES);
        }
    }
}
