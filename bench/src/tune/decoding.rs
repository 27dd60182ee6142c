//! Lazy decode by itself, as a training loop would get it: nothing is written, and no model runs.

use std::time::Instant;

use anyhow::Result;
use pipeline_operators::{Features, Pipeline, PipelineBuilder};
use serde::{Deserialize, Serialize};

use super::sample::Sample;

const MAX_ROWS: usize = 1 << 18;

/// For rows of the job's mean length.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Decoding {
    pub(super) threads: usize,
    pub(super) rows_per_s: f64,
    /// All of the process's, of which the rest are parts.
    pub(super) cpu_s_per_row: f64,
    pub(super) read_s_per_row: f64,
    pub(super) decode_s_per_row: f64,
    pub(super) features_s_per_row: f64,
}

/// Decodes more and more rows, in batches of `batch_size`, until that takes about `wanted_s`.
pub(super) async fn measure(
    sample: &Sample,
    features: Features,
    threads: Option<usize>,
    batch_size: usize,
    wanted_s: f64,
) -> Result<Decoding> {
    let job_rows = sample.survey.census.kept_rows;
    // A loop passes over a small dataset many times, so there may be more rows than the job has.
    let most = MAX_ROWS.min(16 * job_rows as usize);
    let mut rows = batch_size;
    loop {
        let builder = Pipeline::builder(sample.stretch(0, rows)?).features(features.clone());
        let builder = threads.into_iter().fold(builder, PipelineBuilder::threads);
        let pipeline = builder.batch_size(batch_size).build().await?;
        let before = pipeline.processes().await?.remove(0);
        let start = Instant::now();
        let times = pipeline.epochs(0..1).await?.report().await?.times;
        let seconds = start.elapsed().as_secs_f64();
        let after = pipeline.processes().await?.remove(0);
        if seconds < wanted_s / 2.0 && rows < most {
            rows = ((rows as f64 * (wanted_s / seconds).min(16.0)) as usize).min(most);
            continue;
        }
        let mean_rows = sample.survey.share(0, rows) * job_rows;
        let each = |time: std::time::Duration| time.as_secs_f64() / mean_rows;
        return Ok(Decoding {
            threads: after.threads,
            rows_per_s: mean_rows / seconds,
            cpu_s_per_row: each(after.cpu_time.saturating_sub(before.cpu_time)),
            read_s_per_row: each(times.read),
            decode_s_per_row: each(times.decode + times.resample),
            features_s_per_row: each(times.features + times.batch),
        });
    }
}
