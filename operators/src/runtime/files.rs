//! The one place where a row's path becomes bytes.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};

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

    pub(crate) fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let (file, size) = self.open(path)?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size)?;
        // `read_to_end` would add three system calls, which is a tenth of a short clip's cost.
        while bytes.len() < size {
            if rustix::io::retry_on_intr(|| rustix::io::read(&file, spare_capacity(&mut bytes)))?
                == 0
            {
                break;
            }
        }
        Ok(bytes)
    }

    /// Drops a file from the page cache. Files that can't be opened will fail when they are read.
    #[cfg(target_os = "linux")]
    pub(crate) fn evict(&self, path: &str) -> io::Result<()> {
        let Ok((file, _)) = self.open(path) else { return Ok(()) };
        // Pages that were never written out can't be dropped. Read-only file systems may refuse this.
        _ = file.sync_data();
        Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn evict(&self, _path: &str) -> io::Result<()> {
        Err(io::Error::new(
            ErrorKind::Unsupported,
            "dropping files from the page cache needs Linux",
        ))
    }

    fn open(&self, path: &str) -> io::Result<(File, usize)> {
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
        Ok((file, metadata.len() as usize))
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
