//! The state of every slot, on the device, and the step that moves each on by a token.
//!
//! Every row goes through the whole of every step. Its token decides only what is kept.

use std::sync::Arc;

use tch::{Kind, Tensor};

use super::VibeVoice;
use super::pool::Pool;
use super::script::Token;
use crate::backend::Download;
use crate::generate;
use crate::layers::causal_attention::{Places, Run};
use crate::layers::streaming::FRESH;
use crate::probe;

/// A prompt of 300 tokens, with the most steps that it may take.
pub(super) const USUAL_ENTRIES: i64 = 1536;
const CPU_CACHE_BYTES: usize = 4 << 30;
/// More would only take more memory.
const PREFILL_TOKENS: i64 = 4096;

/// The rows of [`Slots::numbers`]. The pairs are for the branch with the prompt, and that without.
const FRAMES: i64 = 0;
const IS_LIVE: i64 = 1;
const STEPS_LEFT: i64 = 2;
const HAS_STOPPED: i64 = 3;
const PHASE: i64 = 4;
const BASES: i64 = 5;
const POSITIONS: i64 = 7;
const NUMBERS: i64 = 9;

/// A row that is about to take a slot.
pub(super) struct Entrant {
    pub(super) slot: i64,
    pub(super) embedded: Tensor,
    /// Each frame's start, in f32. There is one for every step that it may take.
    pub(super) noise: Tensor,
}

#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub(super) frames: i64,
    pub(super) is_live: bool,
    /// By its own choice.
    pub(super) has_stopped: bool,
}

/// What the first slots were like after a step.
pub(super) struct Snapshot([Download; 2]);

impl Snapshot {
    /// Also returns each slot's newest frame.
    pub(super) fn wait(self) -> (Vec<Progress>, Tensor) {
        let [numbers, audio] = self.0.map(Download::wait);
        let numbers = Vec::<i64>::try_from(numbers.tr().flatten(0, 1)).expect("they are integers");
        let read = |&[frames, is_live, _, has_stopped]: &[i64; 4]| Progress {
            frames,
            is_live: is_live != 0,
            has_stopped: has_stopped != 0,
        };
        (numbers.as_chunks().0.iter().map(read).collect(), audio)
    }
}

pub(super) struct Slots {
    model: Arc<VibeVoice>,
    numbers: Tensor,
    /// The language model's next input.
    inputs: Tensor,
    audio: Tensor,
    pool: Pool,
    cache: Tensor,
    /// A row's lies at the same place as its entries in the cache.
    noise: Tensor,
    decoder_pasts: Vec<Tensor>,
    listener_pasts: Vec<Tensor>,
    /// Each slot's next token, instead of the model's choice.
    pub(super) forced: Option<Tensor>,
    /// Whether the cache has moved since this was last unset.
    pub(super) has_moved: bool,
}

impl Slots {
    pub(super) fn new(model: Arc<VibeVoice>, slots: i64) -> Self {
        let VibeVoice { backend, config, network, may_stop, .. } = &*model;
        let (pool, integers) =
            (Pool::new(slots as usize, slots * USUAL_ENTRIES), (Kind::Int64, backend.device()));
        Self {
            numbers: Tensor::zeros([NUMBERS, slots], integers),
            inputs: backend.zeros(&[slots, config.language.hidden_size]),
            audio: backend.exact().zeros(&[slots, config.hop()]),
            cache: network.language.cache(pool.entries),
            noise: backend.exact().zeros(&[pool.entries, config.acoustic.vae_dim]),
            pool,
            decoder_pasts: network.decoder.pasts(slots),
            listener_pasts: network.listener.pasts(slots),
            forced: (!may_stop).then(|| Tensor::full([slots], Token::Frame as i64, integers)),
            has_moved: false,
            model,
        }
    }

    /// Reads their prompts, but for the last token, which is the first step's.
    pub(super) fn start(&mut self, entrants: &[Entrant]) {
        let (mut runs, mut numbers) = (Vec::new(), Vec::new());
        for Entrant { slot, embedded, noise } in entrants {
            let (read, steps) = (embedded.size()[0] - 1, noise.size()[0]);
            // A row that has ended still writes past its end, in both branches.
            let base = self.pool.take(*slot as usize, read + 2 * (steps + 1));
            numbers.extend([*slot, 0, 1, steps, 0, FRESH, base, base + read + steps + 1, read, 0]);
            runs.push(Run { base, positions: 0..read });
        }
        self.grow();
        let VibeVoice { backend, network, .. } = &*self.model;
        let numbers = backend.upload_slice(&numbers).view([entrants.len() as i64, -1]).tr();
        _ = self.numbers.index_copy_(1, &numbers.get(0), &numbers.slice(0, 1, None, 1));
        let lasts = Vec::from_iter(entrants.iter().map(|it| it.embedded.get(-1)));
        _ = self.inputs.index_copy_(0, &numbers.get(0), &Tensor::stack(&lasts, 0));

        let (mut parts, mut tokens) = (Vec::new(), 0);
        let read = |parts: &mut Vec<(Run, Tensor)>| {
            let (runs, inputs): (Vec<_>, Vec<_>) = parts.drain(..).unzip();
            let places = Places::of_runs(*backend, runs);
            let mut hidden =
                network.language.forward(Tensor::cat(&inputs, 0), &self.cache, &places);
            probe::note("prompt_hidden", || network.language.norm.of_total(&mut hidden));
        };
        for (Run { base, positions }, Entrant { embedded, noise, .. }) in
            runs.into_iter().zip(entrants)
        {
            self.noise.narrow(0, base, noise.size()[0]).copy_(&backend.upload(noise));
            for start in positions.clone().step_by(PREFILL_TOKENS as usize) {
                let end = positions.end.min(start + PREFILL_TOKENS);
                if tokens + end - start > PREFILL_TOKENS {
                    read(&mut parts);
                    tokens = 0;
                }
                parts.push((Run { base, positions: start..end }, embedded.slice(0, start, end, 1)));
                tokens += end - start;
            }
        }
        read(&mut parts);
    }

