//! The one place where a row's path becomes an open file, and its faults become its error.

use std::fmt::Display;
use std::io;
use std::sync::OnceLock;

use arrow::array::{
    Array, AsArray, Float64Array, LargeBinaryArray, LargeStringArray, RecordBatch, UInt32Array,
    UInt64Array,
};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{UInt32Type, UInt64Type};
use bytes::Bytes;
use datafusion::error::Result;
use datafusion::physical_plan::metrics::Count;
use parking_lot::Mutex;
use pipeline_audio::Span;
use pipeline_datasets::column;
use pipeline_datasets::input::column::{CHECKSUM, MORE_VOICES, STORED};
use pipeline_datasets::input::held_file;
use pipeline_datasets::storage::{
    Opening, Reader, Stamp, Storage, is_s3, is_unreachable, outage_kind, verify_bytes, verify_file,
};

use super::infer::{GENERATED, SPOOLED, file_of};
use super::seen_files::{SOURCE_STAMP, SeenFiles};
use crate::layout::{NUM_SAMPLES, SAMPLE_RATE, SPEED};
use crate::row_columns::errors_are_named;
use crate::row_error::{name_failure, name_line};
use crate::step::StepContext;

/// How many objects of a batch are requested before they are needed.
const OBJECTS_AHEAD: usize = 32;
/// A span that starts late needs little of its object's start but the header.
const SPAN_HEAD_BYTES: u64 = 128 << 10;

#[derive(Clone)]
pub(crate) struct FileCounts {
    pub(crate) files_read: Count,
    pub(crate) bytes_read: Count,
    failed_rows: Count,
}

impl FileCounts {
    pub(crate) fn new(context: &StepContext) -> Self {
        let counter = |name| context.metric().counter(name, 0);
        Self {
            files_read: counter("files_read"),
            bytes_read: counter("bytes_read"),
            failed_rows: counter("failed_rows"),
        }
    }
}

/// Where an earlier job left a row's features.
#[derive(Clone, Copy)]
pub(crate) struct Stored {
    pub(crate) shard_bytes: u64,
    pub(crate) start: u64,
    pub(crate) frames: usize,
    pub(crate) sample_rate: u32,
    pub(crate) num_samples: usize,
}

/// The requests for objects that were started and not yet taken, for each of a batch's first rows.
#[derive(Default)]
pub(crate) struct ObjectRequests(Vec<Option<Opening>>);

impl ObjectRequests {
    fn start_from(&mut self, row: usize, source: &RowSource<'_>) {
        let more = self.0.len()..source.paths.len().min(row + OBJECTS_AHEAD);
        self.0.extend(more.map(|row| source.is_requested_ahead(row).then(|| source.start(row))));
    }
}

/// One batch of rows, as files.
pub(crate) struct RowSource<'a> {
    storage: &'a Storage,
    counts: &'a FileCounts,
    paths: &'a LargeStringArray,
    errors: &'a LargeStringArray,
    rows: &'a RecordBatch,
    generated: Option<&'a LargeBinaryArray>,
    offsets: &'a Float64Array,
    channels: Option<&'a UInt32Array>,
    durations: &'a Float64Array,
    speeds: Option<&'a Float64Array>,
    stored: Option<[&'a UInt64Array; 5]>,
    /// The bytes that the first request for an object asks for.
    head_bytes: u64,
    ahead: Mutex<ObjectRequests>,
    /// The hashes of what an earlier job stored for these rows.
    checksums: Option<&'a UInt32Array>,
    /// Only a job's rows record the versions of their files.
    seen: Option<SeenFiles>,
    outage: OnceLock<(io::ErrorKind, String)>,
}

