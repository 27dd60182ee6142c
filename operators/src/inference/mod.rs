//! Models at one site, fed from a pipeline at another: what the models' benchmarks measure.
//!
//! ```text
//! client      Scan ─ Decode ─ Infer
//! workers     Scan ─ Decode ─ Infer ═ Collect
//! to client   Scan ─ Decode ═ Collect ─ Infer
//! apart       Scan ─ Decode ═ Collect ═ Infer ═ Collect        ═ is the network
//! ```

mod listen;
mod offline;
mod relay;
mod requests;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::{Float64Type, UInt32Type, UInt64Type};

use datafusion::common::{exec_datafusion_err, internal_datafusion_err};
use datafusion::error::Result as PlanResult;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use pipeline_audio::{Channel, Features};
use pipeline_datasets::input::column::WARNING;
use pipeline_datasets::output::json_rows;
use pipeline_datasets::storage::Storage;
use pipeline_datasets::{Columns, column};
use pipeline_stage::ModelSpec;
pub use pipeline_stage::protocol::{
    MemoryEstimate, ModelInfo, VERSION as PROTOCOL_VERSION, Values, cache_folder,
};
pub use pipeline_video::extension as frames_extension;
use serde::de::DeserializeOwned;

pub use self::listen::Heard;
pub use self::offline::Prompt;
pub use self::requests::Arrivals;
use crate::cluster::Cluster;
use crate::columns::batch;
use crate::error::{Error, Result};
use crate::fleet::loading;
use crate::layout::{NUM_SAMPLES, SAMPLE_RATE};
pub use crate::models::ModelUsage;
use crate::models::Route;
pub use crate::models::host::{Gpu, gpus, models_program, models_set_up, needs, python};
use crate::nodes::Node;
use crate::nodes::control::Command;
use crate::nodes::infer::{
    Chain, ENCODE_S, FIRST_CHUNK_AT, GENERATED, Infer, MEDIA, Submission, WAV_HEADER_BYTES,
    check_options, file_of, outputs_of,
};
use crate::nodes::stamp::{ARRIVED_AT, now};
use crate::pipeline::{Pipeline, PipelineBuilder};
use crate::placement::Placement;
use crate::report::Report;
use crate::runtime::Resources;
use crate::runtime::process::{self, ProcessStatus};
pub use crate::voice::Voices;

/// The rows in each message to a worker that is apart from the decoding.
pub const PIECE_ROWS: usize = 16;

/// One row, as its consumer received it.
#[derive(Debug)]
pub struct Finished {
    /// Its line and its id, which tell it from all others.
    pub name: String,
    pub error: Option<String>,
    pub warning: Option<String>,
    pub values: Values,
    /// The audio that the last model heard or made.
    pub audio_s: f64,
    /// Any audio that was made, as little-endian floats.
    pub samples: Option<Buffer>,
    /// Any frames that were made, as a file, and the seconds that it took to encode.
    pub media: Option<(Buffer, f64)>,
    /// From its entering the plan.
    pub latency_s: f64,
    pub first_chunk_s: Option<f64>,
}

