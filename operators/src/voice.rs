//! The voice for rows that name none.

use std::path::Path;

use pipeline_audio::{Decoder, Features, Request};
use pipeline_datasets::storage::{Storage, locate};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::error::{Error, Result};

/// Enough to tell that a voice is not the one that a job started with.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Voice {
    /// Its whole path, or its URL.
    pub location: String,
    pub(crate) digest: String,
}

impl Voice {
    /// Decodes the file once, since a bad one would fail every row.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> std::result::Result<Self, Box<dyn std::error::Error>> {
            let location = locate(&path.canonicalize().unwrap_or(path.into()))?;
            let file = Storage::default().open(&location)?;
            let bytes = file.read_range(0..file.size())?;
            Decoder::new().load(&bytes, &Request::new(&Features::waveform()))?;
            Ok(Self { location, digest: format!("{:032x}", XxHash3_128::oneshot(&bytes)) })
        };
        open().map_err(|cause| Error::Settings(format!("--voice {}: {cause}", path.display())))
    }
}
