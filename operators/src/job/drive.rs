//! Feeds a fleet the shards that are missing, reading the input only as fast as they are written.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, take_record_batch};
use arrow::datatypes::{Field, Schema};
use datafusion::common::exec_err;
use datafusion::error::Result as PlanResult;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use pipeline_datasets::column;
use pipeline_datasets::input::{Piece, container};
use pipeline_datasets::output::{Pass, Receipt, Tally};
use pipeline_datasets::storage::is_s3;
use serde_json::json;
use tokio::sync::mpsc;

use super::prepare::{Prepared, Started};
use super::progress::{Ledger, Progress};
use super::summary::RunSummary;
use super::table::POSITION;
use super::{Event, stages};
use crate::error::{Error, Result};
use crate::fleet::{Fleet, Lane, Pace, Workers};
use crate::nodes::Node;
use crate::nodes::control::parse_reply;
use crate::nodes::stamp::Stamp;
use crate::nodes::write::{Write, WriteReply};
use crate::runtime::threads::blocking;
use crate::trace;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// One shard to write.
struct Task {
    /// Those to decode.
    rows: RecordBatch,
    order: Arc<Write>,
}

impl Task {
    /// With the rows that the filter dropped before decoding.
    fn input_rows(&self) -> u64 {
        self.order
            .retried
            .as_ref()
            .map_or(self.order.blank.tally.filtered, |rows| rows.len() as u64)
    }
}

struct Planner {
    prepared: Arc<Prepared>,
    done: Arc<BTreeMap<u64, Receipt>>,
    pass: Pass,
    job_id: String,
    shard_rows: usize,
}

impl Planner {
    /// Returns the number of shards in the whole job.
    fn send_tasks(self, tasks: mpsc::Sender<Task>) -> Result<u64> {
        let mut shards = 0;
        for piece in self.prepared.input.pieces(self.shard_rows) {
            let piece = piece?;
            let task =
                trace::within("plan", || self.task(shards, &piece)).map_err(Error::from_engine)?;
            if task.is_some_and(|task| tasks.blocking_send(task).is_err()) || tasks.is_closed() {
                break;
            }
            shards += 1;
        }
        Ok(shards)
    }

    fn task(&self, shard: u64, piece: &Piece) -> PlanResult<Option<Task>> {
        let Prepared { job, settings, filter, .. } = &*self.prepared;
        let retried = match self.done.get(&shard) {
            Some(earlier) if job.retry_errors && !earlier.failed.is_empty() => {
                Some(earlier.failed.clone())
            }
            Some(_) => return Ok(None),
            None => None,
        };
        let all = with_positions(piece.rows())?;
        let tally = Tally { shards: 1, filtered: all.num_rows() as u64, ..Tally::default() };
        let probes =
            if matches!(job.workers, Workers::Threads(_)) { Vec::new() } else { probes(&all) };
        let rows = match (&retried, filter.keeps_before_decoding(&all)?) {
            (Some(failed), _) if failed.iter().any(|&row| row as usize >= all.num_rows()) => {
                return exec_err!("shard {shard} has rows that the input lacks");
            }
            (Some(failed), _) => take_record_batch(&all, &UInt32Array::from(failed.clone()))?,
            (None, Some(keeps)) => filter_record_batch(&all, &keeps)?,
            (None, None) => all,
        };
        let order = Write {
            pass: self.pass.clone(),
            settings: Arc::clone(settings),
            blank: Receipt {
                job: self.job_id.clone(),
                shard,
                piece: piece.digest(),
                tally,
                ..Receipt::default()
            },
            probes,
            retried,
        };
        Ok(Some(Task { order: Arc::new(order), rows }))
    }
}

/// A few files from all over the piece: objects, and local files that this process can open.
fn probes(rows: &RecordBatch) -> Vec<String> {
    const PROBES: usize = 8;
    let paths = rows[column::PATH]
        .as_string::<i64>()
        .iter()
        .step_by(rows.num_rows().div_ceil(PROBES).max(1));
    let is_there =
        |path: &&str| is_s3(path) || Path::new(path).is_file() && File::open(path).is_ok();
    paths.flatten().map(container).filter(is_there).map(String::from).collect()
}

fn with_positions(rows: RecordBatch) -> PlanResult<RecordBatch> {
    let (schema, mut columns, len) = rows.into_parts();
    columns.push(Arc::new(UInt32Array::from_iter_values(0..len as u32)));
    let mut fields = schema.fields().to_vec();
    fields.push(Arc::new(Field::new(POSITION, arrow::datatypes::DataType::UInt32, false)));
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
}

