//! An input of any size, read a piece at a time.
//!
//! Opening looks only at the head of a manifest. Where pieces end depends only on the input, so a
//! resumed job finds the same ones, and a piece is parsed only if its rows are wanted.

mod delimited;
mod folder;
mod header;
mod json;
mod lines;
mod listing;
mod parquet;
mod rows;
mod stored;
mod text;
mod voices;
mod written;

use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use self::listing::{Listing, Stretch};
use self::stored::Stored;
pub use self::written::{misfit_opening, unique_name};
use crate::error::{Error, Result};
use crate::manifest::{Columns, Manifest};
use crate::storage::{self, Storage};

/// The columns that pieces have besides a [`Manifest`]'s.
pub mod column {
    /// Something about the row that its user should know (`LargeUtf8`).
    pub const WARNING: &str = "warning";
    /// A struct of the input's own columns.
    pub const WRITTEN: &str = "written";
    /// Only among prompts that may have voices: a list of the locations of those after the first.
    pub const MORE_VOICES: &str = "more_voices";
    /// Only where a row's path is a job's shard: a struct of the `UInt64` fields below.
    pub const STORED: &str = "stored";
    /// The fields of [`STORED`]. `start` is the offset of the row's floats in the shard.
    pub const STORED_FIELDS: [&str; 5] =
        ["shard_bytes", "start", "frames", "sample_rate", "num_samples"];
}

/// Enough to tell that an input is not the one that a job started on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub location: String,
    /// In `unit`s.
    pub size: u64,
    pub unit: String,
    pub digest: String,
}

fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut hasher = XxHash3_128::new();
    for part in parts {
        hasher.write(part.as_ref());
        hasher.write(&[0]);
    }
    format!("{:032x}", hasher.finish_128())
}

#[derive(Clone)]
enum Source {
    Manifest(Arc<Listing>),
    /// A folder's files with their sizes, or rows that were read earlier.
    Rows(RecordBatch, Arc<[u64]>),
    Stored(Arc<Stored>),
}

#[derive(Clone)]
pub struct Input {
    location: String,
    source: Source,
}

impl std::fmt::Debug for Input {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.location)
    }
}

impl Input {
    pub fn open(storage: &Storage, path: &Path, columns: &Columns) -> Result<Self> {
        let location = storage::locate(path).map_err(|cause| Error::new(path.display(), cause))?;
        let fault = |cause: String| Error::new(path.display(), cause);
        let is_audio = folder::has_audio_extension(Path::new(&location));
        let source = match folder::open_file(storage, &location).map_err(fault)? {
            Some(reader) if !is_audio => Source::Manifest(Arc::new(
                Listing::open(reader, &location, columns).map_err(fault)?,
            )),
            file => {
                let names = [&columns.audio, &columns.text, &columns.id];
                if let Some(name) = names.into_iter().flatten().next() {
                    let cause =
                        format!("only a manifest has columns, so there is no column {name:?}");
                    return Err(fault(cause));
                }
                let stored =
                    if file.is_none() { Stored::open(storage, &location, columns)? } else { None };
                match stored {
                    Some(stored) if !stored.has_audio && !columns.are_prompts => {
                        return Err(fault(
                            "the job that wrote it kept neither features nor audio; `pipeline sql` can filter its table".into(),
                        ));
                    }
                    Some(stored) => Source::Stored(Arc::new(stored)),
                    None if columns.are_prompts => {
                        return Err(fault(
                            "the model reads text; give a CSV, TSV, JSONL or .txt file of prompts"
                                .into(),
                        ));
                    }
                    None => {
                        let size = file.map(|file| file.size());
                        let (rows, sizes) =
                            folder::read(storage, &location, size).map_err(fault)?;
                        Source::Rows(rows, sizes.into())
                    }
                }
            }
        };
        Ok(Self { location, source })
    }

    pub fn from_manifest(manifest: &Manifest) -> Result<Self> {
        let location = "rows in memory".to_string();
        let rows = rows::with_path_as_written(manifest.rows())
            .map_err(|error| Error::new(&location, error))?;
        Ok(Self { location, source: Source::Rows(rows, Arc::default()) })
    }

    pub fn location(&self) -> &str {
        &self.location
    }

