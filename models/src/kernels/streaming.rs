//! The kernels of [`crate::layers::streaming`].

use tch::{Kind, Tensor};

use super::{bits, blocks, kernel, optional, shaped};
use crate::backend::Backend;
use crate::backend::cuda::Argument::{self, Number, Tensor as Data};
use crate::backend::cuda::Kernel;
use crate::layers::streaming::{MIXED_PAST, Past, Pieces};

const THREADS: i64 = 256;

/// A mixer has a norm: its channels without their padding, and its epsilon.
pub(super) fn streaming_kernel(kind: Kind, width: i64, norm: Option<(i64, f64)>) -> Option<Kernel> {
    let name = norm.map_or("gather_windows", |_| "mix_steps");
    let mut kernel = kernel(kind, name, &[include_str!("streaming.cu")], THREADS);
    let (channels, epsilon) = norm.unwrap_or_default();
    kernel.constants.extend([
        ("WIDTH", width),
        ("CHANNELS", channels),
        ("EPSILON_BITS", bits(epsilon)),
        ("TILE", tile(width)),
    ]);
    kernel.shared_bytes = norm.map_or(0, |_| 2 * (MIXED_PAST + tile(width)) * width) as i32;
    (width % 8 == 0 && (norm.is_none() || 8 * THREADS % width == 0)).then_some(kernel)
}

fn tile(width: i64) -> i64 {
    (4 * 8 * THREADS / width).max(8)
}

/// The total, the addend, the past and the phases.
fn signal<'a>(
    kind: Kind,
    pieces: &Pieces<'a>,
    past: Option<&'a Past>,
    kept: i64,
) -> [Argument<'a>; 4] {
    let (shape, count) = ([pieces.count * pieces.steps(), pieces.width()], pieces.count);
    [
        shaped(pieces.total, kind, &shape),
        optional(pieces.addend, kind, &shape),
        optional(past.map(|it| &it.steps), kind, &[count, 2, kept, shape[1]]),
        optional(past.map(|it| &it.phases), Kind::Int64, &[count]),
    ]
}

pub(crate) fn gather_windows(
    backend: Backend,
    pieces: &Pieces<'_>,
    past: Option<&Past>,
    [taps, stride]: [i64; 2],
) -> Option<Tensor> {
    let (gpu, kind, width) = (backend.fused()?, backend.kind, pieces.width());
    let (kernel, outputs) = (streaming_kernel(kind, width, None)?, blocks(pieces.steps(), stride));
    let out = backend.empty(&[pieces.count * outputs, taps * width]);
    let numbers = [pieces.steps(), outputs, taps, stride].map(Number);
    let arguments: Vec<_> = signal(kind, pieces, past, taps - stride)
        .into_iter()
        .chain([Data(&out)])
        .chain(numbers)
        .collect();
    kernel.launch(
        gpu,
        [blocks((outputs + 1) * taps * width / 8, THREADS), pieces.count, 1],
        &arguments,
    );
    Some(out)
}

pub(crate) fn mix_steps(
    backend: Backend,
    pieces: &Pieces<'_>,
    past: Option<&Past>,
    parameters: &Tensor,
    norm: (i64, f64),
) -> Option<[Tensor; 2]> {
    let (gpu, kind, width, steps) =
        (backend.fused()?, backend.kind, pieces.width(), pieces.steps());
    let kernel = streaming_kernel(kind, width, Some(norm))?;
    let [sum, out] = [(); 2].map(|()| pieces.total.empty_like());
    let rest = [
        shaped(parameters, Kind::Float, &[MIXED_PAST + 4, width]),
        Data(&sum),
        Data(&out),
        Number(steps),
    ];
    let arguments: Vec<_> =
        signal(kind, pieces, past, MIXED_PAST).into_iter().chain(rest).collect();
    kernel.launch(gpu, [blocks(steps, tile(width)), pieces.count, 1], &arguments);
    Some([sum, out])
}