struct Driver<'a> {
    started: &'a Started,
    start: Instant,
    ledger: Mutex<Ledger>,
    run: Mutex<RunSummary>,
}

impl Driver<'_> {
    async fn write(&self, fleet: &Fleet, task: Task) -> Result<()> {
        let attempt = |lane, pace| self.attempt(&task, lane, pace);
        let (receipt, worker) = fleet.run(task.rows.num_rows(), attempt).await?;
        self.ledger.lock().settle(
            &receipt,
            task.input_rows(),
            self.started.done.get(&receipt.shard),
        );
        let mut run = self.run.lock();
        (run.rows, run.shards) = (run.rows + task.input_rows(), run.shards + 1);
        if !worker.is_empty() {
            *run.workers.entry(worker).or_default() += 1;
        }
        Ok(())
    }

    async fn attempt(
        &self,
        task: &Task,
        lane: Arc<Lane>,
        pace: Arc<Pace>,
    ) -> PlanResult<(Receipt, String)> {
        let Prepared { job, chain, settings, .. } = &*self.started.prepared;
        let _span = trace::task("shard", std::process::id()).with(|| {
            let worker = Some(&lane.url).filter(|url| !url.is_empty());
            json!({"shard": task.order.blank.shard, "rows": task.rows.num_rows(), "worker": worker})
        });
        let chain = stages::for_shard(chain, &task.order);
        let stages = |mut scan| {
            if job.times_batches {
                scan = Node::<Stamp>::plan(Stamp, Some(scan))?;
            }
            let decoded = stages::plan(scan, &chain, settings, Some(lane.prefetch_bytes()))?;
            Node::<Write>::plan(Arc::clone(&task.order), Some(decoded))
        };
        // A video may take minutes, so its file doesn't wait for those of other rows.
        let batch_size = if settings.writes_frames { 1 } else { job.batch_size };
        let mut replies = lane.placement().run_piece(&task.rows, batch_size, stages).await?;
        while let Some(reply) = replies.try_next().await? {
            match parse_reply(&reply)? {
                WriteReply::Step(step) => {
                    pace.reach(step.rows as usize);
                    self.run.lock().first_batch_s.get_or_insert(self.start.elapsed().as_secs_f64());
                    self.ledger.lock().advance(task.order.blank.shard, step);
                }
                WriteReply::Latency(seconds) => self.run.lock().latencies_s.push(seconds),
                WriteReply::Committed(receipt) => return Ok((receipt, lane.url.clone())),
            }
        }
        exec_err!("shard {} ended with no receipt", task.order.blank.shard)
    }

    fn note_progress(&self) -> Progress {
        let progress = self.ledger.lock().progress();
        self.run.lock().progress.note(self.start.elapsed(), &progress);
        progress
    }

    fn check_errors(&self) -> Result<()> {
        let (limit, ledger) = (self.started.prepared.job.max_errors, self.ledger.lock());
        limit.map_or(Ok(()), |limit| limit.check(&ledger.progress(), &ledger.failures))
    }
}

/// Returns the number of shards in the whole job, and what this run did.
pub(super) async fn write_shards(
    started: &Started,
    fleet: &Fleet,
    start: Instant,
    on_event: &(dyn Fn(Event) + Sync),
) -> Result<(u64, RunSummary)> {
    let Started { prepared, lock, file, done } = started;
    let ledger =
        Ledger::new(prepared.input.estimated_rows(), done.values(), prepared.job.retry_errors);
    let driver = Driver { started, start, ledger: ledger.into(), run: Mutex::default() };
    let planner = Planner {
        prepared: Arc::clone(prepared),
        done: Arc::clone(done),
        pass: lock.claim().pass(),
        job_id: file.id.clone(),
        shard_rows: file.shard_rows,
    };
    let (sender, mut tasks) = mpsc::channel(1);
    let writing = stream::poll_fn(move |context| tasks.poll_recv(context))
        .map(Ok)
        .try_for_each_concurrent(fleet.capacity(), |task| async {
            driver.check_errors()?;
            driver.write(fleet, task).await
        });
    let work = async { tokio::try_join!(blocking(move || planner.send_tasks(sender)), writing) };
    let shards = {
        let mut work = std::pin::pin!(work);
        loop {
            on_event(Event::Progress(driver.note_progress()));
            driver.check_errors()?;
            if let Ok(result) = tokio::time::timeout(REPORT_INTERVAL, &mut work).await {
                break result?.0;
            }
        }
    };
    driver.ledger.lock().close();
    driver.note_progress();
    driver.check_errors()?;
    Ok((shards, driver.run.into_inner()))
}
