//! The kernels that run between two products.

use tch::{Kind, Tensor};

use super::{bits, blocks, by_row, kernel, optional, shaped};
use crate::backend::Backend;
use crate::backend::cuda::Argument::{Number, Tensor as Data};
use crate::backend::cuda::Kernel;

const THREADS: i64 = 256;
/// A norm's block takes this many whole rows.
const NORM_ROWS: i64 = 2;
const MAX_NORM_WIDTH: i64 = 4096;

pub(super) fn pointwise_kernel(
    kind: Kind,
    name: &'static str,
    width: i64,
    (epsilon, by_row): (f64, bool),
) -> Option<Kernel> {
    let mut kernel = kernel(kind, name, &[include_str!("pointwise.cu")], THREADS);
    kernel.constants.extend([
        ("WIDTH", width),
        ("EPSILON_BITS", bits(epsilon)),
        ("BY_ROW", by_row.into()),
    ]);
    (width % 8 == 0).then_some(kernel)
}

/// What follows an RMS norm.
#[derive(Clone, Copy)]
pub(crate) struct Affine<'a> {
    /// For each column, in f32.
    pub(crate) scale: &'a Tensor,
    pub(crate) shift: Option<&'a Tensor>,
    /// A shift, and a scale that is added to 1, for each row. Any gate must then have rows too.
    pub(crate) modulation: Option<[&'a Tensor; 2]>,
}

/// Adds `gate × addend` to `total` in place, and returns its norm.
pub(crate) fn add_rms_norm(
    backend: Backend,
    total: &Tensor,
    [addend, gate]: [Option<&Tensor>; 2],
    Affine { scale, shift, modulation }: Affine<'_>,
    epsilon: f64,
) -> Option<Tensor> {
    let (gpu, kind, (rows, width)) = (backend.fused()?, backend.kind, total.size2().ok()?);
    let kernel = pointwise_kernel(kind, "add_rms_norm", width, (epsilon, modulation.is_some()))
        .filter(|_| width <= MAX_NORM_WIDTH)?;
    let (out, pitch) = (total.empty_like(), modulation.map_or(0, |[shift, _]| shift.stride()[0]));
    let [gate, shift, more_scale] = match modulation {
        Some([shift, scale]) => {
            [gate, Some(shift), Some(scale)].map(|it| by_row(it, kind, [rows, width], pitch))
        }
        None => [gate, shift, None].map(|it| optional(it, Kind::Float, &[width])),
    };
    let arguments = [
        shaped(total, kind, &[rows, width]),
        optional(addend, kind, &[rows, width]),
        gate,
        shaped(scale, Kind::Float, &[width]),
        shift,
        more_scale,
        Data(&out),
        Number(rows),
        Number(pitch),
    ];
    Kernel { threads: 32 * blocks(width, 256) as u32, ..kernel }.launch(
        gpu,
        [blocks(rows, NORM_ROWS), 1, 1],
        &arguments,
    );
    Some(out)
}

/// The SiLU, or the tanh form of GELU, of each row's first half, times its second.
pub(crate) fn swiglu(backend: Backend, both: &Tensor, is_gelu: bool) -> Option<Tensor> {
    let (gpu, kind, (rows, twice)) = (backend.fused()?, backend.kind, both.size2().ok()?);
    let (kernel, width) =
        (pointwise_kernel(kind, "swiglu", twice / 2, Default::default())?, twice / 2);
    let out = backend.empty(&[rows, width]);
    let arguments =
        [shaped(both, kind, &[rows, 2 * width]), Data(&out), Number(rows), Number(is_gelu.into())];
    kernel.launch(gpu, [blocks(rows * width / 8, THREADS), 1, 1], &arguments);
    Some(out)
}

/// The snake of `product + bias + skip`, and with `keeps` that sum too. It writes to `product`.
pub(crate) fn add_snake(
    backend: Backend,
    product: &Tensor,
    skip: Option<&Tensor>,
    [bias, alpha, inverse]: [&Tensor; 3],
    keeps: bool,
) -> Option<(Tensor, Option<Tensor>)> {
    let (gpu, kind, (rows, width)) = (backend.fused()?, backend.kind, product.size2().ok()?);
    let kernel = pointwise_kernel(kind, "add_snake", width, Default::default())?;
    let sum = keeps.then(|| product.shallow_clone());
    let out = if keeps { product.empty_like() } else { product.shallow_clone() };
    let arguments = [
        shaped(product, kind, &[rows, width]),
        shaped(bias, Kind::Float, &[width]),
        optional(skip, kind, &[rows, width]),
        shaped(alpha, Kind::Float, &[width]),
        shaped(inverse, Kind::Float, &[width]),
        optional(sum.as_ref(), kind, &[rows, width]),
        Data(&out),
        Number(rows),
    ];
    kernel.launch(gpu, [blocks(rows * width / 8, THREADS), 1, 1], &arguments);
    Some((out, sum))
}
