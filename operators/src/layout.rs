//! How features lie in a batch: one buffer, with a stretch for each row.

use std::io;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, FixedSizeListArray, Float32Array, ListArray, RecordBatch};
use arrow::buffer::{OffsetBuffer, ScalarBuffer};
use arrow::datatypes::{DataType, Field, FieldRef, Float32Type, UInt64Type};
use datafusion::common::{resources_datafusion_err, resources_err};
use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt, stream};
use pipeline_audio::Features;
use pipeline_datasets::output::table;
use serde::{Deserialize, Serialize};

use crate::columns::BatchStream;
use pipeline_runtime::buffers::{Pool, Pooled};

/// A row's frames, and after them any padding: `List<FixedSizeList<Float32, dim>>`.
/// Not `LargeList`, which arrow-flight 59 sends under `List`'s schema, garbling its offsets.
pub(crate) const FEATURES: &str = "features";
/// The number of frames before the padding (`UInt64`).
pub(crate) const LENGTH: &str = "length";
pub(crate) const SAMPLE_RATE: &str = "sample_rate";
pub(crate) const NUM_SAMPLES: &str = "num_samples";
/// How many times as fast a row is played (`Float64`). Only a loader's rows may have it.
pub(crate) const SPEED: &str = "speed";
/// If a row's features are several voices one after another, the length of each (`List<UInt64>`).
pub(crate) const VOICE_LENGTHS: &str = "voice_lengths";
/// The number in the writer's spool of a long row's finished audio file (`UInt64`).
pub(crate) const ENCODED_FILE: &str = "encoded_file";

/// One very long clip pads all its neighbours. Past this, that is an error, not a swap storm.
/// It also keeps 32-bit offsets from overflowing.
const MAX_BATCH_BYTES: usize = 4 << 30;

/// gRPC copies a message several times at each end. At this size the copies stay in cache.
const MESSAGE_BYTES: usize = 512 << 10;

/// Where a batch is going, which decides its layout.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Destination {
    /// Padded.
    Consumer,
    /// Unpadded, since padding is often half of a batch.
    Network,
    /// Unpadded, in a buffer of exactly its size.
    Cache,
    /// Unpadded, and in several parts if its clips are long.
    Table,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub(crate) features: Features,
    pub(crate) destination: Destination,
}

impl Layout {
    /// The frames that rows of these `lengths` take up, with their padding.
    fn strides<'a>(&self, lengths: &'a [usize]) -> impl Iterator<Item = usize> + Clone + use<'a> {
        let longest = || lengths.iter().copied().max().unwrap_or(0);
        let padded = match self.destination {
            Destination::Consumer => self.features.fixed_length().unwrap_or_else(longest),
            Destination::Network | Destination::Cache | Destination::Table => 0,
        };
        lengths.iter().map(move |&length| length.max(padded))
    }

    /// Slices batches that are bound for the network into messages. Others stay whole.
    pub(crate) fn cut_for_destination(&self, batches: BatchStream) -> BatchStream {
        if self.destination != Destination::Network {
            return batches;
        }
        let cut = |batch: RecordBatch| {
            let (rows, bytes) =
                (batch.num_rows(), size_of_val(FeatureView::new(batch.clone()).values()));
            let step = rows.div_ceil(bytes.div_ceil(MESSAGE_BYTES).max(1));
            stream::iter(
                (0..rows)
                    .step_by(step)
                    .map(move |start| Ok(batch.slice(start, step.min(rows - start)))),
            )
        };
        batches.map_ok(cut).try_flatten().boxed()
    }
}

fn value_field() -> FieldRef {
    Arc::new(Field::new_list_field(DataType::Float32, false))
}

fn frame_field(dim: usize) -> FieldRef {
    Arc::new(Field::new_list_field(DataType::FixedSizeList(value_field(), dim as i32), false))
}

pub(crate) fn features_field(dim: usize) -> Field {
    table::features_field(dim).with_nullable(false)
}

/// A `features` column being written.
pub(crate) struct FeatureColumn {
    values: Pooled<f32>,
    offsets: OffsetBuffer<i32>,
    lengths: Vec<usize>,
    dim: usize,
    padding_value: f32,
}

/// One row's stretch of a [`FeatureColumn`].
pub(crate) struct Slot<'a> {
    values: &'a mut [f32],
    used: usize,
    padding_value: f32,
}

impl FeatureColumn {
    /// The size of a column with rows of `lengths` frames, unless that is over the limit.
    pub(crate) fn bytes_for(layout: &Layout, lengths: &[usize]) -> Result<usize> {
        let strides = layout.strides(lengths);
        let bytes =
            strides.clone().sum::<usize>().saturating_mul(layout.features.dim() * size_of::<f32>());
        if bytes > MAX_BATCH_BYTES {
            return resources_err!(
                "a batch of {} rows of up to {} frames is over the limit of {} GiB; lower the batch size or the maximum length",
                lengths.len(),
                strides.max().unwrap_or(0),
                MAX_BATCH_BYTES >> 30
            );
        }
        Ok(bytes)
    }

