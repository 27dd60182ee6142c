//! The decode loop of every autoregressive model.
//!
//! Each row has a slot in caches that are allocated once. A step covers the slots in use, has fixed
//! shapes and reads nothing back, so on a GPU it is one graph. The host looks only every few steps,
//! to hand out what has been made, and the slots of rows that have ended go to the next at once.

mod sampler;
mod sequences;
pub(crate) mod timing;
mod tokens;

use std::collections::HashMap;
use std::sync::Once;
use std::time::Instant;

use pipeline_stage::protocol::{Chunk, Row};
use pipeline_stage::serve::Model;

pub(crate) use self::sampler::Sampler;
pub(crate) use self::sequences::{CHOSEN, Prompt, Sequences};
pub(crate) use self::tokens::{TokenModel, Tokens};
use crate::backend::cuda::{Event, Gpu, Graph};
use crate::kernels::thin_product;
use crate::rows;

/// More would waste steps on rows that have ended, and fewer would leave a GPU waiting.
pub(crate) const GPU_STEPS_BETWEEN_LOOKS: usize = 4;
const TUNING_STEPS: usize = 8;
/// The part of a GPU's free memory that a default batch may take for its slots.
const SLOT_MEMORY_SHARE: f64 = 0.3;

/// In bytes.
pub(crate) fn slot_budget(gpu: Gpu) -> usize {
    (gpu.free_bytes as f64 * SLOT_MEMORY_SHARE) as usize
}

/// A default batch size.
pub(crate) fn slots_that_fit(gpu: Gpu, slot_bytes: usize, most: usize) -> usize {
    1 << (slot_budget(gpu) / slot_bytes).clamp(1, most).ilog2()
}

/// What the loop needs of a model.
pub(crate) trait Generator {
    /// A row, and how far it has got.
    type Task;

    /// The most rows to start together.
    fn start_limit(&self) -> usize;
    fn open(&mut self, row: Row) -> Result<Self::Task, String>;
    /// Readies the slots of new rows, and says how many steps each may take.
    fn start(&mut self, new: &mut [&mut Occupant<Self::Task>]);
    /// Whether a tensor that steps use has been replaced since this was last asked.
    fn has_moved(&mut self) -> bool {
        false
    }
    /// For the first `slots` slots, of which any may be idle. As part of a graph, it must not wait
    /// for the device, nor vary its shapes.
    fn step(&mut self, slots: i64, any_is_special: bool);
    /// After some steps.
    fn look(&mut self, occupants: &mut [&mut Occupant<Self::Task>]) -> Vec<Chunk>;
    /// What the last look began to fetch. The device has been given more work meanwhile.
    fn deliver(&mut self, _occupants: &mut [&mut Occupant<Self::Task>]) -> Vec<Chunk> {
        Vec::new()
    }
    /// Nothing more may be said of the row. It has no slot if that has been freed.
    fn cancel(&mut self, key: u64, slot: Option<i64>);
}

pub(crate) struct Occupant<T> {
    pub(crate) key: u64,
    pub(crate) slot: i64,
    pub(crate) task: T,
    /// At most.
    pub(crate) steps_left: usize,
    /// Asks for the model's costlier kind of step.
    pub(crate) is_special: bool,
    /// Frees the slot.
    pub(crate) has_ended: bool,
}

/// How the loop runs a model.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pace {
    pub(crate) slots: usize,
    pub(crate) steps_between_looks: usize,
    pub(crate) is_graphed: bool,
    /// Whether to find the best setting of our kernels for this GPU. It needs graphs.
    pub(crate) is_tuned: bool,
    /// Whether a row may start before all those ahead of it have ended.
    pub(crate) is_continuous: bool,
}

pub(crate) struct DecodeLoop<G: Generator> {
    /// By slots covered, and kind of step. They go before the tensors that they refer to.
    graphs: HashMap<(usize, bool), Graph>,
    pub(crate) generator: G,
    pace: Pace,
    slots: Vec<Option<Occupant<G::Task>>>,
    /// Whether a step has run since all the slots were last free.
    is_under_way: bool,
    is_look_due: bool,
}

impl<G: Generator> DecodeLoop<G> {
    pub(crate) fn new(generator: G, pace: Pace) -> Self {
        static TUNED: Once = Once::new();
        let (graphs, slots) = (HashMap::new(), (0..pace.slots).map(|_| None).collect());
        let mut new =
            Self { graphs, generator, pace, slots, is_under_way: false, is_look_due: false };
        if pace.is_tuned {
            TUNED.call_once(|| thin_product::tune(|| new.time_lone_steps()));
        }
        // No row should wait for a capture.
        for used in (1..=pace.slots).filter(|_| pace.is_graphed) {
            if new.covering(used) == used {
                new.run(used, false, 1);
            }
        }
        new
    }

