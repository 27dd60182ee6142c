//! The file that all processes append their events to, one on each line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::time::{ClockId, clock_gettime};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// This environment variable holds the [`Settings`], as JSON.
const VARIABLE: &str = "PIPELINE_TRACE_SPOOL";
/// A process learns what the others have written each time that it has written this much.
const BYTES_BETWEEN_LOOKS: u64 = 16 << 10;

static SPOOL: OnceLock<Spool> = OnceLock::new();

/// Fine spans stop first, so that a long run still has its outline.
#[derive(Clone, Copy)]
pub(super) enum Grain {
    Fine,
    Coarse,
}

#[derive(Serialize, Deserialize)]
struct Settings {
    path: PathBuf,
    origin_ns: u64,
    limit_bytes: u64,
}

pub(super) struct Spool {
    pub(super) process: u32,
    shared: Settings,
    file: File,
    /// The file's size as last seen, with what this process has added since.
    bytes: AtomicU64,
    has_failed: AtomicBool,
}

/// All of a host's processes share this clock.
fn monotonic_ns() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Spool {
    fn open(shared: Settings) -> io::Result<()> {
        let file = File::options().append(true).open(&shared.path)?;
        let bytes = file.metadata()?.len().into();
        let spool =
            Self { process: std::process::id(), shared, file, bytes, has_failed: false.into() };
        SPOOL.set(spool).map_err(|_| io::Error::other("this process has a trace already"))
    }

    #[inline]
    pub(super) fn active() -> Option<&'static Self> {
        SPOOL.get()
    }

    pub(super) fn now(&self) -> u64 {
        monotonic_ns().saturating_sub(self.shared.origin_ns)
    }

    fn limit(&self, grain: Grain) -> u64 {
        match grain {
            Grain::Fine => self.shared.limit_bytes / 10 * 8,
            Grain::Coarse => self.shared.limit_bytes,
        }
    }

    pub(super) fn has_room_for(&self, grain: Grain) -> bool {
        self.bytes.load(Relaxed) < self.limit(grain)
    }

    pub(super) fn append(&self, lines: &str, grain: Grain) {
        if !self.has_room_for(grain) {
            return;
        }
        // A full disk must not stop the work that is being traced.
        if (&self.file).write_all(lines.as_bytes()).is_err() {
            self.has_failed.store(true, Relaxed);
        }
        let before = self.bytes.fetch_add(lines.len() as u64, Relaxed);
        let mut after = before + lines.len() as u64;
        if before / BYTES_BETWEEN_LOOKS != after / BYTES_BETWEEN_LOOKS {
            after = after.max(self.file.metadata().map_or(0, |file| file.len()));
            self.bytes.fetch_max(after, Relaxed);
        }
        // Otherwise the threads would seem to fall idle here.
        if (before + 1..=after).contains(&self.limit(Grain::Fine)) {
            let name = "the trace is full: threads' spans end here";
            let at = self.now() / 1000;
            let mark = json!({"name": name, "ph": "i", "s": "p", "pid": self.process, "ts": at});
            _ = (&self.file).write_all(format!("{mark}\n").as_bytes());
        }
    }
}

/// Starts this process's one trace. `spool` is an empty file, for the caller to remove afterwards.
///
/// # Errors
/// If the file can't be written, or a trace was started before.
pub fn start(spool: &Path, limit_bytes: u64) -> io::Result<()> {
    Spool::open(Settings { path: spool.into(), origin_ns: monotonic_ns(), limit_bytes })
}

/// Lets the process that `command` starts [`join`] this one's trace, if there is one.
pub fn pass_on(command: &mut Command) {
    if let Some(text) = Spool::active().and_then(|spool| serde_json::to_string(&spool.shared).ok())
    {
        command.env(VARIABLE, text);
    }
}

/// Adds this process, under this name, to the trace of the one that started it, if that has one.
pub fn join(name: &str) {
    let settings = std::env::var(VARIABLE).ok().and_then(|json| serde_json::from_str(&json).ok());
    if settings.is_some_and(|settings| Spool::open(settings).is_ok()) {
        super::name_process(std::process::id(), format_args!("{name}"));
    }
}

/// What is missing from a finished trace.
#[derive(Debug, Clone, Copy)]
pub struct Collected {
    /// Whether it reached its limit, so that later spans were left out.
    pub is_full: bool,
    /// Whether some events could not be written to the spool.
    pub has_gaps: bool,
}

/// Writes the events so far to `out`, with commas between them.
///
/// # Errors
/// If no trace was started, or reading or writing fails.
pub fn stop(out: &mut impl Write) -> io::Result<Collected> {
    let spool = Spool::active().ok_or(io::Error::other("no trace was started"))?;
    spool.bytes.store(u64::MAX / 2, Relaxed);
    let file = File::open(&spool.shared.path)?;
    // A worker that is slow to die may still be writing.
    let bytes = file.metadata()?.len();
    let is_whole = copy_events(BufReader::new(file.take(bytes)), out)?;
    let has_gaps = !is_whole || spool.has_failed.load(Relaxed);
    Ok(Collected { is_full: bytes >= spool.limit(Grain::Fine), has_gaps })
}

/// Leaves out lines that were cut short, and says whether all were whole.
fn copy_events(lines: impl BufRead, out: &mut impl Write) -> io::Result<bool> {
    let mut is_whole = true;
    let mut separator = "";
    for line in lines.split(b'\n') {
        let line = line?;
        if serde_json::from_slice::<IgnoredAny>(&line).is_ok() {
            out.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
            out.write_all(&line)?;
        } else {
            is_whole = false;
        }
    }
    Ok(is_whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spool_that_ends_anywhere_gives_a_list_of_its_whole_events() {
        let spool = "{\"name\":\"é\"}\n{\"name\":\"cut{\"ts\":1}\n{\"ts\":2.5}\n".as_bytes();
        for len in 0..=spool.len() {
            let mut list = b"[".to_vec();
            let is_whole = copy_events(&spool[..len], &mut list).unwrap();
            list.push(b']');
            let events: Vec<IgnoredAny> = serde_json::from_slice(&list).unwrap();
            assert_eq!(events.len(), usize::from(len >= 13) + usize::from(len >= spool.len() - 1));
            assert_eq!(is_whole, [0, 13, 14].contains(&len));
        }
    }
}
