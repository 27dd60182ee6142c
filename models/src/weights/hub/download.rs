//! Brings one file into the cache's `blobs`, whole or not at all.
//!
//! Each process writes a partial file of its own, since on some shared file systems a lock
//! excludes nobody. That file gets the blob's name only once its length and hash are right.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::checksum;
use super::client::{Client, Remote};
use super::retry::{Backoff, Failure};
use crate::weights::Heartbeat;

/// How often a file is downloaded whole before its hash is given up on.
const ATTEMPTS: usize = 3;
/// Smaller files are downloaded with no message.
const ANNOUNCED_BYTES: u64 = 8 << 20;
const BUFFER_BYTES: usize = 1 << 20;
/// A partial file that nobody has written for so long was left by a process that ended.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

pub(super) struct Download<'a> {
    pub(super) client: &'a Client,
    /// The file's address, below the endpoint.
    pub(super) path: &'a str,
    pub(super) remote: &'a Remote,
    /// What messages call the file.
    pub(super) label: &'a str,
    pub(super) blobs: &'a Path,
    pub(super) heartbeat: &'a Heartbeat,
}

impl Download<'_> {
    /// Leaves the file in `blobs`, with its ETag for a name.
    pub(super) fn run(&self) -> Result<()> {
        let etag = &self.remote.etag;
        let blob = self.blobs.join(etag);
        let partial = self.blobs.join(format!("{etag}.{:016x}.part", fastrand::u64(..)));
        let bar = self.progress_bar()?;
        for attempt in 0..ATTEMPTS {
            // What another process left is of unknown worth, so only a hash can vouch for it.
            if attempt == 0 && checksum::is_hash(etag) && self.take_over(&partial).is_err() {
                _ = fs::remove_file(&partial);
            }
            let mut file = File::options().create(true).append(true).open(&partial)?;
            let filled = self.fill(&mut file, &bar);
            if filled.is_err() && file.metadata()?.len() == 0 {
                _ = fs::remove_file(&partial);
            }
            filled?;
            file.sync_all()?;
            let store = || -> io::Result<bool> {
                let is_right = fs::metadata(&partial)?.len() == self.remote.size
                    && checksum::matches(&partial, etag, self.heartbeat)?;
                if is_right {
                    fs::rename(&partial, &blob)?
                } else {
                    fs::remove_file(&partial)?
                }
                Ok(is_right)
            };
            let is_stored = match store() {
                // Another process finished first, and removed the partial files.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    checksum::matches(&blob, etag, self.heartbeat).unwrap_or(false) && blob.exists()
                }
                other => other?,
            };
            if is_stored {
                bar.finish_and_clear();
                self.partial_files().iter().for_each(|(path, _)| _ = fs::remove_file(path));
                return Ok(());
            }
        }
        bail!(
            "{} sent it {ATTEMPTS} times, and never with its stated length and hash ({etag})",
            self.client.host()
        )
    }

    fn partial_files(&self) -> Vec<(PathBuf, fs::Metadata)> {
        let prefix = format!("{}.", self.remote.etag);
        let is_partial = |name: &str| name.starts_with(&prefix) && name.ends_with(".part");
        let entries = fs::read_dir(self.blobs).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_str().is_some_and(is_partial))
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
            .collect()
    }

    /// Starts `own` from the longest partial file, which is copied if its writer may be running.
    fn take_over(&self, own: &Path) -> io::Result<()> {
        let longest = self.partial_files().into_iter().max_by_key(|(_, file)| file.len());
        let Some((path, metadata)) = longest else { return Ok(()) };
        if metadata.modified()?.elapsed().is_ok_and(|idle| idle > ABANDONED_AFTER) {
            return fs::rename(path, own);
        }
        let mut original = File::open(path)?;
        let mut copy = File::create(own)?;
        while io::copy(&mut Read::take(&mut original, BUFFER_BYTES as u64), &mut copy)? > 0 {
            (self.heartbeat)();
        }
        Ok(())
    }

    /// Goes on until the file is long enough. It gives up only after failures with no progress.
    fn fill(&self, file: &mut File, bar: &ProgressBar) -> Result<()> {
        let mut backoff = Backoff::new(self.heartbeat);
        let mut furthest = file.metadata()?.len();
        while file.metadata()?.len() < self.remote.size {
            let Err(failure) = self.append(file, bar) else { break };
            if file.metadata()?.len() > furthest {
                furthest = file.metadata()?.len();
                backoff.reset();
            }
            backoff.wait_after(failure)?;
        }
        Ok(())
    }

    /// Asks once for the rest of the file.
    fn append(&self, file: &mut File, bar: &ProgressBar) -> Result<(), Failure> {
        let size = self.remote.size;
        let held = file.metadata().map_err(Failure::permanent)?.len();
        let (mut position, mut body) = self.client.read(self.path, held..size)?;
        file.set_len(position).map_err(Failure::permanent)?;
        let mut buffer = vec![0; BUFFER_BYTES];
        while position < size {
            let broken = |cause: String| {
                Failure::transient(anyhow!("{position} of its {size} bytes came, and then {cause}"))
            };
            let len = match body.read(&mut buffer) {
                Ok(0) => return Err(broken("no more".into())),
                Ok(len) => len,
                Err(error) => return Err(broken(error.to_string())),
            };
            file.write_all(&buffer[..len]).map_err(Failure::permanent)?;
            position += len as u64;
            bar.set_position(position);
            (self.heartbeat)();
        }
        Ok(())
    }

    fn progress_bar(&self) -> Result<ProgressBar> {
        let size = self.remote.size;
        let message = format!("Downloading {}", self.label);
        let bar = ProgressBar::hidden();
        if size >= ANNOUNCED_BYTES && io::stderr().is_terminal() {
            let template = "{msg} {bar:20} {bytes}/{total_bytes}, {eta} left";
            bar.set_style(ProgressStyle::with_template(template)?);
            bar.set_length(size);
            bar.set_message(message);
            bar.set_draw_target(ProgressDrawTarget::stderr());
        } else if size >= ANNOUNCED_BYTES {
            _ = writeln!(io::stderr(), "{message} ({})", HumanBytes(size));
        }
        Ok(bar)
    }
}
