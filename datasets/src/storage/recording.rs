//! An open file, as the ranged source that the audio crate reads.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use pipeline_audio::{Ranged, Source};

use super::Reader;

/// Enough that a request for part of an object is not mostly latency.
const READ_BYTES: usize = 2 << 20;

/// A file of which only the parts that a span or a header needs are read.
pub struct Recording {
    file: Reader,
    read_bytes: usize,
    keeps_index: bool,
    bytes_read: AtomicUsize,
    fault: Mutex<Option<io::Error>>,
}

impl Recording {
    /// Reads nothing yet.
    pub fn new(file: Reader) -> Self {
        Self {
            file,
            read_bytes: READ_BYTES,
            keeps_index: true,
            bytes_read: 0.into(),
            fault: None.into(),
        }
    }

    /// Sets how much is read at once, and so held, on the way through the file.
    pub fn with_read_bytes(self, read_bytes: usize) -> Self {
        Self { read_bytes, ..self }
    }

    /// For a file that is read once from end to end, whose index no span would use.
    pub fn without_index(self) -> Self {
        Self { keeps_index: false, ..self }
    }

    /// For [`pipeline_audio::Decoder::load_from`] and [`pipeline_audio::Info::probe`].
    pub fn source(&self) -> Source<'_> {
        Source::ranged(self)
    }

    /// So far.
    pub fn bytes_read(&self) -> usize {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// Why a read failed, if one did. It may be an outage, which says nothing about this file.
    pub fn take_fault(&self) -> Option<io::Error> {
        self.fault.lock().take()
    }
}

impl Ranged for Recording {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.bytes_read.fetch_add(buffer.len(), Ordering::Relaxed);
        self.file.read_at(buffer, offset).map_err(|error| {
            let copy = io::Error::new(error.kind(), error.to_string());
            *self.fault.lock() = Some(error);
            copy
        })
    }

    fn identity(&self) -> Option<u128> {
        self.keeps_index.then(|| self.file.identity()).flatten()
    }

    fn read_bytes(&self) -> usize {
        self.read_bytes
    }
}
