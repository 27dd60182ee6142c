//! Reads back what a benchmark or a job saved, as a record that describes itself.

mod file;
mod job;
mod saved;
mod sglang;
mod upgrade;

pub use self::file::{parse, read};
pub(crate) use self::job::JOB;
pub use self::saved::Saved;
