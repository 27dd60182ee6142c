//! Which tokens may come next, worked out on the device for all rows at once.

use tch::{Device, Kind, Tensor};

use super::generation::Generation;
use super::vocabulary::Vocabulary;
use crate::backend::{Backend, Frozen};
use crate::generate::Sequences;

pub(super) struct Rules {
    /// Zero where a token is allowed: within the prompt, first after it, and later.
    masks: Frozen,
    end_of_text: i64,
    first_timestamp: i64,
    last_opening_timestamp: i64,
}

impl Rules {
    /// A row has `logits` logits, of which the first `size` are tokens.
    pub(super) fn new(
        backend: Backend,
        vocabulary: &Vocabulary,
        generation: &Generation,
        [size, logits]: [i64; 2],
        may_end: bool,
    ) -> Self {
        let mut masks = Tensor::full([3, logits], f64::NEG_INFINITY, (Kind::Float, Device::Cpu));
        let set = |masks: Tensor, tokens: &mut dyn Iterator<Item = i64>, value: f64| {
            let tokens: Vec<i64> = tokens.filter(|token| (0..size).contains(token)).collect();
            _ = { masks }.index_fill_(-1, &Tensor::from_slice(&tokens), value);
        };
        let listed = |tokens: &Option<Vec<i64>>| tokens.clone().unwrap_or_default().into_iter();
        set(masks.shallow_clone(), &mut (0..size), 0.0);
        let mut banned =
            listed(&generation.suppress_tokens).chain((!may_end).then_some(vocabulary.end_of_text));
        set(masks.narrow(0, 1, 2), &mut banned, f64::NEG_INFINITY);
        set(masks.get(1), &mut listed(&generation.begin_suppress_tokens), f64::NEG_INFINITY);
        masks = masks.to(backend.device()).to_kind(backend.kind);
        let first_timestamp = vocabulary.first_timestamp();
        Self {
            masks: masks.into(),
            end_of_text: vocabulary.end_of_text,
            first_timestamp,
            last_opening_timestamp: first_timestamp
                .saturating_add(generation.max_initial_timestamp_index.unwrap_or(size)),
        }
    }

    /// `added` is how many tokens each row has added to its prompt.
    pub(super) fn apply(&self, mut logits: Tensor, added: &Tensor) -> Tensor {
        logits += self.masks.index_select(0, &(added.sign() + 1));
        logits
    }

    /// For special rows: timestamps open the text, come in pairs, and never go back.
    pub(super) fn apply_timestamps(&self, mut logits: Tensor, sequences: &Sequences) -> Tensor {
        let (first, count) = (self.first_timestamp, logits.size()[1]);
        let added = sequences.added().unsqueeze(1);
        let applies = added.ge(0).logical_and(&sequences.is_special.unsqueeze(1));
        let was_timestamp = |back: i64| {
            sequences.tokens_at(&(&sequences.positions - back).clamp_min(0)).ge(first).unsqueeze(1)
        };
        let (last, before_last) = (was_timestamp(0), was_timestamp(1).logical_or(&added.lt(2)));
        let (has_opened, has_closed) =
            (last.logical_and(&before_last), last.logical_and(&before_last.logical_not()));
        // Timestamps have the highest ids. One that closes a segment may also open the next.
        let earliest = sequences.tokens.amax(1, true) + has_closed.logical_not();

        let tokens = Tensor::arange(count, (Kind::Int64, logits.device()));
        let is_timestamp = tokens.ge(first);
        let cannot_open =
            is_timestamp.logical_not().logical_or(&tokens.gt(self.last_opening_timestamp));
        let is_banned = (is_timestamp
            .logical_and(&has_opened.logical_or(&tokens.lt_tensor(&earliest))))
        .logical_or(&has_closed.logical_and(&tokens.lt(self.end_of_text)))
        .logical_or(&added.eq(0).logical_and(&cannot_open))
        .logical_or(&tokens.eq(first - 1));
        _ = logits.masked_fill_(&is_banned.logical_and(&applies), f64::NEG_INFINITY);

        let (mut text, times) =
            (logits.narrow(1, 0, first), logits.narrow(1, first, count - first));
        let times_win =
            times.to_kind(Kind::Float).logsumexp(1, true).gt_tensor(&text.amax(1, true));
        _ = text.masked_fill_(&times_win.logical_and(&applies), f64::NEG_INFINITY);
        logits
    }
}
