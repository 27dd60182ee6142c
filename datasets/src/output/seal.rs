//! A shard's checksum of itself. It is the last value in the footer, and covers all that precedes it.
//!
//! Being inside the file, it is committed with it, whichever of several attempts wins.

use std::io::{self, Write};

use crate::storage::{Checksum, Draft, Reader};

pub(super) const SEAL_KEY: &str = "pipeline.checksum";

/// The value that the Parquet writer is given, which is as long as the one that replaces it.
pub(super) fn placeholder() -> String {
    text_of(Checksum { bytes: 0, hash: 0 })
}

fn text_of(Checksum { bytes, hash }: Checksum) -> String {
    format!("xxh3:{bytes:016x}:{hash:08x}")
}

pub(super) fn parse(text: &str) -> Option<Checksum> {
    let (bytes, hash) = text.strip_prefix("xxh3:")?.split_once(':')?;
    let bytes = u64::from_str_radix(bytes, 16).ok()?;
    Some(Checksum { bytes, hash: u32::from_str_radix(hash, 16).ok()? })
}

/// Whether the seal lies where it says, so that the file has neither lost nor gained bytes.
pub(super) fn is_in_place(seal: Checksum, file: &Reader) -> io::Result<bool> {
    let text = text_of(seal);
    let end = seal.bytes.saturating_add(text.len() as u64);
    Ok(end <= file.size() && file.read_range(seal.bytes..end)? == text.as_bytes())
}

/// A draft whose footer can be held back until its seal is known.
pub(super) struct Sealer {
    draft: Draft,
    footer: Option<Vec<u8>>,
}

impl Sealer {
    pub(super) fn new(draft: Draft) -> Self {
        Self { draft, footer: None }
    }

    /// What is written from now on must hold the [`placeholder`].
    pub(super) fn start_footer(&mut self) {
        self.footer = Some(Vec::new());
    }

    pub(super) fn seal(mut self) -> io::Result<Draft> {
        let footer = self.footer.unwrap_or_default();
        let placeholder = placeholder();
        let place = memchr::memmem::rfind(&footer, placeholder.as_bytes())
            .ok_or_else(|| io::Error::other("the footer has no room for its checksum"))?;
        self.draft.write_all(&footer[..place])?;
        self.draft.write_all(text_of(self.draft.checksum()).as_bytes())?;
        self.draft.write_all(&footer[place + placeholder.len()..])?;
        Ok(self.draft)
    }
}

impl Write for Sealer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.footer {
            Some(footer) => footer.write(bytes),
            None => self.draft.write(bytes),
        }
    }

    /// Publishing flushes.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
