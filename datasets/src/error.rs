use std::fmt::Display;
use std::path::{Path, PathBuf};

/// Why an input can't be used at all. A fault in one row is kept in that row instead.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct Error {
    path: PathBuf,
    cause: String,
}

impl Error {
    pub(crate) fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.into(), cause: cause.to_string() }
    }
}
