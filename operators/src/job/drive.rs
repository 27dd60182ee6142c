//! Runs what is left of a job, in passes over its input.
//!
//! 1. The shards that are missing, while earlier runs' shards are audited.
//! 2. The shards that the audit found damaged.
//! 3. The failed rows that may succeed now. Only these change what a finished job holds.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use datafusion::common::exec_err;
use datafusion::error::Result as PlanResult;
use futures::future::maybe_done;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use pipeline_datasets::output::Receipt;
use pipeline_datasets::storage::{MAY_BE_A_MOUNT_POINT, Witnesses, is_s3};
use serde_json::json;
use tokio::sync::{OnceCell, mpsc};

use super::audit::Findings;
use super::plan::{Planner, Task, Wanted, Work};
use super::prepare::{Prepared, all_files};
use super::progress::Ledger;
use super::resume::Started;
use super::witnesses::KnownFiles;
use crate::engine::{Assignment, Ending, Piece};
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::shard::blame::Sources;
use crate::shard::order::{MayFail, ShardOrder};
use crate::shard::write::WriteReply;
use crate::steps::control::parse_reply;
use crate::summary::{RunSummary, Summary};
use crate::threads::blocking;
use pipeline_runtime::scheduler::Demand;
use pipeline_runtime::trace;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// The audit of a small job ends within this, so that a change stops it before anything is written.
const AUDIT_HEAD_START: Duration = Duration::from_secs(2);
const SAMPLING_TIME: Duration = Duration::from_secs(4);
/// A shard that is written again may be raced again.
const MAX_ROUNDS_AFTER_RACES: usize = 3;

/// A job whose shards are all written.
pub(super) struct Written {
    started: Started,
    shards: u64,
    pub(super) run: RunSummary,
}

impl Written {
    /// Writes any export, and the summary that marks the job finished.
    pub(super) async fn conclude(self, start: Instant) -> Result<Summary> {
        let Self { started, shards, run } = self;
        let (started, summary) =
            with_folder(started, move |job| job.conclude(shards, &run, start)).await?;
        // Letting go of a lock in a bucket blocks.
        blocking(move || {
            drop(started);
            Ok(summary)
        })
        .await
    }
}

struct Driver<'a> {
    prepared: Arc<Prepared>,
    demand: Demand,
    on_progress: &'a (dyn Fn(Progress) + Sync),
    start: Instant,
    ledger: Mutex<Ledger>,
    run: Mutex<RunSummary>,
    known: Arc<KnownFiles>,
    /// Files from all over the input, for while none has been opened.
    sampled: OnceCell<Vec<String>>,
    /// Whether an empty folder is still waited for, which a run does only once.
    waits_for_mounts: AtomicBool,
    /// The shards at which there was more than one attempt.
    raced: Mutex<BTreeSet<u64>>,
    /// The first accepted change that each worker met while the job ran.
    changes: Mutex<BTreeMap<String, String>>,
}

/// Stops a blocking task when the future that waits for it is dropped.
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// `findings` are those of an audit that has been made already.
pub(super) async fn write_shards(
    mut started: Started,
    findings: Option<Findings>,
    start: Instant,
    on_progress: &(dyn Fn(Progress) + Sync),
) -> Result<Written> {
    let done = Arc::clone(&started.survey.done);
    let driver = Driver {
        prepared: Arc::clone(&started.prepared),
        demand: Demand {
            writes_to_bucket: started.prepared.output.folder.to_str().is_some_and(is_s3),
            ..started.prepared.demand(started.file.shard_rows)
        },
        on_progress,
        start,
        ledger: Ledger::new(started.prepared.input.estimated_rows(), done.values()).into(),
        run: Mutex::default(),
        known: Arc::default(),
        sampled: OnceCell::new(),
        waits_for_mounts: true.into(),
        raced: Mutex::default(),
        changes: Mutex::default(),
    };
    let (shards, findings) = driver.write_missing(&started, findings).await?;
    let damaged = Vec::from_iter(findings.damaged.iter().map(|shard| done[shard].clone()));
    let retries = findings.retries.clone();
    (started, ()) = with_folder(started, move |job| job.accept_sources(&findings)).await?;

    driver.write_again(&started, &damaged).await?;
    if !retries.is_empty() {
        (started, ()) = with_folder(started, Started::reopen).await?;
        driver.retry(&started, retries).await?;
    }
    for _ in 0..MAX_ROUNDS_AFTER_RACES {
        let raced = std::mem::take(&mut *driver.raced.lock());
        let spoilt;
        (started, spoilt) = with_folder(started, move |job| job.spoilt_by_races(&raced)).await?;
        if spoilt.is_empty() {
            let changes = Vec::from_iter(driver.changes.lock().values().cloned());
            if !changes.is_empty() {
                (started, ()) =
                    with_folder(started, move |job| job.accept(changes.clone())).await?;
            }
            driver.ledger.lock().close();
            driver.note_progress();
            driver.check_errors()?;
            return Ok(Written { started, shards, run: driver.run.into_inner() });
        }
        spoilt.iter().for_each(|receipt| driver.ledger.lock().expect_all_of(receipt));
        driver.write_again(&started, &spoilt).await?;
    }
    Err(Error::Cluster("workers keep writing over each other's files; run the job again".into()))
}

