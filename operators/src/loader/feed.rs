//! One epoch's batches, without the rows that failed or whose real length `where` drops.
//!
//! Ranks can't tell each other of failures, so each must deliver as many batches as were planned.
//! If a batch has no good row, the last good batch before it is shared out to fill its place. Those
//! batches are a group. Bad batches at the very start join the first good one.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::take;
use futures::TryStreamExt;
use pipeline_datasets::column::{ID, TEXT};
use pipeline_datasets::input::column::WARNING;

use super::dataset::Dataset;
use super::verdict::{Planned, Verdict};
use super::{aside, lost};
use crate::columns::batch;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::layout::{Destination, FEATURES, FeatureColumn, LENGTH, Layout, SAMPLE_RATE};
use crate::pipeline::Batch;
use crate::pipeline::Batches;
use pipeline_runtime::buffers::Pool;

/// A place between two batches.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Position {
    /// From 0.
    pub epoch: u64,
    /// How many of the epoch's planned batches lie before it.
    pub batch: usize,
    /// The first batch of the group that it lies in. If that is unknown, `batch` will do.
    pub group: usize,
}

impl Position {
    pub(super) fn start_of(epoch: u64) -> Self {
        Self { epoch, batch: 0, group: 0 }
    }
}

/// A batch of good rows.
pub struct Delivery {
    /// `id`, `text`, `features`, `length`, `sample_rate`, and the columns that were asked for.
    pub rows: RecordBatch,
    /// The place just after it.
    pub position: Position,
}

/// Something about a row.
pub struct Notice {
    /// The row's id.
    pub id: String,
    /// For a failure: the line, the file and the cause.
    pub message: String,
    /// Otherwise it is a warning, and the row was delivered.
    pub is_failure: bool,
}

/// A planned batch, and which of its rows are good.
struct Made {
    index: usize,
    batch: Batch,
    good: Vec<u32>,
    has_failures: bool,
}

pub(super) struct Feed {
    dataset: Arc<Dataset>,
    engine: Engine,
    planned: Vec<Vec<u32>>,
    augmented: Option<RecordBatch>,
    start: Position,
    batches: Batches,
    /// The next planned batch to arrive.
    next: usize,
    /// Where the open group starts, and its good batch.
    group: (usize, Option<Made>),
    ready: VecDeque<Delivery>,
    notices: Vec<Notice>,
}

impl Feed {
    pub(super) async fn open(
        dataset: Arc<Dataset>,
        engine: Engine,
        start: Position,
    ) -> Result<Self> {
        let (shared, epoch) = (Arc::clone(&dataset), start.epoch);
        let (planned, augmented) =
            aside(move || Ok((shared.plan(epoch), shared.augmented(epoch)?))).await?;
        if start.batch > planned.len() || start.group > start.batch {
            return Err(Error::Settings(format!(
                "the state is at batch {}, and epoch {epoch} has {}",
                start.batch,
                planned.len()
            )));
        }
        let batches =
            engine.run(&dataset.flow(&planned[start.group..], augmented.as_ref())).await?.into();
        let (next, group) = (start.group, (start.group, None));
        let (ready, notices) = Default::default();
        Ok(Self {
            dataset,
            engine,
            planned,
            augmented,
            start,
            batches,
            next,
            group,
            ready,
            notices,
        })
    }

    pub(super) fn epoch(&self) -> u64 {
        self.start.epoch
    }

    pub(super) fn batches_left(&self) -> usize {
        self.planned.len() - self.next
    }

    pub(super) fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// Unless failures are skipped, the first one ends the epoch, and is among the notices.
    pub(super) async fn next(&mut self) -> Result<Option<Delivery>> {
        let skips = self.dataset.settings().skips_failures;
        while self.ready.is_empty() {
            let Some(made) = self.receive().await? else {
                self.close_group(self.planned.len())?;
                break;
            };
            if !skips && made.has_failures {
                return Ok(None);
            } else if self.fills_empty_batches() {
                self.join_group(made).await?;
            } else if !made.good.is_empty() {
                self.deliver(&made, &made.good, made.index, made.index + 1)?;
            }
        }
        Ok(self.ready.pop_front())
    }

    /// Whether a batch may lose all its rows, while other ranks count on it.
    fn fills_empty_batches(&self) -> bool {
        let settings = self.dataset.settings();
        let loses_rows = settings.skips_failures || self.dataset.filters_decoded_rows();
        loses_rows && settings.batching.ranks > 1
    }

