//! Prompts in a Parquet file. They are read as JSON lines, so a row's number is its line.

use arrow::datatypes::DataType;
use arrow::json::writer::{LineDelimited, WriterBuilder};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::storage::Reader;

const MARK: &[u8] = b"PAR1";
/// It is held in memory, both as it is and as text.
const MAX_BYTES: u64 = 256 << 20;

/// Any other file is returned as it is.
pub(super) fn as_text(file: Reader) -> Result<Reader, String> {
    let convert = || -> Result<Reader, Box<dyn std::error::Error>> {
        if file.read_range(0..MARK.len() as u64)? != MARK {
            return Ok(file);
        }
        if file.size() > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            return Err(
                format!("prompts in Parquet may take {limit} MiB; save them as JSONL").into()
            );
        }
        let bytes = Bytes::from(file.read_range(0..file.size())?);
        let table = ParquetRecordBatchReaderBuilder::try_new(bytes)?;
        if let Some(field) = table.schema().fields().iter().find(|it| holds_bytes(it.data_type())) {
            let name = field.name();
            return Err(format!(
                "the column {name:?} holds bytes; voices must be named by their paths"
            )
            .into());
        }
        let mut lines =
            WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
        for rows in table.build()? {
            lines.write(&rows?)?;
        }
        lines.finish()?;
        Ok(Reader::of_bytes(lines.into_inner().into()))
    };
    convert().map_err(|cause| cause.to_string())
}

fn holds_bytes(kind: &DataType) -> bool {
    match kind {
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView => true,
        DataType::List(item) | DataType::LargeList(item) => holds_bytes(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| holds_bytes(field.data_type())),
        _ => false,
    }
}
