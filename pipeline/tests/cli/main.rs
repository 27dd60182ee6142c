//! The command, run as a user runs it.

mod bench;
#[cfg(target_os = "linux")]
mod processes;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/inputs").join(name)
}

/// `arguments` are split at spaces.
fn pipeline(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pipeline"));
    command.args(arguments.split_whitespace()).env_remove("PIPELINE_TOKEN");
    command
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}{}", text(&output.stdout), text(&output.stderr));
    output
}

/// Parsing all of standard output proves that it holds nothing else.
fn record(command: &mut Command) -> Value {
    serde_json::from_slice(&succeed(command.arg("--json")).stdout).unwrap()
}

fn results(record: &Value) -> &[Value] {
    record["results"].as_array().unwrap()
}

#[cfg(not(target_os = "linux"))]
#[test]
#[ignore = "the tests of processes and of the page cache need Linux's /proc"]
fn processes() {}
