//! Reads settings from keyword arguments, which `pipeline/_keywords.py` gives as JSON.

use clap::Args;
use pipeline_settings::Keys;
use pyo3::PyResult;
use serde::de::DeserializeOwned;

use crate::errors::of_keywords;

pub(crate) fn read<T: Args + DeserializeOwned>(keywords: &str) -> PyResult<T> {
    let keys = Keys::of_keywords(&Keys::command_of::<T>(), keywords);
    keys.and_then(|keys| keys.read()).map_err(of_keywords)
}
