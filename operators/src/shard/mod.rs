//! The sink of a job: it writes one shard's rows in the job's format, and commits them.

pub(crate) mod blame;
mod conditions;
mod counts;
pub(crate) mod lengths;
mod long_clips;
mod merge;
mod named_steps;
pub(crate) mod options;
pub(crate) mod order;
mod parts;
mod payload;
mod reader;
mod samples;
pub(crate) mod settings;
pub(crate) mod source_check;
mod stored_sql;
pub(crate) mod subtitles;
pub(crate) mod table;
pub(crate) mod tabulate;
pub(crate) mod write;
mod writer;
