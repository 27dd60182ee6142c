//! The kernel of [`crate::layers::span_attention`].

use tch::{Kind, Tensor};

use super::{bits, blocks, kernel, optional, shaped};
use crate::backend::Backend;
use crate::backend::cuda::Argument::{Null, Number, Tensor as Data};
use crate::backend::cuda::Kernel;
use crate::layers::span_attention::{Heads, Spans};

/// Heads are a multiple of this wide.
pub(crate) const HEAD_STEP: i64 = 32;
const MAX_HEAD: i64 = 128;
const QUERIES: i64 = 64;
/// The numbers in a span's row of the table.
pub(crate) const FIELDS: i64 = 5;

pub(crate) fn fits(heads: Heads) -> bool {
    heads.pitch % HEAD_STEP == 0 && heads.pitch <= MAX_HEAD
}

pub(super) fn span_kernel(kind: Kind, heads: Heads, reach: i64) -> Option<Kernel> {
    let mut kernel = kernel(kind, "span_attention", &[include_str!("span_attention.cu")], 128);
    kernel.constants.extend([
        ("HEADS", heads.count),
        ("PITCH", heads.pitch),
        ("SCALE_BITS", bits(heads.scale)),
        ("REACH", reach),
    ]);
    fits(heads).then_some(kernel)
}

/// With a `layer`, the keys are in the spans' memories. Otherwise they follow the queries.
pub(crate) fn attend(
    backend: Backend,
    spans: &Spans,
    projected: &Tensor,
    layer: Option<i64>,
    distances: Option<&Tensor>,
) -> Option<Tensor> {
    let (gpu, kind, heads) = (backend.fused()?, backend.kind, spans.heads);
    let (reach, width) = (distances.map_or(0, |it| it.size()[1] / 2), heads.width());
    let (kernel, out) = (span_kernel(kind, heads, reach)?, backend.empty(&[spans.rows(), width]));
    assert!(reach == 0 || layer.is_none() && spans.longest() <= reach + 1);
    assert!(layer.map_or(spans.layers == 0, |layer| layer < spans.layers));
    let (keys, query_pitch, key_pitch, key_offset) = match layer {
        Some(layer) => (Null, width, spans.layers * 2 * width, layer * 2 * width),
        None => (Data(projected), 3 * width, 3 * width, width),
    };
    let arguments = [
        shaped(projected, kind, &[spans.rows(), query_pitch]),
        keys,
        shaped(&spans.table, Kind::Int64, &[spans.len(), FIELDS]),
        optional(distances, Kind::Float, &[heads.count, 2 * reach + 1]),
        Data(&out),
        Number(query_pitch),
        Number(key_pitch),
        Number(key_offset),
    ];
    kernel.launch(gpu, [heads.count, blocks(spans.longest(), QUERIES), spans.len()], &arguments);
    Some(out)
}
