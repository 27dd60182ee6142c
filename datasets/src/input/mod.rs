//! An input of any size, read a piece at a time.
//!
//! Opening looks only at the head of a manifest. Where pieces end depends only on the input, so a
//! resumed job finds the same ones, and a piece is parsed only if its rows are wanted.

mod clip;
mod columnar;
mod command;
mod cursor;
mod delimited;
mod detect;
mod folder;
mod gzip;
mod header;
mod json;
mod kaldi;
mod keys;
mod lhotse;
mod librispeech;
mod limit;
mod lines;
mod listing;
mod ljspeech;
mod needs;
mod nested;
mod objects;
mod options;
mod origin;
pub(crate) mod packed;
mod parts;
mod pattern;
mod pieces;
pub(crate) mod probe;
mod records;
mod rows;
mod sample;
mod segment;
mod series;
mod source;
mod stored;
mod tables;
mod tars;
mod text;
mod types;
mod voices;
mod widening;
mod written;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{Array, AsArray, BinaryViewArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

pub(crate) use self::columnar::guarded;
pub use self::columnar::{MemoryTable, catches_panics};
pub(crate) use self::cursor::Cursor;
pub(crate) use self::header::NO_AUDIO_COLUMN;
pub use self::keys::{RowKey, has_checksum, row_keys};
use self::listing::Stretch;
pub use self::needs::Needs;
pub use self::options::ReadOptions;
pub use self::origin::{is_audio_of_a_job, names_beside_new_audio};
pub use self::packed::{
    Neighbourhood, WAV_HEADER_BYTES, container, float_wav_header, neighbourhood,
};
pub use self::parts::PartColumns;
pub use self::pattern::is_pattern;
pub use self::probe::Prober;
pub use self::sample::Census;
use self::segment::Segments;
use self::source::Source;
pub use self::source::{Description, Roles};
pub use self::stored::{JobRows, unfinished_job_around};
pub use self::types::{as_declared, as_own_columns, converted};
pub use self::written::{misfit_opening, unique_name};
use crate::error::{Cause, Error, Result};
use crate::manifest::{Columns, Manifest};
use crate::output::Folder;
use crate::storage::{self, Reader, Storage};

/// The columns that pieces have besides a [`Manifest`]'s.
pub mod column {
    /// Something about the row that its user should know (`LargeUtf8`).
    pub const WARNING: &str = "warning";
    /// A struct of the input's own columns.
    pub const INPUT_COLUMNS: &str = "written";
    /// Only where rows may choose one channel of their file: its index (`UInt32`).
    pub const CHANNEL: &str = "channel";
    /// Only among prompts that may have voices: a list of the locations of those after the first.
    pub const MORE_VOICES: &str = "more_voices";
    /// Only where audio travels with the rows: its file (`BinaryView`). Such a row has no path.
    pub const AUDIO_FILE: &str = "audio_file";
    /// Only where rows without audio have ids that are not text: those ids, as users see them.
    pub const TYPED_ID: &str = "typed_id";
    /// Only where a row's path is a job's shard: a struct of the `UInt64` fields below.
    pub const STORED: &str = "stored";
    /// The fields of [`STORED`]. `start` is the offset of the row's floats in the shard.
    pub const STORED_FIELDS: [&str; 5] =
        ["shard_bytes", "start", "frames", "sample_rate", "num_samples"];
    /// Only where the input is a job's folder: the hash of the row's features or file (`UInt32`).
    pub const CHECKSUM: &str = "checksum";
    /// Only beside [`STORED`], for a job to record: where the row's audio is, as JSON (`LargeUtf8`).
    pub const ORIGIN: &str = "origin";
}

/// A failed row that stands for rows which can't even be counted has this in its error.
const ROWS_LOST: &str = "rows are lost";

/// The causes for which a text file with no rows is refused.
const NO_ROWS: [&str; 2] = ["the manifest has no rows", "the manifest is empty"];

/// Whether an input was refused only because it has no column of audio, or none of prompts.
pub fn lacks_main_column(error: &dyn std::error::Error) -> bool {
    let message = error.to_string();
    message.contains(NO_AUDIO_COLUMN) || message.contains(header::NO_PROMPT_COLUMN)
}

/// The file that travels with a row, if one does. It is not copied.
pub fn held_file(rows: &RecordBatch, row: usize) -> Option<Reader> {
    struct Shared(BinaryViewArray, usize);

    impl AsRef<[u8]> for Shared {
        fn as_ref(&self) -> &[u8] {
            self.0.value(self.1)
        }
    }

    let files = rows.column_by_name(column::AUDIO_FILE).filter(|files| files.is_valid(row))?;
    Some(Reader::of_bytes(Bytes::from_owner(Shared(files.as_binary_view().clone(), row))))
}

/// Whether a row's error tells of damage that hid an unknown number of rows, as in a cut tar.
pub fn hides_rows(error: &str) -> bool {
    error.contains(ROWS_LOST)
}

/// The locations of the files that a row reads: its audio or that audio's container, and any voices.
pub fn files_of(rows: &RecordBatch, row: usize) -> Vec<String> {
    let paths = rows[crate::column::PATH].as_string::<i64>();
    let mut files = Vec::from_iter(paths.is_valid(row).then(|| container(paths.value(row)).into()));
    if let Some(lists) = rows.column_by_name(column::MORE_VOICES) {
        let voices = lists.as_list::<i32>().value(row);
        files.extend(voices.as_string::<i64>().iter().flatten().map(|it| container(it).into()));
    }
    files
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

pub(crate) fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut hasher = XxHash3_128::new();
    for part in parts {
        hasher.write(part.as_ref());
        hasher.write(&[0]);
    }
    format!("{:032x}", hasher.finish_128())
}

#[derive(Clone)]
pub struct Input {
    location: String,
    /// If it is a list of inputs, their locations.
    listed: Arc<[String]>,
    source: Arc<Source>,
}

impl std::fmt::Debug for Input {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.location)
    }
}

