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

mod awake;
mod batch;
mod cluster;
mod columns;
mod error;
mod fleet;
mod job;
mod layout;
mod models;
mod nesting;
mod nodes;
mod pipeline;
mod placement;
mod report;
mod runtime;
mod schedule;
mod sql;
mod stream;
mod voice;
mod wer;

// These serve the other crates, and are no part of the stable interface.
#[doc(hidden)]
pub mod inference;
#[doc(hidden)]
pub mod launch;
#[doc(hidden)]
pub mod loader;
#[doc(hidden)]
pub mod machine;
#[doc(hidden)]
pub mod trace;

pub use batch::{Batch, Row};
pub use cluster::{Cluster, Credentials, Worker, WorkerOptions};
pub use error::Error;
pub use fleet::Workers;
#[doc(hidden)]
pub use job::rehearsal;
pub use job::{ErrorLimit, Event, Format, Job, Progress, RunSummary, Summary};
pub use pipeline::{Pipeline, PipelineBuilder};
pub use pipeline_audio::{
    AudioFormat, Channel, FeatureKind, Features, KaldiFbank, LudwigType, Window,
};
#[doc(hidden)]
pub use pipeline_datasets::storage::Recording;
pub use pipeline_datasets::{Columns, Manifest};
#[doc(hidden)]
pub use pipeline_datasets::{input, inspect};
#[doc(hidden)]
pub use pipeline_stage::secrets;
pub use pipeline_stage::{Device, ModelSpec, Precision};
pub use report::{Report, Stage, StageTimes};
pub use runtime::process::ProcessStatus;
#[doc(hidden)]
pub use sql::formulas;
pub use sql::{Failures, Results, query, query_with_models};
pub use stream::Batches;
