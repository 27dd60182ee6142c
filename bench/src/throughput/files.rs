//! Each request's result as a file. Its clock stops when that is written.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use pipeline_audio::AudioFormat;
use pipeline_operators::RowResult;
use tempfile::TempDir;

use super::results::Answer;
use super::text_file::sha256;
use crate::temporary::private_folder;

/// Leaves room in a file's name for the rest.
const MAX_NAME_FROM_ID: usize = 200;

pub(super) enum Folder {
    Kept(PathBuf),
    Temporary(TempDir),
}

impl Folder {
    pub(super) fn new(kept: Option<&Path>) -> Result<Self> {
        let Some(path) = kept else {
            return Ok(Self::Temporary(private_folder("pipeline-bench-", &std::env::temp_dir())?));
        };
        let make = || {
            std::fs::create_dir_all(path)?;
            tempfile::tempfile_in(path)?;
            path.canonicalize()
        };
        make().map(Self::Kept).with_context(|| format!("--save-output-dir {}", path.display()))
    }

    pub(super) fn kept(&self) -> Option<&Path> {
        if let Self::Kept(path) = self { Some(path) } else { None }
    }

    /// Writes a row's file, and stops its clock. `rate` is that of the model's audio. A model that
    /// makes no media has its outputs written as JSON.
    pub(super) fn write(
        &self,
        stem: &str,
        row: &RowResult,
        rate: Option<u32>,
        run_start: Instant,
        answer: &mut Answer,
    ) -> Result<()> {
        let made;
        let _span = pipeline_runtime::trace::span("write");
        let start = Instant::now();
        let (bytes, extension, encode_s) =
            match (&row.media, answer.size, row.samples.as_ref().zip(rate)) {
                (Some((file, encode_s)), Some([.., frames]), _) => {
                    (&file[..], pipeline_video::extension(frames as usize), *encode_s)
                }
                (.., Some((samples, rate))) => {
                    let floats: Vec<f32> = samples
                        .as_chunks()
                        .0
                        .iter()
                        .map(|sample| f32::from_le_bytes(*sample))
                        .collect();
                    made = AudioFormat::Wav.encode(&floats, rate)?.bytes;
                    (&made[..], "wav", start.elapsed().as_secs_f64())
                }
                _ => {
                    made = serde_json::to_vec(&row.values)?;
                    (&made[..], "json", start.elapsed().as_secs_f64())
                }
            };
        let folder = match self {
            Self::Kept(path) => path,
            Self::Temporary(folder) => folder.path(),
        };
        let path = folder.join(format!("{stem}.{extension}"));
        let start = Instant::now();
        std::fs::write(&path, bytes).with_context(|| path.display().to_string())?;
        answer.latency_seconds =
            row.latency_s.max(run_start.elapsed().as_secs_f64() - row.arrival_s);
        answer.stage_seconds.encode = Some(encode_s);
        answer.stage_seconds.write = Some(start.elapsed().as_secs_f64());
        answer.output_sha256.push(sha256(bytes));
        match self {
            Self::Kept(_) => answer.output_file_paths.push(path.display().to_string()),
            Self::Temporary(_) => _ = std::fs::remove_file(path),
        }
        Ok(())
    }
}

/// As SGLang names a request's file.
pub(super) fn stem(index: usize, id: &str) -> String {
    let parts = id.split(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c));
    let name = parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("_");
    let name = Some(name.trim_matches(['.', '_'])).filter(|name| !name.is_empty());
    format!("{index:05}-{:.MAX_NAME_FROM_ID$}", name.unwrap_or("request"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_id_makes_a_plain_name() {
        let stems = ["a b/ c.1", "../..", "日本語", "_x_"].map(|id| stem(7, id));
        assert_eq!(stems, ["00007-a_b_c.1", "00007-request", "00007-request", "00007-x"]);
        assert!(stem(0, &"x".repeat(5000)).len() < 250);
    }
}