impl<'a> RowSource<'a> {
    pub(crate) fn new(
        rows: &'a RecordBatch,
        storage: &'a Storage,
        counts: &'a FileCounts,
        head_bytes: u64,
        ahead: ObjectRequests,
    ) -> Self {
        let fields = |stored: &'a arrow::array::ArrayRef| {
            std::array::from_fn(|field| stored.as_struct().column(field).as_primitive())
        };
        let generated = rows.column_by_name(GENERATED).map(|files| files.as_binary());
        Self {
            storage,
            counts,
            paths: rows[column::PATH].as_string(),
            errors: rows[column::ERROR].as_string(),
            rows,
            generated,
            offsets: rows[column::OFFSET].as_primitive(),
            channels: (rows.column_by_name("channel").filter(|_| generated.is_none()))
                .and_then(|channels| channels.as_primitive_opt()),
            durations: rows[column::DURATION].as_primitive(),
            speeds: rows.column_by_name(SPEED).and_then(|speeds| speeds.as_primitive_opt()),
            stored: rows.column_by_name(STORED).filter(|_| generated.is_none()).map(fields),
            head_bytes,
            ahead: Mutex::new(ahead),
            checksums: rows.column_by_name(CHECKSUM).map(|hashes| hashes.as_primitive()),
            seen: rows.column_by_name(SOURCE_STAMP).map(|_| SeenFiles::default()),
            outage: OnceLock::new(),
        }
    }

    /// What was wrong with the row before any file was opened.
    pub(crate) fn error(&self, row: usize) -> Option<&'a str> {
        self.errors.is_valid(row).then(|| self.errors.value(row))
    }

    /// Whether an earlier step has named the rows in their errors.
    pub(crate) fn errors_are_named(&self) -> bool {
        errors_are_named(self.rows)
    }

    pub(crate) fn has_audio(&self, row: usize) -> bool {
        self.generated.is_some() || self.paths.is_valid(row) || held_file(self.rows, row).is_some()
    }

    /// The locations of the row's voices after its first.
    pub(crate) fn more_voices(&self, row: usize) -> Vec<String> {
        let lists = self.rows.column_by_name(MORE_VOICES).filter(|_| self.generated.is_none());
        let Some(list) = lists.map(|lists| lists.as_list::<i32>().value(row)) else {
            return Vec::new();
        };
        list.as_string::<i64>().iter().flatten().map(String::from).collect()
    }

    /// The rate and the length of a clip that waits on disk for the writer.
    pub(crate) fn spooled(&self, row: usize) -> Option<(u32, usize)> {
        self.rows.column_by_name(SPOOLED)?.is_valid(row).then(|| {
            let samples = self.rows[NUM_SAMPLES].as_primitive::<UInt64Type>().value(row);
            (self.rows[SAMPLE_RATE].as_primitive::<UInt32Type>().value(row), samples as usize)
        })
    }

    pub(crate) fn is_remote(&self, row: usize) -> bool {
        self.errors.is_null(row) && self.generated.is_none() && is_s3(self.paths.value(row))
    }

    pub(crate) fn is_requested_ahead(&self, row: usize) -> bool {
        self.stored.is_none() && self.is_remote(row)
    }

    pub(crate) fn span(&self, row: usize) -> Span {
        let seconds = |column: &Float64Array| {
            (column.is_valid(row) && self.generated.is_none()).then(|| column.value(row))
        };
        Span { offset: seconds(self.offsets).unwrap_or(0.0), duration: seconds(self.durations) }
    }

    /// The channel that the row asks for, which outranks the one that the features ask for.
    pub(crate) fn channel(&self, row: usize) -> Option<usize> {
        let channels = self.channels?;
        channels.is_valid(row).then(|| channels.value(row) as usize)
    }

    pub(crate) fn speed(&self, row: usize) -> Option<f64> {
        self.speeds.map(|speeds| speeds.value(row))
    }

    pub(crate) fn stored(&self, row: usize) -> Option<Stored> {
        let [shard_bytes, start, frames, rate, samples] =
            self.stored?.map(|field| field.value(row));
        Some(Stored {
            shard_bytes,
            start,
            frames: frames as usize,
            sample_rate: rate as u32,
            num_samples: samples as usize,
        })
    }

    /// Starts the first requests, for a later `RowSource` over the same rows. It doesn't block.
    pub(crate) fn into_requests(self) -> ObjectRequests {
        let mut requests = ObjectRequests::default();
        requests.start_from(0, &self);
        requests
    }

    fn start(&self, row: usize) -> Opening {
        let most = if self.span(row).offset > 0.0 { SPAN_HEAD_BYTES } else { u64::MAX };
        self.storage.start_opening(self.paths.value(row), self.head_bytes.min(most))
    }

    /// Opens an audio file. Opening an object also starts the requests for those that follow.
    pub(crate) fn open(&self, row: usize) -> io::Result<Reader> {
        if let Some(files) = self.generated {
            let file = ScalarBuffer::<u8>::from(file_of(files, row));
            return Ok(Reader::of_bytes(Bytes::from_owner(file)));
        }
        if let Some(file) = held_file(self.rows, row) {
            return Ok(file);
        }
        let started = self.is_remote(row).then(|| {
            let mut ahead = self.ahead.lock();
            ahead.start_from(row, self);
            ahead.0[row].take()
        });
        let file = started.flatten().unwrap_or_else(|| self.start(row)).wait()?;
        self.note(self.paths.value(row), file.stamp());
        match self.checksum(row) {
            Some(hash) => verify_file(file, hash),
            None => Ok(file),
        }
    }

    fn checksum(&self, row: usize) -> Option<u32> {
        self.checksums.filter(|hashes| hashes.is_valid(row)).map(|hashes| hashes.value(row))
    }

    fn note(&self, location: &str, stamp: Stamp) {
        self.seen.iter().for_each(|seen| seen.note(location, stamp));
    }

    /// Gives some of the batch's finished rows the versions of their files, if they keep those.
    pub(crate) fn stamp(&self, rows: RecordBatch) -> Result<RecordBatch> {
        match &self.seen {
            Some(seen) => seen.stamp(rows),
            None => Ok(rows),
        }
    }

    /// Opens one of [`Self::more_voices`].
    pub(crate) fn open_voice(&self, location: &str) -> io::Result<Reader> {
        let file = self.storage.start_opening(location, self.head_bytes).wait()?;
        self.note(location, file.stamp());
        Ok(file)
    }

    pub(crate) fn read_stored(
        &self,
        row: usize,
        stored: Stored,
        out: &mut [f32],
    ) -> io::Result<()> {
        let shard = self.storage.open(self.paths.value(row))?;
        self.note(self.paths.value(row), shard.stamp());
        if shard.size() != stored.shard_bytes {
            return Err(io::Error::other("the shard was rewritten while it was being read"));
        }
        self.counts.files_read.add(1);
        self.counts.bytes_read.add(size_of_val(out));
        let bytes = bytemuck::cast_slice_mut(out);
        shard.read_at(bytes, stored.start)?;
        self.checksum(row).map_or(Ok(()), |hash| verify_bytes(bytes, hash))
    }

    /// The error's text. If it would befall any row, it also fails the batch: see [`Self::check`].
    pub(crate) fn explain(&self, row: usize, error: io::Error) -> String {
        self.explain_at(self.paths.value(row), error)
    }

    pub(crate) fn explain_at(&self, path: &str, error: io::Error) -> String {
        if let Some(kind) = outage_kind(&error) {
            self.outage.get_or_init(|| (kind, format!("{path}: {error}")));
        } else if is_unreachable(&error) {
            self.note(path, Stamp::UNREACHABLE);
        }
        error.to_string()
    }

    pub(crate) fn has_outage(&self) -> bool {
        self.outage.get().is_some()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let outage = |(kind, cause): &(_, String)| io::Error::new(*kind, cause.clone());
        self.outage.get().map_or(Ok(()), |cause| Err(outage(cause).into()))
    }

    /// Counts the row as failed, and says which it is and why.
    pub(crate) fn failure(&self, row: usize, cause: impl Display) -> String {
        self.counts.failed_rows.add(1);
        name_failure(self.rows, row, cause)
    }

    /// As [`Self::failure`], where the fault lies with another of the row's files.
    pub(crate) fn failure_at(&self, row: usize, path: &str, cause: impl Display) -> String {
        self.counts.failed_rows.add(1);
        name_line(self.rows, row, format_args!("{path}: {cause}"))
    }
}
