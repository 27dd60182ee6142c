//! A job as a TOML file, whose keys are the flags of `pipeline run`.

mod edit;
mod measured;
mod paths;
mod read;

pub use self::edit::{Destination, PASSING};
pub use self::measured::read_for_benchmark;
pub use self::read::{has_key, is_job_file, line_of_step, read};
