//! `pipeline bench`.

mod concurrency;
mod placement;
mod rtf;
mod streaming;
mod throughput;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};
use pipeline_bench::ModelRecord;
use pipeline_bench::lazy::{self, Mode, Options};
use pipeline_settings::{
    ClusterFlags, ColumnFlags, Count, FeatureFlags, KeyError, Keys, Size, Threads, WorkerCount,
    setting, token,
};
use serde::Deserialize;

use crate::interrupt::until_stopped;
use crate::report::ReportFlag;
use crate::say;
use crate::trace::TraceFlags;

/// With one, it would be the limit when rows pass through this process side by side.
const RUNTIME_THREADS: usize = 4;

setting!(ModeName(Mode) = str::parse::<Mode>);

/// Measure lazy decode beside eager decode, or a model's throughput and latency
#[derive(Args, Deserialize)]
#[command(group = ArgGroup::new("which").args(["lazy", "eager", "modes"]).required(true).multiple(true))]
#[command(
    override_usage = "pipeline bench --lazy [OPTIONS] [INPUT]\n       pipeline bench placement [OPTIONS] <INPUT>\n       pipeline bench concurrency [OPTIONS]\n       pipeline bench rtf [OPTIONS]\n       pipeline bench streaming [OPTIONS]\n       pipeline bench throughput [OPTIONS]",
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true,
    allow_negative_numbers = true
)]
#[command(after_help = "\
Examples:
  pipeline bench --lazy
  pipeline bench --lazy clips/ --features lhotse --shuffle
  pipeline bench --lazy --trace trace.json
  pipeline bench --lazy train.csv --n-samples 2000 --threads 1,2,4 --modes lazy_local --json")]
pub(crate) struct Arguments {
    #[command(subcommand)]
    #[serde(skip)]
    named: Option<Named>,
    /// A folder, a pattern, a manifest, a corpus, tar shards, or a job's output [default: generated clips]
    input: Option<PathBuf>,
    /// Run the lazy modes beside their eager baselines
    #[arg(long)]
    lazy: bool,
    /// Run the eager modes alone
    #[arg(long)]
    eager: bool,
    /// Add eager_disk, which writes the features as `pipeline run` does and replays them from there
    #[arg(long)]
    disk: bool,
    /// Where eager_disk makes its temporary folder [default: the system's temporary folder]
    #[arg(long, value_name = "DIR")]
    disk_dir: Option<PathBuf>,
    /// Run only these: eager_local, lazy_local, eager_cluster, lazy_cluster, eager_disk, bare_loop
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    modes: Vec<ModeName>,
    /// Print one JSON record instead of the tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlag,
    /// Also print each mode's plan, with its metrics
    #[arg(long)]
    explain: bool,

    /// Use only INPUT's first N rows, or generate N clips [default: all rows; 200 clips]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    n_samples: Option<Count<{ u32::MAX as usize }>>,
    /// Rows in a batch; a list sweeps
    #[arg(
        long,
        visible_alias = "batch-sizes",
        value_name = "N,…",
        value_delimiter = ',',
        default_value = "32"
    )]
    #[arg(help_heading = "Workload")]
    batch_size: Vec<Count<{ 1 << 20 }>>,
    /// Epochs in each timed trial; eager pays for one fill over these
    #[arg(long, value_name = "N", default_value = "3", help_heading = "Workload")]
    epochs: Count<1_000_000>,
    /// Timed trials [default: at least 3, and more until the median is steady]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    trials: Option<Count<100_000>>,
    /// Give each epoch a new order
    #[arg(long, help_heading = "Workload")]
    shuffle: bool,
    /// Seeds the shuffle and the generated clips
    #[arg(long, value_name = "N", default_value = "42", help_heading = "Workload")]
    seed: u64,
    /// Drop the files from the page cache before each epoch (Linux)
    #[arg(long, help_heading = "Workload")]
    cold: bool,

    /// Decode threads, which local workers divide among them; a list sweeps [default: one for each core]
    #[arg(long, value_name = "N,…", value_delimiter = ',', help_heading = "Placement")]
    threads: Vec<Threads>,
    /// Worker processes to start on loopback; 0 skips the cluster modes
    #[arg(long, value_name = "N", default_value = "2", help_heading = "Placement")]
    workers: WorkerCount,
    #[command(flatten)]
    running: ClusterFlags,
    /// The most memory for an eager cache, such as 500MB or 8GiB [default: 80% of what is free]
    #[arg(long, value_name = "SIZE", help_heading = "Placement")]
    max_cache: Option<Size>,

    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    features: FeatureFlags,
    #[command(flatten)]
    trace: TraceFlags,
}

#[derive(Subcommand)]
enum Named {
    Placement(placement::Arguments),
    Concurrency(concurrency::Arguments),
    Rtf(rtf::Arguments),
    Streaming(streaming::Arguments),
    Throughput(throughput::Arguments),
}

