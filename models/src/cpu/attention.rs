//! Attention on the CPU. The twins of these are in [`crate::layers::attention`].

use fearless_simd::Level;
use fearless_simd::prelude::*;
use rayon::prelude::*;
use tch::Tensor;

use super::math::exp;
use super::tile::{PANEL, Panels, ROWS, dots, filled, floats, product, rows_from};
use super::{COLUMNS, Task, run};

/// Weights this far below the highest are lost in rounding. Lower ones would be subnormal, and slow.
const LOWEST_SCORE: f32 = -40.0;
/// This much of the memory is still in cache when it is mixed, after it was scored.
const STRETCH: usize = 3 * PANEL;

/// `projected` has `length` rows of query, key and value for each sequence.
pub(crate) fn full(level: Level, projected: &Tensor, length: i64, heads: i64) -> Tensor {
    let (rows, width) = (projected.size()[0], projected.size()[1] / 3);
    let parts = projected.view([-1, length, 3, heads, width / heads]);
    let keys = parts.select(2, 1).permute([0, 2, 1, 3]).contiguous();
    let values = parts.select(2, 2).permute([0, 2, 3, 1]).contiguous();
    let (projected, keys, values) = (floats(projected), floats(&keys), floats(&values));
    filled(&[rows, width], |out| {
        let (width, heads, each) = (width as usize, heads as usize, (length * width) as usize);
        let sequences = out
            .chunks_mut(each)
            .zip(projected.chunks(3 * each))
            .zip(keys.chunks(each).zip(values.chunks(each)));
        for ((out, projected), (keys, values)) in sequences {
            let blocks =
                out.par_chunks_mut(COLUMNS * width).zip(projected.par_chunks(3 * COLUMNS * width));
            blocks.for_each(|(out, projected)| {
                run(level, Queries { projected, keys, values, out, width, heads })
            });
        }
    })
}

/// Some of a sequence's queries. Each has a lane, so the softmax never looks across a vector.
struct Queries<'a> {
    projected: &'a [f32],
    /// Heads × length × head width.
    keys: &'a [f32],
    /// Heads × head width × length.
    values: &'a [f32],
    out: &'a mut [f32],
    width: usize,
    heads: usize,
}

impl Task for Queries<'_> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let Self { projected, keys, values, out, width, heads } = self;
        let (lanes, head_width, length) = (S::f32s::LEN, width / heads, keys.len() / width);
        let (columns, scale) = (V * lanes, (head_width as f32).sqrt().recip());
        let (mut queries, mut scores) =
            (vec![0.0; head_width * columns], vec![0.0; (length + ROWS) * columns]);
        let by_head = keys.chunks(length * head_width).zip(values.chunks(length * head_width));
        for (head, (keys, values)) in by_head.enumerate() {
            for (out, projected) in
                out.chunks_mut(columns * width).zip(projected.chunks(3 * columns * width))
            {
                for (column, row) in projected.chunks(3 * width).enumerate() {
                    for (k, value) in row[head * head_width..][..head_width].iter().enumerate() {
                        queries[k * columns + column] = value * scale;
                    }
                }
                let mut peaks = [S::f32s::splat(simd, f32::MIN); V];
                let right = Panels { values: &queries, line_step: columns, panel_step: PANEL };
                for first in (0..length).step_by(ROWS) {
                    let tile = product::<S, V>(simd, rows_from(keys, head_width, first), right);
                    let scores = &mut scores[first * columns..][..ROWS * columns];
                    for row in 0..ROWS {
                        for vector in 0..V {
                            peaks[vector] = peaks[vector].max(tile[row][vector]);
                            tile[row][vector].store_slice(
                                &mut scores[row * columns + vector * lanes..][..lanes],
                            );
                        }
                    }
                }

                let mut totals = [S::f32s::splat(simd, 0.0); V];
                for line in scores.chunks_exact_mut(columns).take(length) {
                    for vector in 0..V {
                        let place = &mut line[vector * lanes..][..lanes];
                        let weight = exp(
                            simd,
                            (S::f32s::from_slice(simd, place) - peaks[vector]).max(LOWEST_SCORE),
                        );
                        totals[vector] += weight;
                        weight.store_slice(place);
                    }
                }

                let right = Panels { values: &scores, line_step: columns, panel_step: PANEL };
                for first in (0..head_width).step_by(ROWS) {
                    let tile = product::<S, V>(simd, rows_from(values, length, first), right);
                    for (k, sums) in (first..head_width).zip(tile) {
                        let mut line = [0.0; COLUMNS];
                        for vector in 0..V {
                            (sums[vector] / totals[vector])
                                .store_slice(&mut line[vector * lanes..][..lanes]);
                        }
                        out.chunks_mut(width)
                            .zip(line)
                            .for_each(|(row, value)| row[head * head_width + k] = value);
                    }
                }
            }
        }
    }
}

