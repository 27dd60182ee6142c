//! Reads the records of benchmarks and jobs, and makes reports of them.
//!
//! This crate serves the command line. Programs should run `pipeline report`.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod compare;
#[doc(hidden)]
pub mod records;
