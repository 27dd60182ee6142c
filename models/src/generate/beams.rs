//! Beam search on the device, with the rules of transformers' `generate`.
//!
//! A search has a group of neighbouring rows, one for each beam. Every step has fixed shapes and
//! reads nothing back, so groups at any stage share it, and it can be part of a graph.

use tch::{Kind, Tensor};

use super::sequences::{Sequence, Sequences};
use crate::backend::Backend;

/// The score of a beam that doesn't exist yet.
const UNUSED: f64 = -1e9;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Search {
    pub(crate) beams: i64,
    /// A sequence's score is its log probability, over its length to this power.
    pub(crate) length_penalty: f64,
    /// Whether to stop once as many sequences have ended as there are beams.
    pub(crate) stops_early: bool,
}

/// Each group's state, apart from the sequences of its live beams.
pub(crate) struct Beams {
    search: Search,
    stop_token: i64,
    /// Groups × beams: the log probability of each live beam.
    totals: Tensor,
    /// Groups × beams: the best scores of sequences that have ended, from the highest down.
    ended: Tensor,
    /// The sequence that has the highest of those.
    best: Sequences,
}

impl Beams {
    pub(crate) fn new(
        backend: Backend,
        search: Search,
        stop_token: i64,
        groups: i64,
        capacity: i64,
    ) -> Self {
        let scores = || backend.exact().zeros(&[groups, search.beams]);
        let best = Sequences::new(backend, groups, capacity);
        Self { search, stop_token, totals: scores(), ended: scores(), best }
    }

    /// The beams of a group start out alike, so only its first counts.
    pub(crate) fn start(&mut self, groups: &Tensor) {
        _ = self.totals.index_fill_(0, groups, UNUSED).select(1, 0).index_fill_(0, groups, 0.0);
        _ = self.ended.index_fill_(0, groups, UNUSED);
        _ = self.best.positions.index_fill_(0, groups, 0);
    }

    /// Takes the place of [`Sequences::advance`], and returns the row that each row now continues.
    ///
    /// Candidates are ranked by `scores`, and keep their `logprobs`; both are rows × tokens.
    /// A group that is within its prompt, or has a temperature, takes the `chosen` tokens.
    pub(crate) fn advance(
        &mut self,
        sequences: &mut Sequences,
        scores: &Tensor,
        logprobs: &Tensor,
        chosen: &Tensor,
    ) -> Tensor {
        let Search { beams, length_penalty, stops_early } = self.search;
        let (groups, size) = (sequences.len() / beams, scores.size()[1]);
        let by_group = |rows: &Tensor| rows.view([groups, beams]);
        let first = |columns: &Tensor| columns.narrow(1, 0, 1);
        let own_rows = by_group(&Tensor::arange(groups * beams, (Kind::Int64, scores.device())));
        let added = first(&by_group(&sequences.added()));
        let is_greedy = by_group(&sequences.temperatures).eq(0.0);
        let searches =
            first(&is_greedy.logical_and(&by_group(&sequences.is_live))).logical_and(&added.ge(0));
        let divisor =
            (added + 1).clamp_min(1).to_kind(Kind::Float).pow_tensor_scalar(length_penalty);
        let mut totals = self.totals.narrow(0, 0, groups);
        let mut ended = self.ended.narrow(0, 0, groups);

        // Each beam can stop in only one way, so at least half of these candidates go on.
        let all = (scores + totals.view([-1, 1])).view([groups, -1]);
        let (values, places) = all.topk(2 * beams, 1, true, true);
        let values = values.clamp_min(UNUSED);
        let rows = places.floor_divide_scalar(size) + first(&own_rows);
        let tokens = places.remainder(size);
        let stops = tokens.eq(self.stop_token);

        let is_last = first(&by_group(&(&sequences.positions + 1).ge_tensor(&sequences.ends)));
        let ends =
            stops.logical_or(&is_last).logical_and(&searches).logical_and(&values.gt(UNUSED));
        let finals = (&values / &divisor).masked_fill(&ends.logical_not(), UNUSED);
        let finals = finals.narrow(1, 0, beams);
        let (highest, pick) = finals.max_dim(1, true);
        let winner = [&rows, &tokens].map(|candidates| candidates.gather(1, &pick, false));
        self.keep_best(sequences, logprobs, winner, &highest.gt_tensor(&first(&ended)));
        ended.copy_(&Tensor::cat(&[&ended, &finals], 1).topk(beams, 1, true, true).0);

        let going_on = values.masked_fill(&stops, f64::NEG_INFINITY);
        let (running, picks) = going_on.topk(beams, 1, true, true);
        totals.copy_(&running.where_self(&searches, &totals));
        let picked = |candidates: &Tensor, otherwise: &Tensor| {
            candidates.gather(1, &picks, false).where_self(&searches, otherwise).reshape([-1])
        };
        let parents = picked(&rows, &own_rows);
        let chosen = picked(&tokens, &by_group(chosen));
        for history in [&mut sequences.tokens, &mut sequences.logprobs] {
            let inherited = history.index_select(0, &parents);
            history.copy_(&inherited);
        }
        let own_logprobs = logprobs.take(&(&parents * size + &chosen)).unsqueeze(1);
        sequences.advance(&chosen, &own_logprobs, self.stop_token);

        let worst = ended.narrow(1, beams - 1, 1);
        let is_settled = match stops_early {
            true => worst.gt(UNUSED),
            false => (first(&running) / &divisor).le_tensor(&worst),
        };
        let goes_on = is_settled.logical_and(&searches).logical_not();
        _ = by_group(&sequences.is_live).logical_and_(&goes_on);
        parents
    }

    /// Where `is_better`, a group's best becomes the sequence of `rows` followed by `tokens`.
    fn keep_best(
        &mut self,
        sequences: &Sequences,
        logprobs: &Tensor,
        [rows, tokens]: [Tensor; 2],
        is_better: &Tensor,
    ) {
        let best = self.best.first(rows.size()[0]);
        let of_rows = |all: &Tensor| all.index_select(0, &rows.view([-1]));
        let next = of_rows(&sequences.positions).unsqueeze(1) + 1;
        let last_logprobs = logprobs.take(&(&rows * logprobs.size()[1] + &tokens));
        let last_logprobs = last_logprobs.to_kind(Kind::Float);
        let pairs = [
            (best.tokens, of_rows(&sequences.tokens).scatter(1, &next, &tokens)),
            (best.logprobs, of_rows(&sequences.logprobs).scatter(1, &next, &last_logprobs)),
            (best.positions.unsqueeze(1), next),
        ];
        for (mut kept, new) in pairs {
            kept.copy_(&new.where_self(is_better, &kept));
        }
    }

    /// The best sequence of each of some groups, unless none of its beams has ended.
    pub(crate) fn read(&self, groups: &Tensor) -> Vec<Option<Sequence>> {
        let found = self.best.read(groups, &self.ended).into_iter();
        found.map(|(best, _)| Some(best).filter(|best| best.tokens.len() > 1)).collect()
    }
}
