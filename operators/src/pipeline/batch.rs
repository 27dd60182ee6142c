//! What a consumer receives.

use arrow::array::{Array, AsArray, LargeStringArray, RecordBatch, UInt32Array, UInt64Array};
use pipeline_datasets::column;

use crate::layout::{FeatureView, NUM_SAMPLES, SAMPLE_RATE};

/// Rows of features, padded to one length. A row that failed keeps its place, with no frames.
#[derive(Debug, Clone)]
pub struct Batch {
    features: FeatureView,
    ids: LargeStringArray,
    texts: LargeStringArray,
    errors: LargeStringArray,
    sample_rates: UInt32Array,
    sample_counts: UInt64Array,
}

/// One row of a [`Batch`].
#[derive(Debug, Clone, Copy)]
pub struct Row<'a> {
    batch: &'a Batch,
    index: usize,
}

impl Batch {
    pub(crate) fn new(batch: RecordBatch) -> Self {
        Self {
            ids: batch[column::ID].as_string().clone(),
            texts: batch[column::TEXT].as_string().clone(),
            errors: batch[column::ERROR].as_string().clone(),
            sample_rates: batch[SAMPLE_RATE].as_primitive().clone(),
            sample_counts: batch[NUM_SAMPLES].as_primitive().clone(),
            features: FeatureView::new(batch),
        }
    }

    /// Rows, frames and dim of [`Batch::padded`].
    pub fn shape(&self) -> [usize; 3] {
        let (rows, dim) = (self.ids.len(), self.features.dim);
        [rows, self.padded().len() / (rows * dim), dim]
    }

    /// All the values, as one tensor in row-major order.
    pub fn padded(&self) -> &[f32] {
        self.features.values()
    }

    /// Each row's number of frames before its padding.
    pub fn lengths(&self) -> &[u64] {
        self.features.lengths()
    }

    /// The rows, in order.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        (0..self.ids.len()).map(|index| Row { batch: self, index })
    }

    /// The batch as Arrow columns: the manifest's, then `sample_rate`, `num_samples`, `length`
    /// and `features`. Look them up by name, as more may be added.
    pub fn record_batch(&self) -> &RecordBatch {
        &self.features.batch
    }
}

impl<'a> Row<'a> {
    /// The manifest's id, or else the path as written.
    pub fn id(self) -> &'a str {
        self.batch.ids.value(self.index)
    }

    /// The transcript, if the manifest has one.
    pub fn text(self) -> Option<&'a str> {
        self.optional(&self.batch.texts)
    }

    /// Why the row has no features: the manifest's line, the file and the cause.
    pub fn error(self) -> Option<&'a str> {
        self.optional(&self.batch.errors)
    }

    /// The frames × dim values, without padding.
    pub fn features(self) -> &'a [f32] {
        self.batch.features.row(self.index)
    }

    /// The length of the audio that was decoded; 0 for a failed row.
    pub fn seconds(self) -> f64 {
        let Batch { sample_rates, sample_counts, .. } = self.batch;
        if sample_rates.is_null(self.index) {
            return 0.0;
        }
        sample_counts.value(self.index) as f64 / f64::from(sample_rates.value(self.index))
    }

    fn optional(self, strings: &'a LargeStringArray) -> Option<&'a str> {
        strings.is_valid(self.index).then(|| strings.value(self.index))
    }
}
