//! The state of every slot, on the device, and the step that adds a frame to each.

use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::Audio8;
use super::mode::Mode;
use super::sampler::Draws;
use crate::backend::Graphs;
use crate::layers::Residual;
use crate::layers::causal_attention::{Places, Run};
use crate::probe;

/// The rows of [`Slots::numbers`].
const FRAMES: i64 = 0;
const IS_LIVE: i64 = 1;
const LIMIT: i64 = 2;
/// The position of the prompt's last token.
const PROMPT_END: i64 = 3;
const SEED: i64 = 4;

/// A row that is about to take a slot.
pub(super) struct Entrant {
    pub(super) slot: i64,
    pub(super) embedded: Tensor,
    pub(super) limit: i64,
    pub(super) seed: i64,
}

/// How far a slot's row has got.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub(super) frames: i64,
    pub(super) is_live: bool,
    pub(super) has_overflowed: bool,
}

pub(super) struct Slots {
    /// Of the codebooks' stage alone. They go before the tensors that they refer to.
    graphs: Graphs<2>,
    model: Arc<Audio8>,
    numbers: Tensor,
    /// Slots × frames × books. A row that has ended still writes past its end.
    pub(super) codes: Tensor,
    /// See [`Draws::noise`].
    pub(super) noise: Option<Tensor>,
    /// The slow transformer's result for each row's newest token.
    hidden: Tensor,
    pub(super) cache: Tensor,
    bases: Tensor,
    fast_cache: Tensor,
    /// The bases and the positions of each pass. The first has two tokens for each slot.
    fast_places: Vec<[Tensor; 2]>,
}

impl Slots {
    pub(super) fn new(model: Arc<Audio8>, slots: i64) -> Self {
        let Audio8 { backend, config, network, settings, .. } = &*model;
        let (books, integers) = (config.num_codebooks, (Kind::Int64, backend.device()));
        let each = Tensor::arange(slots, integers);
        let pass = |positions: &[i64]| {
            let bases = (&each * books).repeat_interleave_self_int(positions.len() as i64, 0, None);
            [bases, backend.upload_slice(positions).repeat([slots])]
        };
        Self {
            graphs: Graphs::default(),
            numbers: Tensor::zeros([SEED + 1, slots], integers),
            codes: Tensor::zeros([slots, settings.limit + 1, books], integers),
            noise: None,
            hidden: backend.zeros(&[slots, config.dim]),
            cache: network.slow.cache(slots * config.max_seq_len),
            bases: &each * config.max_seq_len,
            fast_cache: network.fast.cache(slots * books),
            fast_places: [pass(&[0, 1])]
                .into_iter()
                .chain((2..books).map(|it| pass(&[it])))
                .collect(),
            model,
        }
    }

    /// Reads all their prompts in one pass.
    pub(super) fn start(&mut self, entrants: &[Entrant]) {
        let Audio8 { backend, config, network, .. } = &*self.model;
        let (mut runs, mut numbers, mut tokens) = (Vec::new(), Vec::new(), 0);
        for &Entrant { slot, ref embedded, limit, seed } in entrants {
            let width = embedded.size()[0];
            assert!(width + limit <= config.max_seq_len && limit < self.codes.size()[1]);
            runs.push(Run { base: slot * config.max_seq_len, positions: 0..width });
            tokens += width;
            numbers.extend([
                slot,
                tokens - 1,
                0,
                1,
                limit,
                width - 1,
                (seed ^ seed >> 32) & 0xffff_ffff,
            ]);
        }
        let numbers = backend.upload_slice(&numbers).view([entrants.len() as i64, -1]).tr();
        let (slots, places) = (numbers.get(0), Places::of_runs(*backend, runs));
        _ = self.numbers.index_copy_(1, &slots, &numbers.slice(0, 2, None, 1));
        let input = Tensor::cat(&Vec::from_iter(entrants.iter().map(|it| &it.embedded)), 0);
        let all = network.slow.forward(probe::noted("embed", input), &self.cache, &places).value();
        _ = self.hidden.index_copy_(0, &slots, &all.index_select(0, &numbers.get(1)));
    }

    /// Runs a prompt and a frame in the first slot, which must be idle.
    pub(super) fn warm_up(&mut self) {
        let embedded = self.model.network.embeddings.narrow(0, 0, 16);
        self.start(&[Entrant { slot: 0, embedded, limit: 1, seed: 0 }]);
        self.step(1);
        self.clear(0);
    }