    fn planned(&self, index: usize) -> Planned<'_> {
        let augmented = self.augmented.as_ref();
        Planned { dataset: &self.dataset, rows: &self.planned[index], augmented }
    }

    /// Has the batches made anew, from the next on.
    async fn restart(&mut self) -> Result<()> {
        let rest = &self.planned[self.next..];
        self.batches =
            self.engine.run(&self.dataset.flow(rest, self.augmented.as_ref())).await?.into();
        Ok(())
    }

    /// A row far longer than stated may pad its batch past what memory holds. This takes such rows
    /// out of the next batch and returns their failures, or `None` if it has no such row.
    async fn leave_out_misstated_rows(&mut self) -> Result<Option<Vec<Notice>>> {
        let verdicts = self.planned(self.next).judge_measured().await?;
        let ids = self.dataset.manifest.rows()[ID].as_string::<i64>();
        let rows = &self.planned[self.next];
        let mut kept = Vec::new();
        let mut failures = Vec::new();
        for (&row, verdict) in rows.iter().zip(verdicts) {
            match verdict {
                Verdict::Good => kept.push(row),
                Verdict::Filtered => {}
                Verdict::Failed(message) => {
                    let id = ids.value(row as usize).into();
                    failures.push(Notice { id, message, is_failure: true });
                }
            }
        }
        // A batch can't be empty, so one row stays, and is dropped once it is decoded.
        kept.extend(rows.first().filter(|_| kept.is_empty()));
        if kept.len() == rows.len() {
            return Ok(None);
        }
        self.planned[self.next] = kept;
        self.restart().await?;
        Ok(Some(failures))
    }

    async fn receive(&mut self) -> Result<Option<Made>> {
        let index = self.next;
        let mut received = self.batches.try_next().await;
        let mut has_failures = false;
        if matches!(received, Err(Error::OutOfMemory(_)))
            && index < self.planned.len()
            && let Some(failures) = self.leave_out_misstated_rows().await?
        {
            has_failures = !failures.is_empty();
            self.notices.extend(failures.into_iter().filter(|_| index >= self.start.batch));
            received = self.batches.try_next().await;
        }
        let Some(batch) = received? else { return Ok(None) };
        self.next += 1;
        let verdicts = self.planned(index).judge_decoded(&batch)?;
        let warnings = batch.record_batch()[WARNING].as_string::<i64>();
        let mut good = Vec::new();
        for (place, (row, verdict)) in batch.rows().zip(verdicts).enumerate() {
            let is_failure = matches!(verdict, Verdict::Failed(_));
            has_failures |= is_failure;
            let message = match verdict {
                Verdict::Good => {
                    good.push(place as u32);
                    warnings.is_valid(place).then(|| warnings.value(place).into())
                }
                Verdict::Filtered => None,
                Verdict::Failed(error) => Some(error),
            };
            if let Some(message) = message.filter(|_| index >= self.start.batch) {
                self.notices.push(Notice { id: row.id().into(), message, is_failure });
            }
        }
        Ok(Some(Made { index, batch, good, has_failures }))
    }

    async fn join_group(&mut self, made: Made) -> Result<()> {
        if !made.good.is_empty() {
            if self.group.1.is_some() {
                self.close_group(made.index)?;
            }
            self.group.1 = Some(made);
        } else if self.group.1.is_none() && self.group.0 > 0 {
            // It was started inside a group, by another rank's state.
            self.group.0 -= 1;
            self.next = self.group.0;
            self.notices.clear();
            self.restart().await?;
        }
        Ok(())
    }

    /// Shares the group's good rows among its batches. Too few rows are repeated.
    fn close_group(&mut self, end: usize) -> Result<()> {
        let (first, made) = std::mem::replace(&mut self.group, (end, None));
        let settings = self.dataset.settings();
        let Some(made) = made else {
            if first == end || !self.fills_empty_batches() {
                return Ok(());
            }
            let failure = self.notices.iter().rfind(|notice| notice.is_failure);
            let cause = failure.map_or("none is of a length that meets `where`", |it| &it.message);
            let rank = settings.rank;
            return Err(Error::TooManyErrors(format!("every row of rank {rank} failed: {cause}")));
        };
        let (rows, parts) = (made.good.len(), end - first);
        for index in first.max(self.start.batch)..end {
            let from = (index - first) * rows / parts;
            let to = ((index - first + 1) * rows / parts).max(from + 1);
            let group = if index + 1 == end { end } else { first };
            self.deliver(&made, &made.good[from..to], index, group)?;
        }
        Ok(())
    }

    fn deliver(&mut self, made: &Made, chosen: &[u32], index: usize, group: usize) -> Result<()> {
        let (all, planned) = (made.batch.record_batch(), &self.planned[made.index]);
        let is_whole = chosen.len() == all.num_rows();
        let places = UInt32Array::from(chosen.to_vec());
        let mut columns = Vec::new();
        for name in [ID, TEXT, FEATURES, LENGTH, SAMPLE_RATE] {
            let column = match name {
                _ if is_whole => Arc::clone(&all[name]),
                FEATURES => self.pad_again(&made.batch, chosen).map_err(Error::from_engine)?,
                _ => take(&all[name], &places, None).map_err(lost)?,
            };
            columns.push((name.to_string(), column));
        }
        let rows = UInt32Array::from_iter_values(chosen.iter().map(|&it| planned[it as usize]));
        for (name, array) in &self.dataset.carried {
            columns.push((name.clone(), take(array, &rows, None).map_err(lost)?));
        }
        let position = Position { epoch: self.start.epoch, batch: index + 1, group };
        self.ready.push_back(Delivery { rows: batch(columns).map_err(lost)?, position });
        Ok(())
    }

    /// Some rows' features, padded to the longest of them.
    fn pad_again(&self, batch: &Batch, chosen: &[u32]) -> datafusion::error::Result<ArrayRef> {
        let layout = Layout {
            features: self.dataset.features().clone(),
            destination: Destination::Consumer,
        };
        let rows: Vec<_> = batch.rows().collect();
        let lengths = chosen.iter().map(|&row| batch.lengths()[row as usize] as usize).collect();
        let mut features = FeatureColumn::new(&layout, lengths, &Pool::new(0))?;
        for (mut slot, &row) in features.slots().zip(chosen) {
            slot.frames().copy_from_slice(rows[row as usize].features());
            slot.pad();
        }
        features.finish()
    }
}
