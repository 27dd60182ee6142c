//! The decode loop of every autoregressive model.
//!
//! Each row has a slot in caches that are allocated once. A step covers the slots in use, has fixed
//! shapes and reads nothing back, so on a GPU it is one graph. The host looks only every few steps,
//! to hand out what has been made, and the slots of rows that have ended go to the next at once.

mod beams;
mod sampler;
mod sequences;
pub(crate) mod timing;

use std::collections::HashMap;
use std::sync::Once;
use std::time::Instant;

use pipeline_stage::protocol::{Chunk, Row};
use pipeline_stage::serve::Model;

pub(crate) use self::beams::{Beams, Search};
pub(crate) use self::sampler::Sampler;
pub(crate) use self::sequences::{CHOSEN, Prompt, Sequence, Sequences};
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
    /// What it hands out.
    type Output;

    /// The most rows to start together.
    fn start_limit(&self) -> usize;
    /// Readies the slots of new rows, and says how many steps each may take.
    fn start(&mut self, new: &mut [&mut Occupant<Self::Task>]);
    /// Whether a tensor that steps use has been replaced since this was last asked.
    fn has_moved(&mut self) -> bool {
        false
    }
    /// For the first `slots` slots, of which any may be idle. As part of a graph, it must not wait
    /// for the device, nor vary its shapes. `extras` has the bits of every [`Occupant::extras`].
    fn step(&mut self, slots: i64, extras: u8);
    /// After some steps.
    fn look(&mut self, occupants: &mut [&mut Occupant<Self::Task>]) -> Vec<Self::Output>;
    /// What the last look began to fetch. The device has been given more work meanwhile.
    fn deliver(&mut self, _occupants: &mut [&mut Occupant<Self::Task>]) -> Vec<Self::Output> {
        Vec::new()
    }
    /// Nothing more may be said of the row. It has no slot if that has been freed.
    fn cancel(&mut self, key: u64, slot: Option<i64>);
}

/// A generator whose tasks are whole rows, which makes its loop a [`Model`].
pub(crate) trait RowGenerator: Generator<Output = Chunk> {
    fn open(&mut self, row: Row) -> Result<Self::Task, String>;
}

pub(crate) struct Occupant<T> {
    /// Its row's. A row may occupy several slots.
    pub(crate) key: u64,
    pub(crate) slot: i64,
    pub(crate) task: T,
    /// At most.
    pub(crate) steps_left: usize,
    /// A bit for each kind of further work that it needs in a step. The model gives their meaning.
    pub(crate) extras: u8,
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
    /// By slots covered, and extras. They go before the tensors that they refer to.
    graphs: HashMap<(usize, u8), Graph>,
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
                new.run(used, 0, 1);
            }
        }
        new
    }

    fn time_lone_steps(&mut self) -> std::time::Duration {
        let mut time = |steps| {
            let start = Instant::now();
            self.run(1, 0, steps);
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

    fn run(&mut self, slots: usize, extras: u8, steps: usize) {
        let Self { graphs, generator, pace, .. } = self;
        let mut step = || generator.step(slots as i64, extras);
        for _ in 0..steps {
            match graphs.get(&(slots, extras)) {
                Some(graph) => graph.replay(),
                None => {
                    step();
                    let graph = pace.is_graphed.then(|| Graph::capture(&mut step));
                    graphs.extend(graph.map(|graph| ((slots, extras), graph)));
                }
            }
        }
    }

    fn run_occupants(&mut self) {
        let occupants = || self.slots.iter().flatten();
        let wanted = occupants().map(|it| it.steps_left).max().unwrap_or(0);
        let (steps, used) = (wanted.min(self.pace.steps_between_looks), occupants().last());
        if let Some(used) = used.map(|last| last.slot as usize + 1) {
            let extras = occupants().fold(0, |all, it| all | it.extras);
            self.run(self.covering(used), extras, steps);
            self.is_under_way = true;
        }
        self.slots
            .iter_mut()
            .flatten()
            .for_each(|it| it.steps_left = it.steps_left.saturating_sub(steps));
    }

    fn ask(
        &mut self,
        ask: impl Fn(&mut G, &mut [&mut Occupant<G::Task>]) -> Vec<G::Output>,
    ) -> Vec<G::Output> {
        let made = ask(&mut self.generator, &mut Vec::from_iter(self.slots.iter_mut().flatten()));
        self.free(|occupant| occupant.has_ended);
        made
    }

    fn free(&mut self, is_freed: impl Fn(&Occupant<G::Task>) -> bool) {
        self.slots.iter_mut().for_each(|slot| _ = slot.take_if(|occupant| is_freed(occupant)));
        self.is_under_way &= !self.is_idle();
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.slots.iter().all(Option::is_none)
    }

    /// How many slots may be filled now.
    pub(crate) fn open_slots(&self) -> usize {
        let is_open = self.pace.is_continuous || !self.is_under_way;
        self.slots.iter().filter(|slot| is_open && slot.is_none()).count()
    }

    /// Gives each task a slot, under its row's key.
    pub(crate) fn start(&mut self, tasks: Vec<(u64, G::Task)>) {
        let mut free = (0..).zip(&mut self.slots).filter(|(_, place)| place.is_none());
        let mut new = Vec::new();
        for (key, task) in tasks {
            let (slot, place) = free.next().expect("no more tasks come than there is room for");
            let occupant = Occupant { key, slot, task, steps_left: 0, extras: 0, has_ended: false };
            new.push(place.insert(occupant));
        }
        if !new.is_empty() {
            self.generator.start(&mut new);
        }
        if self.generator.has_moved() && self.pace.is_graphed {
            // One of them may still be running.
            Event::now().wait();
            self.graphs.clear();
        }
    }

    /// Takes a few steps, and hands out what they have made.
    pub(crate) fn advance(&mut self) -> Vec<G::Output> {
        if !std::mem::take(&mut self.is_look_due) {
            self.run_occupants();
            let made = self.ask(G::deliver);
            self.is_look_due = !made.is_empty();
            if self.is_look_due {
                return made;
            }
        }
        self.ask(G::look)
    }

    /// Frees all of a row's slots.
    pub(crate) fn evict(&mut self, key: u64) {
        let own = self.slots.iter().flatten().filter(|it| it.key == key);
        let slots = Vec::from_iter(own.map(|it| it.slot));
        if slots.is_empty() {
            self.generator.cancel(key, None);
        }
        slots.into_iter().for_each(|slot| self.generator.cancel(key, Some(slot)));
        self.free(|occupant| occupant.key == key);
    }
}

impl<G: RowGenerator> Model for DecodeLoop<G> {
    fn room(&self) -> usize {
        self.open_slots().min(self.generator.start_limit())
    }

    fn admit(&mut self, rows: Vec<Row>) -> Vec<Chunk> {
        let (mut refused, mut tasks) = (Vec::new(), Vec::new());
        for row in rows {
            let key = row.key;
            match self.generator.open(row) {
                Ok(task) => tasks.push((key, task)),
                Err(cause) => refused.push(rows::failure(key, cause)),
            }
        }
        self.start(tasks);
        refused
    }

    fn step(&mut self) -> Vec<Chunk> {
        self.advance()
    }

    fn cancel(&mut self, key: u64) {
        self.evict(key);
    }
}
