//! `pipeline bench`: it makes a command of each listed benchmark, and prints the record.

mod lists;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use pipeline_bench::{BENCHMARKS, Entry};
use pipeline_record::text::terminal_width;
use pipeline_settings::{KeyError, Keys, job_file};
use serde::Deserialize;

pub(crate) use self::lists::spell_out_lists;
use crate::interrupt::until_stopped;
use crate::report::ReportFlag;
use crate::trace::TraceFlags;
use crate::{print, say};

#[derive(Args, Deserialize)]
#[group(skip)]
struct OutputFlags {
    /// Print one JSON record instead of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlag,
}

/// The benchmark that was named. It reads its own flags from the command's keys.
pub(crate) struct Arguments(&'static Entry);

impl Arguments {
    fn named(name: Option<&str>) -> Self {
        Self(BENCHMARKS.iter().find(|entry| Some(entry.name) == name).unwrap_or(&BENCHMARKS[0]))
    }

    /// Checks Python's keywords for the benchmark of this name, or for `--lazy`.
    pub(crate) fn of_keys(name: Option<&str>, keys: &Keys) -> Result<Self, KeyError> {
        let arguments = Self::named(name);
        keys.read::<OutputFlags>()?;
        keys.read::<TraceFlags>()?;
        (arguments.0.read)(keys).map(|_unstarted| arguments)
    }
}

impl Args for Arguments {
    fn augment_args(command: Command) -> Command {
        let with_flags = |entry: &Entry, command: Command| {
            (entry.add_flags)(OutputFlags::augment_args(command)).allow_negative_numbers(true)
        };
        let named = BENCHMARKS[1..].iter().map(|entry| with_flags(entry, Command::new(entry.name)));
        TraceFlags::augment_args(with_flags(&BENCHMARKS[0], command))
            .subcommands(named)
            .override_usage(
                "pipeline bench --lazy [OPTIONS] [INPUT]\n       pipeline bench <COMMAND> [OPTIONS]",
            )
            .args_conflicts_with_subcommands(true)
            .subcommand_negates_reqs(true)
            .disable_help_subcommand(true)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Arguments {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self::named(matches.subcommand_name()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

/// If the input is a job file, the benchmark's settings with that job's filled in.
fn job_in_file(typed: &Keys) -> Result<Option<Keys>> {
    #[derive(Deserialize)]
    struct Named {
        input: Vec<PathBuf>,
    }
    let Named { input } = typed.read()?;
    let Some(file) = input.iter().find(|path| job_file::is_job_file(path)) else { return Ok(None) };
    ensure!(input.len() == 1, "{} is a job, which names its own inputs", file.display());
    let run = Keys::command_of::<crate::run::Arguments>();
    job_file::read_for_benchmark(file, run, typed)
        .map(Some)
        .with_context(|| file.display().to_string())
}

pub(crate) fn run(Arguments(benchmark): Arguments, keys: &Keys) -> Result<ExitCode> {
    let OutputFlags { json, report } = keys.read()?;
    let job = if benchmark.takes_job_file { job_in_file(keys)? } else { None };
    let work = (benchmark.read)(job.as_ref().unwrap_or(keys))?;
    keys.read::<TraceFlags>()?.record("bench", || {
        let record = match until_stopped(benchmark.runtime_threads, work)? {
            Ok(record) => record,
            Err(code) => return Ok(code),
        };
        if json {
            // A table has its problems in it. Those of JSON go beside it, to standard error.
            record.problems().lines().for_each(say);
            print(&serde_json::to_string(&record)?)?;
        } else {
            say("");
            print(&record.text(terminal_width()))?;
        }
        report.of_benchmark(|| serde_json::to_value(&record))?;
        Ok(if record.succeeded() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    })
}
