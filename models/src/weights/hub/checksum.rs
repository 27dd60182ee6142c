//! Holds a file to the hash that the Hub gives as its ETag.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::weights::Heartbeat;

const BUFFER_BYTES: usize = 1 << 20;

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// A large file's ETag is the SHA-256 of its bytes.
pub(super) fn is_sha256(etag: &str) -> bool {
    is_hex(etag, 64)
}

/// A small file's ETag is a SHA-1. A mirror's may be no hash at all.
pub(super) fn is_hash(etag: &str) -> bool {
    is_sha256(etag) || is_hex(etag, 40)
}

/// Any file matches an ETag that is no hash.
pub(super) fn matches(path: &Path, etag: &str, heartbeat: &Heartbeat) -> io::Result<bool> {
    if !is_hash(etag) {
        return Ok(true);
    }
    let mut file = File::open(path)?;
    let mut hashes = if is_sha256(etag) {
        vec![Context::new(&SHA256)]
    } else {
        // The Hub gives Git's id, which also covers this header. Some mirrors give a plain SHA-1.
        let mut git = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        git.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
        vec![git, Context::new(&SHA1_FOR_LEGACY_USE_ONLY)]
    };
    let mut buffer = vec![0; BUFFER_BYTES];
    while let len @ 1.. = file.read(&mut buffer)? {
        hashes.iter_mut().for_each(|hash| hash.update(&buffer[..len]));
        heartbeat();
    }
    let hex = |hash: Context| -> String {
        hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    };
    Ok(hashes.into_iter().any(|hash| hex(hash).eq_ignore_ascii_case(etag)))
}
