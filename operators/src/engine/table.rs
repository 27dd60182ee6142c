//! A table that comes back to the client: the rows that a job would write, in the input's order.
//!
//! The input is read only as fast as its rows are taken. A piece's rows are held until it ends, so a
//! retry repeats none, and no plan ever waits for the consumer while an earlier one needs its room.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use datafusion::common::runtime::SpawnedTask;
use futures::stream::FuturesOrdered;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pipeline_datasets::column;
use pipeline_datasets::input::Input;
use pipeline_flow::{Flow, Source, TableSink};
use pipeline_runtime::scheduler::Demand;
use tokio::sync::mpsc;

use super::delivery::Outlet;
use super::outline::Outline;
use super::pace::{MOST_ROWS, Pace};
use super::pieces::{Assignment, rows_of_long_recordings};
use super::planner::{Ending, Piece};
use super::quota::Quota;
use super::run::{Run, spawn};
use super::{Engine, LoadedSteps};
use crate::chain::Chain;
use crate::cluster::Running;
use crate::columns::slice_bytes;
use crate::error::{Error, Result};
use crate::parents::Parents;
use crate::progress::Progress;
use crate::row_columns::with_positions;
use crate::shard::settings::stored_features;
use crate::shard::tabulate::Tabulate;
use crate::source::open_once;
use crate::sql_steps::EarlyFilter;
use crate::step::StepLog;
use crate::step::node::Node;
use crate::threads::blocking;

/// Audio is read in smaller stretches than other rows, since each of its rows may take a request.
const READ_CLIPS: usize = 1024;
/// Finished pieces that may wait behind a slow one, for each that runs.
const WAITING_PER_SLOT: usize = 1;
/// A plan holds its piece's input rows, so few are kept.
const KEPT_PLANS: usize = 2;

/// What all of a table's pieces share.
struct Table {
    engine: Engine,
    chain: Arc<Chain>,
    parents: Parents,
    early_filter: EarlyFilter,
    form: Tabulate,
    pace: Mutex<Pace>,
    progress: Arc<Mutex<Progress>>,
}

impl Engine {
    pub(super) async fn run_table(
        &self,
        flow: &Flow,
        steps: &LoadedSteps,
        sink: &TableSink,
    ) -> Result<Run> {
        let mut chain = Chain::clone(&steps.chain).cropped_like(sink.features.as_ref());
        if let Some(features) = &sink.features {
            features.validate().map_err(|error| Error::Settings(error.to_string()))?;
            chain.add_sink_decoding(features.clone());
        }
        Ok(self.tabulate(flow, steps, chain, Tabulate::Table, Quota::unlimited()).await?.0)
    }

    /// Takes the flow's rows through `chain`, which has some or all of its `steps`, until `quota` is met.
    pub(super) async fn tabulate(
        &self,
        flow: &Flow,
        steps: &LoadedSteps,
        chain: Chain,
        form: Tabulate,
        quota: Quota,
    ) -> Result<(Run, Input)> {
        let source = Source { columns: steps.columns().clone(), ..flow.source.clone() };
        let whole_chain = Arc::clone(&steps.chain);
        let storage = self.resources().storage.clone();
        let open = move || {
            let input = open_once(&storage, &source)?;
            let heard = chain.file_features().cloned();
            let row_seconds = heard.as_ref().map_or(0.0, |_| input.row_seconds());
            stored_features(input.stored_features(), heard)?;
            let parents = Parents::of(&input, &source.columns, &whole_chain)?;
            Ok((input, parents, Arc::new(chain), row_seconds))
        };
        let (input, parents, chain, row_seconds) = blocking(open).await?;
        input.warnings().iter().cloned().for_each(&**self.notices());

        let total_rows = input.estimated_rows();
        let share = (total_rows as usize).div_ceil(self.capacity(&chain, Demand::THREADS).await?);
        let most_at_first = match rows_of_long_recordings(&chain, row_seconds) {
            _ if chain.makes_frames() => 1,
            Some(rows) => rows.min(share),
            None => share,
        };
        let progress = Arc::new(Mutex::new(Progress { total_rows, ..Progress::default() }));
        let mut table = Table {
            engine: self.clone(),
            chain,
            parents,
            early_filter: EarlyFilter::default(),
            form,
            pace: Mutex::new(Pace::new(most_at_first)),
            progress: Arc::clone(&progress),
        };
        // This also finds steps that don't fit the input, before any row is read.
        let outline = Outline::of(&table.piece(RecordBatch::new_empty(input.schema()))?.0)?;
        table.early_filter = outline.early_filter;
        let schema = without_positions(RecordBatch::new_empty(outline.schema)).schema();
        let read = input.clone();
        let work = async move |outlet| Arc::new(table).send_all(read, quota, outlet).await;
        let mut run = Run::start(self, |plans| Ok(spawn(1, plans, work)))?;
        run.schema = Some(schema);
        run.progress = progress;
        Ok((run, input))
    }
}

/// A piece that has ended.
struct Finished {
    input_rows: usize,
    batches: Vec<RecordBatch>,
}

impl Table {
    /// The log has the rows that were dropped before the piece was made.
    fn piece(&self, rows: RecordBatch) -> Result<(Piece, StepLog)> {
        let rows = self.parents.prepare(rows).and_then(|rows| with_positions(&rows));
        let (rows, dropped) =
            rows.and_then(|rows| self.early_filter.apply(rows)).map_err(Error::from_engine)?;
        let batch_size = self.engine.batch_size(&self.chain);
        Ok((Piece::new(&self.chain, rows, batch_size, Ending::Table(self.form)), dropped))
    }

