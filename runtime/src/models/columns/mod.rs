//! What a model gave for some rows, as one Arrow column for each of its outputs.

mod join;
mod types;
mod unpack;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::Schema;
use arrow::error::Result;
use arrow::json::ReaderBuilder;
use pipeline_datasets::output::table::FRAME_COLUMNS;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::{ModelInfo, ValueKind, Values};

pub use self::types::data_type;
pub use self::unpack::Unpacker;
use super::output::RowOutput;

/// A model's outputs for some rows.
pub struct OutputColumns {
    /// Each has a value for each row, or where the model makes rows, for each part.
    pub columns: Vec<(String, ArrayRef)>,
    /// How many of those values each row has.
    pub counts: Vec<usize>,
}

impl OutputColumns {
    /// A row that has failed is null in every column, or has no parts.
    pub fn of(spec: &ModelSpec, info: &ModelInfo, rows: &[RowOutput]) -> Result<Self> {
        // A Python stage packs its own outputs, and the encoders add theirs after those.
        let added = if info.makes_frames { FRAME_COLUMNS.len() } else { 0 };
        let packed = if spec.is_python() { info.outputs.len() - added } else { 0 };
        let (packed, in_json) = info.outputs.split_at(packed);
        let mut unpacker = Unpacker::new(packed, info.makes_rows);
        let add =
            |row: &RowOutput| if row.error.is_none() { unpacker.add(&row.data) } else { Ok(0) };
        let counts = rows.iter().map(add).collect::<Result<Vec<_>>>()?;
        let mut columns = unpacker.finish()?;
        if info.makes_rows {
            return Ok(Self { columns, counts });
        }
        for (_, column) in &mut columns {
            *column = join::joined(Arc::clone(column), &counts)?;
        }
        columns.extend(from_json(in_json, rows)?);
        Ok(Self { columns, counts: vec![1; rows.len()] })
    }
}

fn from_json(
    outputs: &[(String, ValueKind)],
    rows: &[RowOutput],
) -> Result<Vec<(String, ArrayRef)>> {
    if outputs.is_empty() {
        return Ok(Vec::new());
    }
    let schema = Arc::new(Schema::new(types::fields(outputs)));
    let builder = ReaderBuilder::new(Arc::clone(&schema)).with_batch_size(rows.len().max(1));
    let mut decoder = builder.build_decoder()?;
    let nothing = Values::new();
    let values = rows.iter().map(|row| if row.error.is_none() { &row.values } else { &nothing });
    decoder.serialize(&Vec::from_iter(values))?;
    let batch = decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(schema));
    Ok(outputs.iter().map(|(name, _)| name.clone()).zip(batch.columns().to_vec()).collect())
}
