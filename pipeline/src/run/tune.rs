//! `pipeline tune`, and the first half of `pipeline run --tune`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::Args;
use pipeline_bench::tune::{self, KEYS, Placement, Record, Workspace};
use pipeline_bench::units::printable;
use pipeline_operators::Job;

use super::job_edit::{self, Destination, PASSING, Settings};
use super::tune_flags::TuneFlags;
use crate::interrupt::until_stopped;
use crate::report::ReportFlag;
use crate::{print, say};

/// Find a job's fastest placement on a sample of its rows, and predict its time, size and cost
#[derive(Args)]
#[group(skip)]
#[command(
    override_usage = "pipeline tune [OPTIONS] <JOB.toml>\n       pipeline tune [OPTIONS] <INPUT> --output <DIR>"
)]
#[command(mut_arg("tune", |it| it.hide(true)), mut_arg("overwrite", |it| it.hide(true)))]
#[command(mut_arg("retry_errors", |it| it.hide(true)), mut_arg("verify", |it| it.hide(true)))]
#[command(mut_arg("accept_changes", |it| it.hide(true)))]
#[command(mut_arg("json", |it| it.help("Print the findings as one JSON record")))]
#[command(after_help = "\
It takes the flags of `pipeline run`, and writes nothing in the job's output. A placement flag that
is given here stays as it is.

Examples:
  pipeline tune job.toml
  pipeline tune job.toml --budget 5m --max-gpu-memory 20GB --max-p99 2s --price-per-hour 3.5
  pipeline tune train.csv --output features --step-time 120ms --step-rows 64
  pipeline tune clips/ --output text --model whisper --save job.toml
  pipeline tune job.toml --dry-run --network-limit 10Gbit --storage-limit 5GB")]
pub(crate) struct Arguments {
    #[command(flatten)]
    job: super::Arguments,
}

/// A search, and what is to be done with its winner.
pub(super) struct Tuning {
    flags: TuneFlags,
    typed: Settings,
    destination: Option<Destination>,
    /// A typed flag that makes this another job than its file's.
    other_job: Option<&'static str>,
}

impl Tuning {
    /// `None` without `--tune`. A job file may still hold its flags then, for `pipeline tune`.
    pub(super) fn for_run(flags: &TuneFlags, source: Option<&Path>) -> Result<Option<Self>> {
        let typed = job_edit::typed()?;
        ensure!(
            typed.iter().all(|(key, _)| key != "dry-run"),
            "--dry-run is for `pipeline tune`, which never runs the job"
        );
        if flags.tune {
            return Self::new(flags, source).map(Some);
        }
        let idle = typed.into_iter().find(|(key, _)| TuneFlags::have(key));
        idle.map_or(Ok(None), |(key, _)| bail!("--{key} is for --tune"))
    }

    /// `source` is the job's file.
    fn new(flags: &TuneFlags, source: Option<&Path>) -> Result<Self> {
        let typed = job_edit::typed()?;
        let is_typed = |key: &&str| typed.iter().any(|it| it.0 == *key);
        let save = flags.save.as_deref().filter(|_| is_typed(&"save"));
        let destination = Destination::choose(source, save)?.filter(|_| !flags.dry_run);
        if let Some((source, _)) = source.zip(save) {
            let is_of_job = |key: &&String| {
                !(TuneFlags::have(key)
                    || KEYS.iter().chain(&PASSING).chain(&["input"]).any(|it| it == key))
            };
            if let Some(key) = typed.iter().map(|(key, _)| key).find(is_of_job) {
                bail!("--save copies {}, so --{key} must be set in that file", source.display());
            }
        }
        let leaves_cluster = source.is_some_and(|it| job_edit::has_key(it, "cluster"));
        let changes = ["model", "device", "cluster"].into_iter();
        let other_job = (changes.chain(leaves_cluster.then_some("workers")))
            .find(is_typed)
            .filter(|_| source.is_some());
        Ok(Self { flags: flags.clone(), typed, destination, other_job })
    }

