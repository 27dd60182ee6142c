//! Writes the files of clips that were too long to hold, a block at a time.

use std::collections::HashMap;
use std::io::{self, BufReader, BufWriter, Seek};
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, UInt32Type, UInt64Type};
use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use pipeline_audio::AudioFormat;
use pipeline_datasets::output::Claim;
use pipeline_datasets::output::table::{OUTPUT_PATH, SAMPLE_RATE};

use super::payload::Rows;
use super::table::POSITION;
use crate::error::engine;
use crate::models::spool::{LongClip, Spool};
use crate::nodes::infer::SPOOLED;

const BUFFER_BYTES: usize = 256 << 10;

/// Those of one batch.
#[derive(Default)]
pub(super) struct LongClips {
    by_position: HashMap<u32, LongClip>,
    bytes_written: AtomicU64,
}

impl LongClips {
    /// It takes those that a filter has dropped too, so that their space is freed.
    pub(super) fn take(decoded: &RecordBatch, spool: &Spool) -> Result<Self> {
        let mut clips = Self::default();
        let numbers = decoded.column_by_name(SPOOLED).into_iter();
        let numbers = numbers.flat_map(|it| it.as_primitive::<UInt64Type>());
        for (number, &position) in
            numbers.zip(decoded[POSITION].as_primitive::<UInt32Type>().values())
        {
            let Some(number) = number else { continue };
            let clip =
                spool.take(number).ok_or_else(|| internal_datafusion_err!("a clip was lost"))?;
            clips.by_position.insert(position, clip);
        }
        Ok(clips)
    }

    /// If the row's clip is one of these, writes its file and says how many samples were clipped.
    pub(super) fn write(
        &self,
        rows: &Rows,
        row: usize,
        format: AudioFormat,
        claim: &Claim,
    ) -> Result<Option<usize>> {
        let Some(clip) = self.by_position.get(&rows.positions[row]) else { return Ok(None) };
        let name = rows.texts(OUTPUT_PATH).value(row);
        let rate = rows.table[SAMPLE_RATE].as_primitive::<Int64Type>().value(row) as u32;
        // Encoders go back to their headers, which an upload can't.
        let mut file = BufWriter::with_capacity(BUFFER_BYTES, clip.file_beside()?);
        let mut encode = || {
            let clipped = format.encode_blocks(&mut file, clip.blocks(), clip.samples(), rate)?;
            file.rewind()?;
            self.bytes_written.fetch_add(file.get_ref().metadata()?.len(), Ordering::Relaxed);
            io::Result::Ok(clipped)
        };
        let clipped = encode().map_err(|error| {
            io::Error::other(format!("{}: {error}", claim.folder.location(name)))
        })?;
        let bytes = BufReader::with_capacity(BUFFER_BYTES, file.get_ref());
        claim.write_media(name, bytes).map_err(engine)?;
        Ok(Some(clipped))
    }

    pub(super) fn bytes_written(&self) -> u64 {
        self.bytes_written.load(Ordering::Relaxed)
    }
}
