//! One job at a time in a folder, with no lock left to clear after `kill -9`.
//!
//! On a disk the system holds the lock. In a bucket the holder rewrites an object every second, and
//! another job takes over once that stops.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use uuid::Uuid;

use super::folder::{Folder, STATE};
use super::lease::WriteLease;
use crate::error::{Error, Result};
use crate::storage::{FILES_GONE, OUTAGE, Object, if_present, is_s3};

const LOCK_FILE: &str = "__job/lock";
const STAGING_PREFIX: &str = "staging-";
const RENEWAL: Duration = Duration::from_secs(1);
const LEASE: Duration = Duration::from_secs(5);
/// A job that was just killed may take a moment to let go.
const GRACE: Duration = Duration::from_secs(1);

pub struct Lock {
    lease: WriteLease,
    hold: Hold,
}

enum Hold {
    File { _locked: File },
    Lease { stop: Option<mpsc::Sender<()>>, renewer: Option<JoinHandle<()>> },
}

impl Lock {
    /// Makes the folder if need be. Whatever earlier runs still have in hand can't be published.
    pub fn acquire(folder: &Folder) -> Result<Self> {
        let lease = WriteLease::new(folder.clone(), Uuid::new_v4().simple().to_string());
        let hold = if is_s3(&folder.root) { take_lease(&lease) } else { lock_file(&lease) };
        Ok(Self { hold: hold.map_err(Error::at(&folder.root))?, lease })
    }

    pub fn lease(&self) -> &WriteLease {
        &self.lease
    }

    /// Makes earlier claims void, so that nothing changes while the shards are counted.
    pub fn fence(&mut self) -> Result<()> {
        if let Hold::File { .. } = self.hold {
            self.lease =
                WriteLease::new(self.lease.folder.clone(), Uuid::new_v4().simple().to_string());
            restage(&self.lease).map_err(Error::at(&self.lease.folder.root))?;
        }
        Ok(())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        match &mut self.hold {
            Hold::File { .. } => _ = remove_staging(&staging(&self.lease)),
            Hold::Lease { stop, renewer } => {
                drop(stop.take());
                // If the store is down, the lease runs out by itself.
                let start = Instant::now();
                while renewer.as_ref().is_some_and(|it| !it.is_finished())
                    && start.elapsed() < GRACE
                {
                    thread::sleep(Duration::from_millis(2));
                }
            }
        }
    }
}

pub(super) fn staging(lease: &WriteLease) -> String {
    lease.folder.location(&format!("{STATE}/{STAGING_PREFIX}{}", lease.token))
}

/// Whether the run that made `lease` still has the folder.
pub(super) fn is_held(lease: &WriteLease) -> io::Result<bool> {
    let Folder { storage, root, .. } = &lease.folder;
    if !is_s3(root) {
        if storage.is_missing(&lease.folder.location(STATE)) {
            let cause = "the job's folder is not there; a worker must see it at the same path";
            return Err(io::Error::new(OUTAGE, format!("{FILES_GONE}: {cause}")));
        }
        return storage.exists(&staging(lease));
    }
    match read_lease(&storage.object(&lease.folder.location(LOCK_FILE))?) {
        // The run could read it when it began.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Err(io::Error::new(OUTAGE, format!("{FILES_GONE}: the job's lock: {error}")))
        }
        stored => Ok(stored?.is_some_and(|stored| stored.is_for(&lease.token))),
    }
}

fn busy() -> io::Error {
    io::Error::other("another job is writing to this folder")
}

fn lock_file(lease: &WriteLease) -> io::Result<Hold> {
    let folder = &lease.folder;
    fs::create_dir_all(folder.location(STATE))?;
    let file = File::options().append(true).create(true).open(folder.location(LOCK_FILE))?;
    let start = Instant::now();
    // Where a file system has no locks, the later job's `restage` stops the earlier one.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if start.elapsed() > GRACE {
            return Err(busy());
        }
        thread::sleep(GRACE / 20);
    }
    restage(lease)?;
    Ok(Hold::File { _locked: file })
}

/// A file is published by a rename out of its run's staging folder, so removing that voids the run.
fn restage(lease: &WriteLease) -> io::Result<()> {
    for entry in fs::read_dir(lease.folder.location(STATE))? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(STAGING_PREFIX) {
            remove_staging(&entry.path().to_string_lossy())?;
        }
    }
    fs::create_dir(staging(lease))
}

/// It is renamed first, since a worker may still be adding to it.
fn remove_staging(folder: &str) -> io::Result<()> {
    let void = format!("{}-void", folder.trim_end_matches("-void"));
    if_present(fs::rename(folder, &void))?;
    // NFS keeps a file that is open elsewhere. A later run removes it.
    _ = fs::remove_dir_all(void);
    Ok(())
}

#[derive(PartialEq)]
struct Lease {
    text: bytes::Bytes,
    version: Option<String>,
}

impl Lease {
    fn is_for(&self, token: &str) -> bool {
        self.text.starts_with(token.as_bytes())
    }
}

fn read_lease(object: &Object) -> io::Result<Option<Lease>> {
    let part = if_present(object.get(0..1024, None).wait())?;
    Ok(part.map(|part| Lease { text: part.bytes, version: part.version }))
}

/// Writes a lease over `last`. It is read back, since a write whose reply is lost looks refused.
fn write_lease(object: &Object, last: Option<Lease>, token: &str, beat: u64) -> io::Result<Lease> {
    let text = format!("{token} {beat}\n");
    match object.replace(last.and_then(|last| last.version), text.into()).wait() {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => read_lease(object)?.filter(|lease| lease.is_for(token)).ok_or_else(busy),
    }
}

fn take_lease(lease: &WriteLease) -> io::Result<Hold> {
    let storage = lease.folder.storage.clone();
    let token = lease.token.clone();
    let location = lease.folder.location(LOCK_FILE);
    let object = storage.object(&location)?;
    let mut found = read_lease(&object)?;
    let start = Instant::now();
    while found.is_some() && start.elapsed() < LEASE {
        thread::sleep(RENEWAL / 4);
        match read_lease(&object)? {
            None => found = None,
            now if now != found => return Err(busy()),
            _ => {}
        }
    }
    write_lease(&object, found, &token, 0)?;
    let (stop, stopped) = mpsc::channel();
    let renew = move || {
        let own = || read_lease(&object).ok().flatten().filter(|lease| lease.is_for(&token));
        for beat in 1.. {
            if stopped.recv_timeout(RENEWAL) != Err(RecvTimeoutError::Timeout) {
                break;
            }
            // A lost lease shows when the next file is published.
            _ = own().map(|last| write_lease(&object, Some(last), &token, beat));
        }
        _ = own().map(|_| storage.delete(&[location]));
    };
    let renewer = thread::Builder::new().name("lease".into()).spawn(renew)?;
    Ok(Hold::Lease { stop: Some(stop), renewer: Some(renewer) })
}
