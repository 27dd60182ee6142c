//! The kernels of [`crate::layers::joint_attention`].

use tch::{Kind, Tensor};

use super::{bits, blocks, kernel, shaped};
use crate::backend::Backend;
use crate::backend::cuda::Argument::{Null, Number, Tensor as Data};
use crate::backend::cuda::Kernel;
use crate::layers::joint_attention::{Heads, Keys};

/// Narrower heads are padded to this.
pub(crate) const HEAD_WIDTH: i64 = 64;
const QUERIES: i64 = 64;
const THREADS: i64 = 128;
/// Three stages of 64 keys and values, and the queries.
const SHARED_LINES: i64 = 3 * 2 * 64 + QUERIES;

/// What prepares the keys, and the attention.
pub(super) fn joint_kernels(kind: Kind, heads: Heads) -> Option<[Kernel; 2]> {
    let source = include_str!("joint_attention.cu");
    let mut kernels =
        ["prepare_keys", "joint_attention"].map(|name| kernel(kind, name, &[source], THREADS));
    let constants = [
        ("HEADS", heads.count),
        ("HEAD_WIDTH", heads.width),
        ("ROTATED", heads.rotated),
        ("EPSILON_BITS", bits(heads.epsilon)),
    ];
    kernels.iter_mut().for_each(|kernel| kernel.constants.extend(constants));
    kernels[1].shared_bytes = (SHARED_LINES * HEAD_WIDTH * 2) as i32;
    (heads.pitch == HEAD_WIDTH).then_some(kernels)
}

/// It writes to the keys in `projected`.
pub(crate) fn attend(
    backend: Backend,
    heads: Heads,
    projected: &Tensor,
    [gains, turns]: [&Tensor; 2],
    keys: Keys<'_>,
) -> Option<Tensor> {
    let (gpu, kind, width) = (backend.fused()?, backend.kind, heads.count * HEAD_WIDTH);
    let ([prepare, attend], sequences) = (joint_kernels(kind, heads)?, keys.spans.size()[0]);
    let length = projected.size()[0] / sequences;
    let (rows, turns) = (sequences * length, turns.narrow(0, 0, length));
    let inputs = || {
        [
            shaped(projected, kind, &[rows, 4 * width]),
            shaped(gains, Kind::Float, &[2, heads.count, HEAD_WIDTH]),
            shaped(&turns, Kind::Float, &[length, HEAD_WIDTH / 2, 2]),
        ]
        .into_iter()
    };
    let arguments: Vec<_> = inputs().chain([length, rows].map(Number)).collect();
    prepare.launch(gpu, [blocks(rows * width / 8, THREADS), 1, 1], &arguments);

    let (context, layer, layers) = keys.context.map_or((Null, 0, 0), |(context, layer)| {
        let [rows, layers, ..] = context.size()[..] else { panic!("a context has layers") };
        assert!(layer < layers);
        (shaped(context, kind, &[rows, layers, 2, width]), layer, layers)
    });
    let out = backend.empty(&[rows, width]);
    let arguments: Vec<_> = inputs()
        .chain([context, shaped(keys.spans, Kind::Int, &[sequences, 3]), Data(&out)])
        .chain([length, layer * 2 * width, layers * 2 * width].map(Number))
        .collect();
    attend.launch(gpu, [blocks(length, QUERIES), heads.count, sequences], &arguments);
    Some(out)
}
