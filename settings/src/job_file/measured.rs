//! Reads a job file for a benchmark, which takes the job's input and its steps, and writes nothing.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::Command;

use super::read::read;
use crate::keys::{Keys, MODEL, STEP, Spelling};

/// A flag for one of these sets aside the file's keys for all.
const RIVALS: [&[&str]; 2] = [&["workers", "cluster"], &[MODEL, STEP]];

/// Those of the job's settings that the benchmark has too, with the `typed` ones in their place.
/// `run` is the command whose flags the file's keys are checked against.
pub fn read_for_benchmark(path: &Path, run: Command, typed: &Keys) -> Result<Keys> {
    let mut table = read(path, &Keys::none(run, Spelling::Flag))?.values;
    table.retain(|key, _| typed.knows(key));
    for rivals in RIVALS.iter().filter(|rivals| rivals.iter().any(|key| typed.has(key))) {
        table.retain(|key, _| !rivals.contains(&key.as_str()));
    }
    if typed.has("workers") {
        table.remove("tls-ca");
    }
    let mut keys = Keys::of_table(typed.command(), table, Spelling::Key)?;
    let mut typed = typed.clone();
    typed.values.remove("input");
    typed.override_in(&mut keys);
    ensure!(
        keys.has(MODEL) || keys.has(STEP),
        "it has no steps; `pipeline tune` measures a job that only decodes"
    );
    Ok(keys)
}
