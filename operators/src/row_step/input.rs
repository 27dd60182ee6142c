//! One row, as a step sees it.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use datafusion::error::Result;
use pipeline_datasets::column;

use crate::layout::{FEATURES, FeatureView, SAMPLE_RATE};
use crate::row_columns::visible;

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
        let rates = self.batch.rows.column_by_name(SAMPLE_RATE);
        let known = rates.filter(|rates| rates.is_valid(self.index));
        known.map_or(0, |rates| rates.as_primitive::<UInt32Type>().value(self.index))
    }

    /// One of the input's columns or of earlier steps' outputs, as an array of this row alone.
    pub fn column(&self, name: &str) -> Option<ArrayRef> {
        Some(self.batch.visible.column_by_name(name)?.slice(self.index, 1))
    }

    /// Whether nobody waits for the result any more. Long work should look now and then, and return.
    pub fn is_cancelled(&self) -> bool {
        (self.batch.is_cancelled)()
    }
}
