//! A dispatcher on simulated processes and a simulated clock, all on the test's own thread.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use arrow::buffer::ScalarBuffer;
use parking_lot::Mutex;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::{Chunk, ModelInfo, Reply, Request, Row, Unreachable, Values};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{Dispatcher, Event};
use crate::models::process::{Backend, OnReply, Process};
use crate::models::state::{Fault, State};
use crate::models::testing::{Random, info};
use crate::models::{Delivery, QueuedRow, Route, Sink, clock};

/// A dispatcher that is not done after this much simulated time, or so many steps, never will be.
const TIME_LIMIT: Duration = Duration::from_secs(3600);
const STEP_LIMIT: usize = 100_000;

/// What a process does with a batch, once it has given each row a first chunk.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Act {
    Finish,
    Raise,
    FailToReach(Unreachable),
    RunOutOfMemory,
    FillDisk,
    Crash,
    Hang,
}

/// A batch that a process has started on.
#[derive(Debug)]
pub(super) struct Call {
    /// Processes are numbered in the order in which they were started.
    pub(super) process: usize,
    pub(super) keys: Vec<u64>,
    /// The rows that this process had finished before.
    pub(super) rows_done: usize,
    /// The time since the simulation began.
    pub(super) time: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Loading,
    Serving,
    Hung,
    Ended,
}

struct Child {
    spec: ModelSpec,
    on_reply: OnReply,
    life: Life,
    batches: VecDeque<Vec<u64>>,
    is_held: bool,
    rows_done: usize,
}

impl Child {
    fn has_work(&self) -> bool {
        let has_batch = !self.batches.is_empty() && !self.is_held;
        self.life == Life::Loading || self.life == Life::Serving && has_batch
    }

    fn end(&mut self) {
        self.life = Life::Ended;
        (self.on_reply)(None);
    }

    /// A model that is not a Python stage has a slot for each row of its batch.
    fn load(&mut self, most_slots: usize) {
        let batch_size = self.spec.batch_size.expect("each test gives a batch size");
        if batch_size > most_slots {
            (self.on_reply)(Some(Reply::Fatal { cause: "no room".into(), is_out_of_memory: true }));
            return self.end();
        }
        self.life = Life::Serving;
        let info = ModelInfo { is_continuous: !self.spec.is_python(), ..info(batch_size) };
        (self.on_reply)(Some(Reply::Ready { info }));
    }

    /// A row's two chunks add up to its [`answer`].
    fn run(&mut self, keys: Vec<u64>, act: Act) {
        let chunk = |key, text: String| {
            let values = Values::from_iter([("text".into(), text.into())]);
            Chunk { key, values, ..Chunk::default() }
        };
        let chunks = keys.iter().map(|&key| chunk(key, "row ".into())).collect();
        (self.on_reply)(Some(Reply::Chunks { chunks }));
        let cause = format!("{act:?}");
        let reply = match act {
            Act::Finish => {
                self.rows_done += keys.len();
                let last = |&key: &u64| Chunk { is_last: true, ..chunk(key, key.to_string()) };
                Reply::Chunks { chunks: keys.iter().map(last).collect() }
            }
            Act::Raise => Reply::Failed { keys, cause, is_out_of_memory: false, unreachable: None },
            Act::FailToReach(what) => {
                Reply::Failed { keys, cause, is_out_of_memory: false, unreachable: Some(what) }
            }
            Act::RunOutOfMemory => {
                Reply::Failed { keys, cause, is_out_of_memory: true, unreachable: None }
            }
            Act::FillDisk => Reply::Outage { keys, cause },
            Act::Crash => return self.end(),
            Act::Hang => return self.life = Life::Hung,
        };
        (self.on_reply)(Some(reply));
    }
}

/// The text that a row has if each of its chunks reached it once.
pub(super) fn answer(key: u64) -> String {
    format!("row {key}")
}

/// The processes and the warnings, which the dispatcher and the simulation both reach.
#[derive(Clone, Default)]
struct Machine {
    children: Arc<Mutex<Vec<Child>>>,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Backend for Machine {
    fn start(
        &self,
        spec: ModelSpec,
        _: usize,
        on_reply: OnReply,
    ) -> Result<Box<dyn Process>, String> {
        let mut children = self.children.lock();
        children.push(Child {
            spec,
            on_reply,
            life: Life::Loading,
            batches: VecDeque::new(),
            is_held: false,
            rows_done: 0,
        });
        Ok(Box::new(Handle { machine: self.clone(), number: children.len() - 1 }))
    }

    fn warn(&self, line: &str) {
        self.warnings.lock().push(line.into());
    }
}

struct Handle {
    machine: Machine,
    number: usize,
}

impl Process for Handle {
    fn id(&self) -> u32 {
        self.number as u32
    }

    fn send(&self, request: Request, _: Vec<ScalarBuffer<f32>>) {
        let child = &mut self.machine.children.lock()[self.number];
        match request {
            Request::Batch { rows } => {
                child.batches.push_back(rows.iter().map(|row| row.key).collect())
            }
            Request::Cancel { keys } => {
                child.batches.iter_mut().for_each(|batch| batch.retain(|key| !keys.contains(key)));
                child.batches.retain(|batch| !batch.is_empty());
                if child.life == Life::Serving {
                    (child.on_reply)(Some(Reply::Idle));
                }
            }
            Request::Hold { is_held } => child.is_held = is_held,
            Request::Load { .. } | Request::Usage { .. } => {}
        }
    }