/// Does some blocking work on the job's folder, through any outage.
async fn with_folder<T: Send + 'static>(
    mut started: Started,
    mut work: impl FnMut(&mut Started) -> Result<T> + Send + 'static,
) -> Result<(Started, T)> {
    let retrier = started.prepared.retrier.clone();
    blocking(move || retrier.run(|| work(&mut started)).map(|value| (started, value))).await
}

impl Driver<'_> {
    /// Returns the number of shards in the whole job, and what the audit found.
    async fn write_missing(
        &self,
        started: &Started,
        findings: Option<Findings>,
    ) -> Result<(u64, Findings)> {
        let Started { prepared, file, survey, .. } = started;
        let mut audit = prepared.audit(file, survey, Arc::clone(&self.known));
        audit.retries_all = started.retries_all();
        let _cancel = CancelOnDrop(Arc::clone(&audit.is_cancelled));
        let auditing = async {
            let findings = match findings {
                Some(findings) => findings,
                None if survey.done.is_empty() => Findings::default(),
                None => blocking(move || audit.run()).await?,
            };
            let mut ledger = self.ledger.lock();
            findings.damaged.iter().for_each(|shard| ledger.expect_all_of(&survey.done[shard]));
            for (shard, rows) in &findings.retries {
                ledger.expect_again(&survey.done[shard], rows.len() as u64);
            }
            Ok::<_, Error>(findings)
        };
        let mut auditing = pin!(maybe_done(auditing));
        // The rows that put the job over its limit may have been mended since.
        let is_over_limit = self.check_errors().is_err();
        let head_start = if is_over_limit { Duration::MAX } else { AUDIT_HEAD_START };
        _ = tokio::time::timeout(head_start, auditing.as_mut()).await;
        let audited = async {
            auditing.as_mut().await;
            auditing.as_mut().take_output().unwrap_or_else(|| Ok(Findings::default()))
        };
        let missing =
            Wanted::Missing { done: Arc::clone(&survey.done), lost: started.lost.clone() };
        let writing = self.pass(started, missing);
        let (findings, shards) = tokio::try_join!(biased; audited, writing)?;
        Ok((shards, findings))
    }

    /// Writes shards anew. Only the rows that failed in them before may fail now.
    async fn write_again(&self, started: &Started, earlier: &[Receipt]) -> Result<()> {
        let work = |it: &Receipt| (it.shard, Work::Write(Some(MayFail::Rows(it.failed.clone()))));
        if !earlier.is_empty() {
            self.pass(started, Wanted::Only(BTreeMap::from_iter(earlier.iter().map(work)))).await?;
        }
        Ok(())
    }

    /// Unless the user asked for this, the job can finish without it, as it would have before.
    async fn retry(&self, started: &Started, rows: BTreeMap<u64, Vec<u32>>) -> Result<()> {
        let work = rows.iter().map(|(&shard, rows)| (shard, Work::Retry(rows.clone())));
        let cause = match self.pass(started, Wanted::Only(work.collect())).await {
            Err(Error::Outage(cause) | Error::Execution(cause) | Error::Cluster(cause))
                if !self.prepared.options.retry_errors =>
            {
                cause
            }
            result => return result.map(drop),
        };
        self.prepared.engine.notices()(format!(
            "some failed rows could not be tried again: {cause}"
        ));
        let mut ledger = self.ledger.lock();
        for (shard, rows) in &rows {
            if ledger.is_expected(*shard) {
                // The attempt may have got as far as replacing a tar.
                self.raced.lock().insert(*shard);
                ledger.settle(&started.survey.done[shard], rows.len() as u64);
            }
        }
        Ok(())
    }

    /// Returns the number of pieces of the input that it went through.
    async fn pass(&self, started: &Started, wanted: Wanted) -> Result<u64> {
        let planner = Planner {
            prepared: Arc::clone(&self.prepared),
            wanted,
            lease: started.lock.lease().clone(),
            job_id: started.file.id.clone(),
            shard_rows: started.file.shard_rows,
            earlier: started.set_aside.clone(),
            retries_all: started.retries_all(),
        };
        let capacity = self.prepared.engine.capacity(&self.prepared.chain, self.demand).await?;
        let (sender, mut tasks) = mpsc::channel(1);
        let writing = stream::poll_fn(move |context| tasks.poll_recv(context))
            .map(Ok)
            .try_for_each_concurrent(capacity, |task| async {
                self.check_errors()?;
                self.write(task).await
            });
        let planning = blocking(move || planner.send_tasks(sender));
        let mut work = pin!(async { tokio::try_join!(planning, writing) });
        loop {
            (self.on_progress)(self.note_progress());
            self.check_errors()?;
            if let Ok(result) = tokio::time::timeout(REPORT_INTERVAL, &mut work).await {
                return Ok(result?.0);
            }
        }
    }

    async fn write(&self, task: Task) -> Result<()> {
        let attempts = AtomicUsize::new(0);
        let attempt = |assignment| {
            let is_first = attempts.fetch_add(1, Ordering::Relaxed) == 0;
            self.attempt(&task, assignment, is_first)
        };
        let Prepared { engine, chain, .. } = &*self.prepared;
        let scheduled = engine.task(chain, task.rows.num_rows(), self.demand);
        let (receipt, sources, worker) = match engine.schedule(scheduled, attempt).await {
            // Other files can be read, and nothing was mounted there, so the folder is simply empty.
            Err(Error::Outage(cause)) if cause.contains(MAY_BE_A_MOUNT_POINT) => {
                self.waits_for_mounts.store(false, Ordering::Relaxed);
                engine.schedule(scheduled, attempt).await?
            }
            result => result?,
        };
        self.note_sources(sources, &worker)?;
        if attempts.into_inner() > 1 {
            self.raced.lock().insert(receipt.shard);
        }
        self.ledger.lock().settle(&receipt, task.input_rows());
        let mut run = self.run.lock();
        run.rows += task.input_rows() - task.kept_rows;
        run.shards += 1;
        if !worker.is_empty() {
            *run.workers.entry(worker).or_default() += 1;
        }
        Ok(())
    }

    fn note_sources(&self, Sources { opened, unexpected }: Sources, worker: &str) -> Result<()> {
        if let Some(file) = self.known.add(opened) {
            let change = format!("{file} has changed while the job ran");
            if !self.prepared.options.accept_changes {
                return Err(self.prepared.changed_sources(&change));
            }
            self.changes.lock().entry(String::new()).or_insert(change);
        }
        if let Some(file) = unexpected {
            let change = format!("worker {worker} had other versions of files, such as {file}");
            self.changes.lock().entry(worker.into()).or_insert(change);
        }
        Ok(())
    }

    async fn attempt(
        &self,
        task: &Task,
        assignment: Assignment,
        is_first: bool,
    ) -> PlanResult<(Receipt, Sources, String)> {
        let Prepared { engine, chain, options, .. } = &*self.prepared;
        let shard = task.order.empty_receipt.shard;
        let worker = assignment.worker();
        let _span = trace::task("shard", std::process::id())
            .with(|| json!({"shard": shard, "rows": task.rows.num_rows(), "worker": worker}));
        let order =
            ShardOrder { witnesses: self.witnesses(task, is_first).await, ..task.order.clone() };
        let mut piece = Piece::new(
            chain,
            task.rows.clone(),
            engine.batch_size(chain),
            Ending::Shard(order.into()),
        );
        piece.is_stamped = options.times_batches;
        let mut replies = assignment.start(&piece)?.stream;
        while let Some(reply) = replies.try_next().await? {
            match parse_reply(&reply)? {
                WriteReply::Progress(progress) => {
                    assignment.reach(progress.rows as usize);
                    self.run.lock().first_batch_s.get_or_insert(self.start.elapsed().as_secs_f64());
                    self.ledger.lock().advance(shard, progress);
                }
                WriteReply::Latency(seconds) => self.run.lock().latencies_s.push(seconds),
                WriteReply::Committed { receipt, sources } => {
                    return Ok((*receipt, sources, worker.unwrap_or_default()));
                }
            }
        }
        exec_err!("shard {shard} ended with no receipt")
    }

    /// Sampling the input takes a while, so it is left until an attempt has failed.
    async fn witnesses(&self, task: &Task, is_first_attempt: bool) -> Witnesses {
        let opened = self.known.near(&task.rows);
        let waits_for_mounts = self.waits_for_mounts.load(Ordering::Relaxed);
        if is_first_attempt {
            return Witnesses { opened, sampled: Vec::new(), waits_for_mounts };
        }
        let prepared = Arc::clone(&self.prepared);
        let sample = move || {
            // As prompts, the rows are drawn without any of their files being opened.
            let (sample, _) = prepared.input.sample(true, SAMPLING_TIME, |_| Ok(None))?;
            Ok(all_files(sample.rows()).collect())
        };
        let sampled = self.sampled.get_or_init(async || blocking(sample).await.unwrap_or_default());
        Witnesses { opened, sampled: sampled.await.clone(), waits_for_mounts }
    }

    fn note_progress(&self) -> Progress {
        let progress = self.ledger.lock().progress();
        self.run.lock().progress.note(self.start.elapsed(), progress.rows, progress.errors);
        progress
    }

    fn check_errors(&self) -> Result<()> {
        let limit = self.prepared.options.max_errors;
        let ledger = self.ledger.lock();
        limit.map_or(Ok(()), |limit| limit.check(&ledger.progress(), &ledger.failures))
    }
}
