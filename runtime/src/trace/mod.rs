//! A timeline of the work in this process and in those that it starts, as Chrome's trace events.
//!
//! Each span is appended to a file that the processes share, in one write, as soon as it ends. So
//! nothing gathers in memory, and a process that is killed loses only the spans still open.

mod spool;
mod threads;

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};

pub use self::spool::{Collected, join, pass_on, start, stop};
use self::spool::{Grain, Spool};

/// Where a span is drawn.
enum Track {
    /// On this thread's line.
    Thread,
    /// On this process's line of steps, where spans nest.
    Steps,
    /// Beside the threads of the process with this id, where spans may overlap.
    Process(u32),
}

struct Open {
    name: Cow<'static, str>,
    track: Track,
    start_ns: u64,
    details: Option<Value>,
}

/// A stretch of work, which ends when it is dropped. With no trace, it costs one atomic load.
#[must_use]
pub struct Span(Option<Box<Open>>);

impl Span {
    #[inline]
    fn open(track: Track, name: impl FnOnce() -> Cow<'static, str>) -> Self {
        let spool = Spool::active().filter(|spool| spool.has_room_for(track.grain()));
        Self(spool.map(|spool| {
            if matches!(track, Track::Thread) {
                // The line is taken now, since a line that is free by the span's end may be in use
                // until then.
                threads::current(spool);
            }
            Box::new(Open { name: name(), track, start_ns: spool.now(), details: None })
        }))
    }

    /// Adds an object that a viewer shows when the span is clicked.
    pub fn with(mut self, details: impl FnOnce() -> Value) -> Self {
        if let Some(open) = &mut self.0 {
            open.details = Some(details());
        }
        self
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        if let Some((open, spool)) = self.0.take().and_then(|open| Some((open, Spool::active()?))) {
            spool.append(&open.events(spool), open.track.grain());
        }
    }
}

impl Track {
    fn grain(&self) -> Grain {
        if matches!(self, Self::Thread) { Grain::Fine } else { Grain::Coarse }
    }
}

impl Open {
    fn events(&self, spool: &Spool) -> String {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let start = self.start_ns;
        let end = spool.now();
        let name = Value::from(&*self.name);
        let details =
            self.details.as_ref().map_or(String::new(), |args| format!(",\"args\":{args}"));
        let event = |phase: char, pid: u32, tid: u32, at: u64, rest: &str| {
            let at = micros(at);
            format!(
                "{{\"name\":{name},\"ph\":\"{phase}\",\"pid\":{pid},\"tid\":{tid},\"ts\":{at}{rest}}}\n"
            )
        };
        let whole = |tid| {
            event(
                'X',
                spool.process,
                tid,
                start,
                &format!(",\"dur\":{}{details}", micros(end - start)),
            )
        };
        match self.track {
            Track::Thread => whole(threads::current(spool)),
            Track::Steps => whole(threads::steps(spool)),
            Track::Process(pid) => {
                let id = IDS.fetch_add(1, Ordering::Relaxed);
                let pair = format!(",\"cat\":\"pipeline\",\"id2\":{{\"local\":\"{id:#x}\"}}");
                event('b', pid, pid, start, &(pair.clone() + &details))
                    + &event('e', pid, pid, end, &pair)
            }
        }
    }
}

/// Microseconds with every digit, so that rounding never pushes a span out of the one that holds it.
fn micros(nanoseconds: u64) -> String {
    format!("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000)
}

/// Work that starts and ends on this thread, with no `await` between.
#[inline]
pub fn span(name: &'static str) -> Span {
    Span::open(Track::Thread, || name.into())
}

/// Runs `work` as a [`span`].
#[inline]
pub fn within<T>(name: &'static str, work: impl FnOnce() -> T) -> T {
    let _span = span(name);
    work()
}

/// A part of the command, such as a mode or a trial. One that starts inside another must end in it.
pub fn step(name: &str) -> Span {
    Span::open(Track::Steps, || name.to_string().into())
}

/// Work that may overlap others of its kind, in the process with this id.
pub fn task(name: &'static str, process: u32) -> Span {
    Span::open(Track::Process(process), || name.into())
}

/// Titles the process with this id.
pub fn name_process(process: u32, name: std::fmt::Arguments<'_>) {
    if let Some(spool) = Spool::active() {
        let args = json!({"name": name.to_string()});
        let event = json!({"name": "process_name", "ph": "M", "pid": process, "args": args});
        spool.append(&format!("{event}\n"), Grain::Coarse);
    }
}
