//! What every kind of input provides.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use serde::Serialize;

use super::digest;
use super::pieces::{Pieces, digest_of_rows, in_pieces};
use crate::error::Cause;
use crate::storage::Reader;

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
    #[serde(skip)]
    pub(super) is_pattern_of_jobs: bool,
    /// See [`super::Input::has_revised_spans`].
    #[serde(skip)]
    pub(super) has_revised_spans: bool,
    /// The own columns that are text only because no value was seen in them.
    #[serde(skip)]
    pub(super) empty_columns: Vec<String>,
}

impl Description {
    pub(super) fn warn(&mut self, warning: String) {
        self.notes.push(warning.clone());
        self.warnings.push(warning);
    }

    /// Adds what a later file of the same input has that this one lacks.
    pub(super) fn take_in(&mut self, later: &Self) {
        let Roles { text, offset, duration, all, .. } = &mut self.columns;
        let is_new = |name: &&String| !all.iter().any(|known| known.eq_ignore_ascii_case(name));
        all.extend(Vec::from_iter(later.columns.all.iter().filter(is_new).cloned()));
        *text = text.take().or(later.columns.text.clone());
        *offset = offset.take().or(later.columns.offset.clone());
        *duration = duration.take().or(later.columns.duration.clone());
        self.has_revised_spans |= later.has_revised_spans;
        for warning in &later.warnings {
            if !self.warnings.contains(warning) {
                self.warn(warning.clone());
            }
        }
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
