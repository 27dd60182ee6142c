//! Writes rows as the samples of a WebDataset tar.

use datafusion::error::Result;
use pipeline_datasets::output::table::{ERROR, OUTPUT_KEY, OUTPUT_PATH, TEXT};
use pipeline_datasets::output::{TarWriter, npy_header, sample_json};

use super::order::ShardOrder;
use super::payload::Rows;
use super::table::beside_written_audio;
use crate::columns::{batch, named};
use crate::error::engine;

/// Readers expect every sample to have the same files, so a failed row is in the index alone.
pub(super) fn append_samples(tar: &mut TarWriter, rows: &Rows, order: &ShardOrder) -> Result<()> {
    let mut columns = match order.settings.audio_format {
        Some(_) => named(&beside_written_audio(&rows.table)?),
        None => named(&rows.table),
    };
    columns.retain(|(name, _)| ![OUTPUT_PATH, OUTPUT_KEY, ERROR].contains(&name.as_str()));
    let descriptions = sample_json(&batch(columns)?)?;
    let dim = order.settings.features.dim();
    let samples = rows.texts(OUTPUT_KEY).iter().zip(&rows.payloads).zip(rows.texts(TEXT));
    for (row, (((key, payload), text), description)) in samples.zip(descriptions).enumerate() {
        let Some((key, payload)) = key.zip(payload.as_ref()) else { continue };
        let (extension, header) = match order.settings.extension(&rows.table, row) {
            Some(extension) => (extension, Vec::new()),
            None => ("npy", npy_header(payload.len() / (dim * size_of::<f32>()), dim)),
        };
        let files = [
            ("json", &[][..], description.as_bytes()),
            ("txt", &[], text.unwrap_or_default().as_bytes()),
            (extension, &header, payload),
        ];
        for (extension, head, body) in files {
            tar.append(&format!("{key}.{extension}"), head, body).map_err(engine)?;
        }
    }
    Ok(())
}
