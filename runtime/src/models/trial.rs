//! Rows that a new process tries with nothing beside them, to learn whose fault a failure was.

use std::time::{Duration, Instant};

use arrow::buffer::ScalarBuffer;
use pipeline_stage::protocol::Row;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::clock;
use super::queue::QueuedRow;
use super::sink::{Delivery, Route, Sink};

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A row with more features than this is not kept as a control.
const MAX_CONTROL_BYTES: usize = 64 << 20;

/// A copy of a small row. If even that fails, the machine is at fault.
#[derive(Clone)]
pub(super) struct Control {
    row: Row,
    audio: ScalarBuffer<f32>,
    length: f64,
}

impl Control {
    pub(super) fn of(queued: &QueuedRow) -> Self {
        Self { row: queued.row.clone(), audio: queued.audio.clone(), length: queued.length() }
    }

    /// Keeps a row that has succeeded, if it is so much smaller than `kept` as to be worth a copy.
    pub(super) fn keep_smaller(kept: &mut Option<Self>, done: &QueuedRow) {
        let is_smaller = kept.as_ref().is_none_or(|kept| done.length() < kept.length / 2.0);
        if is_smaller && size_of_val(&done.audio[..]) <= MAX_CONTROL_BYTES {
            // Sharing its features would keep those of its whole batch in memory.
            *kept = Some(Self { audio: done.audio.to_vec().into(), ..Self::of(done) });
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    /// The rows are the first that the process gets.
    #[default]
    Retry,
    /// A control runs, while the one row that is under suspicion waits.
    Control,
    /// The control has passed, so if that row fails again it is at fault.
    Verdict,
}

#[derive(Default)]
pub(super) struct Trial {
    /// The rows that are yet to be sent.
    pub(super) rows: Vec<QueuedRow>,
    pub(super) phase: Phase,
    control: Option<QueuedRow>,
    /// A row counts as abandoned once nothing receives its results.
    control_results: Option<UnboundedReceiver<Delivery>>,
    /// When it first failed through no fault of a row's, and how often it has.
    outage_start: Option<Instant>,
    pub(super) outages: u32,
}

impl Trial {
    pub(super) fn retrying(self, rows: Vec<QueuedRow>) -> Self {
        Self { rows, phase: Phase::Retry, control: None, ..self }
    }

    pub(super) fn after_control(self, control: Control) -> Self {
        let (consumer, results) = unbounded_channel();
        let mut queued = QueuedRow::new(control.row, Sink::new(0, Route::Nowhere, consumer));
        queued.audio = control.audio;
        queued.seconds = control.length;
        Self {
            phase: Phase::Control,
            control: Some(queued),
            control_results: Some(results),
            ..self
        }
    }

    /// What its process is to run, now that it has nothing. With `None` the trial is over.
    pub(super) fn next_batch(&mut self) -> Option<Vec<QueuedRow>> {
        if let Some(control) = self.control.take() {
            return Some(vec![control]);
        }
        if self.phase == Phase::Control {
            self.phase = Phase::Verdict;
            self.control_results = None;
        }
        Some(std::mem::take(&mut self.rows)).filter(|rows| !rows.is_empty())
    }

    /// Time in which this process was stopped does not count as waiting.
    pub(super) fn excuse_pause(&mut self, pause: Duration) {
        self.outage_start = self.outage_start.map(|start| clock::now().min(start + pause));
    }

    /// Counts one more outage. Returns the pause before the next attempt, or `None` once outages
    /// have gone on for `patience_s`.
    pub(super) fn pause_for_outage(&mut self, patience_s: f64) -> Option<Duration> {
        let waited = clock::since(*self.outage_start.get_or_insert_with(clock::now));
        self.outages += 1;
        match self.outages {
            // A new process is all that it takes to cure a leak.
            1 => Some(Duration::ZERO),
            _ if waited.as_secs_f64() >= patience_s => None,
            _ => Some((waited / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)),
        }
    }
}
