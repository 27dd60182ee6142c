//! The native part of the Python package. Its interface is in `pipeline/_native.pyi`.

mod call;
mod clip;
mod collected;
mod errors;
mod flow;
mod keywords;
mod loader;
mod reader;
mod rows;
mod scoring;
mod source;
mod sql;
mod vad;
mod waiting;
mod warm;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::io::Write;
    use std::path::PathBuf;
    use std::process::ExitCode;

    use pipeline_runtime::launch::{Interpreter, set_interpreter};
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::clip::Extractor;
    #[pymodule_export]
    use crate::collected::Collected;
    #[pymodule_export]
    use crate::errors::Error;
    #[pymodule_export]
    use crate::flow::Flow;
    #[pymodule_export]
    use crate::keywords::{check_reading, reading_keywords};
    #[pymodule_export]
    use crate::loader::{Dataset, Session};
    #[pymodule_export]
    use crate::reader::Reader;
    #[pymodule_export]
    use crate::rows::{Array, Rows};
    #[pymodule_export]
    use crate::scoring::{count_errors, normalize_text};
    #[pymodule_export]
    use crate::sql::{sql, tables_in};
    #[pymodule_export]
    use crate::vad::Vad;
    #[pymodule_export]
    use crate::warm::release;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn start(python: PathBuf, script: PathBuf, arguments: Vec<OsString>) {
        set_interpreter(Interpreter { python, script, arguments });
        pipeline::embed::hide_codec_panics();
    }

    #[pyfunction]
    fn note_fork() {
        pipeline_audio::forks::note_fork();
    }

    #[pyfunction]
    fn check(command: Vec<String>, keywords: &str) -> PyResult<()> {
        pipeline::embed::check(&command, keywords).map_err(crate::errors::of_keywords)
    }

    #[pyfunction]
    fn hide_secrets(text: &str) -> String {
        pipeline_operators::secrets::hide_urls(text)
    }

    #[pyfunction]
    fn record_text(json: &str) -> PyResult<String> {
        pipeline::embed::record_text(json).map_err(|error| Error::new_err(format!("{error:#}")))
    }

    #[pyfunction]
    fn main(py: Python<'_>) -> u8 {
        let code = py.detach(pipeline::main);
        _ = std::io::stdout().flush();
        (0..=u8::MAX).find(|&number| ExitCode::from(number) == code).unwrap_or(1)
    }
}
