//! Gated attention in which a sequence sees its own rows, and some rows of a context.
//!
//! Queries and keys have an RMS norm with gains for each head, and then rotary positions.

use tch::{Kind, Tensor};

use super::rms::rms;
use super::{Linear, pad_heads, padded, rotary};
use crate::backend::{Backend, Frozen};
use crate::kernels::joint_attention::{self as kernel, HEAD_WIDTH};
use crate::weights::Weights;

const ROTARY_BASE: f64 = 10_000.0;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Heads {
    pub(crate) count: i64,
    pub(crate) width: i64,
    /// The width with the zeros that make it fit our kernel.
    pub(crate) pitch: i64,
    /// This many, from the first, have positions.
    pub(crate) rotated: i64,
    pub(crate) epsilon: f64,
}

impl Heads {
    pub(crate) fn new(backend: Backend, total_width: i64, count: i64, epsilon: f64) -> Self {
        let width = total_width / count;
        let pitch = backend.fused().map_or(width, |_| width.max(HEAD_WIDTH));
        Self { count, width, pitch, rotated: count, epsilon }
    }

    /// Whether our kernel runs. Its twin waits for the device, and so can't be part of a graph.
    pub(crate) fn are_fused(self, backend: Backend) -> bool {
        backend.fused().is_some() && self.pitch == HEAD_WIDTH
    }

    /// A matrix whose rows are these heads' values, with their padding.
    pub(crate) fn pad(self, rows: &Tensor) -> Tensor {
        pad_heads(rows, self.width, self.pitch)
    }

    pub(crate) fn turns(self, backend: Backend, positions: i64) -> Tensor {
        rotary::turns(ROTARY_BASE, [self.width, self.pitch], positions).to(backend.device())
    }

    /// In f32. The last two axes of both are heads and their values.
    pub(crate) fn normed(self, values: &Tensor, gains: &Tensor) -> Tensor {
        rms(values, self.width, self.epsilon) * gains
    }
}

/// Which keys each sequence sees.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    /// What [`spans`] made.
    pub(crate) spans: &'a Tensor,
    /// Rows × layers × key and value × width, and the layer. Its keys have had their norm.
    pub(crate) context: Option<(&'a Tensor, i64)>,
}

/// For each sequence: how many of its own rows count (one at least), and its rows of the context.
pub(crate) fn spans(
    backend: Backend,
    each: impl Iterator<Item = (i64, std::ops::Range<i64>)>,
) -> Tensor {
    let numbers = each.flat_map(|(own, rows)| [own, rows.start, rows.end - rows.start]);
    backend.upload_slice(&numbers.map(|it| it as i32).collect::<Vec<_>>()).view([-1, 3])
}

pub(crate) struct JointAttention {
    heads: Heads,
    /// The query, key, value and gate as one product.
    project: Linear,
    /// The queries' and the keys'.
    gains: Frozen,
    out: Linear,
}

impl JointAttention {
    pub(crate) fn new(weights: &Weights<'_>, heads: Heads) -> Self {
        let Heads { count, width, pitch, .. } = heads;
        let square = |name| weights.under(name).get("weight", &[count * width; 2]);
        let (parts, out) = (["wq", "wk", "wv", "gate"].map(square), square("wo"));
        let gains =
            ["q_norm.weight", "k_norm.weight"].map(|it| weights.exact().get(it, &[count, width]));
        Self {
            heads,
            project: Linear::unbiased(weights, || Tensor::cat(&parts.map(|it| heads.pad(&it)), 0)),
            gains: weights.derive(|| padded(&Tensor::stack(&gains, 0), &[2, count, pitch])).into(),
            out: Linear::unbiased(weights, || heads.pad(&out.tr()).tr().contiguous()),
        }
    }

    pub(crate) fn key_gains(&self) -> Tensor {
        self.gains.get(1)
    }

    /// `input` has the same number of rows for each sequence.
    pub(crate) fn forward(&self, input: &Tensor, turns: &Tensor, keys: Keys<'_>) -> Tensor {
        let (projected, tables) = (self.project.forward(input), [&*self.gains, turns]);
        let mixed = kernel::attend(self.project.backend, self.heads, &projected, tables, keys);
        self.out.forward(&mixed.unwrap_or_else(|| plain(self.heads, &projected, tables, keys)))
    }
}

pub(crate) fn plain(
    heads: Heads,
    projected: &Tensor,
    [gains, turns]: [&Tensor; 2],
    Keys { spans, context }: Keys<'_>,
) -> Tensor {
    let (Heads { count, pitch, rotated, .. }, sequences) = (heads, spans.size()[0]);
    let parts = projected.view([sequences, -1, 4, count, pitch]);
    let (length, kind) = (parts.size()[1], projected.kind());
    let normed = heads.normed(&parts.narrow(2, 0, 2), gains);
    rotary::rotate(
        &normed.narrow(3, 0, rotated),
        &turns.narrow(0, 0, length).view([length, 1, 1, -1, 2]),
    );
    let [query, mut key] = [0, 1].map(|part| normed.select(2, part).to_kind(kind));
    let mut value = parts.select(2, 2);

    let up_to = |end| Tensor::arange(end, (Kind::Int, projected.device()));
    let [own, first, others] = [0, 1, 2].map(|column| spans.narrow(1, column, 1));
    let mut is_seen = up_to(length).lt_tensor(&own);
    if let Some((context, layer)) = context {
        let most = others.max().int64_value(&[]);
        let is_there = up_to(most).lt_tensor(&others);
        // What is masked must not be another sequence's, since even a masked NaN would spread.
        let rows = context
            .select(1, layer)
            .index_select(0, &((first + up_to(most)) * &is_there).flatten(0, 1));
        let rows = rows.view([sequences, most, 2, count, pitch]);
        let rows = rows.where_scalarother(&is_there.view([sequences, most, 1, 1, 1]), 0.0);
        key = Tensor::cat(&[key, rows.select(2, 0)], 1);
        value = Tensor::cat(&[value, rows.select(2, 1)], 1);
        is_seen = Tensor::cat(&[is_seen, is_there], 1);
    }
    let [query, key, value] = [query, key, value].map(|part| part.transpose(1, 2));
    let (mask, scale) = (is_seen.view([sequences, 1, 1, -1]), (heads.width as f64).powf(-0.5));
    let mixed = Tensor::scaled_dot_product_attention(
        &query,
        &key,
        &value,
        Some(mask),
        0.0,
        false,
        scale,
        false,
    );
    (mixed.transpose(1, 2) * parts.select(2, 3).sigmoid()).reshape([-1, count * pitch])
}
