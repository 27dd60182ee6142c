//! The numbers that stand for threads in a trace.

use parking_lot::Mutex;
use serde_json::json;

use super::spool::{Grain, Spool};

const STEPS: &str = "steps";

/// Each line's name, and whether a thread has it now.
///
/// Readers come and go with each batch. They take over the lines of those that have ended, or there
/// would be thousands.
static LINES: Mutex<Vec<(String, bool)>> = Mutex::new(Vec::new());

struct Line(usize);

impl Line {
    fn take(name: &str, spool: &Spool) -> Self {
        let mut lines = LINES.lock();
        if let Some(index) = lines.iter().position(|(own, is_taken)| own == name && !is_taken) {
            lines[index].1 = true;
            return Self(index);
        }
        let line = Self(lines.len());
        lines.push((name.into(), true));
        let event = json!({
            "name": "thread_name",
            "ph": "M",
            "pid": spool.process,
            "tid": line.id(),
            "args": {"name": name},
        });
        spool.append(&format!("{event}\n"), Grain::Coarse);
        line
    }

    /// Viewers take 0 for the kernel's idle thread.
    fn id(&self) -> u32 {
        self.0 as u32 + 1
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        LINES.lock()[self.0].1 = false;
    }
}

pub(super) fn current(spool: &Spool) -> u32 {
    thread_local!(static OWN: std::cell::OnceCell<Line> = const { std::cell::OnceCell::new() });
    let take = || match std::thread::current().name() {
        Some(name) if !name.starts_with("tokio") => Line::take(name, spool),
        _ => Line::take("engine", spool),
    };
    OWN.with(|own| own.get_or_init(take).id())
}

pub(super) fn steps(spool: &Spool) -> u32 {
    static LINE: std::sync::OnceLock<Line> = std::sync::OnceLock::new();
    LINE.get_or_init(|| Line::take(STEPS, spool)).id()
}
