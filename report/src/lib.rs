//! Reads the records of benchmarks and jobs, and makes reports of them.
//!
//! This crate serves the command line. Programs should run `pipeline report`.

#![forbid(unsafe_code)]

mod chart;
mod destination;
mod export;
mod plots;
mod quantity;
mod samples;
mod section;
mod source;

#[doc(hidden)]
pub mod compare;
#[doc(hidden)]
pub mod records;

#[doc(hidden)]
pub use destination::Destination;
#[doc(hidden)]
pub use pipeline_record::units;
#[doc(hidden)]
pub use quantity::quantile;
#[doc(hidden)]
pub use source::Source;
