//! Long clips wait on disk between a model or a decoder and a job's writer, which are in one process.
//!
//! The files have no names, so nothing is left behind however the process ends.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use pipeline_datasets::output::LeaseToken;
use pipeline_datasets::storage::Storage;
use serde::{Deserialize, Serialize};

/// The most that is written or read at once, and so about what a long row holds in memory.
pub(super) const BLOCK_SAMPLES: usize = 1 << 17;

/// Names a shard's spool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SpoolOrder {
    /// The lease on the output, whose disk holds the files.
    pub lease: LeaseToken,
    /// The shard's number.
    pub shard: u64,
}

/// The spools that some plan in this process holds.
#[derive(Default)]
pub struct Spools(Mutex<Vec<Weak<Spool>>>);

impl Spools {
    /// The shard's spool, which is made unless some plan holds it already.
    pub fn open(&self, order: &SpoolOrder) -> Arc<Spool> {
        let mut all = self.0.lock();
        all.retain(|spool| spool.strong_count() > 0);
        let is_ours = |spool: &Arc<Spool>| spool.order == *order;
        let known = all.iter().filter_map(Weak::upgrade).find(is_ours);
        known.unwrap_or_else(|| {
            let spool =
                Arc::new(Spool { order: order.clone(), clips: Mutex::default(), next: 0.into() });
            all.push(Arc::downgrade(&spool));
            spool
        })
    }
}

/// One shard's finished clips, until its writer takes them.
pub struct Spool {
    order: SpoolOrder,
    clips: Mutex<HashMap<u64, Spooled>>,
    next: AtomicU64,
}

impl Spool {
    /// A scratch file for one batch's long clips.
    pub fn scratch(&self, storage: &Storage) -> Arc<Scratch> {
        Arc::new(Scratch {
            lease: self.order.lease.clone(),
            storage: storage.clone(),
            file: OnceLock::new(),
            end: 0.into(),
        })
    }

    /// Keeps a finished clip, and returns its number.
    pub fn put(&self, clip: Spooled) -> u64 {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        self.clips.lock().insert(number, clip);
        number
    }

    /// Takes out the clip with this number.
    pub fn take(&self, number: u64) -> Option<Spooled> {
        self.clips.lock().remove(&number)
    }
}

/// A clip that waits in a spool.
pub enum Spooled {
    /// The samples that a model made.
    Samples(LongClip),
    /// The file that a decoder has made already.
    Encoded(EncodedFile),
}

/// A long clip's finished audio file.
pub struct EncodedFile {
    /// The file, which has no name.
    pub file: File,
    /// How many of its samples were beyond full scale.
    pub clipped: usize,
}

/// A file that is made when it is first needed. A batch's rows share one, so that few are open.
pub struct Scratch {
    lease: LeaseToken,
    storage: Storage,
    file: OnceLock<File>,
    end: AtomicU64,
}

impl Scratch {
    fn new_file(&self) -> io::Result<File> {
        Ok(self.lease.scratch_file(&self.storage)?)
    }

    fn file(&self) -> io::Result<&File> {
        match self.file.get() {
            Some(file) => Ok(file),
            None => self.new_file().map(|file| self.file.get_or_init(|| file)),
        }
    }
}

/// A clip's samples, in blocks in a scratch file.
pub struct LongClip {
    scratch: Arc<Scratch>,
    /// Each block's offset in the file, and how many samples it has.
    blocks: Vec<(u64, usize)>,
}

impl LongClip {
    pub(super) fn new(scratch: &Arc<Scratch>) -> Self {
        Self { scratch: Arc::clone(scratch), blocks: Vec::new() }
    }

    pub(super) fn append(&mut self, samples: &[f32]) -> io::Result<()> {
        for block in samples.chunks(BLOCK_SAMPLES) {
            let offset = self.scratch.end.fetch_add(size_of_val(block) as u64, Ordering::Relaxed);
            let written = self.scratch.file()?.write_all_at(bytemuck::cast_slice(block), offset);
            written.map_err(|error| {
                let root = &self.scratch.lease.root;
                io::Error::other(format!("{root}: can't keep a long clip on disk: {error}"))
            })?;
            self.blocks.push((offset, block.len()));
        }
        Ok(())
    }

    /// How many samples it has.
    pub fn samples(&self) -> usize {
        self.blocks.iter().map(|(_, samples)| samples).sum()
    }

    /// Reads its samples back, a block at a time.
    pub fn blocks(&self) -> impl Iterator<Item = io::Result<Vec<f32>>> {
        self.blocks.iter().map(|&(offset, samples)| {
            let mut block = vec![0.0; samples];
            self.scratch.file()?.read_exact_at(bytemuck::cast_slice_mut(&mut block), offset)?;
            Ok(block)
        })
    }

    /// An empty file on the same disk, with no name either.
    pub fn file_beside(&self) -> io::Result<File> {
        self.scratch.new_file()
    }
}