impl Input {
    pub fn open(storage: &Storage, path: &Path, columns: &Columns) -> Result<Self> {
        let location = locate_input(storage, path)?;
        let source = opened(storage, columns, |columns| detect::input(storage, &location, columns));
        Ok(Self::new(location, source.map_err(|cause| Error::new(path.display(), cause))?))
    }

    /// The same, but a table that has no column of audio or of prompts is read for what it has.
    pub fn open_or_as_table(storage: &Storage, path: &Path, columns: &Columns) -> Result<Self> {
        Self::open(storage, path, columns).or_else(|error| match lacks_main_column(&error) {
            true => Self::open(storage, path, &columns.for_any_table()),
            false => Err(error),
        })
    }

    /// Several inputs, one after another.
    pub fn open_all(storage: &Storage, paths: &[PathBuf], columns: &Columns) -> Result<Self> {
        let listed = paths.iter().map(|path| locate_input(storage, path));
        let listed = listed.collect::<Result<Vec<_>>>()?;
        let location = match series::common_folder(&listed) {
            "" => "a list of inputs".into(),
            folder => format!("a list of inputs in {folder}"),
        };
        let source = opened(storage, columns, |columns| detect::list(storage, &listed, columns));
        let source = source.map_err(|cause| Error::new(&location, cause))?;
        Ok(Self { listed: listed.into(), ..Self::new(location, source) })
    }

    pub fn of_table(storage: &Storage, table: &MemoryTable, columns: &Columns) -> Result<Self> {
        let source = opened(storage, columns, |columns| columnar::of_memory(table, columns));
        let source = source.map_err(|cause| Error::new(columnar::IN_MEMORY, cause))?;
        Ok(Self::new(columnar::IN_MEMORY.into(), source))
    }

    fn new(location: String, source: Source) -> Self {
        Self { location, listed: Arc::default(), source: source.into() }
    }

    /// The same input as release 0.1.0 read it, if it is one file of prompts in Parquet or Arrow.
    pub fn as_first_released(&self, storage: &Storage, columns: &Columns) -> Option<Self> {
        let is_table = ["Parquet", "Arrow"].contains(&self.description().kind);
        let file = (is_table && columns.are_prompts).then(|| storage.open(&self.location))?.ok()?;
        let text = columnar::as_json_lines(file.into(), &self.location).ok()??;
        let columns = Columns { keeps_id_type: false, ..columns.clone() };
        let source = listing::Listing::open(storage, text.into(), &self.location, &columns).ok()?;
        Some(Self::new(self.location.clone(), source))
    }

    pub fn from_manifest(manifest: &Manifest) -> Result<Self> {
        let location = "rows in memory".to_string();
        let (rows, stored_features) = match manifest.rows().column_by_name(column::INPUT_COLUMNS) {
            Some(_) => (Ok(manifest.rows().clone()), manifest.stored_features().cloned()),
            None => (rows::with_path_as_written(manifest.rows()), None),
        };
        let rows = rows.map_err(|error| Error::new(&location, error))?;
        let source = Source { stored_features, ..folder::of_rows("rows", rows, Arc::default()) };
        Ok(Self::new(location, source))
    }

    pub fn location(&self) -> &str {
        &self.location
    }

    pub fn description(&self) -> &Description {
        &self.source.description
    }

    /// What was left out when it was opened.
    pub fn warnings(&self) -> &[String] {
        &self.source.description.warnings
    }

