//! Generation for models that choose one token in each step.

use pipeline_stage::protocol::{Chunk, Row};
use tch::Tensor;

use super::{Generator, Occupant, Prompt, Sampler, Sequences};
use crate::backend::Backend;

pub(crate) trait TokenModel {
    /// A row, and how far it has got.
    type Task;

    fn stop_token(&self) -> i64;
    /// The most rows to prefill together.
    fn prefill_limit(&self) -> usize;
    fn open(&self, row: Row) -> Result<Self::Task, String>;
    /// Readies `slots` for the tasks' next sequences.
    fn prefill(&mut self, tasks: &[&Self::Task], slots: &Tensor) -> Vec<Prompt>;
    /// For each row's next token. It must not wait for the device, nor vary its shapes.
    fn logits(&self, sequences: &Sequences, any_is_special: bool) -> Tensor;
    /// Takes a sequence that has ended. Unless the chunk is the last, the task gets another.
    fn finish(&self, task: &mut Self::Task, tokens: &[i64]) -> Chunk;
}

pub(crate) struct Tokens<M> {
    model: M,
    backend: Backend,
    sampler: Sampler,
    sequences: Sequences,
}

impl<M: TokenModel> Tokens<M> {
    /// `capacity` is the longest sequence.
    pub(crate) fn new(
        model: M,
        backend: Backend,
        sampler: Sampler,
        slots: usize,
        capacity: i64,
    ) -> Self {
        Self { model, backend, sampler, sequences: Sequences::new(backend, slots as i64, capacity) }
    }

    fn slots_of(&self, occupants: &[&mut Occupant<M::Task>]) -> Tensor {
        self.backend.upload_slice(&Vec::from_iter(occupants.iter().map(|it| it.slot)))
    }
}

impl<M: TokenModel> Generator for Tokens<M> {
    type Task = M::Task;

    fn start_limit(&self) -> usize {
        self.model.prefill_limit()
    }

    fn open(&mut self, row: Row) -> Result<M::Task, String> {
        self.model.open(row)
    }

    fn start(&mut self, new: &mut [&mut Occupant<M::Task>]) {
        for group in new.chunks_mut(self.model.prefill_limit()) {
            let slots = self.slots_of(group);
            let prompts =
                self.model.prefill(&Vec::from_iter(group.iter().map(|it| &it.task)), &slots);
            self.sequences.start(self.backend, &slots, &prompts);
            for (occupant, prompt) in group.iter_mut().zip(prompts) {
                occupant.steps_left = prompt.tokens.len() - 1 + prompt.limit;
                occupant.is_special = prompt.is_special;
            }
        }
    }

    fn step(&mut self, slots: i64, any_is_special: bool) {
        let mut sequences = self.sequences.first(slots);
        let logits = self.model.logits(&sequences, any_is_special);
        let chosen = if self.sampler.is_greedy() {
            logits.argmax(1, false)
        } else {
            // Choices within a prompt, such as a language, are never left to chance.
            let is_free = sequences.added().ge(0).unsqueeze(1);
            self.sampler.draw(&logits, &(sequences.present_noise() * is_free))
        };
        sequences.advance(&chosen, self.model.stop_token());
    }

    fn look(&mut self, occupants: &mut [&mut Occupant<M::Task>]) -> Vec<Chunk> {
        let is_live = self.sequences.liveness();
        let mut stopped: Vec<_> = occupants
            .iter_mut()
            .filter(|it| !is_live[it.slot as usize])
            .map(|it| &mut **it)
            .collect();
        if stopped.is_empty() {
            return Vec::new();
        }
        let (sequences, mut chunks) = (self.sequences.read(&self.slots_of(&stopped)), Vec::new());
        for (occupant, tokens) in stopped.iter_mut().zip(sequences) {
            let chunk =
                Chunk { key: occupant.key, ..self.model.finish(&mut occupant.task, &tokens) };
            occupant.has_ended = chunk.is_last;
            chunks.push(chunk);
        }
        stopped.retain(|it| !it.has_ended);
        self.start(&mut stopped);
        chunks
    }

    fn cancel(&mut self, _key: u64, slot: Option<i64>) {
        slot.inspect(|&slot| _ = self.sequences.is_live.get(slot).fill_(0));
    }
}
