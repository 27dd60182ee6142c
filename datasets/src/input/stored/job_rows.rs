//! Turns a finished job's shards into an input's rows.

use std::fmt;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, Float64Array, LargeStringArray, RecordBatch, StringArray, StructArray,
    UInt32Array, UInt64Array, new_null_array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use arrow::error::ArrowError;

use super::payload::{Floats, OpenShard, Payload};
use super::sources::{Located, NO_AUDIO, Sources};
use crate::error::{Error, Result};
use crate::input::column::{
    CHANNEL, CHECKSUM, INPUT_COLUMNS, MORE_VOICES, ORIGIN, STORED, STORED_FIELDS, TYPED_ID, WARNING,
};
use crate::input::columnar::is_bulky;
use crate::input::header::simplified;
use crate::input::rows::batch;
use crate::input::{as_own_columns, voices};
use crate::output::{FinishedJob, Media, Origin, Shard, table};
use crate::storage::Storage;
use crate::{Columns, column};

type Named = Vec<(&'static str, ArrayRef)>;
type Converted<T> = std::result::Result<T, ArrowError>;

/// The reader of one finished job's rows.
pub struct JobRows {
    storage: Storage,
    job: FinishedJob,
    columns: Columns,
    payload: Payload,
    reads_features: bool,
    /// The table's columns that give the rows their ids and their texts.
    id_column: String,
    text_column: String,
    /// Only if the rows' audio is wanted, and is not in the folder.
    sources: Option<Sources>,
}

impl fmt::Debug for JobRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.job.folder.root())
    }
}

impl JobRows {
    /// # Errors
    /// If a column that `columns` names is not in the job's table.
    pub fn open(storage: &Storage, job: FinishedJob, columns: &Columns) -> Result<Self> {
        let fault = |cause: String| Error::new(job.folder.root(), cause);
        let payload = Payload::of(&job)?;
        let first = job.first_with_good_rows()?;
        let chosen = |name: &Option<String>| {
            let found = name.as_deref().map(|name| find_column(first.schema(), name));
            found.transpose().map_err(fault)
        };
        if columns.have_voices && columns.audio.as_deref().is_some_and(|name| name != "none") {
            return Err(fault("a job's folder gives only its texts; give --voice".into()));
        }
        let names_own_files = |name: &String| {
            let is_embedded = first.embeds_media() && name == Media::Audio.column();
            is_embedded || name == table::OUTPUT_PATH
        };
        let audio_column =
            columns.audio.clone().filter(|name| !columns.have_voices && !names_own_files(name));
        let audio_column = chosen(&audio_column)?;
        let may_read_features =
            !columns.are_prompts && columns.options.segment.is_none() && audio_column.is_none();
        let reads_features = may_read_features
            && matches!(&payload, Payload::Floats(stored) if columns.needs.are_met_by(stored));
        let holds_audio = matches!(payload, Payload::Audio) || payload.is_waveform();
        let is_elsewhere = audio_column.is_some() || !holds_audio;
        if !is_elsewhere && columns.options.audio_root.is_some() {
            return Err(fault(
                "--audio-root is for audio elsewhere, and this holds its own".into(),
            ));
        }
        let is_wanted = !columns.have_voices && (!reads_features || columns.needs.origins);
        let sources = (is_elsewhere && is_wanted).then(|| {
            let shard = OpenShard { storage, job: &job, shard: &first, table: first.rows()? };
            let is_heard = !columns.are_prompts && !reads_features;
            Sources::open(&shard, audio_column, columns.options.audio_root.as_deref(), is_heard)
        });
        Ok(Self {
            sources: sources.transpose()?,
            id_column: chosen(&columns.id)?.unwrap_or(table::ID.into()),
            text_column: chosen(&columns.text)?.unwrap_or(table::TEXT.into()),
            storage: storage.clone(),
            columns: columns.clone(),
            job,
            payload,
            reads_features,
        })
    }

    pub(super) fn reads_features(&self) -> bool {
        self.reads_features
    }

    /// What its user should know of how the rows' audio is found.
    pub fn warnings(&self) -> Vec<String> {
        self.sources.iter().flat_map(Sources::warnings).collect()
    }

