//! Unmasked attention for sequences that lie end to end, each over itself or over a memory.

use std::rc::Rc;

use tch::{Kind, Tensor};

use crate::backend::Backend;
use crate::kernels::span_attention::{self as kernel, FIELDS};

/// From this length on, libtorch's attention is faster than ours.
const LONG: i64 = 512;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Heads {
    pub(crate) count: i64,
    /// A head's width, with any padding.
    pub(crate) pitch: i64,
    /// Multiplies each product of a query and a key.
    pub(crate) scale: f64,
}

impl Heads {
    pub(crate) fn width(self) -> i64 {
        self.count * self.pitch
    }
}

/// The keys and values that a sequence attends to, in every layer.
pub(crate) struct Memory {
    /// Rows × layers × key and value × width.
    pub(crate) entries: Tensor,
    /// How many equal rows the last one stands for.
    pub(crate) last_copies: i64,
}

impl Memory {
    pub(crate) fn share(&self) -> Self {
        Self { entries: self.entries.shallow_clone(), ..*self }
    }

    fn last_logit(&self) -> f64 {
        (self.last_copies as f64).ln()
    }
}

struct Span {
    first: i64,
    len: i64,
    memory: Option<Memory>,
}

pub(crate) struct Spans {
    backend: Backend,
    pub(crate) heads: Heads,
    /// Those of the memories, or 0.
    pub(crate) layers: i64,
    each: Rc<[Span]>,
    /// The same for the kernel. It holds the memories' addresses, so a graph is bound to none.
    pub(crate) table: Tensor,
}

impl Spans {
    /// Sequences of these lengths, with a memory each or with none at all.
    pub(crate) fn new(
        backend: Backend,
        heads: Heads,
        sequences: impl IntoIterator<Item = (i64, Option<Memory>)>,
    ) -> Self {
        let mut end = 0;
        let place = |(len, memory)| {
            end += len;
            Span { first: end - len, len, memory }
        };
        let each: Rc<[Span]> = sequences.into_iter().map(place).collect();
        let layers = each[0].memory.as_ref().map_or(0, |memory| memory.entries.size()[1]);
        let row_bytes = 3 * heads.width() * backend.kind.elt_size_in_bytes() as i64;
        let fields = |&Span { first, len, ref memory }| {
            assert_eq!(memory.is_some(), layers > 0);
            let Some(memory @ Memory { entries, .. }) = memory else {
                return [first, len, first * row_bytes, len, 0];
            };
            assert!(entries.is_contiguous() && entries.kind() == backend.kind);
            assert_eq!(entries.size()[1..], [layers, 2, heads.width()]);
            let last_logit = memory.last_logit().to_bits().cast_signed();
            [first, len, entries.data_ptr() as i64, entries.size()[0], last_logit]
        };
        let table = backend.upload_slice(&each.iter().flat_map(fields).collect::<Vec<_>>());
        Self { backend, heads, layers, each, table: table.view([-1, FIELDS]) }
    }

    /// With a graph's copy of its table.
    pub(crate) fn with_table(&self, table: &Tensor) -> Self {
        Self { each: Rc::clone(&self.each), table: table.shallow_clone(), ..*self }
    }

    /// Whether the table is all that [`Spans::attend`] reads of them.
    pub(crate) fn are_fused(&self) -> bool {
        self.backend.fused().is_some() && kernel::fits(self.heads)
    }

    pub(crate) fn len(&self) -> i64 {
        self.each.len() as i64
    }

    pub(crate) fn rows(&self) -> i64 {
        self.each.last().map_or(0, |span| span.first + span.len)
    }

    pub(crate) fn longest(&self) -> i64 {
        self.each.iter().map(|span| span.len).max().unwrap_or(0)
    }

    /// A row of `projected` is its query, key and value. `distances` is heads × logits, in f32,
    /// with the one for a key at the query's own place in the middle.
    pub(crate) fn attend_within(&self, projected: &Tensor, distances: Option<&Tensor>) -> Tensor {
        let is_even = distances.is_none() && self.rows() == self.len() * self.longest();
        let fused = || kernel::attend(self.backend, self, projected, None, distances);
        let attend = |rows: Tensor, logits| {
            let parts = rows.chunk(3, 2);
            self.plain([&parts[0], &parts[1], &parts[2]], logits)
        };
        let one = |&Span { first, len, .. }| {
            let logits = distances.map(|distances| {
                let places = Tensor::arange(len, (Kind::Int64, distances.device()));
                let apart = &places - places.unsqueeze(1) + distances.size()[1] / 2;
                distances.index_select(1, &apart.view([-1])).view([-1, len, len])
            });
            attend(projected.narrow(0, first, len).unsqueeze(0), logits)
        };
        (!is_even || self.longest() < LONG).then(fused).flatten().unwrap_or_else(|| match is_even {
            true => attend(projected.unflatten(0, [self.len(), -1]), None),
            false => Tensor::cat(&self.each.iter().map(one).collect::<Vec<_>>(), 0),
        })
    }

    pub(crate) fn attend(&self, queries: &Tensor, layer: i64) -> Tensor {
        let one = |Span { first, len, memory }: &Span| {
            let memory = memory.as_ref().expect("these spans have memories");
            let entries = memory.entries.select(1, layer).unsqueeze(0).unbind(2);
            let logits = self.backend.zeros(&[1, 1, memory.entries.size()[0]]);
            _ = logits.select(2, -1).fill_(memory.last_logit());
            let queries = queries.narrow(0, *first, *len).unsqueeze(0);
            self.plain([&queries, &entries[0], &entries[1]], Some(logits))
        };
        kernel::attend(self.backend, self, queries, Some(layer), None)
            .unwrap_or_else(|| Tensor::cat(&self.each.iter().map(one).collect::<Vec<_>>(), 0))
    }

    /// Each part is sequences × length × width.
    fn plain(&self, parts: [&Tensor; 3], logits: Option<Tensor>) -> Tensor {
        let Heads { count, scale, .. } = self.heads;
        let [queries, keys, values] = parts.map(|it| it.unflatten(2, [count, -1]).transpose(1, 2));
        let logits = logits.map(|logits| logits.unsqueeze(0).to_kind(self.backend.kind));
        Tensor::scaled_dot_product_attention(
            &queries, &keys, &values, logits, 0.0, false, scale, false,
        )
        .transpose(1, 2)
        .reshape([-1, self.heads.width()])
    }
}
