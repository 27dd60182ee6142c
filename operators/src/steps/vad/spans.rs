//! SQL's `vad()`: each row's utterances as one list.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, ListArray, RecordBatch, StringArray, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, SchemaRef};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::StreamExt;
use pipeline_datasets::column::{DURATION, ERROR, OFFSET};
use serde::{Deserialize, Serialize};

use super::rows::{Outcome, listen_to_rows};
use super::settings::Vad;
use crate::columns::{BatchStream, batch};
use crate::step::{SPEECH_SPANS, Step, StepContext};

/// Its output is a column of [`SpeechSpans::data_type`], and one of errors.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct SpeechSpans(Vad);

impl SpeechSpans {
    pub(crate) fn data_type() -> DataType {
        DataType::List(item())
    }
}

fn fields() -> Fields {
    [OFFSET, DURATION].map(|name| Field::new(name, DataType::Float64, true)).into_iter().collect()
}

fn item() -> FieldRef {
    Arc::new(Field::new_list_field(DataType::Struct(fields()), true))
}

impl Step for SpeechSpans {
    const NAME: &'static str = SPEECH_SPANS;

    fn schema(&self, _: SchemaRef) -> Result<SchemaRef> {
        Ok(lists(&[])?.schema())
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let groups = listen_to_rows(self.0.clone(), input, &context, |vad, heard, offset| {
            vad.places(&heard.activity, offset)
        });
        Ok(groups.map(|group| lists(&group?.1)).boxed())
    }
}

fn lists(outcomes: &[Outcome<Vec<(f64, f64)>>]) -> Result<RecordBatch> {
    let (offsets, durations): (Vec<f64>, Vec<f64>) =
        outcomes.iter().flatten().flatten().copied().unzip();
    let columns =
        [offsets, durations].map(|values| Arc::new(Float64Array::from(values)) as ArrayRef);
    let spans = StructArray::try_new(fields(), columns.into(), None)?;
    let lengths = outcomes.iter().map(|places| places.as_ref().map_or(0, Vec::len));
    let valid = outcomes.iter().map(Outcome::is_ok).collect();
    let lists = ListArray::try_new(
        item(),
        OffsetBuffer::from_lengths(lengths),
        Arc::new(spans),
        Some(valid),
    )?;
    let errors = StringArray::from_iter(outcomes.iter().map(|outcome| outcome.as_ref().err()));
    batch(vec![("speech".into(), Arc::new(lists)), (ERROR.into(), Arc::new(errors))])
}

impl fmt::Display for SpeechSpans {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
