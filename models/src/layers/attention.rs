//! Attention, over whole sequences and for one new token.

use tch::{Kind, Tensor};

use crate::backend::Backend;
use crate::generate::Sequences;
use crate::{cpu, kernels};

fn attend(query: &Tensor, key: &Tensor, value: &Tensor, mask: Option<Tensor>) -> Tensor {
    Tensor::scaled_dot_product_attention(query, key, value, mask, 0.0, false, None, false)
}

/// Every position sees all others. `projected` has `length` rows of query, key and value for each sequence.
pub(crate) fn full(backend: Backend, projected: &Tensor, length: i64, heads: i64) -> Tensor {
    match backend.simd() {
        Some(level) => cpu::attention::full(level, projected, length, heads),
        None => plain_full(projected, length, heads),
    }
}

pub(crate) fn plain_full(projected: &Tensor, length: i64, heads: i64) -> Tensor {
    let (rows, width) = (projected.size()[0], projected.size()[1] / 3);
    let parts = projected.view([-1, length, 3, heads, width / heads]).permute([2, 0, 3, 1, 4]);
    attend(&parts.get(0), &parts.get(1), &parts.get(2), None).transpose(1, 2).reshape([rows, width])
}

/// Every position of one sequence sees itself and those before it.
pub(crate) fn causal(projected: &Tensor, heads: i64) -> Tensor {
    let rows = projected.size()[0];
    let parts = projected.view([1, rows, 3, heads, -1]).permute([2, 0, 3, 1, 4]);
    let [query, key, value] = [0, 1, 2].map(|part| parts.get(part));
    // The other kernels would plan anew for each length.
    let scores = query.matmul(&key.transpose(2, 3)) / (query.size()[3] as f64).sqrt();
    let is_later = Tensor::ones([rows, rows], (Kind::Bool, projected.device())).triu(1);
    let weights = scores.masked_fill(&is_later, f64::NEG_INFINITY).softmax(-1, None);
    weights.matmul(&value).transpose(1, 2).reshape([rows, -1]).contiguous()
}

/// The keys and values of every slot's tokens so far, in memory that is allocated once.
pub(crate) struct Cache {
    backend: Backend,
    /// Slots × capacity × key and value.
    entries: Tensor,
    heads: i64,
}

impl Cache {
    pub(crate) fn new(backend: Backend, slots: i64, capacity: i64, width: i64, heads: i64) -> Self {
        Self { backend, entries: backend.zeros(&[slots, capacity, 2 * width]), heads }
    }

    /// Stores each row's new key and value, and attends with its query over all that it has.
    pub(crate) fn attend(&self, projected: &Tensor, sequences: &Sequences) -> Tensor {
        let Sequences { positions, is_live, .. } = sequences;
        let entries = self.entries.narrow(0, 0, sequences.len());
        kernels::cached_attention(
            self.backend,
            projected,
            &entries,
            self.heads,
            [positions, is_live],
        )
        .unwrap_or_else(|| plain_cached(projected, &entries, self.heads, positions))
    }

    /// Gives each of the first rows the entries of its parent.
    pub(crate) fn reorder(&self, parents: &Tensor, sequences: &Sequences) {
        let length = used_length(&self.entries, &sequences.positions);
        let mut entries = self.entries.narrow(0, 0, sequences.len()).narrow(1, 0, length);
        entries.copy_(&entries.index_select(0, parents));
    }
}

/// Asking a GPU for the longest would wait for it, and change a graph's shapes.
fn used_length(cache: &Tensor, positions: &Tensor) -> i64 {
    match cache.device().is_cuda() {
        true => cache.size()[1],
        false => positions.max().int64_value(&[]) + 1,
    }
}

pub(crate) fn plain_cached(
    projected: &Tensor,
    cache: &Tensor,
    heads: i64,
    positions: &Tensor,
) -> Tensor {
    let (rows, width) = (projected.size()[0], projected.size()[1] / 3);
    let places = positions.view([rows, 1, 1]);
    let newest = projected.narrow(1, width, 2 * width).unsqueeze(1);
    _ = cache.shallow_clone().scatter_(1, &places.expand_as(&newest), &newest);
    let length = used_length(cache, positions);
    let is_seen =
        Tensor::arange(length, (Kind::Int64, cache.device())).le_tensor(&places.unsqueeze(1));
    let stored = cache.narrow(1, 0, length).unflatten(2, [2, heads, -1]).permute([2, 0, 3, 1, 4]);
    let query = projected.narrow(1, 0, width).view([rows, heads, 1, -1]);
    attend(&query, &stored.get(0), &stored.get(1), Some(is_seen)).reshape([rows, width])
}

/// Cross-attention that needs no keys or values of its own: the key projection is applied to the
/// query instead, and the value projection to the result. `q·(Kx) = (Kᵀq)·x`, and `Σp(Vx) = V(Σpx)`.
/// So all layers share one copy of the memory, and a step reads half of what it otherwise would.
pub(crate) fn over_memory(
    backend: Backend,
    query: &Tensor,
    [keys, values]: [&Tensor; 2],
    memory: &Tensor,
    is_live: &Tensor,
) -> Tensor {
    let by_head = |rows: &Tensor| rows.unflatten(1, [keys.size()[0], -1]).transpose(0, 1);
    let queries =
        kernels::widen_heads(backend, query, keys).unwrap_or_else(|| by_head(query).bmm(keys));
    let simd = backend.simd().filter(|_| (query.size()[1] as usize).is_multiple_of(cpu::COLUMNS));
    let mixed = kernels::memory_attention(backend, &queries, memory, is_live)
        .or_else(|| simd.map(|level| cpu::attention::over_memory(level, &queries, memory, is_live)))
        .unwrap_or_else(|| plain_memory(&queries, memory));
    kernels::narrow_heads(backend, &mixed.contiguous(), values).unwrap_or_else(|| {
        let out = query.empty_like();
        _ = mixed.bmm_out(&by_head(&out), &values.transpose(1, 2));
        out
    })
}

pub(crate) fn plain_memory(queries: &Tensor, memory: &Tensor) -> Tensor {
    let scores = queries.transpose(0, 1).bmm(&memory.transpose(1, 2));
    scores.softmax(-1, None).bmm(memory).transpose(0, 1)
}
