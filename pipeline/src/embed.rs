//! What the Python package needs of the commands.
//!
//! It runs a job or a benchmark in a child, whose words are the command's name, `KEYWORDS_FLAG`
//! and the keyword arguments as JSON.

use std::ffi::OsString;

use clap::CommandFactory;
use pipeline_flow::Input;
use pipeline_operators::Job;
use pipeline_record::Record;
use pipeline_settings::{KeyError, Keys, StepFlags};

use crate::run::JobFlags;
pub use crate::sql::Arguments as Query;
use crate::{Cli, Command, TRIAL_SUBCOMMAND, bench};

const KEYWORDS_FLAG: &str = "--keywords";

/// Checks the keywords for the command at `path`, such as `["bench", "rtf"]`.
pub fn check(path: &[String], keywords: &str) -> Result<(), KeyError> {
    read(path, keywords).map(drop)
}

/// The job over `input` that the keywords of `run` describe. It gives a flow, a placement and the
/// options for writing. With no `output`, its folder is the empty path.
pub fn job(input: Input, keywords: &str) -> Result<Job, KeyError> {
    let keys = Keys::of_keywords(&Keys::command_of::<JobFlags>(), keywords)?;
    StepFlags::check(&keys)?;
    keys.read::<JobFlags>()?.job(input).map_err(KeyError::of_any)
}

/// What a benchmark prints for the record that is this JSON.
pub fn record_text(json: &str) -> anyhow::Result<String> {
    Ok(serde_json::from_str::<Record>(json)?.text(None))
}

/// Keeps a library's panic on a damaged file off standard error, since that is a row's error.
pub fn hide_codec_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let is_codec = panic.location().is_some_and(|place| place.file().contains("symphonia"));
        if !is_codec && !pipeline_operators::input::catches_panics() {
            report(panic);
        }
    }));
}

/// The command's path and its keywords, if Python started this process.
pub(crate) fn call(words: &[OsString]) -> Option<(Vec<String>, &str)> {
    let [_, path @ .., flag, keywords] = words else { return None };
    let path = path.iter().map(|name| name.to_string_lossy().into());
    (flag == KEYWORDS_FLAG).then_some((path.collect(), keywords.to_str()?))
}

pub(crate) fn read(path: &[String], keywords: &str) -> Result<(Command, Keys), KeyError> {
    let unknown =
        || KeyError::Invalid(format!("there is no command `pipeline {}`", path.join(" ")));
    let mut cli = Cli::command();
    // This gives each benchmark the flags that all of them share.
    cli.build();
    let flags = path.iter().try_fold(&cli, |command, name| command.find_subcommand(name));
    let keys = Keys::of_keywords(flags.ok_or_else(unknown)?, keywords)?;
    StepFlags::check(&keys)?;
    let command = match path.first().map(String::as_str) {
        Some("run") => Command::Run(keys.read()?),
        Some("tune") => Command::Tune(keys.read()?),
        Some(TRIAL_SUBCOMMAND) => Command::Trial(keys.read()?),
        Some("bench") => {
            let name = path.get(1).map(String::as_str);
            Command::Bench(Box::new(bench::Arguments::of_keys(name, &keys)?))
        }
        _ => return Err(unknown()),
    };
    Ok((command, keys))
}