    /// That of every piece.
    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.source.schema)
    }

    /// Which of the input's own columns names the audio.
    pub fn audio_column(&self) -> Option<&str> {
        self.source.description.carried_audio.as_deref()
    }

    /// Whether rows are parts of their files.
    pub fn has_spans(&self) -> bool {
        self.source.description.columns.offset.is_some()
            || self.source.description.segment.is_some()
            || self.schema().index_of(column::CHANNEL).is_ok()
    }

    /// Whether jobs of revision 0 gave its rows other spans, or other columns for them.
    pub fn has_revised_spans(&self) -> bool {
        self.source.description.has_revised_spans
    }

    /// If the input is a job's features, that job's `features` setting.
    pub fn stored_features(&self) -> Option<&serde_json::Value> {
        self.source.stored_features.as_ref()
    }

    /// Exact, except for a long manifest, many shards or segments.
    pub fn estimated_rows(&self) -> u64 {
        self.source.estimated_rows
    }

    pub fn identity(&self) -> Result<Identity> {
        let (size, unit, digest) =
            (self.source.fingerprint)().map_err(|cause| Error::new(&self.location, cause))?;
        // A manifest may itself be a link, and its paths are relative to where the link is.
        let path = Path::new(&self.location);
        let real = match path.parent().zip(path.file_name()) {
            Some((folder, name)) if unit == "bytes" || !path.exists() => {
                folder.canonicalize().map(|folder| folder.join(name))
            }
            _ => path.canonicalize(),
        };
        let location = real.map_or(self.location.clone(), |real| real.to_string_lossy().into());
        Ok(Identity { location, size, unit: unit.into(), digest })
    }

    /// Whether it is a pattern of jobs' folders that would match a new one at `folder`.
    pub fn would_match_job(&self, folder: &str) -> bool {
        self.description().is_pattern_of_jobs && pattern::would_match_job(&self.location, folder)
    }

    /// The files that the input stands for, if it is a folder, a pattern or a list.
    pub fn listed_files(&self, storage: &Storage) -> Vec<String> {
        let locations = self.listed.iter().chain([&self.location]);
        let below = locations.flat_map(|location| files_below(storage, location));
        below.chain(self.listed.iter().cloned()).collect()
    }

    /// The whole input, in pieces of at most about `rows` rows. Large rows make shorter ones.
    pub fn pieces(&self, rows: usize) -> Box<dyn Iterator<Item = Result<Piece>> + Send> {
        let location = self.location.clone();
        let pieces = (self.source.pieces)(rows);
        Box::new(pieces.map(move |piece| piece.map_err(|cause| Error::new(&location, cause))))
    }
}

fn locate_input(storage: &Storage, path: &Path) -> Result<String> {
    let location = storage::locate(path).map_err(|cause| Error::new(path.display(), cause))?;
    Folder::check_export(storage, &location)?;
    Ok(location)
}

/// What `open` gives, cut into segments if that was asked for.
fn opened(
    storage: &Storage,
    columns: &Columns,
    open: impl FnOnce(&Columns) -> std::result::Result<Source, Cause>,
) -> std::result::Result<Source, Cause> {
    let cuts_audio = columns.text_is_optional && columns.options.segment.is_some();
    let columns = &if cuts_audio { columns.for_audio() } else { columns.clone() };
    let mut source = open(columns)?;
    if let Some(seconds) = columns.options.segment {
        if columns.are_prompts {
            return Err("--segment cuts recordings, and these rows are prompts".into());
        }
        source = Segments::open(storage, source, seconds)?;
    }
    if !columns.are_prompts && source.description.audio_root.is_some() {
        let has_channels = source.schema.index_of(column::CHANNEL).is_ok();
        source.description.warn_of_idle_columns(has_channels);
    }
    Ok(source)
}

fn files_below(storage: &Storage, location: &str) -> Vec<String> {
    let listed = folder::list(storage, location, &|_| true).ok();
    let (root, files) = match listed.filter(|files| !files.is_empty()) {
        Some(files) => (location.into(), files),
        None if is_pattern(location) => pattern::expand(storage, location).unwrap_or_default(),
        None => return Vec::new(),
    };
    let files = files.iter().filter(|file| !file.name.is_empty());
    files.map(|file| format!("{root}/{}", file.name)).collect()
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
    Rows {
        rows: RecordBatch,
        file_sizes: Vec<u64>,
    },
    /// Only reading these could tell where they end.
    Read(RecordBatch),
}

impl Piece {
    /// Changes if a manifest's text does, or the size of a folder's file.
    pub fn digest(&self) -> String {
        match self {
            Self::Text(stretch) => digest([&stretch.text]),
            Self::Read(rows) => pieces::digest_of_rows(rows),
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
            Self::Rows { rows, .. } | Self::Read(rows) => rows.clone(),
        }
    }
}
