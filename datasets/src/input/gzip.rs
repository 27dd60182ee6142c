//! A file's content, whether or not it is gzipped.

use std::io::{self, BufWriter, ErrorKind, Read};
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;

use super::cursor::Cursor;
use crate::storage::{OUTAGE, Reader};
use crate::text::BLOCK_BYTES;

const MAX_BYTES: u64 = 256 << 30;
/// Past this size, the content may be at most [`MAX_RATIO`] times the file. Manifests reach about 30.
const FREE_BYTES: u64 = 512 << 20;
const MAX_RATIO: u64 = 200;

pub(super) fn is_gzip(file: &Reader) -> io::Result<bool> {
    Ok(file.read_range(0..2)? == [0x1f, 0x8b])
}

pub(super) enum Content {
    Plain(Cursor),
    Gzip { decoder: Box<MultiGzDecoder<Cursor>>, made: u64 },
}

impl Content {
    pub(super) fn new(file: &Arc<Reader>, is_gzip: bool, block_bytes: u64) -> Self {
        let cursor = Cursor::new(file, 0, block_bytes);
        match is_gzip {
            true => Self::Gzip { decoder: MultiGzDecoder::new(cursor).into(), made: 0 },
            false => Self::Plain(cursor),
        }
    }

    /// The first `len` bytes, or all if there are fewer.
    pub(super) fn head(file: &Arc<Reader>, len: u64) -> io::Result<Vec<u8>> {
        let mut head = Vec::new();
        Self::new(file, is_gzip(file)?, len).take(len).read_to_end(&mut head).map(|_| head)
    }

    /// How much of the file itself has been read.
    pub(super) fn position(&self) -> u64 {
        match self {
            Self::Plain(cursor) => cursor.position,
            Self::Gzip { decoder, .. } => decoder.get_ref().position,
        }
    }
}

impl Read for Content {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (decoder, made) = match self {
            Self::Plain(cursor) => return cursor.read(out),
            Self::Gzip { decoder, made } => (decoder, made),
        };
        let len = decoder.read(out).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => io::Error::other("the gzip data is truncated"),
            ErrorKind::InvalidInput => {
                io::Error::other(format!("the gzip data is damaged: {error}"))
            }
            _ => error,
        })?;
        *made += len as u64;
        let limit = match *made {
            ..=FREE_BYTES => return Ok(len),
            made if made > MAX_BYTES => format!("{} GiB", MAX_BYTES >> 30),
            made if made / MAX_RATIO > decoder.get_ref().position => {
                format!("{MAX_RATIO} times its own size")
            }
            _ => return Ok(len),
        };
        let cause = format!("decompressed, it is over the limit of {limit}; gunzip it first");
        Err(io::Error::new(ErrorKind::FileTooLarge, cause))
    }
}

/// The content as an unnamed temporary file. If the data is damaged, it is what comes before that.
pub(super) fn spool(file: &Arc<Reader>) -> io::Result<Reader> {
    // A full disk says nothing about any one row.
    let outage =
        |error| io::Error::new(OUTAGE, format!("it can't be decompressed in TMPDIR: {error}"));
    let mut content = Content::new(file, true, BLOCK_BYTES);
    let mut copy = BufWriter::with_capacity(1 << 20, tempfile::tempfile().map_err(outage)?);
    let mut block = vec![0; 32 << 10];
    loop {
        match content.read(&mut block) {
            Ok(0) => break,
            Ok(len) => io::Write::write_all(&mut copy, &block[..len]).map_err(outage)?,
            Err(error) if error.kind() == ErrorKind::Other => break,
            Err(error) => return Err(error),
        }
    }
    Reader::of_file(copy.into_inner().map_err(|error| outage(error.into_error()))?, None)
}
