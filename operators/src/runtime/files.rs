//! The one place where a row's path becomes bytes.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};

use super::buffers::{Pool, Pooled};

/// A file is read whole. This is also the most that a WAV header can describe.
const MAX_FILE_BYTES: u64 = 4 << 30;

/// The files that this process may read for a plan.
#[derive(Default)]
pub(crate) struct Files {
    /// Canonical folders. With none, every file is allowed.
    roots: Vec<PathBuf>,
}

impl Files {
    pub(crate) fn under(roots: &[PathBuf]) -> Result<Self, String> {
        let canonical = |root: &PathBuf| {
            root.canonicalize().map_err(|error| format!("{}: {error}", root.display()))
        };
        Ok(Self { roots: roots.iter().map(canonical).collect::<Result<_, _>>()? })
    }

    pub(crate) fn open(&self, path: &str) -> io::Result<OpenFile> {
        let confined = if self.roots.is_empty() { None } else { Some(self.confine(path)?) };
        // Without NONBLOCK, opening a named pipe would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = File::from(rustix::fs::open(
            confined.as_deref().unwrap_or(Path::new(path)),
            flags,
            Mode::empty(),
        )?);
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        if metadata.len() > MAX_FILE_BYTES {
            return Err(io::Error::other(format!(
                "the file is over the limit of {} GiB",
                MAX_FILE_BYTES >> 30
            )));
        }
        Ok(OpenFile { file, len: metadata.len() as usize })
    }

    /// One message for both faults, so that a client can't learn what exists elsewhere.
    fn confine(&self, path: &str) -> io::Result<PathBuf> {
        let real = Path::new(path).canonicalize().ok();
        real.filter(|real| self.roots.iter().any(|root| real.starts_with(root))).ok_or_else(|| {
            io::Error::new(
                ErrorKind::NotFound,
                "no such file under the worker's --allow-path folders",
            )
        })
    }
}

pub(crate) struct OpenFile {
    file: File,
    len: usize,
}

impl OpenFile {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn read(&self, buffers: &Arc<Pool<u8>>) -> io::Result<Pooled<u8>> {
        let mut bytes = buffers.take(self.len)?;
        self.file.read_exact_at(&mut bytes, 0)?;
        Ok(bytes)
    }
}

#[cfg(target_os = "linux")]
impl OpenFile {
    /// Fills `head` if both ends of the file are in the page cache, and so most likely all of it.
    pub(crate) fn read_head_if_cached(&self, head: &mut [u8]) -> bool {
        let read_now = |buffer: &mut [u8], offset: usize| {
            let (wanted, flags) = (buffer.len(), rustix::io::ReadWriteFlags::NOWAIT);
            rustix::io::preadv2(
                &self.file,
                &mut [io::IoSliceMut::new(buffer)],
                offset as u64,
                flags,
            ) == Ok(wanted)
        };
        read_now(head, 0) && read_now(&mut [0], self.len - 1)
    }

    /// Drops the file from the page cache.
    pub(crate) fn evict(&self) -> io::Result<()> {
        // Pages that were never written out can't be dropped. Read-only file systems may refuse.
        _ = self.file.sync_data();
        Ok(rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed)?)
    }
}

#[cfg(not(target_os = "linux"))]
impl OpenFile {
    pub(crate) fn read_head_if_cached(&self, _head: &mut [u8]) -> bool {
        false
    }

    pub(crate) fn evict(&self) -> io::Result<()> {
        Err(io::Error::new(
            ErrorKind::Unsupported,
            "dropping files from the page cache needs Linux",
        ))
    }
}
