//! `pipeline bench --lazy`: lazy decode beside eager, locally and on a cluster.

mod bare_loop;
mod consumer;
mod measure;

use std::collections::{HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use pipeline_flow::{Flow, Input, Layout, Mode, Order, Placement, Sink, Source, StepSpec, Workers};
use pipeline_operators::{Features, Manifest, Stage, stored_features};
use pipeline_record::units::{bytes, counted, number, seconds};
use pipeline_record::{Column, Description, Plot, Quantity, Rate, Record, Row, Status, Table};
use pipeline_settings::{ColumnFlags, Count, FeatureFlags, Threads, setting};
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use self::measure::{BARE_LOOP, EAGER_DISK, Facts, Request, Training};
pub use self::measure::{MEASURE_SUBCOMMAND, serve_measurement};
use crate::flags::{ModeFlags, RowCount, TrialFlags, mode_named};
use crate::progress::{Progress, say};
use crate::runner::{Benchmark, Case, Measure, Measured, Pace, Plan, isolation, start_workers};
use crate::temporary::private_folder;

/// The first four are the rows of `--lazy`.
const MODES: [&str; 6] =
    ["eager_local", "lazy_local", "eager_cluster", "lazy_cluster", EAGER_DISK, BARE_LOOP];
const FROM_SIMPLEST: [&str; 5] = [MODES[1], MODES[3], MODES[0], MODES[2], EAGER_DISK];
const GENERATED_CLIPS: usize = 200;
/// They take 16 GB.
const MAX_GENERATED_CLIPS: usize = 1_000_000;
/// The clips that are written between checks for cancellation.
const CLIPS_PER_STEP: u64 = 256;

setting!(ModeName(&'static str) = parse_mode);

fn parse_mode(text: &str) -> Result<&'static str, String> {
    mode_named(&MODES, text)
}

/// Measure lazy decode beside eager decode, or a model's throughput and latency
#[derive(Args, Deserialize)]
#[command(group = ArgGroup::new("which").args(["lazy", "eager", "modes"]).required(true).multiple(true))]
#[command(mut_arg("trials", |flag| flag.help("Timed trials of each placement [default: at least 3, and more until the median is steady]")))]
#[command(after_help = "\
Examples:
  pipeline bench --lazy
  pipeline bench --lazy clips/ --features lhotse --shuffle
  pipeline bench --lazy --trace trace.json
  pipeline bench --lazy train.csv --n-samples 2000 --threads 1,2,4 --modes lazy_local --json")]
pub(crate) struct Flags {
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
    /// Also print each mode's plan, with its metrics
    #[arg(long)]
    explain: bool,
    /// The command declares this flag for all benchmarks. A report wants the bare loop as its floor.
    #[arg(skip)]
    report: Option<PathBuf>,
    #[command(flatten)]
    effort: TrialFlags,

    /// Use only INPUT's first N rows, or generate N clips [default: all rows; 200 clips]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    n_samples: Option<RowCount>,
    /// Epochs in each timed trial; eager pays for one fill over these
    #[arg(long, value_name = "N", default_value = "3", help_heading = "Workload")]
    epochs: Count<1_000_000>,
    /// Give each epoch a new order
    #[arg(long, help_heading = "Workload")]
    shuffle: bool,
    /// Seeds the shuffle and the generated clips
    #[arg(long, value_name = "N", default_value = "42", help_heading = "Workload")]
    seed: u64,
    /// Drop the files from the page cache before each epoch (Linux)
    #[arg(long, help_heading = "Workload")]
    cold: bool,

    /// Rows in a batch; a list sweeps
    #[arg(long, alias = "batch-sizes", value_name = "N,…", value_delimiter = ',')]
    #[arg(default_value = "32", help_heading = "Placement")]
    batch_size: Vec<Count<{ 1 << 20 }>>,
    /// Decode threads, which local workers divide among them; a list sweeps [default: one for each core]
    #[arg(long, value_name = "N,…", value_delimiter = ',', help_heading = "Placement")]
    threads: Vec<Threads>,
    #[command(flatten)]
    room: ModeFlags,

    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    features: FeatureFlags,
}

impl Flags {
    fn modes(&self) -> Result<Vec<&'static str>> {
        let mut modes = Vec::from_iter(self.modes.iter().map(|mode| mode.0));
        if modes.is_empty() {
            modes = MODES[..4].into();
        }
        if (self.disk || self.disk_dir.is_some()) && !modes.contains(&EAGER_DISK) {
            modes.push(EAGER_DISK);
        }
        if self.eager && !self.lazy {
            modes.retain(|mode| mode.starts_with("eager"));
            ensure!(!modes.is_empty(), "--eager runs only eager modes, and --modes names none");
        }
        modes.extend(self.seeks_floor().then_some(BARE_LOOP));
        Ok(modes)
    }

    fn seeks_floor(&self) -> bool {
        self.report.is_some() && self.lazy && self.modes.is_empty()
    }

    fn case(&self, mode: &str, mut flow: Flow, threads: usize, batch_size: usize) -> Result<Case> {
        flow.sink = Sink::Batches { batch_size };
        let mut placement = Placement::new(Workers::Threads(Some(threads)));
        placement.mode = mode.parse::<Mode>().unwrap_or(placement.mode);
        if placement.mode.layout == Layout::Cluster {
            placement.workers = self.room.running.or_local(self.room.workers.0, Some(threads))?;
        }
        placement.client_threads = Some(threads);
        placement.cache_limit = self.room.max_cache.map(|size| size.0);
        let lacks_workers = placement.workers.count() < placement.mode.layout.least_workers();
        let mut case = Case::new(mode, flow, placement)?;
        case.row.add(&Facts::default())?;
        case.row.add(&json!({"threads": threads, "batch_size": batch_size, "audio_s": 0.0}))?;
        case.row.is_bound = mode == BARE_LOOP;
        if self.threads.len() > 1 || self.batch_size.len() > 1 {
            case.row.name +=
                &format!(", {}, batch {batch_size}", counted(threads as u64, "thread"));
        }
        if lacks_workers {
            case.row.fail(Status::Skipped, "there are no workers");
        }
        Ok(case)
    }

    fn describe(
        &self,
        record: &mut Record,
        rows: u64,
        features: &Features,
        threads: &[usize],
    ) -> Result<()> {
        let input = self.input.as_ref().map(|input| input.display().to_string());
        let what = match &input {
            Some(input) => format!("{} of {input}", counted(rows, "row")),
            None => format!("{} of 0.5 s", counted(rows, "generated clip")),
        };
        let mut how = vec![format!("{} in each trial", counted(self.epochs.0 as u64, "epoch"))];
        if let ([threads], [Count(batch_size)]) = (threads, &self.batch_size[..]) {
            how.extend([format!("batches of {batch_size}"), counted(*threads as u64, "thread")]);
        }
        how.extend(self.shuffle.then(|| format!("shuffled with seed {}", self.seed)));
        how.push(if self.cold { "cold page cache" } else { "warm page cache" }.into());
        record.description.heading = vec![format!("{what}: {features}"), how.join(", ")];
        record.add(&json!({"agreement": null}))?;
        record.add_workload(&json!({
            "input": input,
            "rows": rows,
            "features": features,
            "epochs": self.epochs.0,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "cold": self.cold,
        }))
    }
}

fn description() -> Description {
    let mut description = Description::new("bench --lazy", Rate::of_samples("samples/s"));
    description.settings = vec!["threads".into(), "batch_size".into()];
    description.columns = vec![
        Column::name("mode"),
        Column::new("worker threads", "worker_threads", Quantity::Count),
        description.rate.column(),
        Column::new("spread", "spread", Quantity::Spread),
        Column::new("audio s/s", "audio_s_per_s", Quantity::Number).minor(),
        Column::new("first batch", "first_batch_s", Quantity::Seconds),
        Column::new("fill", "fill_s", Quantity::Seconds).minor(),
        Column::new("with fill", "samples_per_s_with_fill", Quantity::Number).essential(),
        Column::new("CPU/sample", "cpu_s_per_sample", Quantity::Seconds).minor(),
        Column::new("peak memory", "peak_memory_bytes", Quantity::Bytes),
        Column::new("on disk", "disk_bytes", Quantity::Bytes),
        Column::rank(),
    ];
    let overheads = vec![
        Column::name("lazy's overhead"),
        Column::new("against eager's replay", "against_replay", Quantity::Change),
        Column::new("against eager with its fill", "with_fill", Quantity::Change),
    ];
    let stages = ["read", "decode", "resample", "features", "batch", "consume", "transfer"];
    let stages = stages.map(|stage| {
        let heading = if stage == "transfer" { "transfer, other" } else { stage };
        let path = format!("stage_cpu_s_per_sample.{stage}");
        Column::new(heading, &path, Quantity::Number).scaled(1e6).with_decimals(1).hiding_zero()
    });
    let stages = [Column::name("CPU µs/sample")].into_iter().chain(stages).collect();
    description.tables = vec![
        Table { rows: Some("overheads".into()), columns: overheads, ..Table::default() },
        Table { columns: stages, ..Table::default() },
    ];
    description.plots = vec![
        Plot::rates("Throughput by placement"),
        Plot::Epochs,
        Plot::loading_stages(),
        Plot::memory(),
        Plot::above_bare_loop(),
    ];
    description
}

pub(crate) struct Lazy {
    training: Training,
    seeks_floor: bool,
    _folders: Vec<TempDir>,
}

impl Measure for Lazy {
    async fn measure(&mut self, case: Case, label: &str, _: impl FnOnce(&Self, Pace)) -> Measured {
        let _span = pipeline_runtime::trace::step(label);
        let training = self.training.clone();
        let request = Request { training, case, label: label.into(), asked_at: SystemTime::now() };
        let reply = isolation::ask(&[MEASURE_SUBCOMMAND], &request).await;
        reply.unwrap_or_else(|failure| failure.measured(request.case.row))
    }
}

impl Benchmark for Lazy {
    const NAME: &'static str = "lazy";
    /// This process only waits for its children.
    const RUNTIME_THREADS: usize = 1;
    type Flags = Flags;

    async fn plan(flags: Flags) -> Result<(Self, Plan)> {
        let modes = flags.modes()?;
        let features = flags.features.for_benchmark(flags.input.is_some())?;
        features.validate()?;
        ensure!(!flags.cold || cfg!(target_os = "linux"), "--cold needs Linux");
        let columns = flags.columns.columns_of(flags.input.as_deref())?;
        let running = flags.room.running.or_local(0, None)?;
        if modes.iter().any(|mode| mode.ends_with("cluster")) {
            start_workers(&running).await?;
        }
        let asked_rows = flags.n_samples.map(usize::from);
        let most_rows =
            asked_rows.unwrap_or(flags.effort.usual_or_quick(usize::MAX, GENERATED_CLIPS));
        let mut folders = Vec::new();
        let input = match &flags.input {
            Some(input) => input.clone(),
            None => {
                folders
                    .push(generate_clips(asked_rows.unwrap_or(GENERATED_CLIPS), flags.seed).await?);
                folders[0].path().into()
            }
        };
        let order =
            Order::Epochs { epochs: 0..1, shuffle_seed: flags.shuffle.then_some(flags.seed) };
        let source =
            Source { columns: columns.clone(), order, ..Source::new(Input::Path(input.clone())) };
        let reading =
            tokio::task::spawn_blocking(move || Manifest::open_head(&input, &columns, most_rows));
        let manifest = Progress::new("input").during("reading", reading).await??;
        let asked = flags.features.are_given().then(|| features.clone());
        let features = stored_features(manifest.stored_features(), asked)?.unwrap_or(features);
        let mut disk = None;
        if modes.contains(&EAGER_DISK) {
            let parent = flags.disk_dir.clone().unwrap_or_else(std::env::temp_dir);
            let folder = private_folder("pipeline-bench-", &parent)
                .with_context(|| format!("can't make a folder in {}", parent.display()))?;
            disk = Some(folder.path().join("features"));
            folders.push(folder);
        }

        let mut record = Record::new(Self::NAME, description());
        let cores = record.machine.as_ref().map_or(1, |machine| machine.cores);
        let threads = flags.effort.sweep(&flags.threads, &[cores], &[cores]);
        flags.describe(&mut record, manifest.len() as u64, &features, &threads)?;
        let flow = Flow::new(source, [StepSpec::Decode(features)], Sink::Rows);
        let mut cases = VecDeque::new();
        for threads in threads {
            for size in &flags.batch_size {
                for mode in &modes {
                    cases.push_back(flags.case(mode, flow.clone(), threads, size.0)?);
                }
            }
        }
        let training = Training {
            most_rows,
            epochs: flags.epochs.0 as u64,
            trials: flags.effort.asked(),
            is_cold: flags.cold,
            explains: flags.explain,
            disk,
            folders: folders.iter().map(|folder| folder.path().into()).collect(),
        };
        let benchmark = Self { training, seeks_floor: flags.seeks_floor(), _folders: folders };
        Ok((benchmark, Plan { record, cases, device: None }))
    }

    fn revise(&mut self, results: &mut Vec<Row>, _left: &mut VecDeque<Case>) -> Result<()> {
        if let Some(floor) = results.pop_if(|row| self.seeks_floor && row.is_bound && !row.is_ok())
        {
            say(&format!("{} is left out, as it can't read this input", floor.name));
        }
        let message = results.last_mut().and_then(|row| row.message.as_mut());
        if let Some(message) = message.filter(|message| message.contains("eager cache would")) {
            *message += "; use lazy, fewer --n-samples or a larger --max-cache";
        }
        Ok(())
    }

    async fn conclude(self, record: &mut Record) -> Result<()> {
        record.add(&json!({"overheads": overheads(&record.results)}))?;
        let mut places = Vec::new();
        let mut plans = Vec::new();
        for row in &record.results {
            places.extend(places_of(row));
            let plan = row.extra["plan"].as_str();
            plans.extend(plan.map(|plan| {
                format!("{}, first epoch:\n  {}", row.name, plan.trim_end().replace('\n', "\n  "))
            }));
            let read_s = row.extra["stage_cpu_s_per_sample"]["read_wall"].as_f64();
            if let Some(read_s) = read_s.filter(|_| self.training.is_cold && row.fill_s.is_none()) {
                let note =
                    format!("{}: reading a file took {} by the clock", row.name, seconds(read_s));
                record.notes.push(note);
            }
        }
        if !places.is_empty() {
            plans.insert(0, format!("Where each stage ran (host/pid):\n{}", places.join("\n")));
        }
        record.description.details = plans;
        record.recommendation = recommendation(record, self.training.epochs);
        Ok(())
    }
}

async fn generate_clips(clips: usize, seed: u64) -> Result<TempDir> {
    ensure!(
        clips <= MAX_GENERATED_CLIPS,
        "--n-samples can generate at most {MAX_GENERATED_CLIPS} clips"
    );
    let folder = TempDir::with_prefix("pipeline-bench-")
        .context("can't make a folder for the generated clips")?;
    let path: &Path = folder.path();
    let mut progress = Progress::new("input");
    progress.begin("generating");
    progress.expect(clips as u64);
    for start in (0..clips as u64).step_by(CLIPS_PER_STEP as usize) {
        let end = (start + CLIPS_PER_STEP).min(clips as u64);
        let write = |index| pipeline_datasets::write_tone_clips(path, index..index + 1, seed);
        (start..end).into_par_iter().try_for_each(write)?;
        progress.advance((end - start) as usize);
        tokio::task::yield_now().await;
    }
    Ok(folder)
}

/// How much longer lazy takes than eager, as fractions, in each place and at each setting.
fn overheads(results: &[Row]) -> Vec<Value> {
    let ran =
        |mode: &'static str| results.iter().filter(move |row| row.is_ok() && row.mode == mode);
    let pairs = [
        ("local", "lazy_local", "eager_local"),
        ("cluster", "lazy_cluster", "eager_cluster"),
        ("disk", "lazy_local", EAGER_DISK),
    ];
    let of_pair = |(place, lazy_mode, eager_mode): (&'static str, &'static str, &'static str)| {
        ran(lazy_mode).filter_map(move |lazy| {
            let settings = lazy.name.strip_prefix(lazy_mode)?;
            let eager = ran(eager_mode).find(|eager| eager.name.ends_with(settings))?;
            Some(json!({
                "name": format!("{place}{settings}"),
                "against_replay": eager.samples_per_s? / lazy.samples_per_s? - 1.0,
                "with_fill": eager.samples_per_s_with_fill? / lazy.samples_per_s? - 1.0,
            }))
        })
    };
    pairs.into_iter().flat_map(of_pair).collect()
}

/// A line with a row's nodes, grouped by the processes that reported running them.
fn places_of(row: &Row) -> Option<String> {
    fn distinct<'a>(items: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
        let mut seen = HashSet::new();
        items.filter(|item| seen.insert(*item)).collect()
    }
    let stages = Vec::<Stage>::deserialize(&row.extra["stages"]).ok()?;
    let client = row.extra["processes"][0]["name"].as_str();
    let (here, on_workers): (Vec<_>, Vec<_>) =
        stages.iter().partition(|stage| Some(stage.process.as_str()) == client);
    let place = |stages: Vec<&Stage>, role: fn(u64) -> String| {
        let nodes = distinct(stages.iter().map(|stage| stage.node.trim_end_matches("Exec")));
        let processes = distinct(stages.iter().map(|stage| stage.process.as_str()));
        let role = role(processes.len() as u64);
        (!nodes.is_empty())
            .then(|| format!("{} on {role} ({})", nodes.join(", "), processes.join(", ")))
    };
    let places =
        [place(on_workers, |count| counted(count, "worker")), place(here, |_| "the client".into())];
    let places = places.into_iter().flatten().reduce(|all, next| format!("{all}; {next}"))?;
    Some(format!("{}: {places}", row.name))
}