    /// Makes room for rows of `lengths` frames.
    pub(crate) fn new(layout: &Layout, lengths: Vec<usize>, pool: &Arc<Pool<f32>>) -> Result<Self> {
        let len = Self::bytes_for(layout, &lengths)? / size_of::<f32>();
        let values = match layout.destination {
            Destination::Cache => Pooled::exact(len),
            _ => pool.take(len),
        };
        Self::over(values, layout, lengths)
    }

    /// The same, with hardly more memory than [`Self::bytes_for`] says.
    pub(crate) fn snug(
        layout: &Layout,
        lengths: Vec<usize>,
        pool: &Arc<Pool<f32>>,
    ) -> Result<Self> {
        let len = Self::bytes_for(layout, &lengths)? / size_of::<f32>();
        Self::over(pool.take_snug(len), layout, lengths)
    }

    fn over(values: io::Result<Pooled<f32>>, layout: &Layout, lengths: Vec<usize>) -> Result<Self> {
        Ok(Self {
            values: values
                .map_err(|_| resources_datafusion_err!("there is no memory for a batch"))?,
            offsets: OffsetBuffer::from_lengths(layout.strides(&lengths)),
            lengths,
            dim: layout.features.dim(),
            padding_value: layout.features.padding_value(),
        })
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.values)
    }

    /// The buffer holds an earlier batch's values, so every slot must be filled.
    pub(crate) fn slots(&mut self) -> impl Iterator<Item = Slot<'_>> {
        let (mut rest, dim, padding_value) = (&mut *self.values, self.dim, self.padding_value);
        self.offsets.lengths().zip(&self.lengths).map(move |(stride, length)| {
            let values;
            (values, rest) = std::mem::take(&mut rest).split_at_mut(stride * dim);
            Slot { values, used: length * dim, padding_value }
        })
    }

    pub(crate) fn finish(self) -> Result<ArrayRef> {
        let values = Arc::new(Float32Array::new(self.values.into_arrow(), None));
        let frames =
            Arc::new(FixedSizeListArray::try_new(value_field(), self.dim as i32, values, None)?);
        Ok(Arc::new(ListArray::try_new(frame_field(self.dim), self.offsets, frames, None)?))
    }
}

impl Slot<'_> {
    pub(crate) fn frames(&mut self) -> &mut [f32] {
        &mut self.values[..self.used]
    }

    /// Fills what lies after the frames.
    pub(crate) fn pad(&mut self) {
        let padding = &mut self.values[self.used..];
        match self.padding_value.to_bits() {
            // A memset, unlike a loop of stores, does not first read what it overwrites.
            0 => bytemuck::fill_zeroes(padding),
            _ => padding.fill(self.padding_value),
        }
    }

    /// Makes the whole row padding.
    pub(crate) fn clear(&mut self) {
        self.values.fill(self.padding_value);
    }
}

/// The features of a batch that Decode made, with the downcasts done once.
#[derive(Debug, Clone)]
pub(crate) struct FeatureView {
    pub(crate) batch: RecordBatch,
    values: Float32Array,
    offsets: OffsetBuffer<i32>,
    lengths: arrow::array::UInt64Array,
    pub(crate) dim: usize,
}

impl FeatureView {
    pub(crate) fn new(batch: RecordBatch) -> Self {
        let rows = batch[FEATURES].as_list::<i32>();
        let frames = rows.values().as_fixed_size_list();
        Self {
            values: frames.values().as_primitive::<Float32Type>().clone(),
            offsets: rows.offsets().clone(),
            lengths: batch[LENGTH].as_primitive::<UInt64Type>().clone(),
            dim: frames.value_length() as usize,
            batch,
        }
    }

    pub(crate) fn values(&self) -> &[f32] {
        self.values.values()
    }

    pub(crate) fn lengths(&self) -> &[u64] {
        self.lengths.values()
    }

    /// Of its rows' values, without padding.
    pub(crate) fn used_bytes(&self) -> usize {
        self.lengths().iter().sum::<u64>() as usize * self.dim * size_of::<f32>()
    }

    /// The same as [`Self::row`], but it keeps the batch's buffer alive.
    pub(crate) fn shared_row(&self, row: usize) -> ScalarBuffer<f32> {
        self.values
            .values()
            .slice(self.offsets[row] as usize * self.dim, self.lengths()[row] as usize * self.dim)
    }

    /// A row's values, without padding.
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.values()[self.offsets[row] as usize * self.dim..]
            [..self.lengths()[row] as usize * self.dim]
    }
}
