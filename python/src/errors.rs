//! Our errors as Python's exceptions.

use pipeline_operators::Error as EngineError;
use pipeline_settings::KeyError;
use pyo3::exceptions::{PyException, PyMemoryError, PyTypeError, PyValueError};
use pyo3::{PyErr, create_exception};

create_exception!(pipeline, Error, PyException, "An input, a worker, a model or a query failed.");

pub(crate) fn of_engine(error: EngineError) -> PyErr {
    match error {
        EngineError::Settings(message) => PyValueError::new_err(message),
        EngineError::OutOfMemory(message) => PyMemoryError::new_err(message),
        other => Error::new_err(other.to_string()),
    }
}

pub(crate) fn of_any(error: anyhow::Error) -> PyErr {
    error.downcast().map_or_else(|other| Error::new_err(format!("{other:#}")), of_engine)
}

pub(crate) fn of_keywords(error: KeyError) -> PyErr {
    match error {
        KeyError::Unknown(message) => PyTypeError::new_err(message),
        other => PyValueError::new_err(other.to_string()),
    }
}

/// For settings that don't go together. Their flags are spelled as the keywords that gave them.
pub(crate) fn of_flags(error: anyhow::Error) -> PyErr {
    let text = format!("{error:#}");
    let mut parts = text.split("--");
    let mut message = parts.next().unwrap_or_default().to_string();
    for part in parts {
        let is_past_name = |letter: char| !letter.is_ascii_alphanumeric() && letter != '-';
        let (name, rest) = part.split_at(part.find(is_past_name).unwrap_or(part.len()));
        message += &(name.replace('-', "_") + rest);
    }
    PyValueError::new_err(message)
}