    fn has_exited(&self) -> bool {
        self.machine.children.lock()[self.number].life == Life::Ended
    }

    fn hang_up(&self) {}

    fn stop(&mut self) -> Fault {
        self.machine.children.lock()[self.number].life = Life::Ended;
        String::from("its process ended").into()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.stop();
    }
}

pub(super) struct Simulation {
    pub(super) dispatcher: Dispatcher,
    /// Every batch that was started on, in order.
    pub(super) calls: Vec<Call>,
    /// The text or the error of each row that has ended.
    pub(super) results: BTreeMap<u64, Result<String, String>>,
    /// A model with a larger batch runs out of memory as it loads.
    pub(super) most_slots: usize,
    /// With this, processes work in any order, and may get ahead of the dispatcher.
    pub(super) random: Option<Random>,
    /// One for each submission. Dropping it abandons those rows.
    pub(super) consumers: Vec<UnboundedReceiver<Delivery>>,
    behaviour: Box<dyn FnMut(&Call) -> Act>,
    machine: Machine,
    events: mpsc::Receiver<Event>,
    submitted: usize,
    start: Instant,
}

impl Simulation {
    pub(super) fn new(spec: ModelSpec, behaviour: impl FnMut(&Call) -> Act + 'static) -> Self {
        let machine = Machine::default();
        let (sender, events) = mpsc::channel();
        Self {
            dispatcher: Dispatcher::new(spec, 1, Box::new(machine.clone()), sender, Arc::default()),
            calls: Vec::new(),
            results: BTreeMap::new(),
            most_slots: usize::MAX,
            random: None,
            consumers: Vec::new(),
            behaviour: Box::new(behaviour),
            machine,
            events,
            submitted: 0,
            start: clock::now(),
        }
    }

    pub(super) fn load(&mut self) -> Result<(), Fault> {
        self.dispatcher.start_first()?;
        self.run_until(|this| matches!(*this.dispatcher.state.borrow(), State::Ready { .. }))
    }

    pub(super) fn send(&self, event: Event) {
        self.dispatcher.events.send(event).unwrap();
    }

    pub(super) fn submit(&mut self, keys: Range<u64>) {
        let (consumer, deliveries) = unbounded_channel();
        let queued = |key| {
            let sink = Sink::new(key as usize, Route::Memory, consumer.clone());
            QueuedRow::new(Row { key, ..Row::default() }, sink)
        };
        self.submitted += keys.clone().count();
        self.send(Event::Submit(keys.map(queued).collect()));
        self.consumers.push(deliveries);
    }

    /// Runs until every row has ended, or the model has failed.
    pub(super) fn finish(&mut self) -> Result<(), Fault> {
        self.run_until(|this| this.results.len() == this.submitted)
    }

    pub(super) fn run_for(&mut self, time: Duration) {
        let end = self.time() + time;
        self.run_until(|this| this.time() >= end).unwrap();
    }

    pub(super) fn time(&self) -> Duration {
        clock::since(self.start)
    }

    pub(super) fn processes_started(&self) -> usize {
        self.machine.children.lock().len()
    }

    /// The batches that processes have been sent, and have not started on.
    pub(super) fn unstarted_batches(&self) -> usize {
        self.machine.children.lock().iter().map(|child| child.batches.len()).sum()
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        self.machine.warnings.lock().clone()
    }

    /// The dispatcher's own loop, in which time passes only when nothing else can happen.
    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<(), Fault> {
        for _ in 0..STEP_LIMIT {
            if is_done(self) {
                return Ok(());
            }
            assert!(self.time() < TIME_LIMIT, "rows were lost; these ended: {:?}", self.results);
            if self.choose(3) == 1 {
                self.work();
            }
            if let Ok(event) = self.events.try_recv() {
                self.dispatcher.handle(event)?;
            } else if !self.work() {
                clock::advance(self.dispatcher.time_to_sleep());
            }
            self.dispatcher.advance()?;
            self.collect();
        }
        panic!("the dispatcher goes round in circles; its last batch was {:?}", self.calls.last());
    }

    fn choose(&mut self, choices: usize) -> usize {
        self.random.as_mut().map_or(0, |random| random.below(choices))
    }

    /// Has one process load its model or run a batch. Says whether any had work.
    fn work(&mut self) -> bool {
        let children = Arc::clone(&self.machine.children);
        let mut children = children.lock();
        let busy =
            Vec::from_iter((0..children.len()).filter(|&number| children[number].has_work()));
        if busy.is_empty() {
            return false;
        }
        let process = busy[self.choose(busy.len())];
        let child = &mut children[process];
        match child.batches.pop_front() {
            None => child.load(self.most_slots),
            Some(keys) => {
                let call = Call { process, keys, rows_done: child.rows_done, time: self.time() };
                child.run(call.keys.clone(), (self.behaviour)(&call));
                self.calls.push(call);
            }
        }
        true
    }

    fn collect(&mut self) {
        for consumer in &mut self.consumers {
            while let Ok(Delivery::End(key, output)) = consumer.try_recv() {
                let output = output.unwrap();
                let result = match output.error {
                    Some(cause) => Err(cause),
                    None => Ok(output.values["text"].as_str().unwrap().into()),
                };
                assert!(self.results.insert(key as u64, result).is_none(), "row {key} ended twice");
            }
        }
    }
}
