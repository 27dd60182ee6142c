//! Writes the files of clips that were too long to hold, a block at a time.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek};
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{Int64Type, UInt64Type};
use bytes::Bytes;
use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use pipeline_audio::AudioFormat;
use pipeline_datasets::output::WriteLease;
use pipeline_datasets::output::table::{ERROR, ID, OUTPUT_KEY, OUTPUT_PATH, SAMPLE_RATE};

use super::payload::{Apart, Rows};
use crate::error::engine;
use crate::layout::ENCODED_FILE;
use crate::steps::infer::SPOOLED;
use pipeline_runtime::buffers::Pooled;
use pipeline_runtime::models::spool::{EncodedFile, LongClip, Spool, Spooled};

const BUFFER_BYTES: usize = 256 << 10;

/// Those of one batch.
pub(super) struct LongClips {
    /// One for each row that is written.
    clips: Vec<Option<Spooled>>,
    bytes_written: AtomicU64,
}

impl LongClips {
    /// It also takes those of failed rows and of rows that `keeps` leaves out, so that their space is freed.
    pub(super) fn take(
        decoded: &RecordBatch,
        keeps: Option<&BooleanArray>,
        spool: &Spool,
    ) -> Result<Self> {
        let mut clips = Vec::new();
        for row in 0..decoded.num_rows() {
            let number = |column: &str| {
                let numbers = decoded.column_by_name(column)?.as_primitive::<UInt64Type>();
                numbers.is_valid(row).then(|| numbers.value(row))
            };
            let take = |number| {
                spool.take(number).ok_or_else(|| internal_datafusion_err!("a clip was lost"))
            };
            let clip = number(ENCODED_FILE).or(number(SPOOLED)).map(take).transpose()?;
            if keeps.is_none_or(|keeps| keeps.value(row)) {
                clips.push(clip.filter(|_| decoded[ERROR].is_null(row)));
            }
        }
        Ok(Self { clips, bytes_written: AtomicU64::new(0) })
    }

    /// If the row's clip is one of these, writes its loose file or reads its file for the shard.
    pub(super) fn write(
        &self,
        rows: &Rows,
        row: usize,
        format: AudioFormat,
        lease: &WriteLease,
    ) -> Result<Option<Apart>> {
        let Some(clip) = &self.clips[row] else { return Ok(None) };
        let fault = |error: io::Error| {
            let id = rows.texts(ID).value(row);
            io::Error::other(format!("{}: the file of {id}: {error}", lease.token().root))
        };
        let made;
        let EncodedFile { file, clipped } = match clip {
            Spooled::Encoded(encoded) => encoded,
            Spooled::Samples(samples) => {
                let rate = rows.table[SAMPLE_RATE].as_primitive::<Int64Type>().value(row) as u32;
                made = encode(samples, samples.file_beside()?, format, rate).map_err(fault)?;
                &made
            }
        };
        let mut file = file;
        let len = file.rewind().and_then(|()| file.metadata()).map_err(fault)?.len();
        let is_loose = rows.table.column_by_name(OUTPUT_PATH).is_some()
            && rows.table.column_by_name(OUTPUT_KEY).is_none();
        if !is_loose {
            let mut bytes = Pooled::<u8>::mapped(len as usize).map_err(fault)?;
            file.read_exact(&mut bytes).map_err(fault)?;
            return Ok(Some(Apart { clipped: *clipped, file: Some(Bytes::from_owner(bytes)) }));
        }
        let name = rows.texts(OUTPUT_PATH).value(row);
        lease.write_media(name, BufReader::with_capacity(BUFFER_BYTES, file)).map_err(engine)?;
        self.bytes_written.fetch_add(len, Ordering::Relaxed);
        Ok(Some(Apart { clipped: *clipped, file: None }))
    }

    pub(super) fn bytes_written(&self) -> u64 {
        self.bytes_written.load(Ordering::Relaxed)
    }
}

/// It goes to a local `file` first, since encoders go back to their headers and an upload can't.
fn encode(clip: &LongClip, file: File, format: AudioFormat, rate: u32) -> io::Result<EncodedFile> {
    let mut buffered = BufWriter::with_capacity(BUFFER_BYTES, file);
    let clipped = format.encode_blocks(&mut buffered, clip.blocks(), clip.samples(), rate)?;
    Ok(EncodedFile { file: buffered.into_inner()?, clipped })
}
