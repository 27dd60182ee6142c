//! What the transformer's blocks are told of the prompt, the time and each token's place.

use tch::{Device, Kind, Tensor};

use super::config::DitConfig;
use super::prompt::MAX_TOKENS;
use crate::backend::{Backend, Frozen};
use crate::layers::span_attention::Memory;
use crate::layers::{Linear, rms, rotary};
use crate::probe;
use crate::weights::Weights;

const BASE: f64 = 10_000.0;
/// A shift, a scale and a gate, for the attention and then for the feed-forward layer.
const BLOCK_ROWS: i64 = 6;

/// Turns encoded prompts into every block's keys and values, which no step changes.
pub(super) struct TextSide {
    backend: Backend,
    embedder: [Linear; 2],
    entries: Linear,
    /// Layers × width.
    key_gains: Frozen,
    epsilon: f64,
}

impl TextSide {
    pub(super) fn new(weights: &Weights<'_>, config: &DitConfig) -> Self {
        let (embedder, width) = (weights.under("condition_embedder.text_embedder"), config.width());
        let attentions =
            || (0..config.num_layers).map(|index| weights.under(format!("blocks.{index}.attn2")));
        let parts: Vec<_> =
            attentions().flat_map(|it| [it.under("to_k"), it.under("to_v")]).collect();
        let gains: Vec<_> =
            attentions().map(|it| it.exact().get("norm_k.weight", &[width])).collect();
        Self {
            backend: weights.backend,
            embedder: [("linear_1", config.text_dim), ("linear_2", width)]
                .map(|(name, inputs)| Linear::biased(&embedder.under(name), inputs, width)),
            entries: Linear::joined(&parts, width, width),
            key_gains: weights.derive(|| Tensor::stack(&gains, 0)).into(),
            epsilon: config.eps,
        }
    }

    /// The model attends to a prompt's padding too. Those rows are all alike, so one stands for all.
    pub(super) fn remember(&self, encoded: &Tensor, lengths: &[i64]) -> Vec<Memory> {
        let (zeros, mut start) = (encoded.size()[0], 0);
        let rows_of = |&len: &i64| {
            start += len;
            (start - len..start).chain((len < MAX_TOKENS).then_some(zeros))
        };
        let rows = self.backend.upload_slice(&lengths.iter().flat_map(rows_of).collect::<Vec<_>>());
        let text =
            encoded.to_kind(self.backend.kind).constant_pad_nd([0, 0, 0, 1]).index_select(0, &rows);
        let text = self.embedder[1].forward(&self.embedder[0].forward_with_tanh_gelu(&text));
        let (layers, width) = self.key_gains.size2().expect("they were stacked");
        let entries = self.entries.forward(&text).view([-1, layers, 2, width]);
        let mut keys = entries.select(2, 0);
        keys.copy_(&(rms(&keys, width, self.epsilon) * &*self.key_gains));
        let counts: Vec<i64> = lengths.iter().map(|len| MAX_TOKENS.min(len + 1)).collect();
        let memory =
            |(entries, len)| Memory { entries, last_copies: i64::max(MAX_TOKENS - len, 1) };
        entries.split_with_sizes(counts, 0).into_iter().zip(lengths).map(memory).collect()
    }
}

/// Turns timesteps into shifts, scales and gates, all in f32.
pub(super) struct TimeSide {
    rates: Frozen,
    embedder: [Linear; 2],
    projection: Linear,
    /// With 1 added to each scale.
    block_tables: Frozen,
    head_table: Frozen,
}

impl TimeSide {
    pub(super) fn new(weights: &Weights<'_>, config: &DitConfig) -> Self {
        let (weights, width, half) = (weights.exact(), config.width(), config.freq_dim / 2);
        let embedder = weights.under("condition_embedder");
        let table = |weights: &Weights<'_>, rows: i64| {
            let table = weights.get("scale_shift_table", &[1, rows, width]);
            _ = weights.derive(|| table.slice(1, 1, None, 3).g_add_scalar_(1));
            table
        };
        let blocks: Vec<_> = (0..config.num_layers)
            .map(|index| table(&weights.under(format!("blocks.{index}")), BLOCK_ROWS))
            .collect();
        let rates = (Tensor::arange(half, (Kind::Float, Device::Cpu)) * -BASE.ln() / half).exp();
        Self {
            rates: weights.backend.upload(&rates).into(),
            embedder: [("linear_1", config.freq_dim), ("linear_2", width)].map(|(name, inputs)| {
                Linear::biased(&embedder.under("time_embedder").under(name), inputs, width)
            }),
            projection: Linear::biased(&embedder.under("time_proj"), width, BLOCK_ROWS * width),
            block_tables: weights.derive(|| Tensor::cat(&blocks, 0)).into(),
            head_table: table(&weights, 2).into(),
        }
    }

    /// Times × layers × six rows for the blocks, and times × shift and scale for the head.
    pub(super) fn modulation(&self, times: &Tensor) -> [Tensor; 2] {
        let angles = times.outer(&self.rates);
        let hidden = self.embedder[0].forward(&Tensor::cat(&[angles.cos(), angles.sin()], 1));
        let embedded = self.embedder[1].forward(&hidden.silu());
        let shared = self.projection.forward(&embedded.silu()).unflatten(1, [BLOCK_ROWS, -1]);
        let shared = probe::noted("modulation", shared);
        [shared.unsqueeze(1) + &*self.block_tables, embedded.unsqueeze(1) + &*self.head_table]
    }
}

/// Tokens × pairs × cosine and sine. A head's pairs turn with the frame, the row and the column.
pub(super) fn turns(backend: Backend, head_width: i64, patches: [i64; 3]) -> Tensor {
    let side = head_width / 6 * 2;
    let section = |(axis, width): (usize, i64)| {
        let mut shape = [1, 1, 1, width / 2, 2];
        shape[axis] = patches[axis];
        let turns = backend.upload(&rotary::turns(BASE, [width, width], patches[axis]).view(shape));
        turns.expand([patches[0], patches[1], patches[2], -1, -1], false)
    };
    let sections =
        [head_width - 2 * side, side, side].into_iter().enumerate().filter(|&(_, width)| width > 0);
    Tensor::cat(&sections.map(section).collect::<Vec<_>>(), 3).flatten(0, 2)
}
