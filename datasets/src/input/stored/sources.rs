//! Finds the recordings of a job that wrote no audio.
//!
//! Its shards say where they are. Those of earlier releases don't, so their rows are looked up in
//! the job's input. If that is gone, a column of the table may still name the files.

use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use serde::Deserialize;

use super::moves::Move;
use super::payload::OpenShard;
use super::relisted::{Cells, Relisted};
use crate::error::{Error, Result};
use crate::input::header::{AUDIO_NAMES, NO_AUDIO_COLUMN, is_audio_path, simplified};
use crate::input::rows::locate;
use crate::input::{Identity, container};
use crate::output::{FinishedJob, Origin};
use crate::storage::{Storage, is_s3, parent, tells_of_outage};

/// How the error of a row starts if its audio is wanted, and is not known.
pub(super) const NO_AUDIO: &str = "its job wrote no audio";
/// So many files tell whether a job's recordings are where they were.
const SAMPLED_FILES: usize = 8;

/// A row's audio, or why it has none.
pub(super) type Located = std::result::Result<Origin, String>;

/// How to find the audio of rows whose shard does not say where it is.
enum Lookup {
    Input(Relisted),
    /// A column of the table has paths, which start from `root`.
    Column {
        name: String,
        root: String,
    },
    Impossible(String),
}

pub(super) struct Sources {
    /// Set if the user has named a column. It then comes before what the shards say.
    named: Option<Lookup>,
    /// Whether the audio will be read. If it is only passed on, no trouble is taken to find it.
    is_heard: bool,
    /// It is made when a row first needs it.
    fallback: Mutex<Option<Arc<Lookup>>>,
    moved: Option<Move>,
    /// One of the recordings, if none that was looked for is there.
    missing: Option<String>,
}

impl Sources {
    /// `first` is the first shard in which some row succeeded.
    pub(super) fn open(
        first: &OpenShard<'_>,
        audio_column: Option<String>,
        audio_root: Option<&str>,
        is_heard: bool,
    ) -> Result<Self> {
        let root = audio_root.map_or_else(|| root_of_paths(first.job), String::from);
        let mut sources = Self {
            named: audio_column.map(|name| Lookup::Column { name, root }),
            is_heard,
            fallback: Mutex::default(),
            moved: None,
            missing: None,
        };
        let located = sources.of_shard(first)?;
        let mut files =
            Vec::from_iter(located.iter().flatten().map(|found| container(&found.path)));
        files.dedup();
        files.truncate(SAMPLED_FILES);
        let Some(&example) = files.first() else { return Ok(sources) };
        let storage = first.storage;
        if let Some(root) = audio_root.filter(|_| sources.named.is_none()) {
            let moved = Move::first_to_find(Move::into_folder(example, root), storage, &files);
            let cause =
                format!("--audio-root: its recordings, such as {example}, are not in {root}");
            sources.moved = Some(moved.ok_or_else(|| Error::new(first.job.folder.root(), cause))?);
        } else {
            sources.moved = Move::with_job(storage, first.job, &files)?;
            let is_missing = |file: &&str| !is_s3(file) && storage.is_missing(file);
            let are_lost = is_heard && sources.moved.is_none() && files.iter().all(is_missing);
            sources.missing = are_lost.then(|| example.into());
        }
        Ok(sources)
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.missing.iter().map(|file| {
            format!("{file} and the job's other first recordings are missing; if they have moved, give their new folder as --audio-root")
        }));
        if let Some(Lookup::Column { name, .. }) = self.fallback.lock().as_deref() {
            warnings.push(format!(
                "the job's own input can't be read, so its audio is taken to be the files in {name:?}"
            ));
        }
        warnings
    }

    /// What is said of a failed row means nothing.
    pub(super) fn of_shard(&self, shard: &OpenShard<'_>) -> Result<Vec<Located>> {
        let cells = Cells::new(&shard.table);
        let recorded = shard.shard.origins()?;
        let is_unknown = |row: usize| recorded[row].is_none() && !shard.has_failed(row);
        let needs_fallback =
            self.named.is_none() && self.is_heard && (0..shard.len()).any(is_unknown);
        let fallback = needs_fallback.then(|| self.fallback(shard)).transpose()?;
        let of_row = |(row, recorded): (usize, Option<Origin>)| {
            let mut origin = match (&self.named, recorded, &fallback) {
                (Some(lookup), ..) => lookup.find(&cells, row),
                (None, Some(origin), _) => Ok(origin),
                (None, None, Some(lookup)) => lookup.find(&cells, row),
                (None, None, None) => Err("its source is unknown".into()),
            }
            .map_err(|cause| format!("{NO_AUDIO}, and {cause}"))?;
            if let Some(path) = self.moved.as_ref().and_then(|moved| moved.apply(&origin.path)) {
                origin.path = path;
            }
            Ok(origin)
        };
        Ok(recorded.into_iter().enumerate().map(of_row).collect())
    }

    fn fallback(&self, shard: &OpenShard<'_>) -> Result<Arc<Lookup>> {
        let mut known = self.fallback.lock();
        match &*known {
            Some(lookup) => Ok(Arc::clone(lookup)),
            None => {
                let lookup = Lookup::open(shard.storage, shard.job, &shard.table)?;
                Ok(Arc::clone(known.insert(Arc::new(lookup))))
            }
        }
    }
}

