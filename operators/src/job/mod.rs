//! A flow that ends in shards: every row written exactly once, however often the job is stopped.
//!
//! ```text
//! input ─ piece ─ early filter ─┬─ Scan ─ (Decode ─ Infer)… ─ Decode ─ Write ─ receipt
//!                               └─ …    one plan for each shard, on any workers
//! ```

mod audit;
mod builder;
mod changes;
mod conclude;
mod drive;
mod export_text;
mod overwrite;
mod piece_rows;
mod plan;
mod prepare;
mod progress;
mod rate;
mod resume;
mod retrier;
mod revision;
mod sample_run;
mod shard_size;
mod survey;
mod update;
mod versions;
mod witnesses;

use std::sync::Arc;
use std::time::Instant;

use pipeline_flow::Flow;

pub use self::builder::{Event, Job};
use self::export_text::TextCheck;
use self::prepare::Prepared;
pub use self::progress::ErrorLimit;
use self::resume::Standing;
use self::retrier::Retrier;
pub use self::sample_run::{InputSample, SampleRun};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::summary::Summary;
use crate::threads::blocking;

/// How one run of a job treats failures, and what earlier runs have left in its folder.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct WriteOptions {
    /// Stops the job once more rows than this have failed.
    pub max_errors: Option<ErrorLimit>,
    /// Decodes again all the rows that failed in earlier runs, and not only those that may succeed now.
    pub retry_errors: bool,
    /// Brings the folder's job up to date with a changed input or filter, keeping the rows that it can.
    pub update: bool,
    /// Goes on, and records it, though audio files, a stage's code or a secret have changed.
    pub accept_changes: bool,
    /// Checks what earlier runs wrote by its checksums, and not only by its sizes.
    pub verify: bool,
    /// Deletes what earlier jobs wrote in the folder, and starts afresh.
    pub overwrite: bool,
    /// The command line, for the summary. It must hold no secret.
    pub command: Vec<String>,
    /// Whether the run keeps each batch's latency.
    times_batches: bool,
}

impl Engine {
    /// Runs whatever is left of a flow that ends in shards. `on_progress` is called several times a
    /// second. Dropping the future stops the job, and it can be run again, under any placement.
    ///
    /// # Errors
    /// If the folder holds another job, or this one can't be finished. A bad row is no error,
    /// unless no row succeeded or damage hid an unknown number of rows: see [`Error::Incomplete`].
    pub async fn write(
        &self,
        flow: &Flow,
        options: WriteOptions,
        on_progress: impl Fn(Progress) + Sync,
    ) -> Result<Summary> {
        let start = Instant::now();
        // Only the models can say what the input must hold, and what the output will.
        let steps = self.load(flow).await?;
        let engine = self.clone();
        let flow = flow.clone();
        let look = move || {
            Retrier::of(&engine).run(|| {
                let prepared = Arc::new(Prepared::open(&engine, &flow, &steps, options.clone())?);
                let standing = prepared.standing()?;
                Ok((prepared, standing))
            })
        };
        let (prepared, audited) = match blocking(look).await? {
            (_, Standing::Finished(summary)) => return outcome(*summary),
            (prepared, Standing::Unfinished(audited)) => (prepared, audited),
        };
        prepared.input.warnings().iter().cloned().for_each(&**self.notices());
        let text_check = TextCheck::before_writing(&prepared).await?;
        // This comes before anything is deleted, in case no worker can be had.
        self.connect().await?;
        if prepared.options.overwrite {
            overwrite::check(&prepared).await?;
        }
        let started = blocking(move || prepared.start()).await?;
        let findings = audited.and_then(|audited| audited.findings_for(&started));
        let written = drive::write_shards(started, findings, start, &on_progress).await?;
        let summary = written.conclude(start).await?;
        text_check.after_writing(summary.shards).await;
        outcome(summary)
    }
}

fn outcome(summary: Summary) -> Result<Summary> {
    match summary.shortfall() {
        Some(cause) => Err(Error::Incomplete { cause, summary: summary.into() }),
        None => Ok(summary),
    }
}
