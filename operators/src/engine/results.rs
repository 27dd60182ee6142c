//! Rows and chunks, as a consumer that times them wants them.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::{Float64Type, UInt32Type, UInt64Type};
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::input::column::WARNING;
use pipeline_datasets::output::json_rows;
use pipeline_stage::protocol::Values;

use crate::columns::batch;
use crate::layout::{NUM_SAMPLES, SAMPLE_RATE};
use crate::row_columns::outputs_of;
use crate::steps::infer::{
    ENCODE_S, FIRST_CHUNK_AT, GENERATED, IS_LAST, MEDIA, REQUEST, SAMPLES, SERVICE_S,
    WAV_HEADER_BYTES, file_of,
};
use crate::steps::stamp::{ARRIVED_AT, RECEIVED_AT};

/// One row, as it reached the client.
#[derive(Debug)]
#[non_exhaustive]
pub struct RowResult {
    /// Its line and its id, which tell it from all others.
    pub name: String,
    /// If it was a request, its place in the source's order, from 0.
    pub request: Option<usize>,
    /// Why it failed, if it did.
    pub error: Option<String>,
    /// What a user should know of it, though it did not fail.
    pub warning: Option<String>,
    /// The steps' outputs.
    pub values: Values,
    /// The seconds of audio that the last step heard or made.
    pub audio_s: f64,
    /// Any audio that was made, as little-endian floats.
    pub samples: Option<Buffer>,
    /// Any frames that were made, as a file, and the seconds that it took to encode.
    pub media: Option<(Buffer, f64)>,
    /// When it entered the flow, or as a request was due to, from the start of the run.
    pub arrival_s: f64,
    /// From its arrival until it reached the client.
    pub latency_s: f64,
    /// From its arrival until the last model gave its first chunk.
    pub first_chunk_s: Option<f64>,
    /// The part of its latency in which the last model worked on it.
    pub service_s: Option<f64>,
}

/// A column that is there and is not null in this row.
fn cell<'a>(rows: &'a RecordBatch, name: &str, row: usize) -> Option<&'a dyn Array> {
    rows.column_by_name(name).filter(|values| values.is_valid(row)).map(AsRef::as_ref)
}

impl RowResult {
    /// `started_at` is the start of the run.
    pub(super) fn all(rows: &RecordBatch, started_at: u64) -> Result<Vec<Self>> {
        if rows.column_by_name(RECEIVED_AT).is_none() {
            return exec_err!("the flow does not end in rows");
        }
        let outputs = outputs_of(rows);
        let descriptions = match outputs.is_empty() {
            true => vec!["{}".into(); rows.num_rows()],
            false => json_rows(&batch(outputs)?)?,
        };
        let result = |(row, json): (usize, String)| {
            let values =
                serde_json::from_str(&json).map_err(|error| exec_datafusion_err!("{error}"))?;
            Ok(Self::of(rows, row, values, started_at))
        };
        descriptions.into_iter().enumerate().map(result).collect()
    }

    fn of(rows: &RecordBatch, row: usize, values: Values, started_at: u64) -> Self {
        let cell = |name| cell(rows, name, row);
        let count = |name| Some(cell(name)?.as_primitive::<UInt64Type>().value(row));
        let small_count = |name| Some(cell(name)?.as_primitive::<UInt32Type>().value(row));
        let text = |name| Some(cell(name)?.as_string::<i64>().value(row).to_string());
        let file = |name| Some(file_of(cell(name)?.as_binary(), row));
        let arrived_at = count(ARRIVED_AT).unwrap_or(started_at);
        let since_arrival = |name| Some(count(name)?.saturating_sub(arrived_at) as f64 / 1e9);
        let line = count(column::LINE).map(|line| format!("line {line}: "));
        let length = count(NUM_SAMPLES).zip(small_count(SAMPLE_RATE));
        let seconds = |name| Some(cell(name)?.as_primitive::<Float64Type>().value(row));
        Self {
            name: line.unwrap_or_default() + &text(column::ID).unwrap_or_default(),
            request: small_count(REQUEST).map(|request| request as usize),
            error: text(column::ERROR),
            warning: text(WARNING),
            values,
            audio_s: length.map_or(0.0, |(samples, rate)| samples as f64 / f64::from(rate)),
            samples: file(GENERATED).map(|wav| wav.slice(WAV_HEADER_BYTES)),
            media: file(MEDIA).zip(seconds(ENCODE_S)),
            arrival_s: arrived_at.saturating_sub(started_at) as f64 / 1e9,
            latency_s: since_arrival(RECEIVED_AT).unwrap_or_default(),
            first_chunk_s: since_arrival(FIRST_CHUNK_AT),
            service_s: seconds(SERVICE_S),
        }
    }
}

/// A chunk of a row's audio, or the row's end.
#[derive(Debug)]
#[non_exhaustive]
pub struct AudioChunk {
    /// The row's place in the source's order, from 0.
    pub request: usize,
    /// The row's id.
    pub id: String,
    /// Little-endian floats. There are none at the end.
    pub samples: Buffer,
    /// The model's rate.
    pub sample_rate: u32,
    /// Whether this is the row's end.
    pub is_last: bool,
    /// At the end, why the row failed, if it did.
    pub error: Option<String>,
}

impl AudioChunk {
    pub(super) fn all(chunks: &RecordBatch) -> Result<Vec<Self>> {
        let Some(ends) = chunks.column_by_name(IS_LAST) else {
            return exec_err!("the flow does not end in chunks");
        };
        let chunk = |row| Self {
            request: chunks[REQUEST].as_primitive::<UInt32Type>().value(row) as usize,
            id: chunks[column::ID].as_string::<i64>().value(row).into(),
            samples: file_of(chunks[SAMPLES].as_binary(), row),
            sample_rate: chunks[SAMPLE_RATE].as_primitive::<UInt32Type>().value(row),
            is_last: ends.as_boolean().value(row),
            error: cell(chunks, column::ERROR, row)
                .map(|errors| errors.as_string::<i64>().value(row).into()),
        };
        Ok((0..chunks.num_rows()).map(chunk).collect())
    }
}
