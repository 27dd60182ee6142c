//! The decode loop of every autoregressive model.
//!
//! Each row has a slot in caches that are allocated once. A step covers the slots in use, has fixed
//! shapes and reads nothing back, so on a GPU it is one graph. The host looks only every few steps,
//! to hand out what has ended, and those slots go to the next rows at once.

mod sampler;
mod sequences;

use std::collections::HashMap;

use pipeline_stage::protocol::{Chunk, Row};
use pipeline_stage::serve::Model;
use tch::Tensor;

pub(crate) use self::sampler::Sampler;
pub(crate) use self::sequences::{CHOSEN, Prompt, Sequences};
use crate::backend::Backend;
use crate::backend::cuda::Graph;

/// More would waste steps on rows that have ended, and fewer would leave a GPU waiting.
const GPU_STEPS_BETWEEN_LOOKS: usize = 4;

/// What the loop needs of a model.
pub(crate) trait Generator {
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

struct Occupant<T> {
    key: u64,
    task: T,
    steps_left: usize,
    is_special: bool,
}

pub(crate) struct DecodeLoop<G: Generator> {
    /// By slots covered, and kind of step. They go before the tensors that they refer to.
    graphs: HashMap<(usize, bool), Graph>,
    generator: G,
    backend: Backend,
    sampler: Sampler,
    sequences: Sequences,
    slots: Vec<Option<Occupant<G::Task>>>,
}

impl<G: Generator> DecodeLoop<G> {
    /// `capacity` is the longest sequence.
    pub(crate) fn new(
        generator: G,
        backend: Backend,
        sampler: Sampler,
        slots: usize,
        capacity: i64,
    ) -> Self {
        let sequences = Sequences::new(backend, slots as i64, capacity);
        let (graphs, slots) = (HashMap::new(), (0..slots).map(|_| None).collect());
        let mut new = Self { graphs, generator, backend, sampler, sequences, slots };
        // No row should wait for a capture.
        for used in (1..=new.slots.len()).filter(|_| backend.gpu.is_some()) {
            if new.covering(used) == used {
                new.run(used, false, 1);
            }
        }
        new
    }

    /// Graphs come in few sizes.
    fn covering(&self, used: usize) -> usize {
        self.backend.gpu.map_or(used, |_| used.next_power_of_two().min(self.slots.len()))
    }

    fn run(&mut self, slots: usize, any_is_special: bool, steps: usize) {
        let Self { graphs, generator, backend, sampler, sequences, .. } = self;
        let step = || {
            let mut sequences = sequences.first(slots as i64);
            let logits = generator.logits(&sequences, any_is_special);
            let chosen = if sampler.is_greedy() {
                logits.argmax(1, false)
            } else {
                // Choices within a prompt, such as a language, are never left to chance.
                let is_free = sequences.added().ge(0).unsqueeze(1);
                sampler.draw(&logits, &(sequences.present_noise() * is_free))
            };
            sequences.advance(&chosen, generator.stop_token());
        };
        for _ in 0..steps {
            match graphs.get(&(slots, any_is_special)) {
                Some(graph) => graph.replay(),
                None => {
                    step();
                    graphs.extend(
                        backend.gpu.map(|_| ((slots, any_is_special), Graph::capture(step))),
                    );
                }
            }
        }
    }

    fn upload(&self, slots: &[usize]) -> Tensor {
        self.backend.upload_slice(&slots.iter().map(|&slot| slot as i64).collect::<Vec<_>>())
    }

    /// Starts a sequence in each of these occupied slots.
    fn start(&mut self, slots: &[usize]) {
        for slots in slots.chunks(self.generator.prefill_limit()) {
            let places = self.upload(slots);
            let tasks: Vec<_> =
                slots.iter().flat_map(|&slot| &self.slots[slot]).map(|it| &it.task).collect();
            let prompts = self.generator.prefill(&tasks, &places);
            self.sequences.start(self.backend, &places, &prompts);
            for (&slot, prompt) in slots.iter().zip(prompts) {
                let occupant = self.slots[slot].as_mut().expect("it is occupied");
                occupant.steps_left = prompt.tokens.len() - 1 + prompt.limit;
                occupant.is_special = prompt.is_special;
            }
        }
    }
}

impl<G: Generator> Model for DecodeLoop<G> {
    fn room(&self) -> usize {
        self.slots.iter().filter(|slot| slot.is_none()).count().min(self.generator.prefill_limit())
    }

    fn admit(&mut self, rows: Vec<Row>) -> Vec<Chunk> {
        let (mut refused, mut filled) = (Vec::new(), Vec::new());
        let mut free = self.slots.iter_mut().enumerate().filter(|(_, slot)| slot.is_none());
        for row in rows {
            let key = row.key;
            match self.generator.open(row) {
                Ok(task) => {
                    let (index, slot) =
                        free.next().expect("no more rows come than there is room for");
                    *slot = Some(Occupant { key, task, steps_left: 0, is_special: false });
                    filled.push(index);
                }
                Err(cause) => {
                    refused.push(Chunk {
                        key,
                        is_last: true,
                        error: Some(cause),
                        ..Chunk::default()
                    });
                }
            }
        }
        self.start(&filled);
        refused
    }

    fn step(&mut self) -> Vec<Chunk> {
        let Some(last) = self.slots.iter().rposition(Option::is_some) else { return Vec::new() };
        let occupants = || self.slots.iter().flatten();
        let most = self.backend.gpu.map_or(1, |_| GPU_STEPS_BETWEEN_LOOKS);
        let steps = occupants().map(|it| it.steps_left).max().unwrap_or(1).clamp(1, most);
        self.run(self.covering(last + 1), occupants().any(|it| it.is_special), steps);
        self.slots
            .iter_mut()
            .flatten()
            .for_each(|it| it.steps_left = it.steps_left.saturating_sub(steps));

        let is_live = self.sequences.liveness();
        let mut ended: Vec<usize> =
            (0..=last).filter(|&slot| self.slots[slot].is_some() && !is_live[slot]).collect();
        if ended.is_empty() {
            return Vec::new();
        }
        let mut chunks = Vec::new();
        for (&slot, tokens) in ended.iter().zip(self.sequences.read(&self.upload(&ended))) {
            let Occupant { key, task, .. } = self.slots[slot].as_mut().expect("it is occupied");
            let chunk = Chunk { key: *key, ..self.generator.finish(task, &tokens) };
            self.slots[slot].take_if(|_| chunk.is_last);
            chunks.push(chunk);
        }
        ended.retain(|&slot| self.slots[slot].is_some());
        self.start(&ended);
        chunks
    }

    fn cancel(&mut self, key: u64) {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if slot.take_if(|occupant| occupant.key == key).is_some() {
                _ = self.sequences.is_live.get(index as i64).fill_(0);
            }
        }
    }
}