fn finished(rows: &RecordBatch) -> PlanResult<Vec<Finished>> {
    let (received, outputs) = (now(), outputs_of(rows));
    let descriptions = if outputs.is_empty() {
        vec!["{}".into(); rows.num_rows()]
    } else {
        json_rows(&batch(outputs)?)?
    };
    let count = |name, row| {
        rows[name].is_valid(row).then(|| rows[name].as_primitive::<UInt64Type>().value(row))
    };
    let text =
        |name, row| rows[name].is_valid(row).then(|| rows[name].as_string::<i64>().value(row));
    let rates = rows[SAMPLE_RATE].as_primitive::<UInt32Type>();
    let samples = |row| {
        let files = rows.column_by_name(GENERATED).filter(|files| files.is_valid(row))?;
        Some(file_of(files.as_binary(), row).slice(WAV_HEADER_BYTES))
    };
    let media = |row| {
        let files = rows.column_by_name(MEDIA).filter(|files| files.is_valid(row))?;
        let encode_s = rows[ENCODE_S].as_primitive::<Float64Type>().value(row);
        Some((file_of(files.as_binary(), row), encode_s))
    };
    let row = |(row, json): (usize, String)| {
        let since_arrival =
            |time: u64| time.saturating_sub(count(ARRIVED_AT, row).unwrap_or(time)) as f64 / 1e9;
        let line = count(column::LINE, row).map(|line| format!("line {line}: "));
        Ok(Finished {
            name: line.unwrap_or_default() + text(column::ID, row).unwrap_or_default(),
            error: text(column::ERROR, row).map(String::from),
            warning: text(WARNING, row).map(String::from),
            values: serde_json::from_str(&json).map_err(|error| exec_datafusion_err!("{error}"))?,
            audio_s: count(NUM_SAMPLES, row)
                .map_or(0.0, |samples| samples as f64 / f64::from(rates.value(row))),
            samples: samples(row),
            media: media(row),
            latency_s: since_arrival(received),
            first_chunk_s: count(FIRST_CHUNK_AT, row).map(since_arrival),
        })
    };
    descriptions.into_iter().enumerate().map(row).collect()
}

/// A process, or a set of workers, that can be asked things.
#[derive(Clone)]
pub struct Site {
    placement: Arc<Placement>,
    resources: Arc<Resources>,
}

impl Site {
    /// This process, unless there is a cluster.
    pub fn new(cluster: Option<Cluster>, threads: Option<usize>) -> Result<Self> {
        let resources = Resources::new(threads, Storage::default())?;
        Ok(Self { placement: Placement::new(cluster, Arc::clone(&resources)).into(), resources })
    }

    async fn ask<T: DeserializeOwned>(&self, command: Command) -> Result<Vec<T>> {
        let ask = async {
            self.placement.ask(Node::<Command>::plan(command, None)?).await?.finish().await
        };
        Ok(ask.await.map_err(Error::from_engine)?.0)
    }

    pub async fn processes(&self) -> Result<Vec<ProcessStatus>> {
        self.ask(Command::Status).await
    }

    /// Those of each host, with the host's name.
    pub async fn gpus(&self) -> Result<Vec<(String, Vec<Gpu>)>> {
        self.ask(Command::ListGpus).await
    }

    pub async fn load(
        &self,
        specs: Vec<ModelSpec>,
        seed: u64,
        channel: Channel,
    ) -> Result<Inference> {
        let loader = loading::Loader::default();
        let loaded = loader.load(&self.placement, &specs).await.map_err(Error::from_engine)?;
        let chain = Chain::new(specs.clone(), loaded.infos, seed, channel)?.timed();
        check_options(chain.models())?;
        Ok(Inference {
            site: self.clone(),
            specs,
            chain,
            rows_wanted: loaded.rows_wanted,
            _loader: loader,
        })
    }
}

/// Models load before the input is opened, and a slip in its name should not cost a download.
pub fn check_input_exists(path: &Path) -> Result<()> {
    if path.to_str().is_some_and(|it| it.contains("://") || crate::input::is_pattern(it)) {
        return Ok(());
    }
    path.metadata()
        .map(drop)
        .map_err(|error| Error::Storage(format!("{}: {error}", path.display())))
}

/// Makes this process's present memory its peak.
pub fn reset_peak_memory() {
    process::reset_peak_memory(std::process::id());
}

/// What this process and its children could still take.
pub fn available_memory() -> u64 {
    process::available_memory()
}

/// A chain of models that are loaded at a site.
pub struct Inference {
    site: Site,
    specs: Vec<ModelSpec>,
    chain: Chain,
    rows_wanted: usize,
    _loader: loading::Loader,
}

impl Inference {
    pub fn infos(&self) -> Vec<ModelInfo> {
        self.chain.models().map(|infer| infer.info.clone()).collect()
    }

    /// What the first model takes. `None` if that is text.
    pub fn features(&self) -> Option<&Features> {
        self.chain.0.first()?.0.as_ref()
    }

