//! Adds what each row's file holds, from its header where that is enough.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, StructArray};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use pipeline_audio::Info;
use pipeline_datasets::storage::Recording;
use serde::{Deserialize, Serialize};

use super::row_source::{FileCounts, ObjectRequests, RowSource};
use crate::columns::BatchStream;
use crate::prefetch::prefetch;
use crate::resources::Resources;
use crate::step::{AUDIO_INFO, Step, StepContext};

/// This much of a file's start holds its header with some tags.
pub(super) const HEAD_BYTES: u64 = 8 << 10;

/// Its output is one column, a struct of [`AudioInfo::fields`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AudioInfo;

impl AudioInfo {
    pub(crate) fn fields() -> Fields {
        let columns = [
            ("codec", DataType::Utf8),
            ("sample_rate", DataType::Int64),
            ("channels", DataType::Int64),
            ("num_samples", DataType::Int64),
            ("duration", DataType::Float64),
            ("error", DataType::Utf8),
        ];
        columns.into_iter().map(|(name, kind)| Field::new(name, kind, true)).collect()
    }
}

impl Step for AudioInfo {
    const NAME: &'static str = AUDIO_INFO;

    fn schema(&self, _: SchemaRef) -> Result<SchemaRef> {
        Ok(Arc::new(Schema::new(vec![Field::new_struct("info", Self::fields(), true)])))
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let limits = context.prefetch_limits(None);
        let counts = FileCounts::new(&context);
        let shared = Arc::new((context.resources, context.schema, counts));
        Ok(prefetch(input, limits, move |rows: RecordBatch, mut ticket| {
            let shared = Arc::clone(&shared);
            ticket.measure(0);
            tokio::task::spawn_blocking(move || {
                let (resources, schema, counts) = &*shared;
                let cancelled = ticket.cancelled();
                let ahead = ObjectRequests::default();
                let source = RowSource::new(&rows, &resources.storage, counts, HEAD_BYTES, ahead);
                let wanted = |_: &usize| !cancelled.load(Ordering::Relaxed) && !source.has_outage();
                let infos = (0..rows.num_rows()).take_while(wanted).map(|row| {
                    read(&source, row, resources, counts)
                        .map_err(|cause| source.failure(row, cause))
                });
                let column = column(&infos.collect::<Vec<_>>());
                let batch = || Ok(RecordBatch::try_new(Arc::clone(schema), vec![column])?);
                ticket.finish(source.check().and_then(|()| batch()));
            });
        }))
    }
}

pub(super) fn read(
    source: &RowSource<'_>,
    row: usize,
    resources: &Resources,
    counts: &FileCounts,
) -> Result<Info, String> {
    source.error(row).map_or(Ok(()), Err)?;
    let file = source.open(row).map_err(|error| source.explain(row, error))?;
    counts.files_read.add(1);
    let head = file.read_range(0..HEAD_BYTES).map_err(|error| source.explain(row, error))?;
    counts.bytes_read.add(head.len());
    let info = match Info::from_head(&head, file.size() as usize) {
        Some(info) => Ok(info),
        None => {
            let recording = Recording::new(file);
            let info = resources.pool.install(|| Info::count(recording.source()));
            counts.bytes_read.add(recording.bytes_read());
            recording.take_fault().map_or(Ok(()), |error| Err(source.explain(row, error)))?;
            info
        }
    };
    info.and_then(|info| info.within(source.span(row))).map_err(|error| error.to_string())
}

fn column(infos: &[Result<Info, String>]) -> ArrayRef {
    let read = || infos.iter().map(|info| info.as_ref().ok());
    let count = |of: fn(&Info) -> u64| -> ArrayRef {
        Arc::new(Int64Array::from_iter(read().map(|info| Some(of(info?) as i64))))
    };
    let duration = |info: &Info| info.num_samples as f64 / f64::from(info.sample_rate);
    let columns: Vec<ArrayRef> = vec![
        Arc::new(StringArray::from_iter(read().map(|info| Some(info?.codec)))),
        count(|info| info.sample_rate.into()),
        count(|info| info.channels as u64),
        count(|info| info.num_samples),
        Arc::new(Float64Array::from_iter(read().map(|info| info.map(duration)))),
        Arc::new(StringArray::from_iter(infos.iter().map(|info| info.as_ref().err()))),
    ];
    Arc::new(StructArray::new(AudioInfo::fields(), columns, None))
}

impl fmt::Display for AudioInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("headers first")
    }
}