    /// One row for each of the shard's, with the columns of an input's piece.
    pub fn of_shard(&self, shard: &Shard) -> Result<RecordBatch> {
        let shard =
            OpenShard { storage: &self.storage, job: &self.job, shard, table: shard.rows()? };
        let fault = |error: ArrowError| Error::new(shard.shard.location(), error);
        let mut errors = texts(&shard.table, table::ERROR).map_err(fault)?;
        let mut paths = Vec::new();
        let mut extra = Named::new();
        let mut origins = vec![None; shard.len()];
        if self.columns.have_voices {
            let voices = &self.columns.default_voices;
            paths.resize(shard.len(), voices.first().cloned());
            extra.push((MORE_VOICES, voices::after_first(voices, shard.len())));
        } else if self.reads_features {
            let floats = shard.floats()?;
            paths.resize(shard.len(), Some(floats.file.clone()));
            extra.extend(stored_columns(&shard, &floats).map_err(fault)?);
            if self.columns.needs.origins {
                extra.push((ORIGIN, as_json(&self.latest_audio(&shard)?)));
            }
        } else {
            let located = self.latest_audio(&shard)?;
            if !self.columns.are_prompts {
                errors = with_lacks(&errors, &located);
            }
            origins = located.into_iter().map(Located::ok).collect();
            paths.extend(origins.iter().map(|origin| Some(origin.as_ref()?.path.clone())));
            extra.push((CHECKSUM, counts(&origins, |origin| origin.checksum)));
            extra.extend(
                self.sources.as_ref().map(|_| (CHANNEL, counts(&origins, |origin| origin.channel))),
            );
        }
        let ids = &shard.table[table::ID];
        if self.columns.keeps_id_type && self.id_column == table::ID && !ids.data_type().is_string()
        {
            extra.push((TYPED_ID, Arc::clone(ids)));
        }
        let paths = paths.iter().enumerate();
        let paths = paths.map(|(row, path)| path.as_ref().filter(|_| !shard.has_failed(row)));
        let columns: [(&str, ArrayRef); _] = [
            (column::ID, self.ids(&shard.table).map_err(fault)?),
            (column::PATH, Arc::new(LargeStringArray::from_iter(paths))),
            (column::TEXT, texts(&shard.table, &self.text_column).map_err(fault)?),
            (column::LINE, new_null_array(&DataType::UInt64, shard.len())),
            (column::OFFSET, seconds(&origins, |origin| origin.offset)),
            (column::DURATION, seconds(&origins, |origin| origin.duration)),
            (column::ERROR, errors),
            (WARNING, texts(&shard.table, table::WARNING).map_err(fault)?),
            (INPUT_COLUMNS, self.own_columns(&shard)?),
        ];
        Ok(batch(columns.into_iter().chain(extra)))
    }

    fn latest_audio(&self, shard: &OpenShard<'_>) -> Result<Vec<Located>> {
        if let Some(sources) = &self.sources {
            return sources.of_shard(shard);
        }
        let origins = if self.payload.is_waveform() {
            shard.waveforms(&shard.floats()?)
        } else {
            let checked = |(row, file): (usize, Option<String>)| {
                Some(Origin { checksum: shard.checksum(row), ..Origin::of_file(file?) })
            };
            shard.files()?.into_iter().enumerate().map(checked).collect()
        };
        Ok(origins.into_iter().map(|origin| origin.ok_or_else(|| NO_AUDIO.into())).collect())
    }

    /// A row with nothing in `--id-column` keeps the id that it had.
    fn ids(&self, table: &RecordBatch) -> Converted<ArrayRef> {
        let chosen = texts(table, &self.id_column)?;
        let earlier = texts(table, table::ID)?;
        let pairs = chosen.as_string::<i64>().iter().zip(earlier.as_string::<i64>());
        let ids = pairs.map(|(chosen, earlier)| chosen.or(earlier).unwrap_or_default());
        Ok(Arc::new(LargeStringArray::from_iter_values(ids)))
    }

