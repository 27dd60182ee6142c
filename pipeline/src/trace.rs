//! `--trace`, which writes a command's timeline however the command ends.

use std::fs::{File, Permissions};
use std::io::{BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint};
use pipeline_record::units::{bytes, printable};
use pipeline_runtime::{launch, trace};
use pipeline_settings::Size;
use serde::Deserialize;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::say;

const OPENING: &str = "{\"traceEvents\":[\n";
/// Over two million spans, which a browser still opens.
const USUAL_LIMIT: u64 = 200_000_000;

#[derive(Args, Deserialize, Clone, Default)]
#[group(skip)]
pub(crate) struct TraceFlags {
    /// Write a timeline of the run, which Perfetto opens
    #[arg(long, value_name = "FILE", global = true, value_hint = ValueHint::FilePath, help_heading = "Trace")]
    trace: Option<PathBuf>,
    /// Leave out later spans once the trace is this large [default: 200MB]
    #[arg(long, value_name = "SIZE", global = true, help_heading = "Trace")]
    trace_limit: Option<Size>,
}

impl TraceFlags {
    /// Runs `command` under its `name`.
    pub(crate) fn record(
        &self,
        name: &str,
        command: impl FnOnce() -> Result<ExitCode>,
    ) -> Result<ExitCode> {
        let Some(path) = &self.trace else {
            ensure!(self.trace_limit.is_none(), "--trace-limit is for --trace");
            return command();
        };
        let flag = || format!("--trace {}", path.display());
        let limit = self.trace_limit.map_or(USUAL_LIMIT, |size| size.0);
        check_replaceable(path).and_then(|()| draft_for(path)).with_context(flag)?;
        let spool = NamedTempFile::with_prefix("pipeline-trace-").with_context(flag)?;
        trace::start(spool.path(), limit).with_context(flag)?;
        trace::name_process(std::process::id(), format_args!("pipeline {name}"));

        let whole = trace::step(name);
        let result = command();
        drop(whole);
        match (write(path, limit).with_context(flag), result) {
            (Err(error), Ok(_)) => Err(error),
            (Err(error), result) => {
                say(&printable(&format!("error: {error:#}")));
                result
            }
            (Ok(()), result) => result,
        }
    }
}

/// A slip such as `--trace train.csv` must not cost the user a file.
fn check_replaceable(path: &Path) -> Result<()> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            ensure!(!path.to_string_lossy().ends_with('/'), "it must be a file");
            return Ok(());
        }
        found => ensure!(found?.is_file(), "it must be a file"),
    }
    let mut start = Vec::new();
    File::open(path)?.take(OPENING.len() as u64).read_to_end(&mut start)?;
    ensure!(
        start.is_empty() || start == OPENING.as_bytes(),
        "that file is no earlier trace, so it is not replaced"
    );
    Ok(())
}

fn draft_for(path: &Path) -> Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    let usual = Permissions::from_mode(0o666);
    Ok(tempfile::Builder::new().prefix(".trace-").permissions(usual).tempfile_in(folder)?)
}

fn write(path: &Path, limit: u64) -> Result<()> {
    let mut out = BufWriter::new(draft_for(path)?);
    out.write_all(OPENING.as_bytes())?;
    let collected = trace::stop(&mut out)?;
    let about = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "command": launch::recorded_arguments(),
        "is_complete": !collected.is_full && !collected.has_gaps,
    });
    writeln!(out, "\n],\"displayTimeUnit\":\"ms\",\"otherData\":{about}}}")?;
    // Another of the command's outputs may have the same name.
    check_replaceable(path)?;
    out.into_inner()?.persist(path)?;
    if collected.is_full {
        let limit = bytes(limit);
        say(&format!(
            "warning: the trace lacks later spans, to stay within {limit}; see --trace-limit"
        ));
    }
    if collected.has_gaps {
        say("warning: the trace lacks some spans; is the temporary folder full?");
    }
    Ok(())
}