    /// How an input is to be read for these models.
    pub fn columns(&self, named: &Columns, voices: &Voices) -> Result<Columns> {
        self.chain.columns(named, voices)
    }

    /// Builds a pipeline that feeds these models.
    pub async fn feeder(&self, builder: PipelineBuilder) -> Result<Pipeline> {
        let is_voice = self.chain.models().next().is_some_and(Infer::takes_voice);
        builder
            .feeding(self.features().cloned(), is_voice, Arc::clone(&self.site.resources.models))
            .build()
            .await
    }

    /// A reading of each model process.
    pub async fn usage(&self, resets_peaks: bool) -> Result<Vec<ModelUsage>> {
        let command = Command::ModelUsage { specs: self.specs.clone(), resets_peaks };
        let mut all: Vec<ModelUsage> =
            self.site.ask::<Vec<_>>(command).await?.into_iter().flatten().collect();
        // A lone worker answers twice.
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all.dedup_by(|a, b| a.name == b.name);
        Ok(all)
    }

    pub async fn unload(self) -> Result<()> {
        self.site.ask::<()>(Command::Unload(self.specs.clone())).await.map(drop)
    }

    /// Runs some epochs through the engine, and says how long it took until the last row.
    /// If `is_beside`, the feeder's workers are the models' site.
    pub async fn run(
        &self,
        feeder: &Pipeline,
        is_beside: bool,
        epochs: u64,
        mut consume: impl FnMut(Finished),
    ) -> Result<(Duration, Report)> {
        let (start, is_decoded) = (Instant::now(), self.features().is_some());
        let is_relayed = !is_beside && !self.site.placement.is_local();
        let run = async {
            let mut plan = feeder.feed(epochs, is_decoded, is_beside)?;
            if is_beside {
                plan = self.chain.plan(plan, true, None)?;
            }
            let collected = feeder.placement().collect(plan).await?;
            plan = Arc::clone(&collected);
            if !is_beside && !is_relayed {
                plan = self.chain.plan(plan, true, None)?;
            }
            let mut batches = feeder.placement().execute(&plan)?.boxed();
            if is_relayed {
                batches = self.relay(batches);
            }
            let mut took = Duration::ZERO;
            while let Some(rows) = batches.try_next().await? {
                finished(&rows)?.into_iter().for_each(&mut consume);
                took = start.elapsed();
            }
            Ok((took, plan, collected))
        };
        let (took, plan, collected) = run.await.map_err(Error::from_engine)?;
        let mut report = Report::of(&collected).await?;
        report.add_above(&plan, &collected);
        Ok((took, report))
    }

    /// Times a lone model on this host, from when all its rows are in its process.
    pub async fn run_model_only(
        &self,
        feeder: &Pipeline,
        epochs: u64,
        consume: impl FnMut(Finished),
    ) -> Result<Duration> {
        let run = async {
            let (features, infer) =
                self.chain.0.first().ok_or_else(|| internal_datafusion_err!("no model"))?;
            let plan = feeder.feed(1, features.is_some(), true)?;
            let batches: Vec<RecordBatch> =
                feeder.placement().execute(&plan)?.try_collect().await?;
            let served =
                self.site.resources.models.get(&infer.spec, self.site.resources.threads())?;
            served.hold(true);
            let all = (0..epochs).flat_map(|_| &batches).map(|rows| {
                Submission::new(infer, &served, rows.clone(), Vec::new(), &Route::Memory)
            });
            let submissions = all.collect::<PlanResult<Vec<_>>>();
            served.usage(false).await;
            let start = Instant::now();
            served.hold(false);
            let results = try_join_all(submissions?.into_iter().map(Submission::finish)).await?;
            let took = start.elapsed();
            results
                .iter()
                .map(finished)
                .collect::<PlanResult<Vec<_>>>()?
                .into_iter()
                .flatten()
                .for_each(consume);
            Ok(took)
        };
        run.await.map_err(Error::from_engine)
    }
}
