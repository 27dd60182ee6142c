//! The benchmarks behind `pipeline bench`: they measure into a [`Record`], which is rendered apart.
//!
//! This crate serves the command line. Programs should run the command and read its `--json`.

#![forbid(unsafe_code)]

mod agreement;
#[doc(hidden)]
pub mod concurrency;
mod inference;
mod isolation;
pub mod lazy;
#[doc(hidden)]
pub mod placement;
mod progress;
mod record;
#[doc(hidden)]
pub mod rtf;
mod statistics;
#[doc(hidden)]
pub mod streaming;
mod temporary;
#[doc(hidden)]
pub mod throughput;
#[doc(hidden)]
pub mod tune;

#[doc(hidden)]
pub use inference::record::ModelRecord;
#[doc(hidden)]
pub use inference::text::{paragraphs, table};
#[doc(hidden)]
pub use inference::workers::Workers;
pub use isolation::exit_when_stdin_closes;
#[doc(hidden)]
pub use pipeline_report::units;
#[doc(hidden)]
pub use progress::say;
pub use record::Record;
