//! What tells stored bytes from others: a checksum of what we write, and a stamp of what we read.

use std::collections::HashSet;
use std::io;

use parking_lot::Mutex;
use pipeline_audio::forks::PerProcess;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use super::Reader;

const BLOCK_BYTES: u64 = 8 << 20;
const MAX_REMEMBERED: usize = 1 << 16;

/// The large files that have passed, so that each span of one doesn't read all of it again.
static VERIFIED: PerProcess<Mutex<HashSet<(u128, u32)>>> = PerProcess::new(Mutex::default);

/// A length, and the low 32 bits of the bytes' XXH3-128. It is stored as `[bytes, hash]`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(from = "(u64, u32)", into = "(u64, u32)")]
pub struct Checksum {
    pub bytes: u64,
    pub hash: u32,
}

impl From<(u64, u32)> for Checksum {
    fn from((bytes, hash): (u64, u32)) -> Self {
        Self { bytes, hash }
    }
}

impl From<Checksum> for (u64, u32) {
    fn from(checksum: Checksum) -> Self {
        (checksum.bytes, checksum.hash)
    }
}

impl Checksum {
    pub fn of(bytes: &[u8]) -> Self {
        Self { bytes: bytes.len() as u64, hash: XxHash3_128::oneshot(bytes) as u32 }
    }

    /// The checksum of a file's first `len` bytes, which are read a block at a time.
    pub(crate) fn of_start(file: &Reader, len: u64) -> io::Result<Self> {
        let mut summer = Summer::default();
        for start in (0..len).step_by(BLOCK_BYTES as usize) {
            summer.add(&file.read_range(start..len.min(start + BLOCK_BYTES))?);
        }
        Ok(summer.checksum())
    }

    pub(crate) fn matches(self, file: &Reader) -> io::Result<bool> {
        Ok(file.size() == self.bytes && Self::of_start(file, self.bytes)? == self)
    }
}

/// Works out a [`Checksum`] of bytes that come in pieces.
#[derive(Default)]
pub(crate) struct Summer {
    hasher: XxHash3_128,
    bytes: u64,
}

impl Summer {
    pub(crate) fn add(&mut self, bytes: &[u8]) {
        self.hasher.write(bytes);
        self.bytes += bytes.len() as u64;
    }

    pub(crate) fn checksum(&self) -> Checksum {
        Checksum { bytes: self.bytes, hash: self.hasher.finish_128() as u32 }
    }
}

/// Fails unless `bytes` are what an earlier job wrote, which had that `hash`.
pub fn verify_bytes(bytes: &[u8], hash: u32) -> io::Result<()> {
    (Checksum::of(bytes).hash == hash).then_some(()).ok_or_else(not_as_written)
}

/// The same for a file. A small one is then in memory, so that it is read only once.
pub fn verify_file(file: Reader, hash: u32) -> io::Result<Reader> {
    if file.size() <= BLOCK_BYTES {
        let bytes = file.read_range(0..file.size())?;
        verify_bytes(&bytes, hash)?;
        return Ok(Reader::of_known_bytes(bytes.into(), file.identity()));
    }
    let key = file.identity().map(|identity| (identity, hash));
    if key.is_some_and(|key| VERIFIED.lock().contains(&key)) {
        return Ok(file);
    }
    if Checksum::of_start(&file, file.size())?.hash != hash {
        return Err(not_as_written());
    }
    let mut verified = VERIFIED.lock();
    if verified.len() >= MAX_REMEMBERED {
        verified.clear();
    }
    verified.extend(key);
    Ok(file)
}

fn not_as_written() -> io::Error {
    io::Error::other("it was damaged or edited after its job wrote it; run that job with --verify")
}

/// The version of an input file: a hash of its size, and of its time or its ETag.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp(pub u32);

impl Stamp {
    /// Nothing tried to open the file.
    pub const NONE: Self = Self(0);
    /// The file was missing or forbidden.
    pub const UNREACHABLE: Self = Self(1);

    pub(super) fn of(size: u64, version: &[u8]) -> Self {
        Self((XxHash3_128::oneshot_with_seed(size, version) as u32).max(2))
    }

    /// Whether it is that of a file which was opened.
    pub fn is_version(self) -> bool {
        self != Self::NONE && self != Self::UNREACHABLE
    }

    /// One stamp for all the files of a row.
    pub fn combine(stamps: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::NONE;
        for stamp in stamps {
            all = match (all, stamp) {
                (Self::UNREACHABLE, _) | (_, Self::UNREACHABLE) => Self::UNREACHABLE,
                (Self::NONE, only) | (only, Self::NONE) => only,
                (first, second) => Self::of(first.0.into(), &second.0.to_le_bytes()),
            };
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn pieces_sum_as_the_whole_does_and_any_flipped_bit_shows() {
        let mut random = ChaCha8Rng::seed_from_u64(4);
        for _ in 0..200 {
            let mut bytes = vec![0; 1 + random.next_u32() as usize % 3000];
            random.fill_bytes(&mut bytes);
            let whole = Checksum::of(&bytes);
            let mut summer = Summer::default();
            bytes.chunks(1 + random.next_u32() as usize % 500).for_each(|piece| summer.add(piece));
            assert_eq!(summer.checksum(), whole);
            let place = random.next_u32() as usize % bytes.len();
            bytes[place] ^= 1 << (random.next_u32() % 8);
            assert!(verify_file(Reader::of_bytes(bytes.into()), whole.hash).is_err());
        }
    }
}
