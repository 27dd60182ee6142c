//! An open file or object, read by byte range.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use twox_hash::XxHash3_128;

use super::checksum::Stamp;
use super::faults::{is_outage, retry_outage};
use super::s3::{Object, Part, Pending};

/// A long read of an object is made of several requests at once, since one connection is slow.
const PART_BYTES: usize = 4 << 20;
const PARTS_AT_ONCE: usize = 8;

/// A file on its way to being open.
pub enum Opening {
    Done(io::Result<Reader>),
    /// With the offset of the part.
    Fetching(Object, Pending<Part>, u64),
    /// What is left to do may block.
    Later(Box<dyn FnOnce() -> io::Result<Reader> + Send>),
}

impl Opening {
    pub(super) fn start(object: Object, head: Range<u64>) -> Self {
        let part = object.get(head.clone(), None);
        Self::Fetching(object, part, head.start)
    }

    pub fn wait(self) -> io::Result<Reader> {
        let (object, head, start) = match self {
            Self::Done(result) => return result,
            Self::Later(open) => return open(),
            Self::Fetching(object, head, start) => (object, head.wait(), start),
        };
        let head = match head {
            // An empty object has no first byte to ask for.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                Part { bytes: Default::default(), size: 0, version: None }
            }
            head => head?,
        };
        let stamp = Stamp::of(head.size, head.version.as_deref().unwrap_or_default().as_bytes());
        Ok(Reader { size: head.size, stamp, source: Source::Object(object, head, start) })
    }
}

pub struct Reader {
    source: Source,
    size: u64,
    stamp: Stamp,
}

enum Source {
    /// With its path, if it can be opened again.
    File(File, Option<PathBuf>),
    /// With the part that was fetched first, and its offset.
    Object(Object, Part, u64),
    /// With its identity, if it has one.
    Memory(Bytes, Option<u128>),
    /// Within another, from this offset.
    Member(Arc<Reader>, u64),
}

impl Reader {
    pub(super) fn local(path: PathBuf) -> io::Result<Self> {
        // Without NONBLOCK, opening a named pipe would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = rustix::fs::open(&path, flags, Mode::empty())?;
        Self::of_file(file.into(), Some(path))
    }