    /// Every column but those that each job makes afresh.
    fn own_columns(&self, shard: &OpenShard<'_>) -> Result<ArrayRef> {
        let has_frames = matches!(self.payload, Payload::Frames);
        let media = Media::find(shard.shard.schema());
        let is_carried = |name: &str| match name {
            table::ID => self.id_column != table::ID,
            table::TEXT => self.text_column != table::TEXT,
            // Beside frames, it is the input's own: the length of video that a row asked for.
            table::NUM_FRAMES => has_frames,
            _ => {
                !table::NAMES.contains(&name) && media.iter().all(|(kind, _)| kind.column() != name)
            }
        };
        let is_wanted = |field: &Field| {
            let wanted = self.columns.bulky_columns.as_ref();
            !is_bulky(field.data_type()) || wanted.is_none_or(|names| names.contains(field.name()))
        };
        let fields = shard.table.schema_ref().fields().iter().cloned();
        let mut own = Vec::from_iter(fields.zip(shard.table.columns().iter().cloned()));
        own.retain(|(field, _)| is_carried(field.name()) && is_wanted(field));
        if has_frames {
            let field = Field::new(table::OUTPUT_PATH, DataType::Utf8, true);
            own.push((field.into(), Arc::new(StringArray::from_iter(shard.files()?))));
        }
        let own = match own.is_empty() {
            true => Ok(StructArray::new_empty_fields(shard.len(), None)),
            false => as_own_columns(&StructArray::from(own).into()),
        };
        Ok(Arc::new(own.map_err(|error| Error::new(shard.shard.location(), error))?))
    }
}

/// The table's own spelling of a column that a flag names.
fn find_column(schema: &Schema, wanted: &str) -> std::result::Result<String, String> {
    let fields = schema.fields().iter();
    let exact = fields.clone().find(|field| field.name() == wanted);
    let alike = || fields.clone().find(|field| simplified(field.name()) == simplified(wanted));
    match exact.or_else(alike) {
        Some(field) if field.data_type().is_nested() => {
            Err(format!("the column {wanted:?} holds lists or structs, and not text"))
        }
        Some(field) => Ok(field.name().clone()),
        None => {
            let names =
                Vec::from_iter(fields.take(30).map(|field| format!("{:.40?}", field.name())));
            Err(format!("there is no column {wanted:?}; the columns are {}", names.join(", ")))
        }
    }
}

/// A column as text. One that the table lacks is null.
fn texts(table: &RecordBatch, name: &str) -> Converted<ArrayRef> {
    match table.column_by_name(name) {
        Some(values) => cast(values, &DataType::LargeUtf8),
        None => Ok(new_null_array(&DataType::LargeUtf8, table.num_rows())),
    }
}

/// The rows' `errors`, with why each other row has no audio, if it has none.
fn with_lacks(errors: &ArrayRef, located: &[Located]) -> ArrayRef {
    let pairs = errors.as_string::<i64>().iter().zip(located);
    let errors = pairs.map(|(error, located)| error.or(located.as_ref().err().map(String::as_str)));
    Arc::new(LargeStringArray::from_iter(errors))
}

fn seconds(origins: &[Option<Origin>], of: fn(&Origin) -> Option<f64>) -> ArrayRef {
    Arc::new(Float64Array::from_iter(origins.iter().map(|origin| of(origin.as_ref()?))))
}

fn counts(origins: &[Option<Origin>], of: fn(&Origin) -> Option<u32>) -> ArrayRef {
    Arc::new(UInt32Array::from_iter(origins.iter().map(|origin| of(origin.as_ref()?))))
}

fn as_json(located: &[Located]) -> ArrayRef {
    let texts = located.iter().map(|origin| serde_json::to_string(origin.as_ref().ok()?).ok());
    Arc::new(LargeStringArray::from_iter(texts))
}

/// What a decoder needs in order to read each row's floats in place of its audio.
fn stored_columns(shard: &OpenShard<'_>, floats: &Floats) -> Converted<Named> {
    let count = |name: &str| cast(&shard.table[name], &DataType::UInt64);
    let fields: [ArrayRef; 5] = [
        Arc::new(UInt64Array::from_value(floats.file_bytes, shard.len())),
        Arc::new(UInt64Array::from_iter_values(floats.ranges.iter().map(|range| range.start))),
        count(table::NUM_FRAMES)?,
        count(table::SAMPLE_RATE)?,
        count(table::NUM_SAMPLES)?,
    ];
    let stored = StructArray::from(batch(STORED_FIELDS.into_iter().zip(fields)));
    let checksums = UInt32Array::from_iter((0..shard.len()).map(|row| shard.checksum(row)));
    Ok(vec![(STORED, Arc::new(stored)), (CHECKSUM, Arc::new(checksums))])
}
