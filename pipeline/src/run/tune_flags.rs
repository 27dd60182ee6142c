//! The flags of tuning, which `pipeline run` takes too, and so a job file.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use pipeline_bench::tune::{Capacities, Limits, Options};

use crate::flags::{count_up_to, parse_latency, parse_positive, parse_size, parse_time};

#[derive(Args, Clone)]
#[command(next_help_heading = "Tuning")]
#[group(skip)]
pub(super) struct TuneFlags {
    /// First search for the fastest placement, as `pipeline tune` does
    #[arg(long)]
    pub(super) tune: bool,
    /// How long the search may take, such as 90s or 5m
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_time)]
    budget: f64,
    /// The most memory for all of the job's processes, such as 8GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<u64>,
    /// The most GPU memory for all of its models
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_gpu_memory: Option<u64>,
    /// The most time that 99% of rows may spend in the models, or with none, from read to written; such as 250ms
    #[arg(long, value_name = "TIME", value_parser = parse_latency)]
    max_p99: Option<f64>,
    /// Write the job, with the winner, to this new file [default: the job's own file]
    #[arg(long, value_name = "FILE.toml", value_hint = ValueHint::FilePath)]
    pub(super) save: Option<PathBuf>,
    /// Leave the job's file as it is
    #[arg(long, conflicts_with = "save")]
    pub(super) dry_run: bool,
    /// What one machine costs for an hour, in any currency
    #[arg(long, value_name = "PRICE", value_parser = parse_positive)]
    price_per_hour: Option<f64>,
    /// A training step's time, such as 120ms, to say whether lazy decode would starve the loop
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    step_time: Option<f64>,
    /// The rows in that step
    #[arg(long, value_name = "N", default_value = "32", value_parser = count_up_to(1 << 16))]
    step_rows: usize,
    /// For projections: what each worker's network carries in a second, such as 10Gbit
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    network_limit: Option<f64>,
    /// For projections: what the storage reads and writes in a second for all workers, such as 5GB
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    storage_limit: Option<f64>,
    /// For projections: the requests that it answers in a second
    #[arg(long, value_name = "N", value_parser = parse_positive)]
    storage_requests: Option<f64>,
}

impl TuneFlags {
    /// Whether it is one of these that has this key.
    pub(super) fn have(key: &str) -> bool {
        let command = Self::augment_args(clap::Command::new("tune"));
        command.get_arguments().any(|argument| argument.get_long() == Some(key))
    }

    pub(super) fn options(&self, pinned: Vec<String>, minds_output: bool) -> Options {
        Options {
            budget_s: self.budget,
            limits: Limits {
                max_memory_bytes: self.max_memory,
                max_gpu_memory_bytes: self.max_gpu_memory,
                max_p99_s: self.max_p99,
            },
            pinned,
            minds_output,
            price_per_hour: self.price_per_hour,
            step_s: self.step_time,
            step_rows: self.step_rows,
            capacities: Capacities {
                network_bytes_per_s: self.network_limit,
                storage_bytes_per_s: self.storage_limit,
                storage_requests_per_s: self.storage_requests,
            },
        }
    }
}

/// In bytes a second.
fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let text = text.trim().trim_end_matches("/s");
    let bits = ["bit", "bps", "b"].into_iter().find_map(|unit| text.strip_suffix(unit));
    // `10Gb` is bits, but one who types `10gb` makes nothing of case.
    let bits =
        bits.filter(|rest| text.len() > rest.len() + 1 || rest.ends_with(char::is_uppercase));
    let rate = parse_size(bits.unwrap_or(text)).ok().filter(|&it| it > 0);
    let rate = rate.map(|it| it as f64 / if bits.is_some() { 8.0 } else { 1.0 });
    rate.ok_or("expected a rate such as 500MB or 10Gbit, for each second")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_rates_take_their_units() {
        for n in (1..5000).step_by(37).map(f64::from) {
            let time = |unit| parse_time(&format!("{n}{unit}")).unwrap();
            assert_eq!(
                ["", " s", "m", "min", "ms"].map(time),
                [n, n, n * 60.0, n * 60.0, n * 1e-3]
            );
            assert_eq!(
                ["", "ms"].map(|unit| parse_latency(&format!("{n}{unit}"))),
                [Ok(n * 1e-3); 2]
            );
            let rate = |unit| parse_rate(&format!("{n}{unit}")).unwrap() / 1e6;
            assert_eq!(["MB", "mb", " MB/s"].map(rate), [n; 3]);
            assert_eq!(["Mbit", "Mbps", "Mb/s"].map(rate), [n / 8.0; 3]);
        }
        for bad in ["", "0", "-1s", "s", "NaN", "infs", "1e99h", "1 day", "bit"] {
            assert!(parse_time(bad).is_err() && parse_rate(bad).is_err(), "{bad}");
        }
    }
}
