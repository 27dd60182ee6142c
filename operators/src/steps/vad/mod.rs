//! The step `vad`, which replaces each row by its utterances. `docs/vad.md` is its manual.
//!
//! It decodes its rows itself, since a recording may be far too long to hold.

mod listen;
mod pages;
mod rows;
mod settings;
mod spans;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{LargeStringArray, RecordBatch, StringArray, UInt32Array, UInt64Array};
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, stream};
use pipeline_audio::{Channel, Features};
use pipeline_datasets::column::ERROR;
use pipeline_datasets::input::column::WARNING;
use serde_json::Value;

pub use self::listen::{Heard, Listener};
use self::rows::{Outcome, listen_to_rows};
pub use self::settings::Vad;
pub(crate) use self::spans::SpeechSpans;
use crate::columns::{BatchStream, batch, named, set};
use crate::error::Error;
use crate::layout::{NUM_SAMPLES, SAMPLE_RATE};
use crate::results::{Given, Results};
use crate::row_error::with_named_errors;
use crate::step::{Rows, Step, StepContext, Steps};

/// What was found in one row.
struct Speech {
    utterances: Vec<Range<f64>>,
    samples: usize,
    warning: Option<String>,
}

impl Vad {
    /// From an object of settings, whose keys have underscores.
    ///
    /// # Errors
    /// If a key is unknown or a value is wrong.
    pub fn with_settings(settings: &Value) -> Result<Self, Error> {
        Steps::default().with::<Self>().check_use(Self::NAME, settings).map_err(Error::Settings)?;
        let vad: Self = serde_json::from_value(settings.clone())
            .map_err(|error| Error::Settings(error.to_string()))?;
        vad.check().map(|()| vad)
    }
}

impl Step for Vad {
    const NAME: &'static str = "vad";

    fn rows(&self) -> Rows {
        Rows::Many
    }

    fn hears(&self) -> Option<Features> {
        Some(Features::waveform())
    }

    fn decoding_itself(&self, channel: Channel) -> Option<Self> {
        let mut vad = self.clone();
        if let Channel::Index(index) = channel {
            vad.channel.get_or_insert(index);
        }
        Some(vad)
    }

    fn prepare(&self) -> Result<(), Error> {
        self.check()?;
        Listener::new(self).map(drop)
    }

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        let rows = with_lengths(&with_named_errors(&RecordBatch::new_empty(input))?, &[])?;
        Results::schema(rows.schema(), Rows::Many, given(&[]).columns)
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let groups = listen_to_rows(Self::clone(&self), input, &context, |vad, heard, _| Speech {
            utterances: vad.utterances(&heard.activity),
            samples: heard.activity.samples,
            warning: heard.warning,
        });
        let parts = groups.map(|group| {
            let (rows, outcomes) = group?;
            let rows = with_lengths(&rows, &outcomes)?;
            let results = Results::new(&rows, Self::NAME, Rows::Many, given(&outcomes))?;
            Result::<_>::Ok(stream::iter(results.into_batches()))
        });
        Ok(parts.try_flatten().boxed())
    }
}

/// The rows as decoding would have left them.
fn with_lengths(rows: &RecordBatch, outcomes: &[Outcome<Speech>]) -> Result<RecordBatch> {
    let heard = || outcomes.iter().map(|outcome| outcome.as_ref().ok());
    let errors = LargeStringArray::from_iter(outcomes.iter().map(|outcome| outcome.as_ref().err()));
    let rate = pipeline_vad::SAMPLE_RATE as u32;
    let rates = UInt32Array::from_iter(heard().map(|speech| speech.map(|_| rate)));
    let samples = UInt64Array::from_iter(heard().map(|speech| Some(speech?.samples as u64)));
    let mut columns = named(rows);
    set(&mut columns, ERROR, Arc::new(errors));
    set(&mut columns, SAMPLE_RATE, Arc::new(rates));
    set(&mut columns, NUM_SAMPLES, Arc::new(samples));
    batch(columns)
}

fn given(outcomes: &[Outcome<Speech>]) -> Given {
    let count = |outcome: &Outcome<Speech>| outcome.as_ref().map_or(0, |it| it.utterances.len());
    let mut spans = Vec::new();
    let mut warnings = Vec::new();
    for speech in outcomes.iter().flatten() {
        spans.extend(speech.utterances.iter().cloned().map(Some));
        warnings.resize(spans.len(), speech.warning.as_deref());
    }
    Given {
        counts: outcomes.iter().map(count).map(Ok).collect(),
        spans,
        columns: vec![(WARNING.into(), Arc::new(StringArray::from(warnings)))],
    }
}
