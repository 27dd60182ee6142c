//! What every kind of input provides.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use arrow::util::display::ArrayFormatter;
use serde::Serialize;

use super::{Piece, digest};
use crate::column;
use crate::error::Cause;
use crate::storage::Reader;

pub(super) type Pieces = Box<dyn Iterator<Item = Result<Piece, Cause>> + Send>;

/// An input's size, the unit of that, and a digest.
pub(super) type Fingerprint = Result<(u64, &'static str, String), Cause>;

#[derive(Clone)]
pub(super) struct Source {
    pub(super) description: Description,
    /// The schema of every piece.
    pub(super) schema: SchemaRef,
    pub(super) estimated_rows: u64,
    /// If it is a job's features, that job's `features` setting.
    pub(super) stored_features: Option<serde_json::Value>,
    pub(super) fingerprint: Arc<dyn Fn() -> Fingerprint + Send + Sync>,
    /// Starts a pass over the input, in pieces of about so many rows.
    pub(super) pieces: Arc<dyn Fn(usize) -> Pieces + Send + Sync>,
}

impl Source {
    /// Rows that were all read when the input was opened.
    pub(super) fn held(rows: RecordBatch, description: Description) -> Self {
        let count = rows.num_rows() as u64;
        let digested = rows.clone();
        Self {
            description,
            schema: rows.schema(),
            estimated_rows: count,
            stored_features: None,
            fingerprint: Arc::new(move || Ok((count, "rows", digest_of_rows(&digested)))),
            pieces: Arc::new(move |len| in_pieces([Ok(rows.clone())].into_iter(), len)),
        }
    }
}

/// How an input was read.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Description {
    /// `CSV`, `Kaldi`, `folder` and the like.
    pub kind: &'static str,
    /// How many manifests or shards it has, if several.
    pub files: Option<usize>,
    pub is_gzipped: bool,
    pub encoding: Option<&'static str>,
    pub delimiter: Option<String>,
    /// What relative paths start from.
    pub audio_root: Option<String>,
    pub columns: Roles,
    /// In seconds.
    pub segment: Option<f64>,
    pub notes: Vec<String>,
    /// The notes that say something was left out.
    #[serde(skip)]
    pub(super) warnings: Vec<String>,
    /// Which of the input's own columns names the audio.
    #[serde(skip)]
    pub(super) carried_audio: Option<String>,
    /// See [`super::Input::has_revised_spans`].
    #[serde(skip)]
    pub(super) has_revised_spans: bool,
}

impl Description {
    pub(super) fn warn(&mut self, warning: String) {
        self.notes.push(warning.clone());
        self.warnings.push(warning);
    }

    /// Of columns that look as if they chose a part of each file.
    pub(super) fn warn_of_idle_columns(&mut self, has_channels: bool) {
        let names: Vec<String> = self.columns.all.iter().map(|it| it.to_lowercase()).collect();
        let has = |word: &str| names.iter().any(|name| name.starts_with(word));
        if has("start") && has("end") && self.columns.offset.is_none() {
            self.warn(
                "rows are whole files; only columns named offset and duration make spans".into(),
            );
        }
        if !has_channels && names.iter().any(|name| name == "channel") {
            self.warn(
                "the `channel` column chooses no channel; --channel does, for all rows".into(),
            );
        }
    }
}

/// The columns that were chosen, by their names in the input.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Roles {
    pub id: Option<String>,
    pub audio: Option<String>,
    pub text: Option<String>,
    pub offset: Option<String>,
    pub duration: Option<String>,
    pub all: Vec<String>,
}

/// A file's size and the digest of both its ends, where a table or an archive says most about itself.
pub(super) fn fingerprint_of_ends(file: &Reader) -> Fingerprint {
    const END_BYTES: u64 = 64 << 10;
    let end = |start| file.read_range(start..start + END_BYTES);
    Ok((file.size(), "bytes", digest([end(0)?, end(file.size().saturating_sub(END_BYTES))?])))
}

/// Batches of any size, as pieces of exactly `rows` rows but for the last.
pub(super) fn in_pieces(
    mut batches: impl Iterator<Item = Result<RecordBatch, Cause>> + Send + 'static,
    rows: usize,
) -> Pieces {
    let mut rest: Option<RecordBatch> = None;
    let mut next = move || {
        let (mut parts, mut missing) = (Vec::new(), rows.max(1));
        while missing > 0
            && let Some(batch) = rest.take().map(Ok).or_else(|| batches.next()).transpose()?
        {
            let taken = missing.min(batch.num_rows());
            rest = (taken < batch.num_rows()).then(|| batch.slice(taken, batch.num_rows() - taken));
            parts.extend((taken > 0).then(|| batch.slice(0, taken)));
            missing -= taken;
        }
        let Some(first) = parts.first() else { return Ok(None) };
        let rows = concat_batches(first.schema_ref(), &parts)?;
        Ok(Some(Piece::Read(rows)))
    };
    Box::new(std::iter::from_fn(move || next().transpose()))
}

/// Of all that rows say, but not of the folder that they were reached through.
pub(super) fn digest_of_rows(rows: &RecordBatch) -> String {
    let of_values = |values: &dyn Array| {
        let shown = ArrayFormatter::try_new(values, &Default::default()).ok();
        let value = |row| shown.as_ref().and_then(|it| it.value(row).try_to_string().ok());
        digest((0..values.len()).map(|row| value(row).unwrap_or_default()))
    };
    let paths = rows[column::PATH].as_string::<i64>().iter().map(Option::unwrap_or_default);
    let names = paths.map(|path| {
        let folder = super::packed::container(path).rfind('/').unwrap_or(0);
        &path[folder..]
    });
    let written = rows[super::column::INPUT_COLUMNS].as_struct();
    // A folder's own column of paths is whole too.
    let own = written.fields().iter().zip(written.columns());
    let own = own.filter(|(field, _)| field.name() != column::PATH).map(|(_, values)| values);
    let chosen =
        [column::ID, column::TEXT, column::OFFSET, column::DURATION].map(|name| &rows[name]);
    digest(chosen.into_iter().chain(own).map(|values| of_values(values)).chain([digest(names)]))
}