    pub(super) fn step(&mut self, rows: i64) {
        let Audio8 { backend, config, network, settings, .. } = &*self.model;
        let own = |all: &Tensor| all.narrow(0, 0, rows);
        let [mut frames, mut is_live, limits, prompt_ends, seeds] =
            [FRAMES, IS_LIVE, LIMIT, PROMPT_END, SEED].map(|row| own(&self.numbers.get(row)));
        let (codes, noise) = (own(&self.codes), self.noise.as_ref().map(own));
        let draws = Draws { seeds, frames: frames.shallow_clone(), codes, noise };
        let (slow, size) = (&network.slow, config.codebook_size);

        let hidden = probe::noted(
            "hidden",
            slow.norm.of_total(&mut Residual::new(slow.backend, own(&self.hidden))),
        );
        let logits = (&network.logits(&hidden), size + i64::from(self.model.may_stop));
        let first =
            settings.sampling.choose(slow.backend, logits, 0, &draws, &network.fast_embeddings);
        let mut graphs = std::mem::take(&mut self.graphs);
        _ = graphs.run_if(settings.mode == Mode::FastAr, [&hidden, &first], |[hidden, first]| {
            self.other_books(Tensor::stack(&[hidden, first], 1).flatten(0, 1), &draws)
        });
        self.graphs = graphs;

        let newest = frames.view([rows, 1, 1]).expand([-1, 1, config.num_codebooks], false);
        let frame = draws.codes.gather(1, &newest, false).squeeze_dim(1);
        is_live *= frame.select(1, 0).ne(size);
        frames += &is_live;
        is_live *= frames.lt_tensor(&limits);
        // A CPU has no use for fixed shapes, and would pay for them.
        let is_fixed = !settings.mode.is_like_upstream() && backend.gpu.is_some();
        let places = Places::of_step(
            own(&self.bases),
            prompt_ends + frames,
            is_fixed.then_some(config.max_seq_len),
        );
        own(&self.hidden)
            .copy_(&slow.forward(network.embed_frames(&frame), &self.cache, &places).value());
    }

    /// `input` is each row's hidden state and its first code's embedding.
    fn other_books(&self, mut input: Tensor, draws: &Draws) -> Tensor {
        let (Audio8 { config, network, settings, .. }, rows) =
            (&*self.model, draws.seeds.size()[0]);
        let fast = &network.fast;
        for (book, [bases, positions]) in (1..).zip(&self.fast_places) {
            let [bases, positions] = [bases, positions].map(|it| it.narrow(0, 0, input.size()[0]));
            let mut total = fast.forward(
                input,
                &self.fast_cache,
                &Places::of_step(bases, positions, Some(book + 1)),
            );
            probe::note("fast_norm", || {
                fast.norm.of_total(&mut Residual::new(fast.backend, total.value()))
            });
            if book == 1 {
                total = Residual::new(
                    fast.backend,
                    total.value().view([rows, 2, -1]).select(1, 1).contiguous(),
                );
            }
            let logits =
                probe::noted("fast_logits", fast.norm.project(&mut total, &network.fast_head));
            let logits = (&logits, config.codebook_size);
            input = settings.sampling.choose(
                fast.backend,
                logits,
                book,
                draws,
                &network.fast_embeddings,
            );
        }
        input
    }

    /// Of the first `rows` slots. It waits for the device.
    pub(super) fn progress(&self, rows: i64) -> Vec<Progress> {
        // An overflow stays in a row's cache, and so in every later state.
        let has_overflowed = self.hidden.narrow(0, 0, rows).select(1, 0).isnan().unsqueeze(0);
        let all =
            Tensor::cat(&[self.numbers.narrow(0, FRAMES, 2).narrow(1, 0, rows), has_overflowed], 0);
        let all = Vec::<i64>::try_from(all.to(Device::Cpu).tr().flatten(0, 1))
            .expect("they are integers");
        let read = |&[frames, is_live, is_nan]: &[i64; 3]| Progress {
            frames,
            is_live: is_live != 0,
            has_overflowed: is_nan != 0,
        };
        all.as_chunks().0.iter().map(read).collect()
    }

    /// An idle slot then reads one entry of its cache in each step, and not a whole row's.
    pub(super) fn clear(&mut self, slot: i64) {
        _ = self.numbers.select(1, slot).zero_();
    }
}
