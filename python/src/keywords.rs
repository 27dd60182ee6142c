//! Reads settings from keyword arguments, which `pipeline/_keywords.py` gives as JSON.

use clap::Args;
use pipeline_settings::{ColumnFlags, Keys};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

use crate::errors::{of_flags, of_keywords};

pub(crate) fn read<T: Args + DeserializeOwned>(keywords: &str) -> PyResult<T> {
    let keys = Keys::of_keywords(&Keys::command_of::<T>(), keywords);
    keys.and_then(|keys| keys.read()).map_err(of_keywords)
}

/// Checks the keywords that say how to read an input.
#[pyfunction]
pub(crate) fn check_reading(keywords: &str) -> PyResult<()> {
    read::<ColumnFlags>(keywords)?.columns().map(drop).map_err(of_flags)
}

/// The names of those keywords.
#[pyfunction]
pub(crate) fn reading_keywords() -> Vec<String> {
    let command = Keys::command_of::<ColumnFlags>();
    command.get_arguments().map(|flag| flag.get_id().to_string()).collect()
}
