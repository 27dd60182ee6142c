//! Causal attention with rotary positions and shared key heads. Prompts and single steps go the
//! same way: every token stores its key and value in a cache, and then reads those up to its own.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::rotary::rotate;
use crate::backend::Backend;
use crate::kernels::causal_attention as kernel;

/// The twin's mask is this many queries by all their keys.
const QUERIES_AT_ONCE: i64 = 512;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Grouped {
    pub(crate) count: i64,
    pub(crate) key_count: i64,
    pub(crate) width: i64,
    /// The width with the zeros that make it fit our kernels.
    pub(crate) pitch: i64,
    /// How many tokens each sees, with itself. Its cache then holds one sequence, as a ring.
    pub(crate) window: Option<i64>,
}

impl Grouped {
    pub(crate) fn new(
        backend: Backend,
        [count, key_count, width]: [i64; 3],
        window: Option<i64>,
    ) -> Self {
        let pitch = backend.fused().and(kernel::pitch(count, key_count, width)).unwrap_or(width);
        Self { count, key_count, width, pitch, window }
    }

    pub(crate) fn query_width(self) -> i64 {
        self.count * self.pitch
    }

    /// Of a token's keys and values together.
    pub(crate) fn entry_width(self) -> i64 {
        2 * self.key_count * self.pitch
    }
}

/// Some tokens of one sequence, whose entries start at `base` in the cache.
#[derive(Debug, Clone)]
pub(crate) struct Run {
    pub(crate) base: i64,
    pub(crate) positions: Range<i64>,
}

/// Where each token of a batch belongs. All must lie within the cache and the rotary table.
pub(crate) struct Places {
    /// Our kernels read these two early, so another libtorch operation must follow a write to them.
    pub(crate) bases: Tensor,
    pub(crate) positions: Tensor,
    reach: Reach,
}

enum Reach {
    Runs(Vec<Run>),
    /// No position is this high.
    Below(i64),
    /// The twin asks the device, and so can't be part of a graph.
    Unknown,
}

impl Places {
    /// For tokens that are packed one run after another.
    pub(crate) fn of_runs(backend: Backend, runs: Vec<Run>) -> Self {
        let bases = runs.iter().flat_map(|run| run.positions.clone().map(|_| run.base));
        let numbers: Vec<i64> =
            bases.chain(runs.iter().flat_map(|run| run.positions.clone())).collect();
        let both = backend.upload_slice(&numbers).view([2, -1]);
        Self { bases: both.get(0), positions: both.get(1), reach: Reach::Runs(runs) }
    }

    /// For tokens whose places only the device knows.
    pub(crate) fn of_step(bases: Tensor, positions: Tensor, longest: Option<i64>) -> Self {
        Self { bases, positions, reach: longest.map_or(Reach::Unknown, Reach::Below) }
    }

    pub(crate) fn longest(&self) -> Option<i64> {
        match &self.reach {
            Reach::Runs(runs) => runs.iter().map(|run| run.positions.end).max(),
            Reach::Below(longest) => Some(*longest),
            Reach::Unknown => None,
        }
    }
}

/// One layer's part of a cache, and the tokens that are going into it.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub(crate) heads: Grouped,
    pub(crate) entries: &'a Tensor,
    pub(crate) places: &'a Places,
    pub(crate) turns: &'a Tensor,
}

