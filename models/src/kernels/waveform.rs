//! The kernel of wav2vec2's first convolution.

use tch::{Kind, Tensor};

use super::{kernel, shaped};
use crate::backend::Backend;
use crate::backend::cuda::Argument::{Number, Tensor as Data};
use crate::backend::cuda::Kernel;

/// A thread holds all the taps of its channels in registers.
const MAX_TAPS: i64 = 16;
const MAX_CHANNELS: i64 = 2048;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) taps: i64,
    pub(crate) stride: i64,
    /// So many steps in a row have one owner.
    pub(crate) steps: i64,
    pub(crate) channels: i64,
}

pub(super) fn waveform_kernel(kind: Kind, shape: Shape) -> Option<Kernel> {
    let Shape { taps, stride, steps, channels } = shape;
    let mut kernel =
        kernel(kind, "convolve_waveform", &[include_str!("waveform.cu")], channels / 8);
    kernel.constants.extend([
        ("TAPS", taps),
        ("STRIDE", stride),
        ("STEPS", steps),
        ("WIDTH", channels),
    ]);
    (taps <= MAX_TAPS && channels % 8 == 0 && channels <= MAX_CHANNELS).then_some(kernel)
}

/// Gives steps × channels. `kernels` is any number × taps and a bias × channels, in f32, and each
/// of the `owners` is an index into it.
pub(crate) fn convolve(
    backend: Backend,
    shape: Shape,
    [samples, owners, kernels]: [&Tensor; 3],
    applies_gelu: bool,
) -> Option<Tensor> {
    let gpu = backend.fused()?;
    let kernel = waveform_kernel(backend.kind, shape)?;
    let blocks = owners.size()[0];
    let steps = blocks * shape.steps;
    let out = backend.empty(&[steps, shape.channels]);
    let arguments = [
        shaped(samples, Kind::Float, &[(steps - 1) * shape.stride + shape.taps]),
        shaped(owners, Kind::Int64, &[blocks]),
        shaped(kernels, Kind::Float, &[kernels.size()[0], shape.taps + 1, shape.channels]),
        Data(&out),
        Number(applies_gelu.into()),
    ];
    kernel.launch(gpu, [blocks, 1, 1], &arguments);
    Some(out)
}
