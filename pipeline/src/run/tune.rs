//! `pipeline tune`, and the first half of `pipeline run --tune`.

use std::ops::ControlFlow;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::Args;
use pipeline_bench::tune::{self, KEYS, Overrides, Tuned, Workspace};
use pipeline_operators::Job;
use pipeline_record::text::terminal_width;
use pipeline_record::units::printable;
use pipeline_runtime::launch;
use pipeline_settings::job_file::{self, Destination, PASSING};
use pipeline_settings::{Keys, hiding};
use serde::Deserialize;

use super::flags;
use super::tune_flags::TuneFlags;
use crate::interrupt::until_stopped;
use crate::report::ReportFlag;
use crate::{print, say};

/// Find a job's fastest placement on a sample of its rows, and predict its time, size and cost
#[derive(Args, Deserialize)]
#[group(skip)]
#[command(
    override_usage = "pipeline tune [OPTIONS] <JOB.toml>\n       pipeline tune [OPTIONS] <INPUT> --output <DIR>"
)]
#[command(mut_args = hiding(&[&["tune", "overwrite", "retry-errors", "update", "verify", "accept-changes"]]))]
#[command(mut_arg("dry_run", |flag| flag.hide(false)))]
#[command(mut_arg("json", |flag| flag.help("Print the findings as one JSON record")))]
#[command(after_help = "\
It takes the flags of `pipeline run`, and writes nothing in the job's output. A placement flag that \
is given here stays as it is.

Examples:
  pipeline tune job.toml
  pipeline tune job.toml --budget 5m --max-gpu-memory 20GB --max-p99 2s --price-per-hour 3.5
  pipeline tune train.csv --output features --step-time 120ms --step-rows 64
  pipeline tune clips/ --output text --model whisper --save job.toml
  pipeline tune job.toml --dry-run --network-limit 10Gbit --storage-limit 5GB")]
pub(crate) struct Arguments {
    #[command(flatten)]
    job: flags::Arguments,
}

/// A search, and what is to be done with its winner.
pub(super) struct Tuning<'a> {
    arguments: &'a flags::Arguments,
    typed: &'a Keys,
    destination: Option<Destination>,
    /// A typed flag that makes this another job than its file's.
    other_job: Option<&'static str>,
}

impl<'a> Tuning<'a> {
    /// `None` without `--tune`. A job file may still hold its flags then, for `pipeline tune`.
    pub(super) fn for_run(
        arguments: &'a flags::Arguments,
        typed: &'a Keys,
        source: Option<&Path>,
    ) -> Result<Option<Self>> {
        ensure!(
            !typed.has("dry-run"),
            "--dry-run is for `pipeline tune`, which never runs the job"
        );
        if arguments.tuning.tune {
            return Self::new(arguments, typed, source).map(Some);
        }
        let idle = typed.names().find(|key| TuneFlags::have(key));
        idle.map_or(Ok(None), |key| bail!("--{key} is for --tune"))
    }

    /// `source` is the job's file.
    fn new(
        arguments: &'a flags::Arguments,
        typed: &'a Keys,
        source: Option<&Path>,
    ) -> Result<Self> {
        let flags = &arguments.tuning;
        let save = flags.save.as_deref().filter(|_| typed.has("save"));
        let destination = Destination::choose(source, save)?.filter(|_| !flags.dry_run);
        let mut other_job = None;
        if let Some(source) = source {
            let is_of_job = |key: &&str| {
                !(TuneFlags::have(key)
                    || KEYS.contains(key)
                    || PASSING.contains(key)
                    || *key == "input")
            };
            if let Some(key) = typed.names().find(is_of_job).filter(|_| save.is_some()) {
                bail!("--save copies {}, so --{key} must be set in that file", source.display());
            }
            let leaves_cluster = job_file::has_key(source, "cluster").then_some("workers");
            let changes = ["model", "step", "for", "device", "cluster", "placement"];
            other_job = changes.into_iter().chain(leaves_cluster).find(|key| typed.has(key));
        }
        Ok(Self { arguments, typed, destination, other_job })
    }

