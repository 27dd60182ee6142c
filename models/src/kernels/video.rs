//! The kernels that run between a video model's products.

use tch::{Kind, Tensor};

use super::{bits, blocks, by_row, kernel, optional, shaped};
use crate::backend::Backend;
use crate::backend::cuda::Argument::{self, Null, Number, Strided};
use crate::backend::cuda::{Gpu, Kernel};

const THREADS: i64 = 128;
const WARP: i64 = 32;
/// A lane holds at most so many values.
const LANE_VALUES: i64 = 160;
/// So few rows can't fill a GPU, and are done soonest with a block for each.
const FEW_ROWS: i64 = 1024;

pub(super) fn video_kernel(
    kind: Kind,
    name: &'static str,
    [width, lanes, head_width]: [i64; 3],
    epsilon: f64,
) -> Option<Kernel> {
    let mut kernel =
        kernel(kind, name, &[include_str!("video.cu")], if lanes > WARP { lanes } else { THREADS });
    kernel.constants.extend([
        ("IS_FLOAT", (kind == Kind::Float).into()),
        ("WIDTH", width),
        ("ROW_LANES", lanes),
        ("HEAD_WIDTH", head_width),
        ("EPSILON_BITS", bits(epsilon)),
    ]);
    (width % 8 == 0 && head_width % 8 == 0 && width <= lanes * LANE_VALUES).then_some(kernel)
}

fn lanes_for(rows: i64, width: i64) -> i64 {
    if rows <= FEW_ROWS { WARP * blocks(width, 8 * WARP).min(16) } else { WARP }
}

fn launch(kernel: Kernel, gpu: Gpu, threads: i64, arguments: &[Argument<'_>]) {
    let grid = [blocks(threads, kernel.threads.into()), 1, 1];
    kernel.launch(gpu, grid, arguments);
}

/// Adds `gate × addend` to `total` in place, and returns its layer norm, times `scale` and plus
/// `shift`. Those three are f32, with one row or with one for each `length` rows of the total.
pub(crate) fn add_modulated_norm(
    backend: Backend,
    total: &Tensor,
    [addend, gate]: [Option<&Tensor>; 2],
    [scale, shift]: [&Tensor; 2],
    (length, epsilon): (i64, f64),
) -> Option<Tensor> {
    let (gpu, kind, (rows, width)) = (backend.fused()?, backend.kind, total.size2().ok()?);
    let lanes = lanes_for(rows, width);
    let kernel = video_kernel(kind, "add_modulated_norm", [width, lanes, 8], epsilon)?;
    let layout = |values: &Tensor| (values.size()[0], values.stride()[0]);
    let ((gates, gate_pitch), (scales, pitch)) = (gate.map_or((1, 0), layout), layout(scale));
    assert!([gates, scales].iter().all(|&count| count == 1 || count * length == rows));
    let out = total.empty_like();
    let tensors = [
        shaped(total, kind, &[rows, width]),
        optional(addend, kind, &[rows, width]),
        by_row(gate, Kind::Float, [gates, width], gate_pitch),
        by_row(Some(scale), Kind::Float, [scales, width], pitch),
        by_row(Some(shift), Kind::Float, [scales, width], pitch),
        shaped(&out, kind, &[rows, width]),
    ];
    let step = |count, pitch| if count == 1 { 0 } else { pitch };
    let numbers = [rows, length, step(gates, gate_pitch), step(scales, pitch)].map(Number);
    let arguments: Vec<_> = tensors.into_iter().chain(numbers).collect();
    launch(kernel, gpu, rows * lanes, &arguments);
    Some(out)
}

/// In place. `gains` has a row for each stretch at the start of `projected`'s rows that is to be
/// normalised, and `turns` is positions × pairs of a head × cosine and sine.
pub(crate) fn norm_and_turn(
    backend: Backend,
    projected: &Tensor,
    gains: &Tensor,
    turns: Option<&Tensor>,
    epsilon: f64,
) -> Option<()> {
    let (gpu, kind, (rows, pitch)) = (backend.fused()?, backend.kind, projected.size2().ok()?);
    let (parts, width) = gains.size2().ok().filter(|(parts, width)| parts * width <= pitch)?;
    let (length, pairs, _) = turns.map_or(Ok((1, 4, 2)), Tensor::size3).ok()?;
    let lanes = lanes_for(rows, width);
    let kernel = video_kernel(kind, "norm_and_turn", [width, lanes, 2 * pairs], epsilon)?;
    let tensors = [
        shaped(projected, kind, &[rows, pitch]),
        shaped(gains, Kind::Float, &[parts, width]),
        optional(turns, Kind::Float, &[length, pairs, 2]),
    ];
    let numbers = [rows, parts, pitch, length].map(Number);
    let arguments: Vec<_> = tensors.into_iter().chain(numbers).collect();
    launch(kernel, gpu, rows * parts * lanes, &arguments);
    Some(())
}

/// With `keeps`, `product` becomes `product + bias + skip`. With gains and a place for it, that
/// gets the SiLU of the sum's norm, and may have gaps between its items. It runs in f32 too.
pub(crate) fn add_pixel_norm(
    backend: Backend,
    product: &Tensor,
    [bias, skip]: [Option<&Tensor>; 2],
    normed: Option<[&Tensor; 2]>,
    (keeps, smallest_norm): (bool, f64),
) -> Option<()> {
    let (gpu, kind, shape) =
        (backend.gpu.filter(|gpu| gpu.has_kernels)?, backend.kind, product.size());
    let (items, width) = (shape[0], shape[shape.len() - 1]);
    let rows = u32::try_from(product.numel() as i64 / width).ok().map(i64::from)?;
    let lanes = WARP.min(1 << (width / 8).trailing_zeros());
    let kernel = video_kernel(kind, "add_pixel_norm", [width, lanes, 8], smallest_norm)?;
    let (gains, out) = (normed.map(|[gains, _]| gains), normed.map(|[_, out]| out));
    assert!(out.is_none_or(|out| {
        out.size() == shape && out.kind() == kind && out.get(0).is_contiguous()
    }));
    let tensors = [
        shaped(product, kind, &shape),
        optional(bias, Kind::Float, &[width]),
        optional(skip, kind, &shape),
        optional(gains, Kind::Float, &[width]),
        optional(keeps.then_some(product), kind, &shape),
        out.map_or(Null, Strided),
    ];
    let numbers = [rows, rows / items, out.map_or(0, |out| out.stride()[0])].map(Number);
    let arguments: Vec<_> = tensors.into_iter().chain(numbers).collect();
    launch(kernel, gpu, rows * lanes, &arguments);
    Some(())
}
