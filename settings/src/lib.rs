//! The settings that commands share, however they are given.
//!
//! A group of settings is a struct that derives both `clap::Args` and `serde::Deserialize`. Clap's
//! attributes say each setting's name, default, rivals and help, and its type checks its value.
//! Flags, a job file and Python's keywords each become [`Keys`], from which the struct is read.

#![forbid(unsafe_code)]

mod command;
mod features;
mod flow;
mod input;
pub mod job_file;
mod keys;
mod models;
mod steps;
mod values;
mod workers;

pub use command::{run_command, words_of};
pub use features::FeatureFlags;
pub use flow::FlowFlags;
pub use input::ColumnFlags;
pub use keys::{KeyError, Keys};
pub use models::{
    CHAIN_FLAGS, Chain, FRAME_FLAGS, FeaturesOn, ModelFlags, ModelPlacementFlags, OneDeviceFlags,
    TRANSCRIPT_FLAGS, VoiceFlag,
};
pub use steps::StepFlags;
pub use values::{
    BatchSize, ChannelName, Copies, Count, Latency, Positive, Rate, Size, Streams, Text, Threads,
    Time, WorkerCount, one_of,
};
pub use workers::{ClusterFlags, JobMode, WorkerFlags, token};

/// For clap's `mut_args`: leaves these flags, by their long names, out of a command's help.
pub fn hiding(groups: &[&[&str]]) -> impl FnMut(clap::Arg) -> clap::Arg {
    |flag| {
        let is_named = |name| groups.iter().any(|group| group.contains(&name));
        if flag.get_long().is_some_and(is_named) { flag.hide(true) } else { flag }
    }
}
