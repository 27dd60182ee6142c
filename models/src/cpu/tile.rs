//! The innermost loops: a few rows of a product, held in registers. Also tensors as slices.

#![expect(unsafe_code, reason = "bounds are checked once for a tile, and not at each step of it")]

use fearless_simd::prelude::*;
use tch::{Device, Kind, Tensor};

pub(super) const ROWS: usize = 6;
/// The columns of a matrix that lie side by side: one cache line.
pub(super) const PANEL: usize = 16;

fn address(tensor: &Tensor) -> *mut f32 {
    assert!(
        tensor.is_contiguous() && tensor.kind() == Kind::Float && tensor.device() == Device::Cpu
    );
    assert!(tensor.numel() > 0);
    tensor.data_ptr().cast()
}

pub(crate) fn floats(tensor: &Tensor) -> &[f32] {
    // SAFETY: it holds that many floats, and only this thread could have it written meanwhile.
    unsafe { std::slice::from_raw_parts(address(tensor), tensor.numel()) }
}

/// A new tensor, all of which `fill` must write.
pub(crate) fn filled(shape: &[i64], fill: impl FnOnce(&mut [f32])) -> Tensor {
    let tensor = Tensor::empty(shape, (Kind::Float, Device::Cpu));
    // SAFETY: nothing else refers to its memory yet.
    fill(unsafe { std::slice::from_raw_parts_mut(address(&tensor), tensor.numel()) });
    tensor
}

/// The right side of a product. Line `k` of panel `p` starts at `k * line_step + p * panel_step`.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    pub(super) values: &'a [f32],
    pub(super) line_step: usize,
    pub(super) panel_step: usize,
}

/// [`ROWS`] rows from `first`. Past the matrix's end, its last row is repeated.
#[inline(always)]
pub(super) fn rows_from(matrix: &[f32], width: usize, first: usize) -> [&[f32]; ROWS] {
    let last = matrix.len() / width - 1;
    let mut rows = [matrix; ROWS];
    for (row, values) in (first..).zip(&mut rows) {
        *values = &matrix[row.min(last) * width..][..width];
    }
    rows
}

/// The rows times the first `V` vectors of columns.
#[inline(always)]
pub(super) fn product<S: Simd, const V: usize>(
    simd: S,
    rows: [&[f32]; ROWS],
    right: Panels<'_>,
) -> [[S::f32s; V]; ROWS] {
    let (lanes, depth) = (S::f32s::LEN, rows[0].len());
    let start = |vector: usize| vector * lanes / PANEL * right.panel_step + vector * lanes % PANEL;
    assert!(depth > 0 && rows.iter().all(|row| row.len() == depth));
    assert!(
        (0..V)
            .all(|vector| (depth - 1) * right.line_step + start(vector) + lanes
                <= right.values.len())
    );
    let zero = S::f32s::splat(simd, 0.0);
    let mut sums = [[zero; V]; ROWS];
    for k in 0..depth {
        let mut line = [zero; V];
        for (vector, values) in line.iter_mut().enumerate() {
            let at = k * right.line_step + start(vector);
            // SAFETY: the furthest such range was checked above.
            *values =
                S::f32s::from_slice(simd, unsafe { right.values.get_unchecked(at..at + lanes) });
        }
        for row in 0..ROWS {
            // SAFETY: every row has `depth` values.
            let factor = S::f32s::splat(simd, unsafe { *rows[row].get_unchecked(k) });
            for vector in 0..V {
                sums[row][vector] = line[vector].mul_add(factor, sums[row][vector]);
            }
        }
    }
    sums
}

/// The dot product of each row with each of two others. Their length is whole panels.
#[inline(always)]
pub(super) fn dots<S: Simd>(
    simd: S,
    rows: [&[f32]; ROWS],
    others: [&[f32]; 2],
) -> [[f32; 2]; ROWS] {
    let (lanes, len) = (S::f32s::LEN, others[0].len());
    assert!(len % PANEL == 0 && rows.iter().chain(&others).all(|row| row.len() == len));
    let mut sums = [[S::f32s::splat(simd, 0.0); 2]; ROWS];
    for vector in 0..len / lanes {
        let range = vector * lanes..(vector + 1) * lanes;
        // SAFETY: all have `len` values.
        let [first, second] = unsafe {
            [others[0].get_unchecked(range.clone()), others[1].get_unchecked(range.clone())]
        };
        let (first, second) = (S::f32s::from_slice(simd, first), S::f32s::from_slice(simd, second));
        for row in 0..ROWS {
            // SAFETY: as above.
            let values =
                S::f32s::from_slice(simd, unsafe { rows[row].get_unchecked(range.clone()) });
            sums[row] = [values.mul_add(first, sums[row][0]), values.mul_add(second, sums[row][1])];
        }
    }
    let mut totals = [[0.0; 2]; ROWS];
    for row in 0..ROWS {
        totals[row] = [sums[row][0].reduce_sum(), sums[row][1].reduce_sum()];
    }
    totals
}
