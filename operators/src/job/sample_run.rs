//! Runs a job on samples of its rows, on an engine that stays up between the runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_audio::Features;
use pipeline_datasets::Manifest;
use pipeline_datasets::input::Census;
use pipeline_datasets::storage::is_s3;
use pipeline_flow::{Flow, Input, Sink};
use pipeline_runtime::scheduler::Demand;

use super::prepare::Prepared;
use super::resume::Standing;
use super::{WriteOptions, drive};
use crate::engine::Engine;
use crate::error::Result;
use crate::summary::Summary;
use crate::threads::blocking;

/// Rows from all over a job's input.
pub struct InputSample {
    /// The rows that were drawn.
    pub rows: Manifest,
    /// What they say of the whole input.
    pub census: Census,
    /// What opening the input took.
    pub opening: Duration,
    /// The input rows in each shard of the real job.
    pub shard_rows: usize,
    /// Whether the rows have no audio of their own.
    pub are_prompts: bool,
    /// What is first decoded from the rows' files, if anything is.
    pub features: Option<Features>,
}

/// One run of a job over some of its rows.
pub struct SampleRun {
    /// What it wrote.
    pub summary: Summary,
    /// From its first shard's start to its last one's end.
    pub working: Duration,
    /// For each batch of a job with no model, the seconds from entering its plan to being written.
    pub latencies_s: Vec<f64>,
}

impl Engine {
    /// Samples a job's input in about `time`. Nothing is written.
    ///
    /// With the `options` of a real run, the job's folder must be fit for that run, and there is no
    /// sample if the job is finished there.
    #[doc(hidden)]
    pub async fn sample_input(
        &self,
        flow: &Flow,
        time: Duration,
        options: Option<WriteOptions>,
    ) -> Result<Option<InputSample>> {
        let steps = self.load(flow).await?;
        let engine = self.clone();
        let flow = flow.clone();
        blocking(move || {
            let start = Instant::now();
            let prepared = Arc::new(Prepared::open(
                &engine,
                &flow,
                &steps,
                options.clone().unwrap_or_default(),
            )?);
            let opening = start.elapsed();
            if options.is_some() && matches!(prepared.standing()?, Standing::Finished(_)) {
                return Ok(None);
            }
            let Prepared { source, chain, input, settings, .. } = &*prepared;
            let are_prompts = source.columns.are_prompts;
            let (rows, census) = input.sample(are_prompts, time, |rows| {
                prepared.keeps_before_decoding(rows.clone()).map_err(|error| error.to_string())
            })?;
            let own = (chain.has_only_filters() && !are_prompts).then_some(&settings.features);
            let features = chain.file_features().or(own).cloned();
            let shard_rows = prepared.shard_rows();
            Ok(Some(InputSample { rows, census, opening, shard_rows, are_prompts, features }))
        })
        .await
    }

    /// Runs a job on `rows` instead of its input, into `folder` instead of its own. The shards are of
    /// at most `shard_rows`, and equal, and enough for every worker.
    #[doc(hidden)]
    pub async fn write_sample(
        &self,
        flow: &Flow,
        rows: Manifest,
        shard_rows: usize,
        folder: &str,
    ) -> Result<SampleRun> {
        let start = Instant::now();
        let steps = self.load(flow).await?;
        let slots = self
            .capacity(&steps.chain, Demand { writes_to_bucket: is_s3(folder), ..Demand::THREADS })
            .await?;
        let shards = rows.len().div_ceil(shard_rows).next_multiple_of(slots);
        let mut flow = flow.clone();
        if let Sink::Shards(output) = &mut flow.sink {
            output.folder = folder.into();
            output.shard_rows = Some(rows.len().div_ceil(shards));
        }
        flow.source.input = Input::Rows(rows);
        let options = WriteOptions {
            overwrite: true,
            times_batches: flow.models().next().is_none(),
            ..WriteOptions::default()
        };
        let engine = self.clone();
        let started =
            blocking(move || Arc::new(Prepared::open(&engine, &flow, &steps, options)?).start())
                .await?;
        let began = Instant::now();
        let mut written = drive::write_shards(started, None, start, &drop).await?;
        let working = began.elapsed();
        let latencies_s = std::mem::take(&mut written.run.latencies_s);
        Ok(SampleRun { summary: written.conclude(start).await?, working, latencies_s })
    }
}