    /// That of every piece.
    pub fn schema(&self) -> SchemaRef {
        match &self.source {
            Source::Manifest(listing) => listing.schema(),
            Source::Rows(rows, _) => rows.schema(),
            Source::Stored(stored) => stored.schema(),
        }
    }

    /// Which of the input's own columns names the audio.
    pub fn audio_column(&self) -> Option<&str> {
        match &self.source {
            Source::Manifest(listing) => listing.audio_column(),
            Source::Rows(..) => Some(crate::column::PATH),
            Source::Stored(_) => None,
        }
    }

    /// Whether rows are parts of their files.
    pub fn has_spans(&self) -> bool {
        matches!(&self.source, Source::Manifest(listing) if listing.has_spans())
    }

    /// If the input is a job's features, that job's `features` setting.
    pub fn stored_features(&self) -> Option<&serde_json::Value> {
        let Source::Stored(stored) = &self.source else { return None };
        stored.features.as_ref()
    }

    /// Exact, except for a long manifest.
    pub fn estimated_rows(&self) -> u64 {
        match &self.source {
            Source::Manifest(listing) => listing.estimated_rows,
            Source::Rows(rows, _) => rows.num_rows() as u64,
            Source::Stored(stored) => stored.rows,
        }
    }

    pub fn identity(&self) -> Result<Identity> {
        let (size, unit, digest) = match &self.source {
            Source::Manifest(listing) => {
                let digest = listing.digest().map_err(Error::at(&self.location))?;
                (listing.size(), "bytes", digest)
            }
            Source::Rows(rows, _) => (rows.num_rows() as u64, "files", digest(rows::ids(rows))),
            Source::Stored(stored) => (stored.rows, "rows", stored.digest.clone()),
        };
        // A manifest may itself be a link, and its paths are relative to where the link is.
        let path = Path::new(&self.location);
        let real = match (&self.source, path.parent().zip(path.file_name())) {
            (Source::Manifest(_), Some((folder, name))) => {
                folder.canonicalize().map(|folder| folder.join(name))
            }
            _ => path.canonicalize(),
        };
        let location = real.map_or(self.location.clone(), |real| real.to_string_lossy().into());
        Ok(Identity { location, size, unit: unit.into(), digest })
    }

    /// The whole input, in pieces of at most about `rows` rows.
    pub fn pieces(&self, rows: usize) -> Box<dyn Iterator<Item = Result<Piece>> + Send> {
        let location = self.location.clone();
        match self.source.clone() {
            Source::Manifest(listing) => Box::new(listing.stretches(rows).map(move |stretch| {
                stretch.map(Piece::Text).map_err(|cause| Error::new(&location, cause))
            })),
            Source::Rows(all, sizes) => Box::new(slices(all, sizes, rows).map(Ok)),
            Source::Stored(stored) => {
                Box::new(stored.shards().flat_map(move |shard| match shard {
                    Ok(all) => slices(all, Arc::default(), rows).map(Ok).collect(),
                    Err(error) => vec![Err(error)],
                }))
            }
        }
    }
}

fn slices(all: RecordBatch, sizes: Arc<[u64]>, rows: usize) -> impl Iterator<Item = Piece> {
    (0..all.num_rows()).step_by(rows).map(move |start| {
        let len = rows.min(all.num_rows() - start);
        let file_sizes = sizes.get(start..start + len).unwrap_or_default().into();
        Piece::Rows { rows: all.slice(start, len), file_sizes }
    })
}

/// Some consecutive rows of an input. There may be none, as when lines are blank.
pub enum Piece {
    Text(Stretch),
    Rows { rows: RecordBatch, file_sizes: Vec<u64> },
}

impl Piece {
    /// Changes if a manifest's text does, or the size of a folder's file.
    pub fn digest(&self) -> String {
        match self {
            Self::Text(stretch) => digest([&stretch.text]),
            Self::Rows { file_sizes, .. } => {
                digest(file_sizes.iter().map(|size| size.to_le_bytes()))
            }
        }
    }

    /// Whether mending a bad audio file would change the digest.
    pub fn digest_covers_audio(&self) -> bool {
        matches!(self, Self::Rows { .. })
    }

    pub fn rows(&self) -> RecordBatch {
        match self {
            Self::Text(stretch) => stretch.rows(),
            Self::Rows { rows, .. } => rows.clone(),
        }
    }
}
