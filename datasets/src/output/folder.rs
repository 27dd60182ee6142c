//! What lies where in a job's folder. `docs/jobs.md` describes it.

use std::collections::BTreeMap;
use std::fs;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::accepted::AcceptedChange;
use super::export::Export;
use super::shard::{Found, Shard};
use crate::error::{Error, Result};
use crate::input::Identity;
use crate::storage::{Storage, if_present, is_s3};

/// PyArrow passes over names that start with one underscore, and Hugging Face folders with two.
pub(super) const STATE: &str = "__job";
pub(crate) const JOB_FILE: &str = "__job/job.json";
pub(super) const SUMMARY: &str = "_summary.json";
pub(super) const MEDIA: &str = "_media";
pub(super) const SUBTITLES: &str = "_subtitles";
pub(super) const SUBTITLE_LIST: &str = "_subtitles.jsonl";
/// Beside tars, the Parquet files go in here.
pub(super) const INDEX: &str = "_index";
const PART: &str = "part-";
const MEDIA_EXTENSIONS: [&str; 4] = ["wav", "flac", "png", "mp4"];
const MAX_NAME_FROM_ID: usize = 60;

/// What a job is. It is fixed when the job first runs, but for updates and accepted changes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobFile {
    /// Of the whole folder: its layout, its receipts, and how an input is cut into shards.
    pub version: u32,
    /// Each update gives the job a new one, so that no reader mixes rows from before and after it.
    pub id: String,
    /// The ids that it had before. A shard that updates have left alone has one of these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_ids: Vec<String>,
    pub input: Identity,
    pub settings: serde_json::Value,
    pub shard_rows: usize,
    pub has_tars: bool,
    /// Of the rules that made its rows. It rises when a release makes other rows from the same
    /// input and settings.
    #[serde(default)]
    pub revision: u32,
    /// For each model, the digests of its source files by name. Earlier releases kept none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub code: Vec<BTreeMap<String, String>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accepted_changes: Vec<AcceptedChange>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update: Option<UpdateStart>,
}

/// What a job's latest update found when it began, in rows of the job's table.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct UpdateStart {
    pub kept: u64,
    pub removed: u64,
}

impl JobFile {
    pub const VERSION: u32 = 1;

    pub fn has_had_id(&self, id: &String) -> bool {
        self.id == *id || self.earlier_ids.contains(id)
    }
}

#[derive(Debug, Clone)]
pub struct Folder {
    pub(super) storage: Storage,
    pub(super) root: String,
    pub(super) has_tars: bool,
}

impl Folder {
    pub fn new(storage: &Storage, root: &str, has_tars: bool) -> Self {
        Self { storage: storage.clone(), root: root.into(), has_tars }
    }

    /// The folder at `root` and its job, if it has one.
    pub fn existing(storage: &Storage, root: &str) -> Result<Option<(Self, JobFile)>> {
        let job = Self::new(storage, root, false).job()?;
        Ok(job.map(|job| (Self::new(storage, root, job.has_tars), job)))
    }

    /// The folder of the job that `folder` would be the index or the media of. Any other is itself.
    pub(crate) fn root_around(folder: &str) -> &str {
        let inner = folder.rsplit_once('/').filter(|(_, name)| [INDEX, MEDIA].contains(name));
        inner.map_or(folder, |(root, _)| root)
    }

    /// A folder of the same layout, such as one of shards that were set aside.
    pub fn at(&self, root: &str) -> Self {
        Self { root: root.into(), ..self.clone() }
    }

    pub fn root(&self) -> &str {
        &self.root
    }

    pub fn location(&self, name: &str) -> String {
        format!("{}/{name}", self.root)
    }

    pub fn job(&self) -> Result<Option<JobFile>> {
        let Some(job) = self.read::<serde_json::Value>(JOB_FILE)? else { return Ok(None) };
        let fault = |cause: String| Error::new(self.location(JOB_FILE), cause);
        if job["version"] != JobFile::VERSION {
            let version = &job["version"];
            return Err(fault(format!("its format is version {version}, from a later release")));
        }
        serde_json::from_value(job).map_err(|error| fault(error.to_string()))
    }

    pub fn has_job(&self) -> Result<bool> {
        self.has(JOB_FILE)
    }

    pub fn has_summary(&self) -> Result<bool> {
        self.has(SUMMARY)
    }

    pub(super) fn has(&self, name: &str) -> Result<bool> {
        let location = self.location(name);
        Ok(if_present(self.storage.open(&location)).map_err(Error::at(&location))?.is_some())
    }

