//! What a model has made of one row.

use pipeline_stage::protocol::Values;
use serde_json::Value;

/// A row's chunks, added up.
#[derive(Default)]
pub struct RowOutput {
    /// A built-in model's outputs, by name.
    pub values: Values,
    /// A Python stage's packed results, one after another.
    pub data: Vec<u8>,
    /// How many samples were made, wherever they went.
    pub samples: usize,
    /// Those samples, if they were kept in memory.
    pub audio: Vec<f32>,
    /// The clip's number, if it is in the spool instead.
    pub spooled: Option<u64>,
    /// Its frames, as a PNG or an MP4.
    pub file: Option<Vec<u8>>,
    /// The seconds that it took to make that file.
    pub encode_s: f64,
    /// The model's warnings, each once.
    pub warnings: Vec<String>,
    /// Why the row failed, if it did.
    pub error: Option<String>,
    /// When its first chunk came, as [`now`](crate::process::now) has it.
    pub first_chunk_at: Option<u64>,
    /// How long the model worked on it, which leaves out its wait for a free stream.
    pub service_s: Option<f64>,
}

impl RowOutput {
    /// Text and lists are concatenated. Of any other type, the last value is kept.
    pub(super) fn add_values(&mut self, values: Values) {
        for (name, value) in values {
            match (self.values.entry(name).or_insert(Value::Null), value) {
                (Value::String(text), Value::String(more)) => *text += &more,
                (Value::Array(items), Value::Array(more)) => items.extend(more),
                (_, Value::Null) => {}
                (earlier, value) => *earlier = value,
            }
        }
    }
}
