//! The `pipeline` command.

#![forbid(unsafe_code)]

mod bench;
mod features;
mod worker;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use pipeline_bench::lazy::{MEASURE_SUBCOMMAND, serve_measurement};
use pipeline_operators::WorkerOptions;

/// A dataflow engine and benchmark for audio workloads.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Bench(Box<bench::Arguments>),
    Worker(worker::Arguments),
    #[command(name = MEASURE_SUBCOMMAND, hide = true)]
    Measure,
}

fn main() -> ExitCode {
    hide_codec_panics();
    let result = match Cli::parse().command {
        Command::Bench(arguments) => bench::run(*arguments),
        Command::Worker(arguments) => worker::run(arguments).map(|()| ExitCode::SUCCESS),
        Command::Measure => serve_measurement().map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        _ = writeln!(std::io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}

/// A codec that panics on a damaged file is caught, and reported as that row's error.
fn hide_codec_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panic.location().is_some_and(|location| location.file().contains("symphonia")) {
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

/// It comes from the environment because other users can read a command line.
fn token() -> Option<String> {
    std::env::var(WorkerOptions::TOKEN_VARIABLE).ok().filter(|token| !token.is_empty())
}

/// Parses a count from 1 to `limit`.
fn count_up_to(limit: usize) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let count = text.trim().parse().ok().filter(|count| (1..=limit).contains(count));
        count.ok_or_else(|| format!("expected a whole number from 1 to {limit}"))
    }
}
