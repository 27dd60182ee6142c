//! A file or an object as a stream, read a block at a time.

use std::io::{self, BufRead, ErrorKind, Read, Seek, SeekFrom};
use std::sync::Arc;

use crate::storage::Reader;

pub(crate) struct Cursor {
    file: Arc<Reader>,
    block_bytes: u64,
    block: Vec<u8>,
    block_start: u64,
    pub(super) position: u64,
}

impl Cursor {
    pub(crate) fn new(file: &Arc<Reader>, position: u64, block_bytes: u64) -> Self {
        Self { file: Arc::clone(file), block_bytes, block: Vec::new(), block_start: 0, position }
    }
}

impl BufRead for Cursor {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let held = self.block_start..self.block_start + self.block.len() as u64;
        if self.position >= self.file.size() {
            return Ok(&[]);
        }
        if !held.contains(&self.position) {
            let block = self.file.read_range(self.position..self.position + self.block_bytes);
            (self.block, self.block_start) =
                (self.file.check_unchanged().and(block)?, self.position);
        }
        Ok(&self.block[(self.position - self.block_start) as usize..])
    }

    fn consume(&mut self, len: usize) {
        self.position += len as u64;
    }
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(out)?;
        self.consume(len);
        Ok(len)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.file.size().checked_add_signed(step),
        };
        self.position = position.ok_or(ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
