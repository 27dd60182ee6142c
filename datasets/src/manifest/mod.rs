//! An input, read into Arrow columns that describe the audio without loading it.

mod delimited;
mod folder;
mod header;
mod json;
mod rows;
mod text;

use std::fs;
use std::path::Path;

use arrow::array::RecordBatch;

use self::rows::RowsBuilder;
use crate::error::Error;

/// The columns of [`Manifest::rows`]. Strings are `LargeUtf8`.
pub mod column {
    /// The row's id as written, or else its path as written.
    pub const ID: &str = "id";
    /// The audio file's absolute path. Null if the row names none.
    pub const PATH: &str = "path";
    /// The transcript, if any.
    pub const TEXT: &str = "text";
    /// The row's line in its manifest, from 1 (`UInt64`). Null for a folder.
    pub const LINE: &str = "line";
    /// Where the row's span starts, in seconds (`Float64`). Null is the start.
    pub const OFFSET: &str = "offset";
    /// The span's length in seconds (`Float64`). Null runs to the end.
    pub const DURATION: &str = "duration";
    /// What is wrong with the row, if anything.
    pub const ERROR: &str = "error";
}

/// Names a manifest's columns, where they should not be detected.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Columns {
    /// The column of audio paths.
    pub audio: Option<String>,
    /// The column of transcripts.
    pub text: Option<String>,
    /// The column of row ids.
    pub id: Option<String>,
}

/// The rows of a dataset. Clones share their memory.
#[derive(Debug, Clone)]
pub struct Manifest {
    rows: RecordBatch,
}

impl Manifest {
    /// Reads a folder, one audio file, or a CSV, TSV, JSONL or JSON manifest.
    ///
    /// # Errors
    /// If the input can't be read, has no audio column or has no rows.
    /// A bad row is no error here: it is kept, with its cause in [`column::ERROR`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_with(path, &Columns::default())
    }

    /// [`Manifest::open`], with some columns named by the caller.
    ///
    /// # Errors
    /// Also if a named column is missing.
    pub fn open_with(path: impl AsRef<Path>, columns: &Columns) -> Result<Self, Error> {
        let path = path.as_ref();
        read(path, columns).map(|rows| Self { rows }).map_err(|cause| Error::new(path, cause))
    }

    /// The number of rows, which is never 0.
    #[expect(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.rows.num_rows()
    }

    /// The first `rows` rows: at least one, and all if there are fewer.
    #[must_use]
    pub fn head(&self, rows: usize) -> Self {
        Self { rows: self.rows.slice(0, rows.clamp(1, self.len())) }
    }

    /// The rows, with the columns in [`column`](mod@column).
    pub fn rows(&self) -> &RecordBatch {
        &self.rows
    }
}

fn read(path: &Path, columns: &Columns) -> Result<RecordBatch, String> {
    if path.to_str().is_some_and(rows::is_url) {
        return Err("URLs are not supported; give a local folder or manifest".into());
    }
    let path = &std::path::absolute(path).map_err(|error| error.to_string())?;
    let metadata =
        fs::metadata(path).map_err(|error| match path.to_string_lossy().contains('*') {
            true => "patterns are not expanded; give the folder".into(),
            false => error.to_string(),
        })?;
    let parent = path.parent().unwrap_or(path);
    if metadata.is_dir() || folder::has_audio_extension(path) {
        if let Some(name) = columns.audio.as_ref().or(columns.text.as_ref()).or(columns.id.as_ref())
        {
            return Err(format!("only a manifest has columns, so there is no column {name:?}"));
        }
        return folder::read(path, if metadata.is_dir() { path } else { parent });
    }
    let text = text::read(path, &metadata)?;
    let mut rows = RowsBuilder::new(parent);
    if json::looks_like_json(&text) {
        json::read(&text, columns, &mut rows)?;
    } else {
        delimited::read(&text, columns, &mut rows)?;
    }
    rows.finish("the manifest has no rows")
}
