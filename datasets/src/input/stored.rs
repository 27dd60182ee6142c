//! A finished job as an input. A row's path is its audio file, or the shard where its floats lie.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, LargeStringArray, RecordBatch, StructArray, UInt32Array, UInt64Array,
    new_null_array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, SchemaRef};
use arrow::error::ArrowError;

use super::column::{CHECKSUM, INPUT_COLUMNS, MORE_VOICES, STORED, STORED_FIELDS, WARNING};
use super::rows::batch;
use super::source::{Description, Roles, Source};
use super::{packed, slices, tars, voices};
use crate::error::{Error, Result};
use crate::output::{FinishedJob, Folder, Media, Shard, table, tar_name};
use crate::storage::Storage;
use crate::{Columns, column};

/// `None` if `location` is not a job's folder.
pub(super) fn open(storage: &Storage, location: &str, columns: &Columns) -> Result<Option<Source>> {
    let Some((folder, job)) = Folder::existing(storage, location)? else { return Ok(None) };
    let fault = |cause| Error::new(location, cause);
    let Some(finished) = FinishedJob::open(folder, job)? else {
        return Err(fault("the job that writes this folder has not finished"));
    };
    let FinishedJob { folder, job, totals } = &finished;
    if job.has_tars && job.settings["audio_format"].is_null() {
        return Err(fault("WebDataset shards of features can't be an input"));
    }
    let first = finished.shard(0)?;
    let has_audio =
        first.rows()?.column_by_name(table::NUM_FRAMES).is_some() && !has_frames(first.schema());
    if !has_audio && !columns.are_prompts {
        return Err(fault(
            "the job that wrote it kept neither features nor audio; `pipeline sql` can filter its table",
        ));
    }
    let has_features = first.has_features() && !columns.have_voices;
    let fingerprint =
        (totals.rows, "rows", super::digest([job.id.clone(), totals.errors.to_string()]));
    let shards = totals.shards;
    Ok(Some(Source {
        description: Description {
            kind: if has_features { "job's features" } else { "job's output" },
            files: Some(shards as usize),
            columns: Roles { text: Some(table::TEXT.into()), ..Roles::default() },
            ..Description::default()
        },
        schema: rows(storage, folder, &first, columns)?.schema(),
        estimated_rows: totals.rows,
        stored_features: has_features.then(|| job.settings["features"].clone()),
        fingerprint: Arc::new(move || Ok(fingerprint.clone())),
        pieces: {
            let opened = Arc::new((storage.clone(), finished, columns.clone()));
            Arc::new(move |len| {
                let opened = Arc::clone(&opened);
                Box::new((0..shards).flat_map(move |index| {
                    let (storage, job, columns) = &*opened;
                    match job
                        .shard(index)
                        .and_then(|shard| rows(storage, &job.folder, &shard, columns))
                    {
                        Ok(all) => slices(all, Arc::default(), len).map(Ok).collect(),
                        Err(error) => vec![Err(error.into())],
                    }
                }))
            })
        },
    }))
}

/// Then its `num_frames` is its input's own: the length of video that a row asked for.
fn has_frames(schema: &SchemaRef) -> bool {
    table::FRAME_COLUMNS.iter().all(|name| schema.column_with_name(name).is_some())
}

fn rows(
    storage: &Storage,
    folder: &Folder,
    shard: &Shard,
    columns: &Columns,
) -> Result<RecordBatch> {
    let table = shard.rows()?;
    let starts = shard.feature_ranges(&table)?.into_iter().map(|range| range.start);
    let texts = |name| table.column_by_name(name).map(|texts| texts.as_string::<i32>());
    let (files, keys) = (texts(table::OUTPUT_PATH), texts(table::OUTPUT_KEY));
    let mut members = HashMap::new();
    if keys.is_some_and(|keys| keys.null_count() < keys.len()) {
        let tar = folder.location(&tar_name(shard.receipt.shard));
        let samples = storage.open(&tar).and_then(|it| tars::samples(&it.into(), &tar, columns));
        let samples = samples.map_err(Error::at(&tar))?.into_iter();
        members.extend(samples.filter_map(|mut it| Some((it.key, it.audio.pop()?.1))));
    }
    let path = |row: usize| match (keys.and_then(|keys| members.get(keys.value(row))), files) {
        (Some(member), _) => member.clone(),
        (None, Some(files)) => folder.location(files.value(row)),
        _ if shard.embeds_media() => {
            packed::of_row(shard.location(), row as u64, Media::Audio.column())
        }
        _ => shard.location().into(),
    };
    convert(&path, shard, &table, starts.collect(), columns)
        .map_err(|error| Error::new(shard.location(), error))
}

fn convert(
    path: &dyn Fn(usize) -> String,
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
    let media = Media::find(table.schema_ref());
    let own = fields.filter(|(index, field)| {
        (!table::NAMES.contains(&field.name().as_str())
            || field.name() == table::NUM_FRAMES && has_frames(table.schema_ref()))
            && !media.iter().any(|(_, place)| place == index)
    });
    let own: Vec<usize> = own.map(|(index, _)| index).collect();
    let stored = (shard.has_features() && !columns.have_voices).then(|| -> (_, ArrayRef) {
        (STORED, Arc::new(StructArray::from(batch(STORED_FIELDS.into_iter().zip(stored)))))
    });
    let checksums = (!columns.are_prompts).then(|| -> (_, ArrayRef) {
        let inventory = shard.inventory().unwrap_or_default();
        let hashes = (0..len).map(|row| Some(inventory.payload(row)?.hash));
        (CHECKSUM, Arc::new(UInt32Array::from_iter(hashes)))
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
            (INPUT_COLUMNS, Arc::new(StructArray::from(table.project(&own)?))),
        ]
        .into_iter()
        .chain(stored)
        .chain(checksums)
        .chain(
            columns
                .have_voices
                .then(|| (MORE_VOICES, voices::after_first(&columns.default_voices, len))),
        ),
    ))
}
