//! Prompts in a Parquet or Arrow file. They are read as JSON lines, so a row's number is its line.

use std::sync::Arc;

use arrow::json::writer::{LineDelimited, WriterBuilder};

use super::table::{Result, TableFile, guarded, holds_bytes};
use crate::storage::Reader;

/// It is held in memory as text.
const MAX_BYTES: u64 = 256 << 20;
const MAX_TEXT_BYTES: usize = 2 << 30;

/// The file's kind, and its rows.
pub(in crate::input) fn as_text(
    file: Arc<Reader>,
    location: &str,
) -> Result<(&'static str, Reader)> {
    guarded(|| {
        let limit = MAX_BYTES >> 20;
        if file.size() > MAX_BYTES {
            return Err(format!(
                "prompts in Parquet or Arrow may take {limit} MiB; save them as JSONL"
            )
            .into());
        }
        let table = TableFile::open(file, location)?;
        if let Some(field) = table.schema().fields().iter().find(|it| holds_bytes(it.data_type())) {
            let name = field.name();
            return Err(format!(
                "the column {name:?} holds bytes; voices must be named by their paths"
            )
            .into());
        }
        let mut lines =
            WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
        for rows in table.all_columns()? {
            lines.write(&rows?)?;
            if lines.get_ref().len() > MAX_TEXT_BYTES {
                let limit = MAX_TEXT_BYTES >> 30;
                return Err(
                    format!("decompressed, the prompts are over the limit of {limit} GiB").into()
                );
            }
        }
        lines.finish()?;
        Ok((table.kind(), Reader::of_bytes(lines.into_inner().into())))
    })
}
