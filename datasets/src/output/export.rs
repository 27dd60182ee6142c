//! Manifests for other tools, made from a job's shards once all are written. They list the rows
//! that have audio, or the files of subtitles.

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use flate2::Compression;
use flate2::write::GzEncoder;
use pipeline_transcript::subtitles::SubtitleFormat;
use serde_json::{Map, Value, json};
use twox_hash::XxHash3_128;

use super::folder::{Folder, SUBTITLE_LIST};
use super::lease::WriteLease;
use super::subtitles;
use super::table::{self, ID, NUM_FRAMES, OUTPUT_PATH, SAMPLE_RATE, TEXT, WARNING};
use super::tars::json_rows;
use crate::error::{Error, Result};
use crate::input::names_beside_new_audio;
use crate::storage::is_s3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Export {
    Nemo,
    Lhotse,
    Subtitles(SubtitleFormat),
}

impl Export {
    /// One for each file name.
    pub(super) const ALL: [Self; 3] =
        [Self::Nemo, Self::Lhotse, Self::Subtitles(SubtitleFormat::Srt)];

    /// Whether it lists audio files, which its job must then write.
    pub fn lists_audio(self) -> bool {
        matches!(self, Self::Nemo | Self::Lhotse)
    }

    pub fn file_name(self) -> &'static str {
        match self {
            Self::Nemo => "_manifest.jsonl",
            Self::Lhotse => "_cuts.jsonl.gz",
            Self::Subtitles(_) => SUBTITLE_LIST,
        }
    }

    pub fn write(self, lease: &WriteLease, shards: u64) -> Result<()> {
        let location = lease.folder.location(self.file_name());
        let mut draft = lease.create(&location)?;
        let fault = Error::at(&location);
        match self {
            Self::Nemo | Self::Subtitles(_) => {
                self.write_lines(&lease.folder, shards, &mut draft)?
            }
            Self::Lhotse => {
                let mut compressor = GzEncoder::new(&mut draft, Compression::fast());
                self.write_lines(&lease.folder, shards, &mut compressor)?;
                compressor.finish().map_err(fault)?;
            }
        }
        lease.publish(draft, &location)?;
        match self {
            Self::Subtitles(format) => subtitles::write_files(lease, format, shards),
            Self::Nemo | Self::Lhotse => Ok(()),
        }
    }

    pub(super) fn write_lines(
        self,
        folder: &Folder,
        shards: u64,
        out: &mut dyn Write,
    ) -> Result<()> {
        let location = folder.location(self.file_name());
        let mut out = BufWriter::new(out);
        let fault = Error::at(&location);
        if let Self::Subtitles(format) = self {
            subtitles::write_list(folder, format, shards, &mut out)?;
            return out.flush().map_err(fault);
        }
        let mut ids = HashSet::new();
        for index in 0..shards {
            let rows = folder.required_shard(index)?.rows()?;
            let rows = with_exported_names(&rows).and_then(|rows| json_rows(&rows));
            for row in rows.map_err(io::Error::other).map_err(fault)? {
                let row = serde_json::from_str(&row).map_err(io::Error::from).map_err(fault)?;
                let Some(clip) = Clip::of(row) else { continue };
                let line = match self {
                    Self::Lhotse => clip.lhotse(&folder.root, &mut ids),
                    _ => clip.nemo(),
                };
                writeln!(out, "{line}").map_err(fault)?;
            }
        }
        out.flush().map_err(fault)
    }
}

/// A job's table, with `input_` before each column that describes the input's audio.
fn with_exported_names(rows: &RecordBatch) -> std::result::Result<RecordBatch, ArrowError> {
    let own_names = table::own_names(rows.schema_ref());
    let mut names: Vec<String> =
        rows.schema_ref().fields().iter().map(|field| field.name().clone()).collect();
    names.splice(1..=own_names.len(), names_beside_new_audio(&own_names));
    RecordBatch::try_from_iter(names.into_iter().zip(rows.columns().iter().cloned()))
}

struct Clip {
    id: String,
    text: Value,
    path: String,
    sample_rate: u64,
    samples: u64,
    /// The input's columns, the models' outputs and the warning, where they have a value.
    others: Map<String, Value>,
}

impl Clip {
    fn of(mut row: Map<String, Value>) -> Option<Self> {
        let id = row[ID].as_str()?.into();
        let path = row[OUTPUT_PATH].as_str()?.into();
        let sample_rate = row[SAMPLE_RATE].as_u64()?;
        let samples = row[NUM_FRAMES].as_u64()?;
        let text = row[TEXT].take();
        let is_carried = |name: &str| name == WARNING || !table::NAMES.contains(&name);
        row.retain(|name, value| is_carried(name) && !value.is_null());
        // NeMo would act on a model's output that had one of these names.
        for name in ["audio_filepath", "offset", "duration"] {
            if let Some(value) = row.remove(name) {
                row.entry(format!("output_{name}")).or_insert(value);
            }
        }
        Some(Self { id, text, path, sample_rate, samples, others: row })
    }

    fn duration(&self) -> f64 {
        self.samples as f64 / self.sample_rate as f64
    }

    /// NeMo looks for a relative path beside the manifest.
    fn nemo(self) -> Value {
        let text = self.text.as_str().unwrap_or_default();
        let mut line = json!({"audio_filepath": self.path, "duration": self.duration(), "text": text, "id": self.id});
        self.others.into_iter().for_each(|(name, value)| line[name] = value);
        line
    }

    /// lhotse needs whole paths, and ids that differ: a repeated one gives way to the file's name.
    fn lhotse(mut self, root: &str, ids: &mut HashSet<u64>) -> Value {
        let mut is_new = |id: &str| ids.insert(XxHash3_128::oneshot(id.as_bytes()) as u64);
        let mut id = self.id.clone();
        let duration = self.duration();
        if id.is_empty() || !is_new(&id) {
            id = self.path.rsplit(['/', '.']).nth(1).unwrap_or_default().into();
            while !is_new(&id) {
                id.push('_');
            }
            self.others.insert("input_id".into(), self.id.into());
        }
        let mut supervision = json!({
            "id": id, "recording_id": id, "start": 0.0, "duration": duration, "channel": 0, "text": self.text,
        });
        for name in ["speaker", "language", "gender"] {
            if let Some(value) = self.others.remove(name) {
                supervision[name] = value.as_str().map_or(value.to_string(), String::from).into();
            }
        }
        supervision["custom"] = self.others.into();
        let kind = if is_s3(root) { "url" } else { "file" };
        let source =
            json!({"type": kind, "channels": [0], "source": format!("{root}/{}", self.path)});
        json!({
            "id": id, "type": "MonoCut", "start": 0.0, "duration": duration, "channel": 0,
            "supervisions": [supervision],
            "recording": {
                "id": id, "sources": [source], "sampling_rate": self.sample_rate,
                "num_samples": self.samples, "duration": duration, "channel_ids": [0],
            },
        })
    }
}