/// `queries` and the result are heads × rows × width. Rows that are not live give zeros.
pub(crate) fn over_memory(
    level: Level,
    queries: &Tensor,
    memory: &Tensor,
    is_live: &Tensor,
) -> Tensor {
    let (queries, is_live) = (queries.transpose(0, 1).contiguous(), Vec::<bool>::try_from(is_live));
    let (shape, is_live) = (queries.size(), is_live.expect("they are booleans"));
    let (queries, memory, width) = (floats(&queries), floats(memory), shape[2] as usize);
    let (each, remembered) = (queries.len() / is_live.len(), memory.len() / is_live.len());
    assert!(width % COLUMNS == 0);
    let out = filled(&shape, |out| {
        out.fill(0.0);
        let rows = out
            .par_chunks_mut(each)
            .zip(queries.par_chunks(each))
            .zip(memory.par_chunks(remembered));
        rows.zip(is_live).filter(|(_, is_live)| *is_live).for_each(
            |(((out, queries), memory), _)| {
                run(level, Recall { queries, memory, out, width });
            },
        );
    });
    out.transpose(0, 1)
}

/// All the heads of one row.
struct Recall<'a> {
    queries: &'a [f32],
    memory: &'a [f32],
    out: &'a mut [f32],
    width: usize,
}

impl Task for Recall<'_> {
    #[inline(always)]
    fn run<S: Simd, const V: usize>(self, simd: S) {
        let (Self { queries, memory, out, width }, lanes) = (self, S::f32s::LEN);
        // For each head, the highest score so far, and the total weight relative to it.
        let mut states = vec![(f32::MIN, 0.0); queries.len() / width];
        for stretch in memory.chunks(STRETCH * width) {
            let len = stretch.len() / width;
            for (group, (out, states)) in
                out.chunks_mut(ROWS * width).zip(states.chunks_mut(ROWS)).enumerate()
            {
                let (heads, mut weights) =
                    (rows_from(queries, width, group * ROWS), [[f32::MIN; STRETCH]; ROWS]);
                for first in (0..len).step_by(2) {
                    let second = (first + 1).min(len - 1);
                    let scores = dots(
                        simd,
                        heads,
                        [&stretch[first * width..][..width], &stretch[second * width..][..width]],
                    );
                    for row in 0..ROWS {
                        [weights[row][first], weights[row][second]] = scores[row];
                    }
                }
                let mut kept = [0.0; ROWS];
                for (row, (peak, total)) in states.iter_mut().enumerate() {
                    let higher = weights[row].iter().copied().fold(*peak, f32::max);
                    for place in weights[row].chunks_exact_mut(lanes) {
                        exp(simd, (S::f32s::from_slice(simd, place) - higher).max(LOWEST_SCORE))
                            .store_slice(place);
                    }
                    kept[row] = (*peak - higher).max(LOWEST_SCORE).exp();
                    (*peak, *total) =
                        (higher, *total * kept[row] + weights[row][..len].iter().sum::<f32>());
                }
                for column in (0..width).step_by(V * lanes) {
                    let right =
                        Panels { values: &stretch[column..], line_step: width, panel_step: PANEL };
                    let tile = product::<S, V>(
                        simd,
                        std::array::from_fn(|row| &weights[row][..len]),
                        right,
                    );
                    for (row, out) in out.chunks_mut(width).enumerate() {
                        for vector in 0..V {
                            let place = &mut out[column + vector * lanes..][..lanes];
                            S::f32s::from_slice(simd, place)
                                .mul_add(kept[row], tile[row][vector])
                                .store_slice(place);
                        }
                    }
                }
            }
        }
        for (out, (_, total)) in out.chunks_mut(width).zip(states) {
            out.iter_mut().for_each(|value| *value /= total);
        }
    }
}
