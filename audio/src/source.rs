//! A recording's bytes: in memory, or read a range at a time.

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::indexes::{self, Index};

/// A window's reads start small, for headers, and grow while they follow one another.
const FIRST_READ: usize = 32 << 10;
const USUAL_READ: usize = 2 << 20;

/// A file that is too large to be read whole for the part that is wanted.
pub trait Ranged: Sync {
    /// Its length in bytes.
    fn size(&self) -> u64;

    /// Fills all of `buffer`. Nothing past the end is asked for.
    ///
    /// # Errors
    /// If the storage fails.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// A hash that is the same only for the same bytes, such as one of the location, size and
    /// version. With it, what was learnt in finding one span is kept for the next.
    fn identity(&self) -> Option<u128> {
        None
    }

    /// How many bytes are worth reading at once, on the way through the file. Each decoder holds
    /// about as many.
    fn read_bytes(&self) -> usize {
        USUAL_READ
    }
}

/// Where a recording's bytes come from.
#[derive(Clone, Copy)]
pub struct Source<'a>(Bytes<'a>);

#[derive(Clone, Copy)]
enum Bytes<'a> {
    Held(&'a [u8]),
    Ranged { file: &'a dyn Ranged, start: u64, len: u64 },
}

impl<'a> Source<'a> {
    /// Bytes in memory, which are never copied.
    pub fn of_bytes(bytes: &'a [u8]) -> Self {
        Self(Bytes::Held(bytes))
    }

    /// A file of which only what is needed is read.
    pub fn ranged(file: &'a dyn Ranged) -> Self {
        Self(Bytes::Ranged { file, start: 0, len: file.size() })
    }

    pub(crate) fn len(self) -> u64 {
        match self.0 {
            Bytes::Held(bytes) => bytes.len() as u64,
            Bytes::Ranged { len, .. } => len,
        }
    }

    /// See [`Ranged::read_bytes`].
    pub(crate) fn read_bytes(self) -> usize {
        match self.0 {
            Bytes::Held(bytes) => bytes.len(),
            Bytes::Ranged { file, .. } => file.read_bytes(),
        }
    }

    /// As much of `range` as there is, as a source whose offsets start at 0.
    pub(crate) fn slice(self, range: Range<u64>) -> Self {
        let end = range.end.min(self.len());
        let from = range.start.min(end);
        Self(match self.0 {
            Bytes::Held(bytes) => Bytes::Held(&bytes[from as usize..end as usize]),
            Bytes::Ranged { file, start, .. } => {
                Bytes::Ranged { file, start: start + from, len: end - from }
            }
        })
    }

    /// As much of `range` as there is. The caller bounds its length.
    pub(crate) fn read(self, range: Range<u64>) -> Result<Cow<'a, [u8]>> {
        match self.slice(range).0 {
            Bytes::Held(bytes) => Ok(bytes.into()),
            Bytes::Ranged { file, start, len } => {
                let mut bytes = vec![0; len as usize];
                read_at(file, &mut bytes, start).map(|()| bytes.into())
            }
        }
    }

    pub(crate) fn window(self) -> Window<'a> {
        Window { source: self, buffer: Vec::new(), start: 0, next_read: FIRST_READ }
    }

    /// This recording's index of type `T`: one kept from an earlier call, or a new one. While a
    /// thread builds it, others that want it wait.
    pub(crate) fn index<T: Index>(self, build: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        if let Bytes::Ranged { file, start, len } = self.0
            && let Some(identity) = file.identity()
        {
            return indexes::get_or_build((identity, start, len), build);
        }
        build().map(Arc::new)
    }
}

/// The start of a file. Reading past it fails.
pub(crate) struct Head<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) file_len: usize,
}

impl Head<'_> {
    pub(crate) fn source(&self) -> Source<'_> {
        match self.bytes.get(..self.file_len) {
            Some(whole) => Source::of_bytes(whole),
            None => Source::ranged(self),
        }
    }
}

impl Ranged for Head<'_> {
    fn size(&self) -> u64 {
        self.file_len as u64
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        io::Read::read_exact(&mut self.bytes.get(offset as usize..).unwrap_or_default(), buffer)
    }
}

/// A buffered view that moves over a source.
pub(crate) struct Window<'a> {
    source: Source<'a>,
    buffer: Vec<u8>,
    start: u64,
    next_read: usize,
}

impl Window<'_> {
    /// The bytes from `offset` on: `at_least` so many unless the source ends first, and usually
    /// more. The caller bounds `at_least`.
    #[inline]
    pub(crate) fn at(&mut self, offset: u64, at_least: usize) -> Result<&[u8]> {
        let (file, base, len) = match self.source.0 {
            Bytes::Held(bytes) => return Ok(&bytes[offset.min(bytes.len() as u64) as usize..]),
            Bytes::Ranged { len, .. } if offset >= len => return Ok(&[]),
            Bytes::Ranged { file, start, len } => (file, start, len),
        };
        let end = offset.saturating_add(at_least as u64).min(len);
        if offset < self.start || end > self.start + self.buffer.len() as u64 {
            self.fill(file, base, offset..len, at_least)?;
        }
        Ok(&self.buffer[(offset - self.start) as usize..])
    }

    /// Whether the `len` bytes at `offset` have been read already.
    pub(crate) fn holds(&self, offset: u64, len: u64) -> bool {
        offset >= self.start && offset + len <= self.start + self.buffer.len() as u64
    }

    /// The `len` bytes at `offset`, or fewer if the source ends first.
    #[inline]
    pub(crate) fn get(&mut self, offset: u64, len: usize) -> Result<&[u8]> {
        self.at(offset, len).map(|bytes| &bytes[..len.min(bytes.len())])
    }

    fn fill(&mut self, file: &dyn Ranged, base: u64, rest: Range<u64>, least: usize) -> Result<()> {
        let held = self.buffer.len();
        let ahead = rest.start.checked_sub(self.start).filter(|_| held > 0);
        self.next_read = match ahead {
            Some(ahead) if ahead <= 2 * held as u64 => (2 * self.next_read).min(file.read_bytes()),
            _ => FIRST_READ,
        };
        let passed = ahead.map_or(held, |ahead| ahead.min(held as u64) as usize);
        self.buffer.copy_within(passed.., 0);
        let kept = held - passed;
        let len = (least.max(kept + self.next_read) as u64).min(rest.end - rest.start);
        self.buffer.resize(len as usize, 0);
        self.start = rest.start;
        read_at(file, &mut self.buffer[kept..], base + rest.start + kept as u64)
            .inspect_err(|_| self.buffer.clear())
    }
}

fn read_at(file: &dyn Ranged, buffer: &mut [u8], offset: u64) -> Result<()> {
    if buffer.is_empty() {
        return Ok(());
    }
    file.read_at(buffer, offset).map_err(|error| Error::Unreadable(error.to_string()))
}
