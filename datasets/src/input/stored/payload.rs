//! What a job wrote for each row beside its columns, and where in its folder that is.

use std::collections::HashMap;
use std::ops::Range;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use pipeline_audio::{FeatureKind, Features};
use serde::Deserialize;

use crate::Columns;
use crate::error::{Error, Result};
use crate::input::{packed, tars};
use crate::output::{FinishedJob, Media, Origin, Shard, npy_header, table, tar_name};
use crate::storage::Storage;

const NPY: &str = "npy";
const PNG: &str = "png";

#[derive(Debug)]
pub(super) enum Payload {
    Nothing,
    /// Features, or a waveform, in Parquet or in tars.
    Floats(Features),
    /// Audio files: loose, in tars or embedded.
    Audio,
    /// Pictures or videos.
    Frames,
}

impl Payload {
    pub(super) fn of(job: &FinishedJob) -> Result<Self> {
        let settings = &job.job.settings;
        if settings["writes_frames"] == true {
            Ok(Self::Frames)
        } else if settings["is_table_only"] == true {
            Ok(Self::Nothing)
        } else if !settings["audio_format"].is_null() {
            Ok(Self::Audio)
        } else {
            Features::deserialize(&settings["features"]).map(Self::Floats).map_err(|error| {
                Error::new(job.folder.root(), format!("its features are unknown: {error}"))
            })
        }
    }

    pub(super) fn is_waveform(&self) -> bool {
        matches!(self, Self::Floats(features) if features.kind == FeatureKind::Waveform)
    }
}

/// The floats of one shard's rows.
pub(super) struct Floats {
    /// The Parquet file or the tar that holds them.
    pub(super) file: String,
    pub(super) file_bytes: u64,
    pub(super) ranges: Vec<Range<u64>>,
}

/// One shard, with its table read.
pub(super) struct OpenShard<'a> {
    pub(super) storage: &'a Storage,
    pub(super) job: &'a FinishedJob,
    pub(super) shard: &'a Shard,
    pub(super) table: RecordBatch,
}

impl OpenShard<'_> {
    pub(super) fn len(&self) -> usize {
        self.table.num_rows()
    }

    pub(super) fn has_failed(&self, row: usize) -> bool {
        self.table[table::ERROR].is_valid(row)
    }

    /// The hash of a row's floats or file. Earlier releases kept none.
    pub(super) fn checksum(&self, row: usize) -> Option<u32> {
        Some(self.shard.inventory()?.payload(row)?.hash)
    }

    /// The location of each row's audio, picture or video. A failed row has none.
    pub(super) fn files(&self) -> Result<Vec<Option<String>>> {
        if self.job.job.has_tars {
            return self.members(PNG);
        }
        if let Some(paths) = self.table.column_by_name(table::OUTPUT_PATH) {
            let paths = paths.as_string::<i32>().iter();
            return Ok(paths.map(|path| Some(self.job.folder.location(path?))).collect());
        }
        let media = Media::find(self.shard.schema());
        let embedded = |row: usize| {
            let mut columns = media.iter().map(|(media, _)| media.column());
            let column = columns.find(|name| self.table[*name].is_valid(row))?;
            Some(packed::of_row(self.shard.location(), row as u64, column))
        };
        Ok((0..self.len()).map(embedded).collect())
    }

    pub(super) fn floats(&self) -> Result<Floats> {
        if !self.job.job.has_tars {
            return Ok(Floats {
                file: self.shard.location().into(),
                file_bytes: self.shard.size(),
                ranges: self.shard.feature_ranges(&self.table)?,
            });
        }
        let header_bytes = npy_header(0, 0).len() as u64;
        let after_header = |member: Option<String>| {
            let range = member.as_deref().and_then(packed::byte_range).unwrap_or_default();
            (range.start + header_bytes).min(range.end)..range.end
        };
        let ranges = self.members(NPY)?.into_iter().map(after_header).collect();
        Ok(Floats { file: self.tar(), file_bytes: self.shard.receipt.tally.bytes, ranges })
    }

    /// Each row's stored waveform, as a location that reads as an audio file.
    pub(super) fn waveforms(&self, floats: &Floats) -> Vec<Option<Origin>> {
        let rates = self.table[table::SAMPLE_RATE].as_primitive::<Int64Type>().iter();
        let origin = |(row, (range, rate)): (usize, (&Range<u64>, Option<i64>))| {
            let location = packed::of_floats(&floats.file, range, rate? as u64, self.checksum(row));
            Some(Origin::of_file(location))
        };
        floats.ranges.iter().zip(rates).enumerate().map(origin).collect()
    }

    fn tar(&self) -> String {
        self.job.folder.location(&tar_name(self.shard.receipt.shard))
    }

    /// The location in the shard's tar of each row's audio or video, or of its file with that extension.
    fn members(&self, extension: &str) -> Result<Vec<Option<String>>> {
        let keys = self.table[table::OUTPUT_KEY].as_string::<i32>();
        if keys.null_count() == keys.len() {
            return Ok(vec![None; keys.len()]);
        }
        let tar = self.tar();
        let columns = Columns { audio: Some(extension.into()), ..Columns::default() };
        let file = self.storage.open(&tar).map_err(Error::at(&tar))?;
        let samples = tars::samples(&file.into(), &tar, &columns).map_err(Error::at(&tar))?;
        let with_key = |mut sample: tars::Sample| Some((sample.key, sample.audio.pop()?.1));
        let members: HashMap<String, String> = samples.into_iter().filter_map(with_key).collect();
        let member = |key: &str| {
            let lost =
                || Error::new(&tar, format!("it lacks {key}; run its job again with --verify"));
            members.get(key).cloned().ok_or_else(lost)
        };
        keys.iter().map(|key| key.map(member).transpose()).collect()
    }
}
