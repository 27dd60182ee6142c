//! Whisper as the decode loop sees it. A slot holds one window, and has a row for each beam.

use std::sync::Arc;

use tch::{Kind, Tensor};

use super::attempts::{Attempt, Attempts, Outcome};
use super::config::POSITIONS;
use super::log_mel::HOP;
use super::memory::Memory;
use super::quality::Compressor;
use super::window::{Origin, Window};
use super::{Whisper, alignment};
use crate::generate::{Beams, Generator, Occupant, Sequences};
use crate::layers::attention::Cache;

/// The extras of a step. Most steps of short clips need neither.
const TIMESTAMPS: u8 = 1;
const DRAWS: u8 = 2;
/// OpenAI's and transformers'.
const MEDIAN_FILTER_WIDTH: i64 = 7;

/// One stream's caches.
pub(super) struct Decoding {
    model: Arc<Whisper>,
    memory: Memory,
    caches: Vec<Cache>,
    sequences: Sequences,
    /// For each row, the log probabilities of the special tokens after its first token.
    openings: Tensor,
    beams: Option<Beams>,
    compressor: Compressor,
}

impl Decoding {
    pub(super) fn new(model: Arc<Whisper>, slots: i64) -> Self {
        let Whisper { backend, config, vocabulary, settings, .. } = &*model;
        let (rows, capacity) = (slots * settings.search.beams, model.capacity());
        let (width, heads) = (config.d_model, config.decoder_attention_heads);
        let cache = |_| Cache::new(*backend, rows, capacity, width, heads);
        let beams =
            || Beams::new(*backend, settings.search, vocabulary.end_of_text, slots, capacity);
        let specials = vocabulary.no_timestamps - vocabulary.language_tokens().start;
        Self {
            caches: (0..config.decoder_layers).map(cache).collect(),
            sequences: Sequences::new(*backend, rows, capacity),
            openings: backend.zeros(&[rows, specials]),
            beams: (settings.search.beams > 1).then(beams),
            compressor: Compressor::new(),
            memory: Memory::new(Arc::clone(&model), slots),
            model,
        }
    }

    /// The occupants' slots on the device, each times `scale`.
    fn slots_of(&self, occupants: &[&mut Occupant<Attempts>], scale: i64) -> Tensor {
        self.model.backend.upload_slice(&Vec::from_iter(occupants.iter().map(|it| it.slot * scale)))
    }

    /// Starts the next sequence of windows that are encoded already.
    fn prompt(&mut self, occupants: &mut [&mut Occupant<Attempts>]) {
        let beams = self.model.settings.search.beams;
        let (mut rows, mut prompts) = (Vec::new(), Vec::new());
        for occupant in occupants.iter_mut() {
            let prompt = occupant.task.prompt(&self.model);
            occupant.steps_left = prompt.tokens.len() - 1 + prompt.limit;
            occupant.extras = (u8::from(prompt.is_special) * TIMESTAMPS)
                | (u8::from(prompt.temperature > 0.0) * DRAWS);
            rows.extend(occupant.slot * beams..(occupant.slot + 1) * beams);
            prompts.extend(std::iter::repeat_n(prompt, beams as usize));
        }
        let backend = self.model.backend;
        self.sequences.start(backend, &backend.upload_slice(&rows), &prompts);
        if let Some(beams) = &mut self.beams {
            beams.start(&backend.upload_slice(&Vec::from_iter(occupants.iter().map(|it| it.slot))));
        }
    }

    /// It goes through the decoder once more, so that steps need keep no attention.
    fn token_ends(&self, slot: i64, window: &Window, attempt: &Attempt) -> Vec<i64> {
        let Whisper { network, config, settings, .. } = &*self.model;
        let is_wanted = window.origin != Origin::Doubtful && !attempt.tokens.is_empty();
        let Some(heads) = settings.alignment_heads.as_ref().filter(|_| is_wanted) else {
            return Vec::new();
        };
        let tokens = [&attempt.prompt[..], &attempt.tokens].concat();
        let positions = (window.len().div_ceil(HOP as usize) as i64 / 2).clamp(1, POSITIONS);
        let attention = network.decoder.attention(&tokens, &self.memory.of_slot(slot), heads);
        let attention =
            attention.slice(1, attempt.prompt.len() as i64, None, 1).narrow(2, 0, positions);
        alignment::token_ends(&attention, config.median_filter_width.unwrap_or(MEDIAN_FILTER_WIDTH))
    }
}