    async fn send_all(self: Arc<Self>, input: Input, quota: Quota, outlet: Outlet) -> Result<()> {
        let (sender, stretches) = mpsc::channel(1);
        let unstarted = RecordBatch::new_empty(input.schema());
        let table = Arc::clone(&self);
        let reading = blocking(move || table.read(&input, &sender));
        let sending = self.run_pieces(unstarted, stretches, quota, &outlet);
        // The rows before a fault in the input are delivered first.
        let (read, sent) = tokio::try_join!(async { Ok(reading.await) }, sending)?;
        let mut progress = self.progress.lock();
        progress.total_rows = progress.rows;
        read.map(|()| sent)
    }

    /// Cuts the input's `stretches` into pieces, and sends their rows on in order.
    async fn run_pieces(
        self: &Arc<Self>,
        mut unstarted: RecordBatch,
        mut stretches: mpsc::Receiver<RecordBatch>,
        mut quota: Quota,
        outlet: &Outlet,
    ) -> Result<()> {
        // Each piece is a task of its own, so that it goes on while the consumer is waited for.
        let mut running = FuturesOrdered::new();
        let mut has_more = true;
        loop {
            let piece_rows = self.pace.lock().rows().next_multiple_of(self.chain.function_batch());
            let demand = Demand { most_for_models: usize::MAX, ..Demand::of(piece_rows) };
            let slots = self.engine.capacity(&self.chain, demand).await?;
            let has_room = quota.room() > 0 && running.len() < slots * (1 + WAITING_PER_SLOT);
            if has_room && unstarted.num_rows() > 0 {
                let count = piece_rows.min(quota.room()).min(unstarted.num_rows());
                let work = Arc::clone(self).run(unstarted.slice(0, count), demand, outlet.clone());
                running.push_back(SpawnedTask::spawn(work).join_unwind());
                unstarted = unstarted.slice(count, unstarted.num_rows() - count);
                quota.start(count);
                continue;
            }
            tokio::select! {
                biased;
                Some(finished) = running.next() => {
                    let finished = finished.map_err(|error| Error::Execution(error.to_string()))??;
                    let results = finished.batches.iter().map(RecordBatch::num_rows).sum();
                    quota.finish(finished.input_rows, results);
                    self.send(finished.batches, outlet).await;
                }
                rows = stretches.recv(), if has_room && has_more => match rows {
                    Some(rows) => unstarted = rows,
                    None => has_more = false,
                },
                else => return Ok(()),
            }
        }
    }

    /// Reads the input until it ends, or nobody wants its rows.
    fn read(&self, input: &Input, stretches: &mpsc::Sender<RecordBatch>) -> Result<()> {
        let rows = if self.chain.file_features().is_some() { READ_CLIPS } else { MOST_ROWS };
        for read in input.pieces(rows.next_multiple_of(self.chain.function_batch())) {
            if stretches.blocking_send(read?.rows()).is_err() {
                break;
            }
        }
        Ok(())
    }

    async fn run(
        self: Arc<Self>,
        rows: RecordBatch,
        demand: Demand,
        outlet: Outlet,
    ) -> Result<Finished> {
        let count = rows.num_rows();
        let table = Arc::clone(&self);
        // A filter may open files, to check the durations that the input states.
        let (piece, dropped_early) = &blocking(move || table.piece(rows)).await?;
        // Of several attempts, the furthest counts.
        let counted = AtomicU64::new(0);
        let reach = &|rows: u64| {
            let before = counted.fetch_max(rows, Ordering::Relaxed);
            self.progress.lock().rows += rows.saturating_sub(before);
        };
        let attempt = |assignment: Assignment| async move {
            let start = Instant::now();
            let Running { plan, mut stream } = assignment.start(piece)?;
            let mut held = Vec::new();
            let mut bytes = 0;
            while let Some(rows) = stream.try_next().await? {
                let Some(&last) = positions(&rows).last() else { continue };
                assignment.reach(last as usize + 1);
                reach(u64::from(last) + 1);
                bytes += slice_bytes(&rows)?;
                held.push(rows);
            }
            Ok::<(_, _, Duration, _), _>((plan, held, start.elapsed(), bytes))
        };
        let task = self.engine.task(&self.chain, count, demand);
        let (plan, held, time, bytes) = self.engine.schedule(task, attempt).await?;
        reach(count as u64);
        let mut with_results = Vec::from_iter(held.iter().flat_map(positions));
        with_results.dedup();
        let dropped = piece.rows.num_rows().saturating_sub(with_results.len());
        self.progress.lock().dropped_rows += dropped as u64;
        self.pace.lock().note(count, time, bytes);
        if let Some(last) = plan.downcast_ref::<Node>() {
            last.meters.receive(dropped_early);
        }
        outlet.keep_plan(plan, KEPT_PLANS).await?;
        let batches = held.into_iter().map(without_positions).collect();
        Ok(Finished { input_rows: count, batches })
    }

    async fn send(&self, batches: Vec<RecordBatch>, outlet: &Outlet) {
        for rows in batches {
            {
                let mut progress = self.progress.lock();
                progress.written_rows += rows.num_rows() as u64;
                progress.errors += (rows.num_rows() - rows[column::ERROR].null_count()) as u64;
            }
            _ = outlet.sender.send(Ok(rows)).await;
        }
    }
}

/// For each row, the place in its piece of the input row that it came from.
fn positions(rows: &RecordBatch) -> &[u32] {
    rows.column(rows.num_columns() - 1).as_primitive::<UInt32Type>().values()
}

fn without_positions(mut rows: RecordBatch) -> RecordBatch {
    rows.remove_column(rows.num_columns() - 1);
    rows
}