    pub(crate) fn of_file(file: File, path: Option<PathBuf>) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        Ok(Self {
            size: metadata.len(),
            stamp: stamp_of(&metadata),
            source: Source::File(file, path),
        })
    }

    pub fn of_bytes(bytes: Bytes) -> Self {
        Self::of_known_bytes(bytes, None)
    }

    pub(crate) fn of_known_bytes(bytes: Bytes, identity: Option<u128>) -> Self {
        let size = bytes.len() as u64;
        Self { size, stamp: Stamp::NONE, source: Source::Memory(bytes, identity) }
    }

    /// The version of the file that it is, or that it was taken out of.
    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// Marks it as having been taken out of a file with that version.
    pub(crate) fn with_stamp(self, stamp: Stamp) -> Self {
        Self { stamp, ..self }
    }

    /// A stretch of this file as a file of its own, such as a member of a tar.
    pub(crate) fn member(self: Arc<Self>, range: Range<u64>) -> io::Result<Self> {
        if range.start > range.end || range.end > self.size {
            return Err(io::Error::other("truncated: the archive ends before this member does"));
        }
        let size = range.end - range.start;
        Ok(Self { size, stamp: self.stamp, source: Source::Member(self, range.start) })
    }

    /// A hash that is the same each time these very bytes are opened.
    pub fn identity(&self) -> Option<u128> {
        let name = match &self.source {
            Source::File(file, _) => {
                let it = file.metadata().ok()?;
                format!("{:?}", (it.dev(), it.ino(), it.ctime(), it.ctime_nsec(), self.stamp))
            }
            Source::Object(object, head, _) => {
                format!("{} {}", object.name(), head.version.as_ref()?)
            }
            Source::Memory(_, identity) => return *identity,
            Source::Member(whole, start) => format!("{} {start}", whole.identity()?),
        };
        Some(XxHash3_128::oneshot_with_seed(self.size, name.as_bytes()))
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Fills all of `buffer`.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let (object, head, head_start) = match &self.source {
            Source::File(file, None) => return file.read_exact_at(buffer, offset),
            Source::File(file, Some(path)) => {
                let first = file.read_exact_at(buffer, offset);
                return retry_outage(first, || self.reopen(path)?.read_exact_at(buffer, offset));
            }
            Source::Object(object, head, start) => (object, head, *start),
            Source::Member(..) if offset.saturating_add(buffer.len() as u64) > self.size => {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            Source::Member(whole, start) => return whole.read_at(buffer, start + offset),
            Source::Memory(bytes, _) => {
                return bytes.get(offset as usize..).unwrap_or_default().read_exact(buffer);
            }
        };
        let held = offset.checked_sub(head_start).and_then(|at| head.bytes.get(at as usize..));
        let held = held.unwrap_or_default();
        let (start, rest) = buffer.split_at_mut(held.len().min(buffer.len()));
        start.copy_from_slice(&held[..start.len()]);
        let mut offset = offset + start.len() as u64;
        for stretch in rest.chunks_mut(PART_BYTES * PARTS_AT_ONCE) {
            let request = |part: &[u8]| {
                offset += part.len() as u64;
                object.get(offset - part.len() as u64..offset, head.version.clone())
            };
            let requests: Vec<_> = stretch.chunks(PART_BYTES).map(request).collect();
            for (part, request) in stretch.chunks_mut(PART_BYTES).zip(requests) {
                let bytes = request.wait()?.bytes;
                part.copy_from_slice(bytes.get(..part.len()).ok_or(ErrorKind::UnexpectedEof)?);
            }
        }
        Ok(())
    }

    /// The same file with a new handle, since one from before an outage may stay stale.
    fn reopen(&self, path: &Path) -> io::Result<File> {
        match Self::local(path.into()) {
            Ok(Self { source: Source::File(file, _), stamp, .. }) if stamp == self.stamp => {
                Ok(file)
            }
            Err(error) if is_outage(&error) => Err(error),
            _ => Err(Errno::STALE.into()),
        }
    }

    /// The part of `range` that the file has.
    pub fn read_range(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.end.min(self.size).saturating_sub(range.start) as usize];
        self.read_at(&mut bytes, range.start)?;
        Ok(bytes)
    }

    /// Fails if a file was written to since it was opened. Every read of an object checks that.
    pub(crate) fn check_unchanged(&self) -> io::Result<()> {
        let Source::File(file, _) = &self.source else { return Ok(()) };
        if stamp_of(&file.metadata()?) != self.stamp {
            return Err(io::Error::other("the file changed while it was being read"));
        }
        Ok(())
    }
}

fn stamp_of(metadata: &Metadata) -> Stamp {
    let modified = i128::from(metadata.mtime()) * 1_000_000_000 + i128::from(metadata.mtime_nsec());
    Stamp::of(metadata.len(), &modified.to_le_bytes())
}

#[cfg(target_os = "linux")]
impl Reader {
    /// The local file that it is, or is in, and where it starts there.
    fn file(&self) -> Option<(&File, u64)> {
        match &self.source {
            Source::File(file, _) => Some((file, 0)),
            Source::Member(whole, start) => whole.file().map(|(file, base)| (file, base + start)),
            _ => None,
        }
    }

    /// Fills `head` if both ends of a file are in the page cache, and so most likely all of it.
    pub fn read_head_if_cached(&self, head: &mut [u8]) -> bool {
        let Some((file, start)) = self.file() else { return false };
        let read_now = |buffer: &mut [u8], offset: u64| {
            let (wanted, flags) = (buffer.len(), rustix::io::ReadWriteFlags::NOWAIT);
            rustix::io::preadv2(file, &mut [io::IoSliceMut::new(buffer)], offset, flags)
                == Ok(wanted)
        };
        read_now(head, start) && read_now(&mut [0], start + self.size - 1)
    }

    /// Drops a file from the page cache.
    pub fn evict(&self) -> io::Result<()> {
        let Some((file, _)) = self.file() else { return Ok(()) };
        // Pages that were never written out can't be dropped. Read-only file systems may refuse.
        _ = file.sync_data();
        Ok(rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?)
    }
}

#[cfg(not(target_os = "linux"))]
impl Reader {
    pub fn read_head_if_cached(&self, _head: &mut [u8]) -> bool {
        false
    }

    pub fn evict(&self) -> io::Result<()> {
        let cause = "dropping files from the page cache needs Linux";
        Err(io::Error::new(ErrorKind::Unsupported, cause))
    }
}
