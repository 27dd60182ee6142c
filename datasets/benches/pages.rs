//! Our Parquet pages beside the library's, encoding 7-second clips of 80 bands into nothing.

use std::io::sink;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{
    Array, ArrayRef, FixedSizeListArray, Float32Array, Int64Array, ListArray, RecordBatch,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use pipeline_datasets::output::table::{Encoder, FEATURES};

const DIM: usize = 80;
const FRAMES: usize = 700;
const ROWS: usize = 32;
const BATCHES: usize = 40;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let floats = Float32Array::from_iter_values((0..ROWS * FRAMES * DIM).map(|n| n as f32));
    let bytes = Bytes::copy_from_slice(&floats.values().inner()[..FRAMES * DIM * 4]);
    let item = |kind: DataType| Arc::new(Field::new_list_field(kind, false));
    let frames =
        FixedSizeListArray::new(item(DataType::Float32), DIM as i32, Arc::new(floats), None);
    let (frame, offsets) =
        (item(frames.data_type().clone()), OffsetBuffer::from_lengths([FRAMES; ROWS]));
    let features: ArrayRef = Arc::new(ListArray::new(frame, offsets, Arc::new(frames), None));
    let numbers: ArrayRef = Arc::new(Int64Array::from_value(1, ROWS));
    let columns = [(FEATURES, features, true), ("number", numbers, false)];
    let batch = RecordBatch::try_from_iter_with_nullable(columns)?;
    let report = |name: &str, start: Instant| {
        println!(
            "{name}: {:.0} µs a clip",
            start.elapsed().as_secs_f64() * 1e6 / (ROWS * BATCHES) as f64
        );
    };

    let start = Instant::now();
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_max_row_group_row_count(Some(2 * ROWS));
    let mut writer = ArrowWriter::try_new(sink(), batch.schema(), Some(properties.build()))?;
    (0..BATCHES).try_for_each(|_| writer.write(&batch))?;
    writer.close()?;
    report("the library", start);

    let (start, others) = (Instant::now(), batch.project(&[1])?);
    let mut encoder = Encoder::new(sink(), batch.schema_ref())?;
    (0..BATCHES).try_for_each(|_| encoder.write(&others, vec![Some(bytes.clone()); ROWS]))?;
    encoder.finish([])?;
    report("ours", start);
    Ok(())
}
