//! `pipeline report`, and `--report` on the commands that make records.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, ValueHint};
use pipeline_record::units::printable;
use pipeline_report::{Destination, Source};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::say;

/// Make one page of plots and findings from the records of benchmarks and jobs
#[derive(Args)]
#[command(after_help = "\
Examples:
  pipeline report lazy.json
  pipeline report features/ --output job.html
  pipeline report *.json --output figures.csv --output summary.md --output plot.svg")]
pub(crate) struct Arguments {
    /// Files of what --json printed, or the folders of finished jobs
    #[arg(value_name = "RECORD", required = true)]
    records: Vec<PathBuf>,
    /// A page (.html), Markdown (.md), the figures (.csv) or the leading plot (.svg); repeat it for several
    #[arg(long, short, value_name = "FILE", default_value = "report.html")]
    #[arg(value_parser = destination(), value_hint = ValueHint::FilePath)]
    output: Vec<Destination>,
}

#[derive(Args, Deserialize, Clone)]
#[group(skip)]
pub(crate) struct ReportFlag {
    /// Also write a report: a page (.html), Markdown (.md), the figures (.csv) or the leading plot (.svg)
    #[arg(long, value_name = "FILE", value_parser = destination(), value_hint = ValueHint::FilePath)]
    #[serde(deserialize_with = "read_destination")]
    report: Option<Destination>,
}

fn read_destination<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Destination>, D::Error> {
    let path = Option::<PathBuf>::deserialize(value)?;
    path.map(Destination::new).transpose().map_err(serde::de::Error::custom)
}

fn destination() -> impl TypedValueParser<Value = Destination> {
    PathBufValueParser::new().try_map(Destination::new)
}

impl ReportFlag {
    pub(crate) fn of_benchmark(
        &self,
        record: impl FnOnce() -> serde_json::Result<Value>,
    ) -> Result<()> {
        let Some(destination) = &self.report else { return Ok(()) };
        write(destination, &[Source::of_json(record()?)?])
    }

    pub(crate) fn of_job(&self, folder: &Path) -> Result<()> {
        let Some(destination) = &self.report else { return Ok(()) };
        write(destination, &Source::open(folder)?)?;
        let file = destination.path().canonicalize()?;
        let is_hidden = file.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"_"));
        if file.parent() == folder.canonicalize().ok().as_deref() && !is_hidden {
            say(
                "warning: PyArrow will take the report for a shard; move it, or start its name with _",
            );
        }
        Ok(())
    }
}

fn write(destination: &Destination, sources: &[Source]) -> Result<()> {
    destination.write(sources)?;
    say(&printable(&format!("Wrote {}", destination.path().display())));
    Ok(())
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut sources = Vec::new();
    for path in &arguments.records {
        sources.extend(Source::open(path)?);
    }
    arguments.output.iter().try_for_each(|destination| write(destination, &sources))?;
    Ok(ExitCode::SUCCESS)
}
