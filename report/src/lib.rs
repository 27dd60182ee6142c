//! Makes reports of saved records, and compares them. It knows a benchmark only by the description
//! in its record.
//!
//! This crate serves the command line. Programs should run `pipeline report`.

#![forbid(unsafe_code)]
#![expect(
    missing_docs,
    reason = "this crate serves the command line, and documents what is not obvious"
)]

mod chart;
pub mod compare;
mod destination;
mod export;
mod plots;
pub mod records;
mod samples;
mod section;
mod shared_columns;
mod source;

pub use destination::Destination;
pub use source::Source;
