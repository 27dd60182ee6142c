//! An open file or object, read by byte range.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::SystemTime;

use bytes::Bytes;
use rustix::fs::{Mode, OFlags};
use twox_hash::XxHash3_128;

use super::s3::{Object, Part, Pending};

/// A long read of an object is made of several requests at once, since one connection is slow.
const PART_BYTES: usize = 4 << 20;
const PARTS_AT_ONCE: usize = 8;

/// A file on its way to being open.
pub enum Opening {
    Done(io::Result<Reader>),
    Fetching(Object, Pending<Part>),
}

impl Opening {
    pub(super) fn start(object: Object, head_bytes: u64) -> Self {
        let head = object.get(0..head_bytes, None);
        Self::Fetching(object, head)
    }

    pub fn wait(self) -> io::Result<Reader> {
        let (object, head) = match self {
            Self::Done(result) => return result,
            Self::Fetching(object, head) => (object, head.wait()),
        };
        let head = match head {
            // An empty object has no first byte to ask for.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                Part { bytes: Default::default(), size: 0, version: None }
            }
            head => head?,
        };
        Ok(Reader { size: head.size, source: Source::Object(object, head) })
    }
}

pub struct Reader {
    source: Source,
    size: u64,
}

enum Source {
    File(File, Option<SystemTime>),
    Object(Object, Part),
    Memory(Bytes),
    /// Within another, from this offset.
    Member(Box<Reader>, u64),
}

impl Reader {
    pub(super) fn local(path: &Path) -> io::Result<Self> {
        // Without NONBLOCK, opening a named pipe would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        Ok(Self { size: metadata.len(), source: Source::File(file, metadata.modified().ok()) })
    }

    pub fn of_bytes(bytes: Bytes) -> Self {
        Self { size: bytes.len() as u64, source: Source::Memory(bytes) }
    }

    /// A stretch of this file as a file of its own, such as a member of a tar.
    pub fn member(self, range: Range<u64>) -> io::Result<Self> {
        if range.start > range.end || range.end > self.size {
            return Err(io::Error::other("truncated: the archive ends before this member does"));
        }
        let source = Source::Member(Box::new(self), range.start);
        Ok(Self { size: range.end - range.start, source })
    }

    /// A hash that is the same each time these very bytes are opened.
    pub fn identity(&self) -> Option<u128> {
        let name = match &self.source {
            Source::File(file, modified) => {
                let it = file.metadata().ok()?;
                format!("{:?}", (it.dev(), it.ino(), it.ctime(), it.ctime_nsec(), modified))
            }
            Source::Object(object, head) => format!("{} {}", object.name(), head.version.as_ref()?),
            Source::Memory(_) => return None,
            Source::Member(whole, start) => format!("{} {start}", whole.identity()?),
        };
        Some(XxHash3_128::oneshot_with_seed(self.size, name.as_bytes()))
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Fills all of `buffer`.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let (object, head) = match &self.source {
            Source::File(file, _) => return file.read_exact_at(buffer, offset),
            Source::Object(object, head) => (object, head),
            Source::Member(..) if offset.saturating_add(buffer.len() as u64) > self.size => {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            Source::Member(whole, start) => return whole.read_at(buffer, start + offset),
            Source::Memory(bytes) => {
                return bytes.get(offset as usize..).unwrap_or_default().read_exact(buffer);
            }
        };
        let held = head.bytes.get(offset as usize..).unwrap_or_default();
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

    /// The part of `range` that the file has.
    pub fn read_range(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.end.min(self.size).saturating_sub(range.start) as usize];
        self.read_at(&mut bytes, range.start)?;
        Ok(bytes)
    }

    /// Fails if a file was written to since it was opened. Every read of an object checks that.
    pub(crate) fn check_unchanged(&self) -> io::Result<()> {
        let Source::File(file, modified) = &self.source else { return Ok(()) };
        let now = file.metadata()?;
        if (now.len(), now.modified().ok()) != (self.size, *modified) {
            return Err(io::Error::other("the file changed while it was being read"));
        }
        Ok(())
    }
}

#[cfg(target_os = "linux")]
impl Reader {
    /// Fills `head` if both ends of a file are in the page cache, and so most likely all of it.
    pub fn read_head_if_cached(&self, head: &mut [u8]) -> bool {
        let Source::File(file, _) = &self.source else { return false };
        let read_now = |buffer: &mut [u8], offset: u64| {
            let (wanted, flags) = (buffer.len(), rustix::io::ReadWriteFlags::NOWAIT);
            rustix::io::preadv2(file, &mut [io::IoSliceMut::new(buffer)], offset, flags)
                == Ok(wanted)
        };
        read_now(head, 0) && read_now(&mut [0], self.size - 1)
    }

    /// Drops a file from the page cache.
    pub fn evict(&self) -> io::Result<()> {
        let Source::File(file, _) = &self.source else { return Ok(()) };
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
