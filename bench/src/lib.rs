//! The benchmarks behind `pipeline bench`, and `pipeline tune`.
//!
//! A benchmark is a flow under a list of placements. It is one file that implements `Benchmark`,
//! and one line in [`BENCHMARKS`]. The runner measures each placement into a record, from which the
//! table, the JSON, reports and `pipeline compare` all follow. `toy.rs` is the smallest example.
//!
//! This crate serves the command line. Programs should run the command and read its `--json`.

#![forbid(unsafe_code)]

mod concurrency;
mod flags;
mod lazy;
mod model;
mod outputs;
mod placement;
mod progress;
mod rtf;
mod runner;
mod step_load;
mod streaming;
mod temporary;
mod throughput;
#[cfg(test)]
mod toy;
#[doc(hidden)]
pub mod tune;

pub use lazy::{MEASURE_SUBCOMMAND, serve_measurement};
pub use progress::say;
pub use runner::Entry;
pub use runner::isolation::exit_when_stdin_closes;

/// Every benchmark. The first is `pipeline bench` itself, and the others are its subcommands.
pub const BENCHMARKS: &[Entry] = &[
    Entry::of::<lazy::Lazy>(),
    Entry::of::<placement::Placements>(),
    Entry::of::<concurrency::Concurrency>(),
    Entry::of::<rtf::Rtf>(),
    Entry::of::<streaming::Streaming>(),
    Entry::of::<throughput::Throughput>(),
];
