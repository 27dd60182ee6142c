//! The `pipeline` command, for its executable and the Python package. Nothing here is stable.

#![forbid(unsafe_code)]

mod bench;
mod compare;
mod completions;
mod doctor;
#[doc(hidden)]
pub mod embed;
mod fit;
#[cfg(test)]
mod help_tests;
mod inspect;
mod interrupt;
mod report;
mod run;
mod sql;
mod trace;
mod worker;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use pipeline_bench::tune::TRIAL_SUBCOMMAND;
use pipeline_bench::{MEASURE_SUBCOMMAND, say, serve_measurement};
use pipeline_runtime::launch;
use pipeline_settings::{Keys, words_of};

/// A dataflow engine and benchmark for audio and generative workloads.
#[derive(Parser)]
#[command(version, bin_name = "pipeline")]
#[command(after_help = "\
Each command's --help has its flags, and more examples.

Examples:
  pipeline inspect train.csv
  pipeline bench --lazy train.csv
  pipeline run train.csv --output features")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Bench(Box<bench::Arguments>),
    Run(Box<run::Arguments>),
    Tune(Box<run::tune::Arguments>),
    Inspect(Box<inspect::Arguments>),
    Sql(Box<sql::Arguments>),
    Report(report::Arguments),
    Compare(compare::Arguments),
    Worker(worker::Arguments),
    Doctor(doctor::Arguments),
    Completions(completions::Arguments),
    #[command(name = MEASURE_SUBCOMMAND, hide = true)]
    Measure,
    #[command(name = TRIAL_SUBCOMMAND, hide = true)]
    Trial(Box<run::Arguments>),
}

/// Runs the command line that this process was given.
#[doc(hidden)]
pub fn main() -> ExitCode {
    embed::hide_codec_panics();
    run_command().unwrap_or_else(|error| {
        say(format!("error: {error:#}").trim_end());
        ExitCode::FAILURE
    })
}

fn run_command() -> Result<ExitCode> {
    let words = launch::arguments();
    if let Some((path, keywords)) = embed::call(&words) {
        let (command, keys) = embed::read(&path, keywords)?;
        launch::record_as([vec!["pipeline".into()], path, words_of(&keys)].concat());
        return command.run(|| Ok(keys));
    }
    let mut cli = fit::help(Cli::command());
    let words = bench::spell_out_lists(&cli, words);
    let matches = cli.try_get_matches_from_mut(words).unwrap_or_else(|error| error.exit());
    Cli::from_arg_matches(&matches)?.command.run(|| typed(&cli, &matches))
}

/// The flags that were typed after the command's name.
fn typed(command: &clap::Command, matches: &ArgMatches) -> Result<Keys> {
    let inner = matches.subcommand();
    match inner.and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches))) {
        Some((command, matches)) => typed(command, matches),
        None => Ok(Keys::of_flags(command, matches)?),
    }
}

impl Command {
    /// `given` has the settings by name, for a job whose file they override or are saved in.
    fn run(self, given: impl FnOnce() -> Result<Keys>) -> Result<ExitCode> {
        match self {
            Self::Bench(arguments) => bench::run(*arguments, &given()?),
            Self::Run(arguments) => run::run(*arguments, &given()?),
            Self::Tune(arguments) => run::tune::run(*arguments, &given()?),
            Self::Trial(arguments) => run::tune::trial(*arguments, &given()?),
            Self::Inspect(arguments) => inspect::run(*arguments),
            Self::Sql(arguments) => sql::run(*arguments),
            Self::Report(arguments) => report::run(arguments),
            Self::Compare(arguments) => compare::run(arguments),
            Self::Completions(arguments) => completions::run(arguments),
            Self::Doctor(arguments) => doctor::run(arguments),
            Self::Worker(arguments) => worker::run(arguments).map(|()| ExitCode::SUCCESS),
            Self::Measure => serve_measurement().map(|()| ExitCode::SUCCESS),
        }
    }
}

/// Prints a line. A reader that has left, as `head` does, is no error.
fn print(line: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
