//! A [`Flow`] says what is made, and a [`Placement`] says where it runs.
//!
//! Both are plain data. The engine in `pipeline-operators` runs any flow under any placement, so a
//! benchmark is one flow under a list of placements, and its winner can be run as a job.

#![forbid(unsafe_code)]

mod flow;
mod mode;
mod placement;
pub mod preset;
mod sink;
mod source;
mod workers;

pub use flow::{Flow, Model, StepSpec};
pub use mode::{Decoding, Layout, Mode};
pub use pipeline_datasets::MemoryTable as Table;
pub use placement::{ModelPlacement, Placement, Site};
pub use sink::{Format, Output, Sink, TableSink};
pub use source::{Arrivals, Input, Order, Prompt, Source};
pub use workers::{Credentials, Workers};