    /// How many more rows may start. Long scripts take turns rather than use up the memory.
    pub(super) fn has_room_for(&self) -> usize {
        let (VibeVoice { backend, network, .. }, used) = (&*self.model, self.pool.used());
        let budget = backend.gpu.map_or(CPU_CACHE_BYTES, generate::slot_budget);
        match used <= self.numbers.size()[1] * USUAL_ENTRIES {
            true => usize::MAX,
            false => usize::from(used as usize * network.language.entry_bytes() < budget),
        }
    }

    fn grow(&mut self) {
        let (old, new) = (self.noise.size()[0], self.pool.entries);
        if new > old {
            let cache = self.model.network.language.cache(new);
            cache.narrow(1, 0, old).copy_(&self.cache);
            (self.cache, self.noise, self.has_moved) =
                (cache, self.noise.constant_pad_nd([0, 0, 0, new - old]), true);
        }
    }

    pub(super) fn step(&mut self, rows: i64) {
        let VibeVoice { network, backend, .. } = &*self.model;
        let (own, numbers) =
            (|all: &Tensor| all.narrow(0, 0, rows), self.numbers.narrow(1, 0, rows));
        let [
            mut frames,
            mut is_live,
            mut steps_left,
            mut has_stopped,
            mut phases,
            bases,
            mut read,
            mut unprompted,
        ] = [FRAMES, IS_LIVE, STEPS_LEFT, HAS_STOPPED, PHASE, BASES, POSITIONS, POSITIONS + 1]
            .map(|row| numbers.get(row));
        let both = |row| numbers.narrow(0, row, 2).contiguous().view([-1]);
        let places = Places::of_step(both(BASES), both(POSITIONS), None);
        let mut total =
            network.language.forward(own(&self.inputs).repeat([2, 1]), &self.cache, &places);
        let hidden = probe::noted("hidden", network.language.norm.of_total(&mut total));
        let logits =
            own(&hidden).to_kind(Kind::Float).matmul(&network.choices.to_kind(Kind::Float).tr());
        let chosen = probe::noted("logits", logits).argmax(1, false);
        let tokens = probe::noted("token", self.forced.as_ref().map_or(chosen, own));

        let latents = probe::noted(
            "latent",
            network.head.sample(&hidden, &self.noise.index_select(0, &(bases + &frames))),
        );
        let audio = network.decoder.next(
            &(&latents / &*network.scale - &*network.bias),
            &self.decoder_pasts,
            &phases,
        );
        own(&self.audio).copy_(&audio.view([rows, -1]));
        let heard =
            probe::noted("semantic", network.listener.next(&audio, &self.listener_pasts, &phases));
        let spoken = network.acoustic.forward(&latents) + network.semantic.forward(&heard);

        let kinds =
            Tensor::arange(Token::Frame as i64 + 1, (Kind::Int64, backend.device())).unsqueeze(1);
        let is = kinds.eq_tensor(&tokens).logical_and(&is_live);
        let [stops, starts, ends, speaks] =
            [Token::Stop, Token::TurnStart, Token::TurnEnd, Token::Frame]
                .map(|token| is.get(token as i64));
        let next =
            spoken.where_self(&speaks.unsqueeze(1), &network.choices.index_select(0, &tokens));
        own(&self.inputs).copy_(&probe::noted("next_embed", next));
        phases.copy_(&phases.eq(0).where_self(&speaks, &phases).masked_fill(&ends, FRESH));
        _ = unprompted.g_add_(&speaks).masked_fill_(&starts, 0);
        frames += speaks;
        has_stopped += &stops;
        read += &is_live;
        steps_left -= &is_live;
        _ = is_live.masked_fill_(&stops.logical_or(&steps_left.eq(0)), 0);
    }

    pub(super) fn snapshot(&self, rows: i64) -> Snapshot {
        let numbers = self.numbers.narrow(0, FRAMES, HAS_STOPPED + 1).narrow(1, 0, rows);
        // On a CPU a download is no copy.
        Snapshot(
            [numbers, self.audio.narrow(0, 0, rows)]
                .map(|it| self.model.backend.download(&it.copy())),
        )
    }

    /// Its entries may then go to another row.
    pub(super) fn clear(&mut self, slot: i64) {
        _ = self.numbers.select(1, slot).zero_();
        self.pool.free(slot as usize);
    }
}