impl Generator for Decoding {
    type Task = Attempts;
    /// With its row's key.
    type Output = (u64, Outcome);

    fn start_limit(&self) -> usize {
        self.memory.batch_limit()
    }

    fn start(&mut self, new: &mut [&mut Occupant<Attempts>]) {
        let slots = self.slots_of(new, 1);
        self.memory.encode(&Vec::from_iter(new.iter().map(|it| &it.task.window)), &slots);
        self.prompt(new);
    }

    fn step(&mut self, slots: i64, extras: u8) {
        let Whisper { network, config, vocabulary, settings, rules, .. } = &*self.model;
        let mut sequences = self.sequences.first(slots * settings.search.beams);
        let mut logits =
            network.decoder.forward(&sequences, &self.caches, &self.memory.rows(slots));
        // transformers ranks beams by probabilities in which the banned tokens still have their share.
        let log_total =
            |_| logits.narrow(1, 0, config.vocab_size).to_kind(Kind::Float).logsumexp(1, true);
        let log_totals = self.beams.as_ref().map(log_total);
        let added = sequences.added();
        logits = rules.apply(logits, &added);
        if extras & TIMESTAMPS != 0 {
            logits = rules.apply_timestamps(logits, &sequences);
        }

        let logprobs = logits.log_softmax(1, None);
        let languages = vocabulary.language_tokens();
        let openings = self.openings.narrow(0, 0, sequences.len());
        let specials = logprobs.narrow(1, languages.start, openings.size()[1]);
        _ = specials.where_self_out(&openings, &sequences.positions.eq(0).unsqueeze(1), &openings);

        let mut chosen = logits.argmax(1, false);
        if extras & DRAWS != 0 {
            let noise = sequences.present_noise();
            chosen = settings.sampler.draw(&logits, &chosen, &sequences.temperatures, &noise);
        }
        if settings.detects_language() {
            // A language is the only choice within a prompt, and is never left to chance.
            let of_languages = logits.narrow(1, languages.start, languages.end - languages.start);
            let language = of_languages.argmax(1, false) + languages.start;
            chosen = language.where_self(&added.lt(0), &chosen);
        }
        match self.beams.as_mut().zip(log_totals) {
            Some((beams, log_totals)) => {
                let parents =
                    beams.advance(&mut sequences, &(logits - log_totals), &logprobs, &chosen);
                self.caches.iter().for_each(|cache| cache.reorder(&parents, &sequences));
            }
            None => {
                let own_logprobs = logprobs.gather(1, &chosen.unsqueeze(1), false);
                sequences.advance(&chosen, &own_logprobs, vocabulary.end_of_text);
            }
        }
    }

    fn look(&mut self, occupants: &mut [&mut Occupant<Attempts>]) -> Vec<(u64, Outcome)> {
        let (is_live, beams) = (self.sequences.liveness(), self.model.settings.search.beams);
        let has_stopped = |it: &&mut &mut Occupant<Attempts>| !is_live[(it.slot * beams) as usize];
        let mut stopped =
            Vec::from_iter(occupants.iter_mut().filter(has_stopped).map(|it| &mut **it));
        if stopped.is_empty() {
            return Vec::new();
        }
        let mut ended = self.sequences.read(&self.slots_of(&stopped, beams), &self.openings);
        let bests = self.beams.as_ref().map(|beams| beams.read(&self.slots_of(&stopped, 1)));
        for ((sequence, _), best) in ended.iter_mut().zip(bests.unwrap_or_default()) {
            if let Some(best) = best {
                *sequence = best;
            }
        }
        let mut outcomes = Vec::new();
        for (occupant, (sequence, specials)) in stopped.iter_mut().zip(ended) {
            let settled =
                occupant.task.take(&self.model, &mut self.compressor, sequence, &specials);
            let Some(mut outcome) = settled else { continue };
            if let Some(attempt) = &outcome.text {
                outcome.token_ends = self.token_ends(occupant.slot, &outcome.window, attempt);
            }
            occupant.has_ended = true;
            outcomes.push((occupant.key, outcome));
        }
        stopped.retain(|it| !it.has_ended);
        if !stopped.is_empty() {
            self.prompt(&mut stopped);
        }
        outcomes
    }

    fn cancel(&mut self, _key: u64, slot: Option<i64>) {
        let beams = self.model.settings.search.beams;
        slot.inspect(|&slot| _ = self.sequences.is_live.narrow(0, slot * beams, beams).fill_(0));
    }
}
