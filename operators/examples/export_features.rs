//! Writes the lhotse features of a manifest's first rows, as a training loop would receive them:
//! `export_features MANIFEST ROWS OUTPUT`.
//!
//! `OUTPUT` gets each row's frames × 80 little-endian floats, one row after another, and standard
//! output each row's frame count. The peer benchmark checks its peers against these.

use std::error::Error;
use std::fs::File;
use std::io::{BufWriter, Write};

use futures::TryStreamExt;
use pipeline_operators::{Features, Manifest, Pipeline};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [manifest, rows, output] = &arguments[..] else {
        return Err("usage: export_features MANIFEST ROWS OUTPUT".into());
    };
    let manifest = Manifest::open(manifest)?.head(rows.parse()?);
    let pipeline = Pipeline::builder(manifest).features(Features::lhotse()).build().await?;

    let mut output = BufWriter::new(File::create(output)?);
    let mut batches = pipeline.epochs(0..1).await?;
    while let Some(batch) = batches.try_next().await? {
        for (row, frames) in batch.rows().zip(batch.lengths()) {
            if let Some(error) = row.error() {
                return Err(error.into());
            }
            row.features().iter().try_for_each(|value| output.write_all(&value.to_le_bytes()))?;
            println!("{frames}");
        }
    }
    Ok(output.flush()?)
}
