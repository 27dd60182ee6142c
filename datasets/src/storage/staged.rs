//! A local file that grows under a temporary name.
//!
//! A large one bypasses the page cache where the file system allows. It must be synced anyway, and
//! filling the cache and writing it out takes as much CPU as computing the features does.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use uuid::Uuid;

const BLOCK_BYTES: usize = 4 << 20;
/// Direct writes must start and end at a multiple of this, in memory and in the file.
const ALIGNMENT: usize = 4096;
const MAX_SPARE_BUFFERS: usize = 16;

/// The page faults of a new buffer for each file cost more than writing it.
static SPARE_BUFFERS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

pub(super) struct Staged {
    file: File,
    temporary: PathBuf,
    path: PathBuf,
    /// What is not yet written starts at `padding`.
    buffer: Vec<u8>,
    padding: usize,
    written: u64,
}

impl Staged {
    pub(super) fn new(path: PathBuf, staging: &Path) -> io::Result<Self> {
        let temporary = staging.join(Uuid::new_v4().to_string());
        let file = File::create_new(&temporary)?;
        Ok(Self { file, temporary, path, buffer: Vec::new(), padding: 0, written: 0 })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.capacity() == 0 {
            self.buffer = SPARE_BUFFERS.lock().pop().unwrap_or_default();
            self.buffer.clear();
            self.buffer.try_reserve_exact(ALIGNMENT + BLOCK_BYTES)?;
            self.padding = self.buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
            self.buffer.resize(self.padding, 0);
        }
        let end = self.padding + BLOCK_BYTES;
        if self.buffer.len() == end {
            if self.written == 0 {
                self.bypass_cache(true);
            }
            self.write_buffer()?;
        }
        let taken = bytes.len().min(end - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        let bytes = &self.buffer[self.padding..];
        let (blocks, ragged_end) = bytes.split_at(bytes.len() - bytes.len() % ALIGNMENT);
        for part in [blocks, ragged_end] {
            match self.file.write_all_at(part, self.written) {
                // The part is not aligned as this file system wants.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    self.bypass_cache(false);
                    self.file.write_all_at(part, self.written)?;
                }
                result => result?,
            }
            self.written += part.len() as u64;
        }
        self.buffer.truncate(self.padding);
        Ok(())
    }

    #[cfg(target_os = "linux")]
    fn bypass_cache(&self, bypass: bool) {
        use rustix::fs::OFlags;
        _ = rustix::fs::fcntl_setfl(
            &self.file,
            if bypass { OFlags::DIRECT } else { OFlags::empty() },
        );
    }

    #[cfg(not(target_os = "linux"))]
    fn bypass_cache(&self, _bypass: bool) {}

    pub(super) fn publish(mut self, check: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.write_buffer()?;
        self.file.sync_all()?;
        check()?;
        fs::rename(&self.temporary, &self.path)?;
        File::open(self.path.parent().unwrap_or(&self.path))?.sync_all()
    }

    pub(super) fn publish_unsynced(mut self) -> io::Result<()> {
        self.write_buffer()?;
        fs::rename(&self.temporary, &self.path)
    }

    pub(super) fn sync_file_system(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        rustix::fs::syncfs(&self.file)?;
        #[cfg(not(target_os = "linux"))]
        rustix::fs::sync();
        Ok(())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.temporary);
        let mut spares = SPARE_BUFFERS.lock();
        if spares.len() < MAX_SPARE_BUFFERS && self.buffer.capacity() > 0 {
            spares.push(std::mem::take(&mut self.buffer));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_any_size_appears_whole_and_only_when_published() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        for size in [0, 1, BLOCK_BYTES, BLOCK_BYTES + 1, 2 * BLOCK_BYTES + ALIGNMENT] {
            let bytes: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
            let (mut staged, mut done) = (Staged::new(path.clone(), folder.path()).unwrap(), 0);
            while done < size {
                done += staged.write(&bytes[done..size.min(done + 999_999)]).unwrap();
            }
            assert!(!path.exists());
            staged.publish(|| Ok(())).unwrap();
            assert!(fs::read(&path).unwrap() == bytes, "{size}");
            fs::remove_file(&path).unwrap();
        }
        let refused = Staged::new(path, folder.path()).unwrap();
        assert!(refused.publish(|| Err(ErrorKind::Other.into())).is_err());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