impl Site<'_> {
    /// `projected` has each token's queries, keys and values. Returns the queries.
    pub(crate) fn store(&self, backend: Backend, projected: &Tensor) -> Tensor {
        kernel::rotate_and_store(backend, projected, self).unwrap_or_else(|| {
            let (Grouped { count, key_count, pitch, .. }, positions) =
                (self.heads, &self.places.positions);
            let heads = projected.to_kind(Kind::Float).unflatten(1, [-1, pitch]);
            rotate(
                &heads.narrow(1, 0, count + key_count),
                &self.turns.index_select(0, positions).unsqueeze(1),
            );
            let heads = heads.to_kind(projected.kind());
            let entries = heads.narrow(1, count, 2 * key_count).flatten(1, 2);
            _ = self.entries.shallow_clone().index_copy_(
                0,
                &(self.wrapped(positions) + &self.places.bases),
                &entries,
            );
            heads.narrow(1, 0, count).flatten(1, 2).contiguous()
        })
    }

    pub(crate) fn attend(&self, backend: Backend, queries: &Tensor) -> Tensor {
        kernel::attend(backend, queries, self).unwrap_or_else(|| match &self.places.reach {
            Reach::Runs(runs) => self.attend_runs(queries, runs),
            Reach::Below(longest) => self.attend_step(queries, *longest),
            Reach::Unknown => {
                self.attend_step(queries, self.places.positions.max().int64_value(&[]) + 1)
            }
        })
    }

    fn wrapped(&self, positions: &Tensor) -> Tensor {
        self.heads
            .window
            .map_or(positions.shallow_clone(), |_| positions.remainder(self.entries.size()[0]))
    }

    fn attend_step(&self, queries: &Tensor, longest: i64) -> Tensor {
        let Places { bases, positions, .. } = self.places;
        let (own, all) =
            (positions.unsqueeze(1), Tensor::arange(longest, (Kind::Int64, queries.device())));
        // What is masked is still the sequence's own, since even a masked NaN would spread.
        let indices = self.wrapped(&all.minimum(&own)) + bases.unsqueeze(1);
        self.mix(&queries.unsqueeze(1), &indices, &(own - all).unsqueeze(1))
    }

    fn attend_runs(&self, queries: &Tensor, runs: &[Run]) -> Tensor {
        let (mut parts, mut done) = (Vec::new(), 0);
        let span = |start, end| Tensor::arange_start(start, end, (Kind::Int64, queries.device()));
        for Run { base, positions } in runs {
            for start in positions.clone().step_by(QUERIES_AT_ONCE as usize) {
                let end = positions.end.min(start + QUERIES_AT_ONCE);
                let seen =
                    span(self.heads.window.map_or(0, |window| (start - window + 1).max(0)), end);
                let (own, indices) =
                    (queries.narrow(0, done, end - start), self.wrapped(&seen) + *base);
                let distances = span(start, end).unsqueeze(1) - seen;
                parts.push(self.mix(
                    &own.unsqueeze(0),
                    &indices.unsqueeze(0),
                    &distances.unsqueeze(0),
                ));
                done += end - start;
            }
        }
        Tensor::cat(&parts, 0)
    }

    /// Each has a first axis of sequences. `distances` is from each query back to each key.
    fn mix(&self, queries: &Tensor, indices: &Tensor, distances: &Tensor) -> Tensor {
        let Grouped { count, key_count, width, pitch, window } = self.heads;
        let (sequences, group) = (indices.size()[0], count / key_count);
        let entries = self.entries.index_select(0, &indices.flatten(0, 1));
        let entries = entries.view([sequences, -1, 2, key_count, pitch]).permute([2, 0, 3, 1, 4]);
        // The heads that share a key are more queries for it.
        let queries = queries.unflatten(2, [key_count, group, pitch]).transpose(1, 2).flatten(2, 3);
        let is_seen = distances.ge(0);
        let is_seen =
            window.map_or(is_seen.shallow_clone(), |it| is_seen.logical_and(&distances.lt(it)));
        let mask =
            is_seen.unsqueeze(2).expand([-1, -1, group, -1], false).flatten(1, 2).unsqueeze(1);
        // In half precision cuDNN would take this, and spend 0.1 s on a plan for each new length.
        let (kind, scale) = (queries.kind(), (width as f64).powf(-0.5));
        let [queries, entries] = [queries, entries].map(|it| it.to_kind(Kind::Float));
        let (keys, values) = (entries.get(0), entries.get(1));
        let mixed = Tensor::scaled_dot_product_attention(
            &queries,
            &keys,
            &values,
            Some(mask),
            0.0,
            false,
            scale,
            false,
        )
        .to_kind(kind);
        mixed.unflatten(2, [-1, group]).transpose(1, 2).reshape([-1, count * pitch])
    }
}
