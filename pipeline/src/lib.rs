//! The `pipeline` command, for its executable and the Python package. Nothing here is stable.

#![forbid(unsafe_code)]

mod bench;
mod compare;
mod completions;
mod doctor;
#[doc(hidden)]
pub mod embed;
mod features;
mod flags;
#[cfg(test)]
mod help_tests;
mod inspect;
mod interrupt;
mod models;
mod report;
mod run;
mod sql;
mod trace;
mod worker;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use pipeline_bench::lazy::{MEASURE_SUBCOMMAND, serve_measurement};
use pipeline_bench::say;
use pipeline_bench::tune::TRIAL_SUBCOMMAND;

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
    hide_codec_panics();
    let result = match Cli::parse_from(pipeline_operators::launch::arguments()).command {
        Command::Bench(arguments) => bench::run(*arguments),
        Command::Run(arguments) => run::run(*arguments),
        Command::Tune(arguments) => run::tune::run(*arguments),
        Command::Trial(arguments) => run::tune::trial(*arguments),
        Command::Inspect(arguments) => inspect::run(*arguments),
        Command::Sql(arguments) => sql::run(*arguments),
        Command::Report(arguments) => report::run(arguments),
        Command::Compare(arguments) => compare::run(arguments),
        Command::Completions(arguments) => completions::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Worker(arguments) => worker::run(arguments).map(|()| ExitCode::SUCCESS),
        Command::Measure => serve_measurement().map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        say(format!("error: {error:#}").trim_end());
        ExitCode::FAILURE
    })
}

/// A library that panics on a damaged file is caught, and reported as that file's error.
fn hide_codec_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let is_codec = panic.location().is_some_and(|it| it.file().contains("symphonia"));
        if !is_codec && !pipeline_operators::input::catches_panics() {
            report(panic);
        }
    }));
}

/// Prints a line. A reader that has left, as `head` does, is no error.
fn print(line: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