    /// There is no record if the job `is_to_run`, and is finished already.
    fn search(&self, job: &Job, is_to_run: bool) -> Result<ControlFlow<ExitCode, Option<Record>>> {
        let keys = self.typed.iter().map(|(key, _)| key.clone());
        let pinned = keys.filter(|key| KEYS.contains(&key.as_str())).collect();
        let (options, workspace) =
            (self.flags.options(pinned, is_to_run), Workspace::for_job(job)?);
        Ok(match until_stopped(1, tune::run(job, &options, &workspace))? {
            Ok(record) => ControlFlow::Continue(record),
            Err(code) => {
                say("Stopped. Nothing was changed.");
                ControlFlow::Break(code)
            }
        })
    }

    /// Writes the winner, and says where it went.
    fn keep(&self, winner: &Placement) -> Result<String> {
        let flags = winner.flags().join(" ");
        let Some(destination) = &self.destination else {
            return Ok(format!("No job file was written. For `pipeline run`, add: {flags}"));
        };
        if let Some(key) = self.other_job {
            return Ok(format!(
                "No job file was written, since --{key} makes this another job. For it, add: {flags}"
            ));
        }
        let setting = |(key, value): (&str, _)| Ok((key.into(), serde_json::from_value(value)?));
        let settings = winner.settings().into_iter().map(setting).collect::<Result<Settings>>()?;
        let mut typed = self.typed.clone();
        let secrets = job_edit::take_secrets(&mut typed);
        destination.write(&typed, &settings)?;
        let mut outcome = format!("The winner is in {}.", destination.path.display());
        if !secrets.is_empty() {
            let flags: String = secrets.iter().map(|name| format!(" --option {name}=…")).collect();
            outcome += &format!(" Secrets were not written, so for `pipeline run`, add:{flags}");
        }
        Ok(printable(&outcome))
    }

    /// Gives a job that is about to run its best placement.
    pub(super) fn place(&self, job: &mut Job) -> Result<ControlFlow<ExitCode>> {
        let record = match self.search(job, true)? {
            ControlFlow::Continue(Some(record)) => record,
            other => return Ok(other.map_continue(drop)),
        };
        say(&(record.render() + "\n"));
        let winner = record.winner()?;
        say(&self.keep(&winner).unwrap_or_else(|error| printable(&format!("warning: {error:#}"))));
        winner.apply(job).map(ControlFlow::Continue)
    }
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    // A job file's report and trace are those of its run, so only the typed ones count.
    let Arguments { job: mut typed } = arguments;
    let (report, trace) = (typed.report.clone(), std::mem::take(&mut typed.trace));
    let (arguments, source) = typed.with_file()?;
    trace.record("tune", || find(arguments, source, &report))
}

fn find(
    arguments: super::Arguments,
    source: Option<PathBuf>,
    report: &ReportFlag,
) -> Result<ExitCode> {
    let (tuning, json) = (Tuning::new(&arguments.tuning, source.as_deref())?, arguments.json);
    let record = match tuning.search(&arguments.job()?, false)? {
        ControlFlow::Continue(Some(record)) => record,
        ControlFlow::Continue(None) => bail!("there is nothing to tune"),
        ControlFlow::Break(code) => return Ok(code),
    };
    // A reader that leaves early must not cost the winner.
    let kept = record.winner().and_then(|winner| tuning.keep(&winner));
    let reported = report.of_benchmark(|| serde_json::to_value(&record));
    if json {
        print(&serde_json::to_string(&record)?)?;
        say(&kept?);
    } else {
        print(&record.render())?;
        print(&format!("\n{}", kept?))?;
    }
    reported.map(|()| ExitCode::SUCCESS)
}

/// Runs one trial for the command that started this one, with the same arguments.
pub(crate) fn trial(arguments: super::Arguments) -> Result<ExitCode> {
    pipeline_operators::trace::join("trial");
    tune::serve_trial(arguments.with_file()?.0.job()?).map(|()| ExitCode::SUCCESS)
}