/// Which to choose. Eager is advised only if it is faster beyond the noise, its fill included.
fn recommendation(record: &mut Record, epochs: u64) -> Option<String> {
    let simplicity = |row: &Row| FROM_SIMPLEST.iter().position(|mode| *mode == row.mode);
    let lazy = record.judge_by(|row| simplicity(row).filter(|_| row.fill_s.is_none()));
    let eager = record.judge_by(|row| simplicity(row).filter(|_| row.fill_s.is_some()));
    let verdict = record.judge_by(simplicity)?;
    let advised = &record.results[verdict.advised];
    let lazy = if advised.fill_s.is_none() {
        Some(advised)
    } else {
        lazy.map(|lazy| &record.results[lazy.advised])
    };
    let Some(lazy) = lazy else { return Some(record.advice(&verdict)) };
    let name = &lazy.name;
    let lazy_rate = number(lazy.samples_per_s?);
    let ran_out = |row: &Row| row.status == Status::Oom && row.mode.starts_with("eager");
    let choice = match eager.map(|eager| &record.results[eager.best]) {
        None if record.results.iter().any(ran_out) => {
            format!("Choose {name}, at {lazy_rate} samples/s: the eager cache does not fit.")
        }
        None => return Some(record.advice(&verdict)),
        Some(fastest) => {
            let eager = if advised.fill_s.is_some() { advised } else { fastest };
            let epochs = counted(epochs, "epoch");
            let eager_rate = number(eager.samples_per_s_with_fill?);
            let cache =
                bytes(eager.extra["cache_bytes"].as_u64().or(eager.extra["disk_bytes"].as_u64())?);
            let eager = &eager.name;
            match advised.fill_s {
                Some(_) => format!(
                    "Choose {name} if your training loop takes under {lazy_rate} samples/s; if it takes more, choose {eager}, \
                     which gives {eager_rate} over {epochs} with its fill, for a cache of {cache}."
                ),
                None => format!(
                    "Choose {name}: over {epochs} it gives {lazy_rate} samples/s against {eager_rate} for {eager} with its fill, \
                     and it needs no {cache} cache."
                ),
            }
        }
    };
    Some(record.tie(&verdict).map(|tie| tie + " ").unwrap_or_default() + &choice)
}

