//! An input, read into Arrow columns that describe the audio without loading it.

use std::fmt::Display;
use std::path::Path;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use serde::{Deserialize, Serialize};

use crate::epoch::epoch_order;
use crate::error::Error;
use crate::input::column::{INPUT_COLUMNS, WARNING};
use crate::input::{Input, Needs, ReadOptions};
use crate::storage::Storage;

const PIECE_ROWS: usize = 1 << 16;

/// The columns of [`Manifest::rows`]. Strings are `LargeUtf8`.
pub mod column {
    /// The row's id as written, or else its path as written.
    pub const ID: &str = "id";
    /// The audio file's absolute path or `s3://` URL. Null if the row names none.
    /// For audio inside a tar or a table, `#` and its place there come after that file's path.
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
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Columns {
    /// The column of audio paths.
    pub audio: Option<String>,
    /// The column of transcripts.
    pub text: Option<String>,
    /// The column of row ids.
    pub id: Option<String>,
    /// The rows are prompts, and have no audio.
    #[doc(hidden)]
    pub are_prompts: bool,
    /// With `are_prompts`: nothing needs the rows' audio or their text, so any input will do.
    #[doc(hidden)]
    pub text_is_optional: bool,
    /// With `are_prompts`: no file is named after a row, so ids that are not text keep their type.
    #[doc(hidden)]
    pub keeps_id_type: bool,
    /// Each prompt may name a file of the voice to speak in.
    #[doc(hidden)]
    pub have_voices: bool,
    /// How many voices a prompt may have after its first.
    #[doc(hidden)]
    pub extra_voices: usize,
    /// The locations of the voices for prompts that name none.
    #[doc(hidden)]
    pub default_voices: Vec<String>,
    /// The input's other flags.
    #[doc(hidden)]
    pub options: ReadOptions,
    /// What will be made of the rows' audio.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "Needs::is_default")]
    pub needs: Needs,
    /// If set, these are the only columns of bytes or lists of floats that are carried along.
    #[doc(hidden)]
    pub bulky_columns: Option<Vec<String>>,
    /// The input's name among several. It is put in the ids that its rows are given.
    #[serde(skip)]
    pub(crate) label: Option<String>,
}

impl Columns {
    /// The same, for any input at all.
    #[doc(hidden)]
    pub fn for_any_table(&self) -> Self {
        Self { are_prompts: true, text_is_optional: true, keeps_id_type: true, ..self.clone() }
    }

    /// The same, for rows that each have audio.
    pub(crate) fn for_audio(&self) -> Self {
        Self { are_prompts: false, text_is_optional: false, keeps_id_type: false, ..self.clone() }
    }
}

/// The rows of a dataset. Clones share their memory.
#[derive(Debug, Clone)]
pub struct Manifest {
    rows: RecordBatch,
    stored_features: Option<serde_json::Value>,
    warnings: Vec<String>,
}

impl Manifest {
    /// Reads a folder, a pattern, one audio file, a manifest, a corpus, tar shards, or the features
    /// that a job wrote; `docs/inputs.md` lists them. Any of them may be at an `s3://` URL.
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
        Self::open_head(path, columns, usize::MAX)
    }

    /// The same as [`Manifest::open_with`] and then [`Manifest::head`], without reading the rest.
    ///
    /// # Errors
    /// As for [`Manifest::open_with`].
    pub fn open_head(
        path: impl AsRef<Path>,
        columns: &Columns,
        rows: usize,
    ) -> Result<Self, Error> {
        let columns = Columns { bulky_columns: Some(Vec::new()), ..columns.clone() };
        let input = Input::open(&Storage::default(), path.as_ref(), &columns)?;
        Self::read(&input, &path.as_ref().display(), rows, &[WARNING, INPUT_COLUMNS])
    }

    /// With the input's own columns, which models may read.
    #[doc(hidden)]
    pub fn open_for_models(path: &Path, columns: &Columns, rows: usize) -> Result<Self, Error> {
        Self::read(&Input::open(&Storage::default(), path, columns)?, &path.display(), rows, &[])
    }

    /// The first `rows` rows of an input that is open, with its own columns.
    #[doc(hidden)]
    pub fn of_input(input: &Input, rows: usize) -> Result<Self, Error> {
        Self::read(input, &input.location(), rows, &[])
    }

    fn read(
        input: &Input,
        name: &dyn Display,
        rows: usize,
        dropped: &[&str],
    ) -> Result<Self, Error> {
        let fault = |cause: &dyn Display| Error::new(name, cause);
        let schema = input.schema();
        let is_kept = |&index: &usize| !dropped.contains(&&**schema.field(index).name());
        let kept: Vec<usize> = (0..schema.fields().len()).filter(is_kept).collect();
        let (mut pieces, mut count) = (Vec::new(), 0);
        for piece in input.pieces(rows.clamp(1, PIECE_ROWS)) {
            let piece = piece?.rows().project(&kept).map_err(|error| fault(&error))?;
            count += piece.num_rows();
            pieces.push(piece);
            if count >= rows.max(1) {
                break;
            }
        }
        if !(1..=u32::MAX as usize).contains(&count) {
            return Err(fault(&format_args!("there must be from 1 to {} rows", u32::MAX)));
        }
        let all = concat_batches(pieces[0].schema_ref(), &pieces).map_err(|error| fault(&error))?;
        let (stored_features, warnings) =
            (input.stored_features().cloned(), input.warnings().into());
        Ok(Self { rows: all, stored_features, warnings }.head(rows))
    }

    /// The number of rows, which is never 0.
    #[expect(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.rows.num_rows()
    }

    /// The first `rows` rows: at least one, and all if there are fewer.
    #[must_use]
    pub fn head(&self, rows: usize) -> Self {
        Self { rows: self.rows.slice(0, rows.max(1).min(self.len())), ..self.clone() }
    }

    /// So many rows from all over it, the same each time, or all if there are fewer.
    #[doc(hidden)]
    pub fn sample(&self, rows: usize) -> Result<Self, Error> {
        // At random, since a regular step could keep pace with a pattern in the rows.
        let mut chosen = epoch_order(self.len() as u32, Some(0), 0);
        chosen.truncate(rows.max(1));
        chosen.sort_unstable();
        let chosen = UInt32Array::from(chosen);
        let rows = take_record_batch(&self.rows, &chosen)
            .map_err(|error| Error::new("the manifest", error))?;
        Ok(Self { rows, ..self.clone() })
    }

    /// Rows with all the columns of an input's pieces, of which there must be some.
    #[doc(hidden)]
    pub fn of_pieces(rows: RecordBatch, stored_features: Option<serde_json::Value>) -> Self {
        Self { rows, stored_features, warnings: Vec::new() }
    }

    /// The same input, with other rows, of which there must be some.
    #[doc(hidden)]
    #[must_use]
    pub fn with_rows(&self, rows: RecordBatch) -> Self {
        Self { rows, ..self.clone() }
    }

    /// The rows, with the columns in [`column`](mod@column).
    pub fn rows(&self) -> &RecordBatch {
        &self.rows
    }

    #[doc(hidden)]
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    #[doc(hidden)]
    pub fn stored_features(&self) -> Option<&serde_json::Value> {
        self.stored_features.as_ref()
    }
}
