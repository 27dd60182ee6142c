//! A finished job as an input. A row's path is its audio file, or the shard where its floats lie.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, LargeStringArray, RecordBatch, StructArray, UInt64Array,
    new_null_array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, SchemaRef};
use arrow::error::ArrowError;

use super::column::{MORE_VOICES, STORED, STORED_FIELDS, WARNING, WRITTEN};
use super::rows::batch;
use super::voices;
use crate::error::{Error, Result};
use crate::output::{Folder, Shard, Tally, table};
use crate::storage::Storage;
use crate::{Columns, column};

pub(super) struct Stored {
    folder: Folder,
    columns: Columns,
    shard_count: u64,
    schema: SchemaRef,
    /// `None` if the job wrote audio files.
    pub(super) features: Option<serde_json::Value>,
    /// Not so if it kept only what models made.
    pub(super) has_audio: bool,
    pub(super) rows: u64,
    pub(super) digest: String,
}

impl Stored {
    /// `None` if `location` is not a job's folder.
    pub(super) fn open(
        storage: &Storage,
        location: &str,
        columns: &Columns,
    ) -> Result<Option<Self>> {
        let Some((folder, mut job)) = Folder::existing(storage, location)? else { return Ok(None) };
        let fault = |cause| Error::new(location, cause);
        let Some(totals) = folder.summary::<Tally>()? else {
            return Err(fault("the job that writes this folder has not finished"));
        };
        if job.has_tars {
            return Err(fault("WebDataset shards can't be an input"));
        }
        let first = folder.required_shard(0)?;
        if first.embeds_media() && !columns.are_prompts && !has_frames(first.schema()) {
            return Err(fault(
                "its audio is inside its rows (--embed-media), where a job can't read it",
            ));
        }
        Ok(Some(Self {
            schema: rows(&folder, &first, columns)?.schema(),
            shard_count: totals.shards,
            features: (first.has_features() && !columns.have_voices)
                .then(|| job.settings["features"].take()),
            has_audio: first.rows()?.column_by_name(table::NUM_FRAMES).is_some()
                && !has_frames(first.schema()),
            rows: totals.rows,
            digest: super::digest([job.id, totals.errors.to_string()]),
            columns: columns.clone(),
            folder,
        }))
    }

    pub(super) fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    pub(super) fn shards(self: Arc<Self>) -> impl Iterator<Item = Result<RecordBatch>> {
        (0..self.shard_count).map(move |index| {
            rows(&self.folder, &self.folder.required_shard(index)?, &self.columns)
        })
    }
}

/// Then its `num_frames` is its input's own: the length of video that a row asked for.
fn has_frames(schema: &SchemaRef) -> bool {
    table::FRAME_COLUMNS.iter().all(|name| schema.column_with_name(name).is_some())
}

fn rows(folder: &Folder, shard: &Shard, columns: &Columns) -> Result<RecordBatch> {
    let table = shard.rows()?;
    let starts = shard.feature_ranges(&table)?.into_iter().map(|range| range.start);
    convert(folder, shard, &table, starts.collect(), columns)
        .map_err(|error| Error::new(shard.location(), error))
}

fn convert(
    folder: &Folder,
    shard: &Shard,
    table: &RecordBatch,
    starts: UInt64Array,
    columns: &Columns,
) -> std::result::Result<RecordBatch, ArrowError> {
    let len = table.num_rows();
    let text = |name| cast(&table[name], &DataType::LargeUtf8);
    let none = new_null_array(&DataType::UInt64, len);
    let count = |name| cast(table.column_by_name(name).unwrap_or(&none), &DataType::UInt64);
    let errors = table[table::ERROR].as_string::<i32>();
    let files = table.column_by_name(table::OUTPUT_PATH).map(|files| files.as_string::<i32>());
    let path =
        |row| files.map_or(shard.location().into(), |files| folder.location(files.value(row)));
    let paths = (0..len).map(|row| match columns.have_voices {
        _ if errors.is_valid(row) => None,
        true => columns.default_voices.first().cloned(),
        false => Some(path(row)),
    });
    let stored: [ArrayRef; 5] = [
        Arc::new(UInt64Array::from_value(shard.size(), len)),
        Arc::new(starts),
        count(table::NUM_FRAMES)?,
        count(table::SAMPLE_RATE)?,
        count(table::NUM_SAMPLES)?,
    ];
    let fields = table.schema_ref().fields().iter().enumerate();
    let own = fields.filter(|(_, field)| {
        (!table::NAMES.contains(&field.name().as_str())
            || field.name() == table::NUM_FRAMES && has_frames(table.schema_ref()))
            && !matches!(field.data_type(), DataType::Struct(_))
    });
    let own: Vec<usize> = own.map(|(index, _)| index).collect();
    let stored = (shard.has_features() && !columns.have_voices).then(|| -> (_, ArrayRef) {
        (STORED, Arc::new(StructArray::from(batch(STORED_FIELDS.into_iter().zip(stored)))))
    });
    Ok(batch(
        [
            (column::ID, text(table::ID)?),
            (column::PATH, Arc::new(LargeStringArray::from_iter(paths))),
            (column::TEXT, text(table::TEXT)?),
            (column::LINE, new_null_array(&DataType::UInt64, len)),
            (column::OFFSET, new_null_array(&DataType::Float64, len)),
            (column::DURATION, new_null_array(&DataType::Float64, len)),
            (column::ERROR, text(table::ERROR)?),
            (WARNING, text(table::WARNING)?),
            (WRITTEN, Arc::new(StructArray::from(table.project(&own)?))),
        ]
        .into_iter()
        .chain(stored)
        .chain(
            columns
                .have_voices
                .then(|| (MORE_VOICES, voices::after_first(&columns.default_voices, len))),
        ),
    ))
}
