//! Writes the files of clips that were too long to hold, a block at a time.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek};
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, UInt32Type, UInt64Type};
use bytes::Bytes;
use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use pipeline_audio::AudioFormat;
use pipeline_datasets::output::WriteLease;
use pipeline_datasets::output::table::{ID, OUTPUT_KEY, OUTPUT_PATH, SAMPLE_RATE};

use super::payload::Rows;
use crate::error::engine;
use crate::layout::ENCODED_FILE;
use crate::row_columns::POSITION;
use crate::steps::infer::SPOOLED;
use pipeline_runtime::buffers::Pooled;
use pipeline_runtime::models::spool::{EncodedFile, LongClip, Spool};

const BUFFER_BYTES: usize = 256 << 10;

enum Clip {
    /// As a model made it.
    Samples(LongClip),
    Encoded(EncodedFile),
}

/// What became of a long clip.
pub(super) struct Apart {
    /// How many of its samples were beyond full scale.
    pub(super) clipped: usize,
    /// Its file, if that goes into a tar or the table. A loose file has been written.
    pub(super) file: Option<Bytes>,
}

/// Those of one batch.
#[derive(Default)]
pub(super) struct LongClips {
    by_position: HashMap<u32, Clip>,
    bytes_written: AtomicU64,
}

impl LongClips {
    /// It takes those that a filter has dropped too, so that their space is freed.
    pub(super) fn take(decoded: &RecordBatch, spool: &Spool) -> Result<Self> {
        let mut clips = Self::default();
        clips.add(decoded, SPOOLED, |number| spool.take(number).map(Clip::Samples))?;
        clips.add(decoded, ENCODED_FILE, |number| spool.take_file(number).map(Clip::Encoded))?;
        Ok(clips)
    }

    fn add(
        &mut self,
        decoded: &RecordBatch,
        column: &str,
        take: impl Fn(u64) -> Option<Clip>,
    ) -> Result<()> {
        let Some(numbers) = decoded.column_by_name(column) else { return Ok(()) };
        let positions = decoded[POSITION].as_primitive::<UInt32Type>().values();
        for (number, &position) in numbers.as_primitive::<UInt64Type>().iter().zip(positions) {
            let Some(number) = number else { continue };
            let clip = take(number).ok_or_else(|| internal_datafusion_err!("a clip was lost"))?;
            self.by_position.insert(position, clip);
        }
        Ok(())
    }

    /// If the row's clip is one of these, writes its loose file or reads its file for the shard.
    pub(super) fn write(
        &self,
        rows: &Rows,
        row: usize,
        format: AudioFormat,
        lease: &WriteLease,
    ) -> Result<Option<Apart>> {
        let Some(clip) = self.by_position.get(&rows.positions[row]) else { return Ok(None) };
        let fault = |error: io::Error| {
            let id = rows.texts(ID).value(row);
            io::Error::other(format!("{}: the file of {id}: {error}", lease.token().root))
        };
        let made;
        let EncodedFile { file, clipped } = match clip {
            Clip::Encoded(encoded) => encoded,
            Clip::Samples(samples) => {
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