    /// There is no record if the job `is_to_run`, and is finished already.
    fn search(&self, job: &Job, is_to_run: bool) -> Result<ControlFlow<ExitCode, Option<Tuned>>> {
        let mut pinned = self.arguments.fixed_keys()?;
        pinned.extend(self.typed.names().map(String::from));
        pinned.retain(|key| KEYS.contains(&key.as_str()));
        let options = self.arguments.tuning.options(pinned, is_to_run);
        let workspace = Workspace::for_job(job)?;
        Ok(match until_stopped(1, tune::run(job, &options, &workspace))? {
            Ok(tuned) => ControlFlow::Continue(tuned),
            Err(code) => {
                say("Stopped. Nothing was changed.");
                ControlFlow::Break(code)
            }
        })
    }

    /// Writes the winner, and says where it went.
    fn keep(&self, winner: &Overrides) -> Result<String> {
        let flags = winner.flags().join(" ");
        let Some(destination) = &self.destination else {
            return Ok(format!("No job file was written. For `pipeline run`, add: {flags}"));
        };
        if let Some(key) = self.other_job {
            return Ok(format!(
                "No job file was written, since --{key} makes this another job. For it, add: {flags}"
            ));
        }
        let secrets = destination.write(self.typed, &winner.settings())?;
        let mut outcome = format!("The winner is in {}.", destination.path.display());
        if !secrets.is_empty() {
            let flags = secrets.join(" ");
            outcome += &format!(" Secrets were not written, so for `pipeline run`, add: {flags}");
        }
        Ok(printable(&outcome))
    }

    /// Gives a job that is about to run its best placement.
    pub(super) fn place(&self, job: &mut Job) -> Result<ControlFlow<ExitCode>> {
        let tuned = match self.search(job, true)? {
            ControlFlow::Continue(Some(tuned)) => tuned,
            other => return Ok(other.map_continue(drop)),
        };
        say(&(tuned.record.text(terminal_width()) + "\n"));
        let winner = tuned.winner()?;
        say(&self.keep(&winner).unwrap_or_else(|error| printable(&format!("warning: {error:#}"))));
        winner.apply(job).map(ControlFlow::Continue)
    }
}

pub(crate) fn run(arguments: Arguments, typed: &Keys) -> Result<ExitCode> {
    // A job file's report and trace are those of its run, so only the typed ones count.
    let report = arguments.job.report.clone();
    let trace = arguments.job.trace.clone();
    let (arguments, source) = arguments.job.with_file(typed)?;
    trace.record("tune", || find(&Tuning::new(&arguments, typed, source.as_deref())?, &report))
}

fn find(tuning: &Tuning<'_>, report: &ReportFlag) -> Result<ExitCode> {
    let arguments = tuning.arguments;
    let tuned = match tuning.search(&arguments.job()?, false)? {
        ControlFlow::Continue(Some(tuned)) => tuned,
        ControlFlow::Continue(None) => bail!("there is nothing to tune"),
        ControlFlow::Break(code) => return Ok(code),
    };
    // A reader that leaves early must not cost the winner.
    let kept = tuned.winner().and_then(|winner| tuning.keep(&winner));
    let reported = report.of_benchmark(|| serde_json::to_value(&tuned.record));
    if arguments.json {
        print(&serde_json::to_string(&tuned.record)?)?;
        let kept = kept?;
        // Python is given the winner as keywords, and has no use for flags.
        if !launch::was_given_keywords() {
            say(&kept);
        }
    } else {
        print(&tuned.record.text(terminal_width()))?;
        print(&format!("\n{}", kept?))?;
    }
    reported.map(|()| ExitCode::SUCCESS)
}

/// Runs one trial for the command that started this one, with the same arguments.
pub(crate) fn trial(arguments: flags::Arguments, typed: &Keys) -> Result<ExitCode> {
    pipeline_runtime::trace::join("trial");
    tune::serve_trial(arguments.with_file(typed)?.0.job()?).map(|()| ExitCode::SUCCESS)
}
