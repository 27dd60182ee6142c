//! A job's workers and models, kept up while the job is run on samples of its rows.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_audio::Features;
use pipeline_datasets::Manifest;
use pipeline_datasets::input::Census;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::ModelInfo;
use serde::de::DeserializeOwned;

use super::prepare::{Prepared, default_shard_rows};
use super::resume::Standing;
use super::{Job, Source, Summary, drive};
use crate::error::{Error, Result};
use crate::fleet::{Fleet, Notices};
use crate::models::ModelUsage;
use crate::nodes::Node;
use crate::nodes::control::Command;
use crate::nodes::infer::Chain;
use crate::runtime::process::ProcessStatus;
use crate::runtime::threads::blocking;
use crate::voice::Voices;

pub struct Rehearsal {
    job: Job,
    fleet: Fleet,
    chain: Chain,
    voices: Voices,
    /// The shards that the workers take at once, whatever their models want.
    lanes: usize,
}

/// A job's input, as a rehearsal found it.
pub struct Drawn {
    pub rows: Manifest,
    pub census: Census,
    /// What opening the input took.
    pub opening: Duration,
    /// Those of the real job.
    pub shard_rows: usize,
    pub are_prompts: bool,
    /// What is first decoded from the rows' files, if anything is.
    pub features: Option<Features>,
}

/// One run over some rows.
pub struct Pass {
    pub summary: Summary,
    /// From its first shard's start to its last one's end.
    pub working: Duration,
    /// For each batch of a job with no model, the seconds from entering its plan to being written.
    pub latencies_s: Vec<f64>,
}

impl Job {
    #[doc(hidden)]
    pub fn input(&self) -> Option<&Path> {
        if let Source::Path(path) = &self.input { Some(path) } else { None }
    }

    #[doc(hidden)]
    pub fn output(&self) -> &Path {
        &self.output
    }
}

fn silence() -> Notices {
    Arc::new(drop)
}

impl Rehearsal {
    /// Starts the job's workers, and loads its models.
    pub async fn start(mut job: Job) -> Result<Self> {
        let notices = silence();
        let (fleet, chain, voices) = job.load(&notices).await?;
        let fleet = match fleet {
            Some(fleet) => fleet,
            None => job.start_fleet(&notices).await?,
        };
        Ok(Self { lanes: fleet.capacity(), job, fleet, chain, voices })
    }

    /// With their devices settled.
    pub fn specs(&self) -> &[ModelSpec] {
        &self.job.models
    }

    pub fn infos(&self) -> Vec<ModelInfo> {
        self.chain.models().map(|infer| infer.info.clone()).collect()
    }

    /// Samples the input in about `time`. If it `minds_output`, that folder must be fit for the
    /// job, and there is no sample if the job is finished there. Nothing is written.
    pub async fn draw(&self, time: Duration, minds_output: bool) -> Result<Option<Drawn>> {
        let (job, chain, voices) = (self.job.clone(), self.chain.clone(), self.voices.clone());
        blocking(move || {
            let start = Instant::now();
            let prepared = Arc::new(Prepared::open(job, chain, voices, &silence())?);
            let opening = start.elapsed();
            if minds_output && matches!(prepared.standing()?, Standing::Finished(_)) {
                return Ok(None);
            }
            let Prepared { job, chain, input, settings, filter, .. } = &*prepared;
            let are_prompts = job.columns.are_prompts;
            let (rows, census) = input.sample(are_prompts, time, |rows| {
                filter.keeps_before_decoding(rows).map_err(|it| Error::from_engine(it).to_string())
            })?;
            let usual_rows = default_shard_rows(input.estimated_rows(), settings.writes_frames);
            let own = job.models.is_empty().then_some(&settings.features);
            let features = chain.file_features().or(own).cloned();
            let shard_rows = job.shard_rows.unwrap_or(usual_rows);
            Ok(Some(Drawn { rows, census, opening, shard_rows, are_prompts, features }))
        })
        .await
    }

    /// Runs the job on `rows`, into `folder`. Its shards are of at most `shard_rows`, and equal,
    /// and enough for every worker.
    pub async fn pass(&self, rows: Manifest, shard_rows: usize, folder: &str) -> Result<Pass> {
        let (start, mut job) = (Instant::now(), self.job.clone());
        let shards = rows.len().div_ceil(shard_rows).next_multiple_of(self.lanes);
        job.shard_rows = Some(rows.len().div_ceil(shards));
        (job.input, job.output) = (Source::Rows(rows), folder.into());
        (job.max_errors, job.retry_errors, job.overwrite) = (None, false, true);
        job.times_batches = job.models.is_empty();
        let (chain, voices) = (self.chain.clone(), self.voices.clone());
        let started =
            blocking(move || Arc::new(Prepared::open(job, chain, voices, &silence())?).start())
                .await?;
        self.fleet.expect_pieces_of(started.file.shard_rows);
        let began = Instant::now();
        let mut written = drive::write_shards(started, None, &self.fleet, start, &drop).await?;
        let working = began.elapsed();
        let latencies_s = std::mem::take(&mut written.run.latencies_s);
        let summary = written.conclude(start).await?;
        Ok(Pass { summary, working, latencies_s })
    }

    async fn ask<T: DeserializeOwned>(&self, command: Command) -> Result<Vec<T>> {
        let ask = async { self.fleet.ask(&Node::<Command>::plan(command, None)?).await };
        ask.await.map_err(Error::from_engine)
    }

    /// A reading of this process, then of each worker. This one has no threads if it only directs.
    pub async fn processes(&self) -> Result<Vec<ProcessStatus>> {
        let mut all: Vec<ProcessStatus> = self.ask(Command::Status).await?;
        if !self.fleet.is_local() {
            all.insert(0, ProcessStatus::read(0));
        }
        Ok(all)
    }

    /// A reading of each model process.
    pub async fn usage(&self) -> Result<Vec<ModelUsage>> {
        let command = Command::ModelUsage { specs: self.job.models.clone(), resets_peaks: false };
        Ok(self.ask::<Vec<ModelUsage>>(command).await?.into_iter().flatten().collect())
    }
}