    /// Only a finished job has one.
    pub fn summary<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.read(SUMMARY)
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let location = self.location(name);
        let bytes = self.storage.read(&location).map_err(Error::at(&location))?;
        let value = bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose();
        value.map_err(|error| Error::new(&location, format!("it is damaged: {error}")))
    }

    /// The folder of the Parquet files.
    pub fn tables(&self) -> String {
        if self.has_tars { self.location(INDEX) } else { self.root.clone() }
    }

    pub fn shard_location(&self, index: u64) -> String {
        self.location(&self.shard_name(index))
    }

    pub(super) fn shard_name(&self, index: u64) -> String {
        let name = format!("{PART}{index:06}.parquet");
        if self.has_tars { format!("{INDEX}/{name}") } else { name }
    }

    pub fn shard_indices(&self) -> Result<Vec<u64>> {
        let names = self.names_in(&self.tables())?;
        Ok(names.iter().filter_map(|name| part_index(name, PART, ".parquet")).collect())
    }

    pub fn tar_indices(&self) -> Result<Vec<u64>> {
        let names = if self.has_tars { self.names_in(&self.root)? } else { Vec::new() };
        Ok(names.iter().filter_map(|name| part_index(name, PART, ".tar")).collect())
    }

    /// What lies under the name of that job's shard.
    pub fn find_shard(&self, job: &JobFile, index: u64) -> Result<Found> {
        Ok(match Shard::open(&self.storage, self.shard_location(index))? {
            Found::Own(shard) if !job.has_had_id(&shard.receipt.job) => Found::Foreign,
            // A copy of another of the job's shards holds nothing that the job can't make again.
            Found::Own(shard) if shard.receipt.shard != index => Found::Damaged,
            found => found,
        })
    }

    /// A shard of whichever job wrote it.
    pub fn required_shard(&self, index: u64) -> Result<Shard> {
        match Shard::open(&self.storage, self.shard_location(index))? {
            Found::Own(shard) => Ok(*shard),
            _ => Err(self.lost_shard(index)),
        }
    }

    /// The files that only a job would have named so, in any format. The summary comes first.
    pub fn own_files(&self) -> Result<Vec<String>> {
        let below = |folder: String, is_ours: &dyn Fn(&str) -> bool| -> Result<Vec<String>> {
            let names = self.names_in(&folder)?.into_iter().filter(|name| is_ours(name));
            Ok(names.map(|name| format!("{folder}/{name}")).collect())
        };
        let is_part = |name: &str| {
            part_index(name, PART, ".parquet").or(part_index(name, PART, ".tar")).is_some()
        };
        let mut files = below(self.root.clone(), &|name| name == SUMMARY)?;
        let is_export = |name: &str| Export::ALL.iter().any(|export| export.file_name() == name);
        files.extend(below(self.root.clone(), &|name| is_export(name) || is_part(name))?);
        files.extend(below(self.location(INDEX), &is_part)?);
        for shard in below(self.location(MEDIA), &is_number)? {
            files.extend(below(shard, &is_media_name)?);
        }
        Ok(files)
    }

    /// Removes those of our subfolders that hold nothing.
    pub(super) fn remove_empty_folders(&self) -> Result<()> {
        if !is_s3(&self.root) {
            let shards = self.names_in(&self.location(MEDIA))?.into_iter();
            let shards =
                shards.filter(|name| is_number(name)).map(|name| format!("{MEDIA}/{name}"));
            for name in shards.chain([MEDIA.into(), INDEX.into()]) {
                _ = fs::remove_dir(self.location(&name));
            }
        }
        Ok(())
    }

    pub(super) fn names_in(&self, folder: &str) -> Result<Vec<String>> {
        self.storage.names_in(folder).map_err(Error::at(folder))
    }
}

fn is_number(text: &str) -> bool {
    text.len() >= 6 && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The shard's number in the name of one of its files.
pub(super) fn part_index(name: &str, prefix: &str, extension: &str) -> Option<u64> {
    let digits = name.strip_prefix(prefix)?.strip_suffix(extension)?;
    digits.parse().ok().filter(|index| format!("{index:06}") == digits)
}

pub(super) fn is_media_name(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(key, extension)| {
        MEDIA_EXTENSIONS.contains(&extension)
            && key.split('_').take(2).filter(|part| is_number(part)).count() == 2
    })
}

pub fn tar_name(shard: u64) -> String {
    format!("{PART}{shard:06}.tar")
}

/// A name for a row's files. The numbers make it unique; the end of the id, in safe characters
/// and with no dot, makes it readable.
pub fn sample_key(shard: u64, position: u32, id: &str) -> String {
    let words = id.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
    let name = &name[name.len().saturating_sub(MAX_NAME_FROM_ID)..];
    format!("{shard:06}_{position:06}_{name}").trim_end_matches('_').into()
}

pub(super) fn media_folder(shard: u64) -> String {
    format!("{MEDIA}/{shard:06}")
}

/// Relative to the job's folder.
pub fn media_path(shard: u64, key: &str, extension: &str) -> String {
    format!("{}/{key}.{extension}", media_folder(shard))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_id_makes_a_plain_name_that_is_known_as_ours() {
        for id in ["../../etc/passwd", "", "CON", "a.b\\c\0", "日本語", &"x".repeat(5000)] {
            let key = sample_key(3, 14, id);
            assert!(key.len() < 90 && !key.contains(['/', '.', '\\', '\0']), "{key}");
            assert!(is_media_name(&format!("{key}.wav")), "{key}");
        }
        assert_eq!(sample_key(3, 14, "spk 1/a.wav"), "000003_000014_spk_1_a_wav");
        assert!(!is_media_name("000003.wav") && !is_media_name("mine.wav"));
    }

    #[test]
    fn other_tools_parts_are_not_ours() {
        let index = |name| part_index(name, PART, ".parquet");
        assert_eq!(
            ["part-000012.parquet", "part-1234567.parquet"].map(index),
            [Some(12), Some(1234567)]
        );
        assert_eq!(
            ["part-00012.parquet", "part-+00012.parquet", "part-0.parquet"].map(index),
            [None; 3]
        );
    }
}
