//! The engine: batches of audio paths flow through DataFusion plan nodes and come out as features.
//!
//! ```
//! use futures::TryStreamExt;
//! use pipeline_operators::{Features, Manifest, Pipeline};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/inputs/manifests/folder");
//! let pipeline = Pipeline::builder(Manifest::open(folder)?)
//!     .features(Features::lhotse())
//!     .batch_size(32)
//!     .shuffle(42)
//!     .build()
//!     .await?;
//!
//! let mut batches = pipeline.epochs(0..3).await?;
//! while let Some(batch) = batches.try_next().await? {
//!     let [rows, frames, dim] = batch.shape();
//!     assert_eq!(batch.padded().len(), rows * frames * dim);
//! }
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

mod built_in;
mod chain;
mod checkpoint;
mod cluster;
mod columns;
mod engine;
mod error;
mod functions;
mod job;
mod layout;
mod nesting;
mod parents;
mod pipeline;
mod prefetch;
mod progress;
mod reading;
mod resources;
mod results;
mod row_columns;
mod row_error;
mod row_step;
mod schedule;
mod shard;
mod source;
mod sql;
mod sql_steps;
mod step;
mod step_summary;
mod steps;
mod summary;
mod threads;
mod timing;
mod voice;

// This serves the Python package, and is no part of the stable interface.
#[doc(hidden)]
pub mod loader;

// A program's own steps must use the same versions of these as the engine does.
pub use bytes::Bytes;
pub use {arrow, datafusion, futures};

pub use cluster::{Worker, WorkerOptions};
pub use columns::BatchStream;
pub use engine::{
    AudioChunk, Engine, EngineOptions, Fill, LoadedSteps, Processes, Report, RowResult, Run, Stage,
    StageTimes, WarmPool,
};
pub use error::Error;
pub use job::{ErrorLimit, Event, Job, WriteOptions};
#[doc(hidden)]
pub use job::{InputSample, SampleRun};
pub use pipeline::{Batch, Batches, Cluster, Pipeline, PipelineBuilder, Row};
pub use pipeline_audio::{
    AudioFormat, Channel, FeatureKind, Features, KaldiFbank, LudwigType, Window,
};
#[doc(hidden)]
pub use pipeline_datasets::storage::Recording;
pub use pipeline_datasets::{Columns, Manifest};
#[doc(hidden)]
pub use pipeline_datasets::{input, inspect};
pub use pipeline_flow as flow;
pub use pipeline_flow::{Credentials, Format, Workers};
pub use pipeline_runtime::process::ProcessStatus;
#[doc(hidden)]
pub use pipeline_stage::secrets;
pub use pipeline_stage::{Device, ModelSpec, Precision};
pub use progress::Progress;
pub use row_columns::OUTPUT_PREFIX;
pub use row_step::{InputRow, OutputValue, Outputs, Part, RowError, RowOutput, RowStep};
#[doc(hidden)]
pub use shard::settings::stored_features;
#[doc(hidden)]
pub use source::read_rows;
pub use sql::{
    Failures, Installed, LocalTable, Results, query, query_with_models, query_with_placement,
};
#[doc(hidden)]
pub use sql::{formulas, unknown_tables};
pub use step::{Rows, Step, StepContext, Steps};
pub use step_summary::StepSummary;
#[doc(hidden)]
pub use steps::vad::{Heard, Listener, Vad};
pub use summary::{RunSummary, Summary, UpdateSummary};
