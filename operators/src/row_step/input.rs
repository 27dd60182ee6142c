//! One row, as a step sees it.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{ArrowPrimitiveType, Float64Type, UInt32Type, UInt64Type};
use datafusion::error::Result;
use pipeline_datasets::column;
use pipeline_datasets::input::column::{MORE_VOICES, STORED};

use crate::layout::{FEATURES, FeatureView, NUM_SAMPLES, SAMPLE_RATE};
use crate::row_columns::visible;
use crate::steps::infer::GENERATED;

pub(super) type IsCancelled<'a> = &'a (dyn Fn() -> bool + Sync);

/// What the rows of one batch share.
pub(super) struct InputBatch<'a> {
    rows: &'a RecordBatch,
    visible: RecordBatch,
    features: Option<FeatureView>,
    is_cancelled: IsCancelled<'a>,
}

impl<'a> InputBatch<'a> {
    pub(super) fn new(rows: &'a RecordBatch, is_cancelled: IsCancelled<'a>) -> Result<Self> {
        let features = rows.column_by_name(FEATURES).map(|_| FeatureView::new(rows.clone()));
        Ok(Self { rows, visible: visible(rows)?, features, is_cancelled })
    }

    pub(super) fn row(&self, index: usize) -> InputRow<'_> {
        InputRow { batch: self, index }
    }
}

/// A row that has not failed, with the audio that a [`RowStep`](crate::RowStep) hears.
pub struct InputRow<'a> {
    batch: &'a InputBatch<'a>,
    index: usize,
}

impl InputRow<'_> {
    /// Its id.
    pub fn id(&self) -> &str {
        self.batch.rows[column::ID].as_string::<i64>().value(self.index)
    }

    /// Its transcript or prompt: the input's, unless an earlier step has an output named `text`.
    pub fn text(&self) -> Option<&str> {
        let texts = &self.batch.visible[column::TEXT];
        texts.is_valid(self.index).then(|| match texts.as_string_opt::<i32>() {
            Some(texts) => texts.value(self.index),
            None => texts.as_string::<i64>().value(self.index),
        })
    }

    /// Its samples, or its frames one after another. It is empty if the step hears nothing.
    pub fn audio(&self) -> &[f32] {
        self.batch.features.as_ref().map_or(&[], |features| features.row(self.index))
    }

    /// The rate of the audio that was last decoded or made for it, or 0 if none has been.
    pub fn sample_rate(&self) -> u32 {
        self.number::<UInt32Type>(SAMPLE_RATE).unwrap_or(0)
    }

    /// One of the input's columns or of earlier steps' outputs, as an array of this row alone.
    pub fn column(&self, name: &str) -> Option<ArrayRef> {
        Some(self.batch.visible.column_by_name(name)?.slice(self.index, 1))
    }

    /// Whether nobody waits for the result any more. Long work should look now and then, and return.
    pub fn is_cancelled(&self) -> bool {
        (self.batch.is_cancelled)()
    }

    /// Where a stretch of this row is in its file. One that runs past the row's end stops there.
    pub(super) fn place_in_file(&self, seconds: &Range<f64>) -> Result<Range<f64>, String> {
        let rows = self.batch.rows;
        let has = |name| rows.column_by_name(name).is_some();
        if rows[column::PATH].is_null(self.index)
            || [GENERATED, STORED, MORE_VOICES].into_iter().any(has)
        {
            return Err(
                "only an audio file can be cut; have one job write the audio, and another cut it"
                    .into(),
            );
        }
        let decoded = self.number::<UInt64Type>(NUM_SAMPLES);
        let decoded = decoded.map(|samples| samples as f64 / f64::from(self.sample_rate()));
        let stated = self.number::<Float64Type>(column::DURATION);
        let length = decoded.into_iter().chain(stated).fold(f64::INFINITY, f64::min);
        let Range { start, end } = *seconds;
        if !(0.0 <= start && start < end && end.is_finite()) {
            return Err(format!("a part can't be from {start} s to {end} s"));
        }
        if start >= length {
            return Err(format!("a part starts at {start} s, and the row is {length} s long"));
        }
        let offset = self.number::<Float64Type>(column::OFFSET).unwrap_or(0.0);
        Ok(offset + start..offset + end.min(length))
    }

    fn number<T: ArrowPrimitiveType>(&self, name: &str) -> Option<T::Native> {
        let numbers = self.batch.rows.column_by_name(name)?.as_primitive::<T>();
        numbers.is_valid(self.index).then(|| numbers.value(self.index))
    }
}
