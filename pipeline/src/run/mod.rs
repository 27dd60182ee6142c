//! `pipeline run`.

mod display;
mod flags;
pub(crate) mod tune;
mod tune_flags;

use std::ops::ControlFlow;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use pipeline_operators::Error;
use pipeline_settings::Keys;

use self::display::Display;
pub(crate) use self::flags::{Arguments, JobFlags};
use self::tune::Tuning;
use crate::interrupt::until_stopped;
use crate::{print, say};

/// `typed` is what `arguments` were read from.
pub(crate) fn run(arguments: Arguments, typed: &Keys) -> Result<ExitCode> {
    let (arguments, source) = arguments.with_file(typed)?;
    let outcome = arguments.trace.record("run", || run_job(&arguments, typed, source.as_deref()));
    outcome.map_err(|error| match &source {
        Some(file) => flags::with_line(error, file, typed),
        None => error,
    })
}

fn run_job(arguments: &Arguments, typed: &Keys, source: Option<&Path>) -> Result<ExitCode> {
    let tuning = Tuning::for_run(arguments, typed, source)?;
    let output = arguments.job.flow.output.clone().unwrap_or_default();
    let mut job = arguments.job()?;
    if let Some(ControlFlow::Break(code)) =
        tuning.map(|tuning| tuning.place(&mut job)).transpose()?
    {
        return Ok(code);
    }
    let display = Arc::new(Display::new(!job.models.is_empty()));
    let shown = Arc::clone(&display);
    let finished = until_stopped(1, async {
        match job.run(move |event| shown.show(event)).await {
            Err(Error::Incomplete { cause, summary }) => Ok((*summary, Some(cause))),
            outcome => Ok((outcome?, None)),
        }
    });
    display.clear();
    let (summary, shortfall) = match finished? {
        Ok(outcome) => outcome,
        Err(code) => {
            say("Stopped. Run the job again, without --overwrite, to resume it.");
            return Ok(code);
        }
    };
    if arguments.json {
        display::problems(&summary, &output).iter().for_each(|line| say(line));
        print(&serde_json::to_string(&summary)?)?;
    } else {
        print(&display::outcome(&summary, &output))?;
    }
    arguments.report.of_job(&output)?;
    shortfall.map_or(Ok(ExitCode::SUCCESS), |cause| Err(anyhow!(cause)))
}