    fn time_lone_steps(&mut self) -> std::time::Duration {
        let mut time = |steps| {
            let start = Instant::now();
            self.run(1, false, steps);
            Event::now().wait();
            start.elapsed()
        };
        time(2);
        let took = time(TUNING_STEPS).min(time(TUNING_STEPS));
        self.graphs.clear();
        took
    }

    /// Graphs come in few sizes.
    fn covering(&self, used: usize) -> usize {
        if self.pace.is_graphed { used.next_power_of_two().min(self.slots.len()) } else { used }
    }

    fn run(&mut self, slots: usize, any_is_special: bool, steps: usize) {
        let Self { graphs, generator, pace, .. } = self;
        let mut step = || generator.step(slots as i64, any_is_special);
        for _ in 0..steps {
            match graphs.get(&(slots, any_is_special)) {
                Some(graph) => graph.replay(),
                None => {
                    step();
                    let graph = pace.is_graphed.then(|| Graph::capture(&mut step));
                    graphs.extend(graph.map(|graph| ((slots, any_is_special), graph)));
                }
            }
        }
    }

    fn run_occupants(&mut self) {
        let occupants = || self.slots.iter().flatten();
        let wanted = occupants().map(|it| it.steps_left).max().unwrap_or(0);
        let (steps, used) = (wanted.min(self.pace.steps_between_looks), occupants().last());
        if let Some(used) = used.map(|last| last.slot as usize + 1) {
            self.run(self.covering(used), occupants().any(|it| it.is_special), steps);
            self.is_under_way = true;
        }
        self.slots
            .iter_mut()
            .flatten()
            .for_each(|it| it.steps_left = it.steps_left.saturating_sub(steps));
    }

    fn ask(
        &mut self,
        ask: impl Fn(&mut G, &mut [&mut Occupant<G::Task>]) -> Vec<Chunk>,
    ) -> Vec<Chunk> {
        let chunks = ask(&mut self.generator, &mut Vec::from_iter(self.slots.iter_mut().flatten()));
        self.free(|occupant| occupant.has_ended);
        chunks
    }

    fn free(&mut self, is_freed: impl Fn(&Occupant<G::Task>) -> bool) {
        self.slots.iter_mut().for_each(|slot| _ = slot.take_if(|occupant| is_freed(occupant)));
        self.is_under_way &= self.slots.iter().any(Option::is_some);
    }
}

impl<G: Generator> Model for DecodeLoop<G> {
    fn room(&self) -> usize {
        let is_open = self.pace.is_continuous || !self.is_under_way;
        self.slots
            .iter()
            .filter(|slot| is_open && slot.is_none())
            .count()
            .min(self.generator.start_limit())
    }

    fn admit(&mut self, rows: Vec<Row>) -> Vec<Chunk> {
        let (mut refused, mut new) = (Vec::new(), Vec::new());
        let mut free = (0..).zip(&mut self.slots).filter(|(_, place)| place.is_none());
        for row in rows {
            let key = row.key;
            match self.generator.open(row) {
                Ok(task) => {
                    let (slot, place) =
                        free.next().expect("no more rows come than there is room for");
                    let (steps_left, is_special, has_ended) = Default::default();
                    new.push(place.insert(Occupant {
                        key,
                        slot,
                        task,
                        steps_left,
                        is_special,
                        has_ended,
                    }));
                }
                Err(cause) => refused.push(rows::failure(key, cause)),
            }
        }
        if !new.is_empty() {
            self.generator.start(&mut new);
        }
        if self.generator.has_moved() && self.pace.is_graphed {
            // One of them may still be running.
            Event::now().wait();
            self.graphs.clear();
        }
        refused
    }

    fn step(&mut self) -> Vec<Chunk> {
        if !std::mem::take(&mut self.is_look_due) {
            self.run_occupants();
            let chunks = self.ask(G::deliver);
            self.is_look_due = !chunks.is_empty();
            if self.is_look_due {
                return chunks;
            }
        }
        self.ask(G::look)
    }

    fn cancel(&mut self, key: u64) {
        let slot = self.slots.iter().flatten().find(|it| it.key == key).map(|it| it.slot);
        self.generator.cancel(key, slot);
        self.free(|occupant| occupant.key == key);
    }
}
