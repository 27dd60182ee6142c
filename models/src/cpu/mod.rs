//! f32 kernels for the CPU, on rayon's threads.
//!
//! libtorch repacks a layer's weights at every call, and its attention and its products with few
//! rows reach a half and a quarter of what a core can do. `docs/performance.md` has the figures.

pub(crate) mod attention;
mod math;
#[cfg(test)]
mod tests;
mod tile;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use rayon::prelude::*;
use tch::Tensor;

use self::tile::{PANEL, Panels, ROWS, product, rows_from};
pub(crate) use self::tile::{filled, floats};

/// The widest tile of any instruction set. Widths must be multiples of it.
pub(crate) const COLUMNS: usize = 64;
/// A task's inputs stay in its core's cache while the weights pass by.
const TASK_ROWS: usize = 8 * ROWS;
const TASK_COLUMNS: usize = 6 * COLUMNS;

/// Work that is written once for any instruction set, whose tiles are `V` vectors wide.
trait Task {
    fn run<S: Simd, const V: usize>(self, simd: S);
}

fn run(level: Level, task: impl Task) {
    #[inline(always)]
    fn with_width<S: Simd>(simd: S, task: impl Task) {
        // AVX2 has 16 registers, and AVX-512 and NEON have 32.
        if const { S::f32s::LEN == 8 } { task.run::<S, 2>(simd) } else { task.run::<S, 4>(simd) }
    }
    dispatch!(level, simd => with_width(simd, task));
}

/// Outputs × inputs, laid out for [`linear`].
pub(crate) fn pack(weight: &Tensor) -> Tensor {
    weight.unflatten(0, [-1, PANEL as i64]).transpose(1, 2).contiguous()
}

pub(crate) fn linear(
    level: Level,
    input: &Tensor,
    [packed, bias]: [&Tensor; 2],
    applies_gelu: bool,
) -> Tensor {
    let (shape, depth) = ([input.size()[0], bias.size()[0]], input.size()[1] as usize);
    let (input, packed, bias) = (floats(input), floats(packed), floats(bias));
    assert!(bias.len() % COLUMNS == 0 && packed.len() == bias.len() * depth);
    filled(&shape, |out| {
        let mut tasks = Vec::new();
        for (input, out) in
            input.chunks(TASK_ROWS * depth).zip(out.chunks_mut(TASK_ROWS * bias.len()))
        {
            let mut rows: Vec<_> =
                out.chunks_mut(bias.len()).map(|row| row.chunks_mut(TASK_COLUMNS)).collect();
            for (packed, bias) in packed.chunks(TASK_COLUMNS * depth).zip(bias.chunks(TASK_COLUMNS))
            {
                let out = rows.iter_mut().filter_map(Iterator::next).collect();
                tasks.push(Block { input, packed, bias, out, applies_gelu });
            }
        }
        tasks.into_par_iter().for_each(|task| run(level, task));
    })
}

/// Some rows and columns of a linear layer.
struct Block<'a> {
    input: &'a [f32],
    packed: &'a [f32],
    bias: &'a [f32],
    out: Vec<&'a mut [f32]>,
    applies_gelu: bool,
}

impl Task for Block<'_> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(mut self, simd: S) {
        let (lanes, depth) = (S::f32s::LEN, self.packed.len() / self.bias.len());
        for column in (0..self.bias.len()).step_by(V * lanes) {
            let weights = Panels {
                values: &self.packed[column * depth..],
                line_step: PANEL,
                panel_step: depth * PANEL,
            };
            for (tile, out) in self.out.chunks_mut(ROWS).enumerate() {
                let sums =
                    product::<S, V>(simd, rows_from(self.input, depth, tile * ROWS), weights);
                for (out, sums) in out.iter_mut().zip(sums) {
                    for (vector, sum) in sums.into_iter().enumerate() {
                        let at = column + vector * lanes;
                        let value = sum + S::f32s::from_slice(simd, &self.bias[at..at + lanes]);
                        let value = if self.applies_gelu { math::gelu(simd, value) } else { value };
                        value.store_slice(&mut out[at..at + lanes]);
                    }
                }
            }
        }
    }
}
