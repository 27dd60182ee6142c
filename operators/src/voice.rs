//! The voices for rows that name none.

use std::fmt;
use std::path::{Path, PathBuf};

use pipeline_audio::{Features, Request};
use pipeline_datasets::storage::{Recording, Storage, locate};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::error::{Error, Result};

/// How much of a file is read at once.
const HASHED_BYTES: u64 = 4 << 20;

/// Enough to tell that they are not those that a job started with.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Voices(Vec<Voice>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Voice {
    /// Its whole path, or its URL.
    location: String,
    digest: String,
}

impl Voices {
    /// Decodes each file once, since a bad one would fail every row.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let open = |path: &PathBuf| {
            Voice::open(path)
                .map_err(|cause| Error::Settings(format!("--voice {}: {cause}", path.display())))
        };
        paths.iter().map(open).collect::<Result<_>>().map(Self)
    }

    /// Whether none was given.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In the order of the speakers.
    pub fn locations(&self) -> Vec<String> {
        self.0.iter().map(|voice| voice.location.clone()).collect()
    }
}

impl Voice {
    fn open(path: &Path) -> std::result::Result<Self, Box<dyn std::error::Error>> {
        let location = locate(&path.canonicalize().unwrap_or(path.into()))?;
        let file = Storage::default().open(&location)?;
        let mut hasher = XxHash3_128::new();
        for start in (0..file.size()).step_by(HASHED_BYTES as usize) {
            hasher.write(&file.read_range(start..start + HASHED_BYTES)?);
        }
        Request::new(&Features::waveform()).verify(Recording::new(file).source())?;
        Ok(Self { location, digest: format!("{:032x}", hasher.finish_128()) })
    }
}

impl fmt::Display for Voices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = self.0.iter().map(|it| format!("{} (digest {:.8})", it.location, it.digest));
        f.write_str(&each.collect::<Vec<_>>().join(" and "))
    }
}
