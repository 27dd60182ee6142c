//! The flags of tuning, which `pipeline run` takes too, and so a job file.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use pipeline_bench::tune::{Capacities, Limits, Options};
use pipeline_settings::{Count, Keys, Latency, Positive, Rate, Size, Time};
use serde::Deserialize;

#[derive(Args, Deserialize, Clone)]
#[command(next_help_heading = "Tuning")]
#[group(skip)]
pub(super) struct TuneFlags {
    /// First search for the fastest placement, as `pipeline tune` does
    #[arg(long)]
    pub(super) tune: bool,
    /// How long the search may take, such as 90s or 5m
    #[arg(long, value_name = "TIME", default_value = "60s")]
    budget: Time,
    /// The most memory for all of the job's processes, such as 8GB
    #[arg(long, value_name = "SIZE")]
    max_memory: Option<Size>,
    /// The most GPU memory for all of its models
    #[arg(long, value_name = "SIZE")]
    max_gpu_memory: Option<Size>,
    /// The most time that 99% of rows may spend in the models, or with none, from read to written; such as 250ms
    #[arg(long, value_name = "TIME")]
    max_p99: Option<Latency>,
    /// Write the job, with the winner, to this new file [default: the job's own file]
    #[arg(long, value_name = "FILE.toml", value_hint = ValueHint::FilePath)]
    pub(super) save: Option<PathBuf>,
    /// Leave the job's file as it is
    #[arg(long, conflicts_with = "save")]
    pub(super) dry_run: bool,
    /// What one machine costs for an hour, in any currency
    #[arg(long, value_name = "PRICE")]
    price_per_hour: Option<Positive>,
    /// A training step's time, such as 120ms, to say whether lazy decode would starve the loop
    #[arg(long, value_name = "TIME")]
    step_time: Option<Time>,
    /// The rows in that step
    #[arg(long, value_name = "N", default_value = "32")]
    step_rows: Count<{ 1 << 16 }>,
    /// For projections: what each worker's network carries in a second, such as 10Gbit
    #[arg(long, value_name = "RATE")]
    network_limit: Option<Rate>,
    /// For projections: what the storage reads and writes in a second for all workers, such as 5GB
    #[arg(long, value_name = "RATE")]
    storage_limit: Option<Rate>,
    /// For projections: the requests that it answers in a second
    #[arg(long, value_name = "N")]
    storage_requests: Option<Positive>,
}

impl TuneFlags {
    /// Whether it is one of these that has this key.
    pub(super) fn have(key: &str) -> bool {
        let command = Keys::command_of::<Self>();
        command.get_arguments().any(|argument| argument.get_long() == Some(key))
    }

    pub(super) fn options(&self, pinned: Vec<String>, minds_output: bool) -> Options {
        Options {
            budget_s: self.budget.0,
            limits: Limits {
                max_memory_bytes: self.max_memory.map(|size| size.0),
                max_gpu_memory_bytes: self.max_gpu_memory.map(|size| size.0),
                max_p99_s: self.max_p99.map(|time| time.0),
            },
            pinned,
            minds_output,
            price_per_hour: self.price_per_hour.map(|price| price.0),
            step_s: self.step_time.map(|time| time.0),
            step_rows: self.step_rows.0,
            capacities: Capacities {
                network_bytes_per_s: self.network_limit.map(|rate| rate.0),
                storage_bytes_per_s: self.storage_limit.map(|rate| rate.0),
                storage_requests_per_s: self.storage_requests.map(|rate| rate.0),
            },
        }
    }
}