impl Lookup {
    /// Only an outage is an error, since it says nothing of the rows.
    fn open(storage: &Storage, job: &FinishedJob, table: &RecordBatch) -> Result<Self> {
        if makes_media(job) {
            return Ok(Self::Impossible("its input held only prompts".into()));
        }
        let Identity { location, unit, .. } = &job.job.input;
        // Rows in memory, or a list of inputs, have only a description.
        if !location.starts_with('/') && !is_s3(location) {
            return Ok(Self::Impossible(format!("its input, {location}, can't be read again")));
        }
        let moved = Move::with_job(storage, job, &[location])?;
        let location = moved.and_then(|moved| moved.apply(location)).unwrap_or(location.clone());
        let error = match Relisted::open(storage, job, &location) {
            Ok(input) => return Ok(Self::Input(input)),
            Err(error) if tells_of_outage(&error.to_string()) => return Err(error),
            Err(error) => error.to_string(),
        };
        if error.contains(NO_AUDIO_COLUMN) {
            return Ok(Self::Impossible("its input named none".into()));
        }
        // A job's folder is counted in rows, and the paths that came from one name older audio.
        Ok(match column_of_paths(job, table).filter(|_| unit != "rows") {
            Some(name) => Self::Column { name, root: root_of_paths(job) },
            None => Self::Impossible(format!("its input can't be read ({error})")),
        })
    }

    fn find(&self, cells: &Cells<'_>, row: usize) -> Located {
        match self {
            Self::Input(input) => input.find(cells, row),
            Self::Column { name, root } => {
                let written = cells.text(name, row).filter(|path| !path.trim().is_empty());
                let path = locate(root, &written.ok_or_else(|| format!("its {name} is empty"))?)?;
                Ok(cells.with_span(Origin::of_file(path), row))
            }
            Self::Impossible(cause) => Err(cause.clone()),
        }
    }
}

/// Whether a model made each row's audio or frames. Any audio in the input was then only a voice.
fn makes_media(job: &FinishedJob) -> bool {
    let settings = &job.job.settings;
    let mut models = settings["models"].as_array().into_iter().flatten();
    // A model's outputs are followed by the rate of the audio that it makes.
    settings["writes_frames"] == true || models.any(|model| !model["outputs"][1].is_null())
}

/// What the relative paths in a job's input started from.
fn root_of_paths(job: &FinishedJob) -> String {
    let given = job.job.settings["reading"]["audio_root"].as_str();
    given.unwrap_or(parent(&job.job.input.location)).into()
}

/// The column of a job's table that its input named audio files in, as far as the table shows.
fn column_of_paths(job: &FinishedJob, table: &RecordBatch) -> Option<String> {
    let given = String::deserialize(&job.job.settings["audio_column"]).ok();
    let given = given.as_deref().map(simplified);
    let cells = Cells::new(table);
    let holds_paths = |name: &String| {
        (0..table.num_rows())
            .filter_map(|row| cells.text(name, row))
            .any(|path| is_audio_path(&path))
    };
    given.as_deref().into_iter().chain(AUDIO_NAMES).find_map(|wanted| {
        let mut names = table.schema_ref().fields().iter().map(|field| field.name());
        names.find(|name| simplified(name) == wanted && holds_paths(name)).cloned()
    })
}
