//! Prompts in Parquet or Arrow as JSON lines. Release 0.1.0 read them so, and its jobs know their
//! input only by that text.

use std::sync::Arc;

use arrow::json::writer::{LineDelimited, WriterBuilder};

use super::table::{Projection, Result, TableFile, guarded};
use crate::input::types::holds_bytes;
use crate::storage::Reader;

/// That release took no larger file, and no longer text.
const MAX_BYTES: u64 = 256 << 20;
const MAX_TEXT_BYTES: usize = 2 << 30;

/// `None` if that release would have refused the file.
pub(in crate::input) fn as_json_lines(file: Arc<Reader>, location: &str) -> Result<Option<Reader>> {
    if file.size() > MAX_BYTES {
        return Ok(None);
    }
    guarded(|| {
        let table = TableFile::open(file, location)?;
        let fields = table.schema().fields();
        if fields.iter().any(|field| holds_bytes(field.data_type())) {
            return Ok(None);
        }
        let bulky = fields.iter().map(|field| field.name().clone()).collect();
        let mut lines =
            WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
        for batch in table.batches(Projection { embedded: None, bulky }) {
            lines.write(&batch?.0)?;
            if lines.get_ref().len() > MAX_TEXT_BYTES {
                return Ok(None);
            }
        }
        lines.finish()?;
        Ok(Some(Reader::of_bytes(lines.into_inner().into())))
    })
}
