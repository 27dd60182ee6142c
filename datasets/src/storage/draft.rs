//! A file being written, which nobody sees until it is whole. Dropping it leaves nothing behind.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use object_store::multipart::PartId;

use super::checksum::{Checksum, Summer};
use super::s3::{Object, Pending};
use super::staged::Staged;

const PART_BYTES: usize = 8 << 20;
const PARTS_AT_ONCE: usize = 4;

pub struct Draft {
    target: Target,
    summer: Summer,
}

enum Target {
    File(Staged),
    Object(Upload),
}

impl Draft {
    pub(super) fn local(path: PathBuf, staging: &Path) -> io::Result<Self> {
        Staged::new(path, staging).map(|staged| Self::of(Target::File(staged)))
    }

    pub(super) fn upload(object: Object) -> Self {
        let (buffer, sending, sent) = Default::default();
        Self::of(Target::Object(Upload { object, id: None, buffer, sending, sent }))
    }

    fn of(target: Target) -> Self {
        Self { target, summer: Summer::default() }
    }

    /// The checksum of what has been written so far.
    pub(crate) fn checksum(&self) -> Checksum {
        self.summer.checksum()
    }

    /// Makes the file appear, and last through a power cut. `check` has the last word before that.
    pub(crate) fn publish(self, check: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        match self.target {
            Target::File(staged) => staged.publish(check),
            Target::Object(upload) => upload.finish(check),
        }
    }

    /// Makes the file appear, leaving it to [`Draft::sync_file_system`] to make it last.
    pub(crate) fn publish_unsynced(self) -> io::Result<()> {
        match self.target {
            Target::File(staged) => staged.publish_unsynced(),
            Target::Object(upload) => upload.finish(|| Ok(())),
        }
    }

    /// Syncs everything on this file's file system: for many small files, far cheaper than each.
    pub(crate) fn sync_file_system(&self) -> io::Result<()> {
        match &self.target {
            Target::File(staged) => staged.sync_file_system(),
            Target::Object(_) => Ok(()),
        }
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = match &mut self.target {
            Target::File(staged) => staged.write(bytes)?,
            Target::Object(upload) => upload.write(bytes)?,
        };
        self.summer.add(&bytes[..taken]);
        Ok(taken)
    }

    /// Publishing flushes.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Upload {
    object: Object,
    /// Set once the object has outgrown one request.
    id: Option<String>,
    buffer: Vec<u8>,
    sending: Vec<Pending<PartId>>,
    sent: Vec<PartId>,
}

impl Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // S3 allows 10,000 parts, so they grow as the object does.
        let part_bytes = PART_BYTES << (self.sent.len() / 2000);
        if self.buffer.len() >= part_bytes {
            self.send_part()?;
            self.buffer.reserve_exact(part_bytes);
        }
        let taken = bytes.len().min(part_bytes - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn send_part(&mut self) -> io::Result<()> {
        let id = match &self.id {
            Some(id) => id,
            None => self.id.insert(self.object.begin_parts()?),
        };
        if self.sending.len() == PARTS_AT_ONCE {
            self.sent.push(self.sending.remove(0).wait()?);
        }
        let (index, bytes) =
            (self.sent.len() + self.sending.len(), std::mem::take(&mut self.buffer));
        self.sending.push(self.object.put_part(id, index, bytes.into()));
        Ok(())
    }

    fn finish(mut self, check: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let Some(id) = self.id.clone() else {
            check()?;
            return self.object.put(std::mem::take(&mut self.buffer).into()).wait();
        };
        self.send_part()?;
        for part in self.sending.drain(..) {
            self.sent.push(part.wait()?);
        }
        check()?;
        self.object.complete_parts(id, std::mem::take(&mut self.sent))?;
        self.id = None;
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.sending.clear();
        if let Some(id) = self.id.take() {
            self.object.abandon_parts(id);
        }
    }
}