impl Arguments {
    /// From Python's keywords for the benchmark of this name, or for `--lazy`.
    pub(crate) fn of_keys(name: Option<&str>, keys: &Keys) -> Result<Self, KeyError> {
        let named = match name {
            None => return keys.read(),
            Some("placement") => Named::Placement(keys.read()?),
            Some("concurrency") => Named::Concurrency(keys.read()?),
            Some("rtf") => Named::Rtf(keys.read()?),
            Some("streaming") => Named::Streaming(keys.read()?),
            Some(_) => Named::Throughput(keys.read()?),
        };
        let usual = Keys::of_keywords(&Keys::command_of::<Self>(), "{}")?.read()?;
        Ok(Self { named: Some(named), trace: keys.read()?, ..usual })
    }

    fn options(self) -> Result<Options> {
        let mut options = Options::new(self.features.for_benchmark(self.input.is_some())?);
        options.features_are_given = self.features.are_given();
        options.seeks_floor = self.report.is_given() && self.lazy && self.modes.is_empty();
        if !self.modes.is_empty() {
            options.modes = self.modes.into_iter().map(|mode| mode.0).collect();
        }
        if (self.disk || self.disk_dir.is_some()) && !options.modes.contains(&Mode::EagerDisk) {
            options.modes.push(Mode::EagerDisk);
        }
        if self.eager && !self.lazy {
            options.modes.retain(|mode| mode.is_eager());
            anyhow::ensure!(
                !options.modes.is_empty(),
                "--eager runs only eager modes, and --modes names none"
            );
        }
        let columns = self.columns.columns_of(self.input.as_deref())?;
        options.input = self.input;
        (options.audio_column, options.text_column, options.id_column) =
            (columns.audio, columns.text, columns.id);
        options.reading = columns.options;
        options.disk_dir = self.disk_dir;
        options.n_samples = self.n_samples.map(usize::from);
        options.threads = counts(self.threads);
        options.batch_sizes = counts(self.batch_size);
        options.epochs = self.epochs.0 as u64;
        options.trials = self.trials.map(usize::from);
        options.shuffle = self.shuffle;
        options.seed = self.seed;
        options.cold = self.cold;
        options.max_cache = self.max_cache.map(|size| size.0);
        options.workers = self.workers.into();
        options.cluster = self.running.cluster;
        options.tls_ca = self.running.tls_ca;
        options.token = token();
        options.explain = self.explain;
        Ok(options)
    }
}

pub(crate) fn run(mut arguments: Arguments) -> Result<ExitCode> {
    std::mem::take(&mut arguments.trace).record("bench", || run_benchmark(arguments))
}

fn run_benchmark(arguments: Arguments) -> Result<ExitCode> {
    match arguments.named {
        Some(Named::Placement(arguments)) => return placement::run(arguments),
        Some(Named::Concurrency(arguments)) => return concurrency::run(arguments),
        Some(Named::Rtf(arguments)) => return rtf::run(arguments),
        Some(Named::Streaming(arguments)) => return streaming::run(arguments),
        Some(Named::Throughput(arguments)) => return throughput::run(arguments),
        None => {}
    }
    let report = arguments.report.clone();
    let (json, options, program) =
        (arguments.json, arguments.options()?, pipeline_runtime::launch::program()?);
    let record = match until_stopped(1, lazy::run(&program, options))? {
        Ok(record) => record,
        Err(code) => return Ok(code),
    };
    let shown = if json { serde_json::to_string(&record)? } else { lazy::render(&record) };
    let code = show(&shown, json.then(|| lazy::problems(&record)), record.succeeded())?;
    report.of_benchmark(|| serde_json::to_value(&record)).map(|()| code)
}

fn counts<const MAX: usize>(counts: Vec<Count<MAX>>) -> Vec<usize> {
    counts.into_iter().map(usize::from).collect()
}

fn workers(running: &ClusterFlags, count: usize) -> Result<pipeline_bench::Workers> {
    let credentials = match running.or_local(0, None)? {
        pipeline_flow::Workers::Running { credentials, .. } => credentials,
        _ => Default::default(),
    };
    Ok(pipeline_bench::Workers { count, urls: running.cluster.clone(), credentials })
}

/// Runs a benchmark of models, and shows its record.
fn measure(
    work: impl Future<Output = Result<impl ModelRecord>>,
    json: bool,
    report: &ReportFlag,
) -> Result<ExitCode> {
    let record = match until_stopped(RUNTIME_THREADS, work)? {
        Ok(record) => record,
        Err(code) => return Ok(code),
    };
    let shown = if json { serde_json::to_string(&record)? } else { record.render() };
    let code = show(&shown, json.then(|| record.problems()), record.succeeded())?;
    report.of_benchmark(|| serde_json::to_value(&record)).map(|()| code)
}

/// A table has its problems in it. Those of JSON go beside it, to standard error.
fn show(record: &str, problems: Option<String>, succeeded: bool) -> Result<ExitCode> {
    match problems {
        Some(problems) if problems.is_empty() => {}
        problems => say(&problems.unwrap_or_default()),
    }
    crate::print(record)?;
    Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