#[cfg(test)]
mod tests {
    use pipeline_record::Trial;

    use super::*;

    /// 100 rows over 2 epochs: eager takes 0.5 s after its fill, and lazy 2 s.
    fn record(fill_s: f64, eager_status: Status) -> Record {
        let row = |mode: &str, wall_s, fill_s| {
            let mut row =
                Row { name: mode.into(), rows: 100, epochs: Some(2), fill_s, ..Row::new(mode) };
            row.set_trials(vec![Trial::timed(wall_s); 3]);
            row.add(&json!({"cache_bytes": 5_000_000, "disk_bytes": null})).unwrap();
            row
        };
        let eager = Row { status: eager_status, ..row("eager_local", 0.5, Some(fill_s)) };
        Record { results: vec![eager, row("lazy_local", 2.0, None)], ..Record::default() }
    }

    #[test]
    fn overhead_is_the_extra_time_that_lazy_takes() {
        let expected = json!({"name": "local", "against_replay": 3.0, "with_fill": 1.0});
        assert_eq!(overheads(&record(0.5, Status::Ok).results), [expected]);
    }

    #[test]
    fn the_advice_follows_the_rates_and_a_tie_goes_to_lazy() {
        let advice = |fill_s, status| recommendation(&mut record(fill_s, status), 2).unwrap();
        assert!(advice(0.5, Status::Ok).contains(
            "under 100 samples/s; if it takes more, choose eager_local, which gives 200"
        ));
        assert!(advice(3.5, Status::Ok).starts_with("Choose lazy_local: over 2 epochs"));
        let tie = advice(1.4, Status::Ok);
        assert!(tie.starts_with("It is a tie") && tie.contains("Choose lazy_local: over"));
        assert!(advice(0.5, Status::Oom).ends_with("does not fit."));
        assert!(advice(0.5, Status::Skipped).starts_with("The run was lazy_local"));
    }
}
