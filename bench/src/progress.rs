//! Progress on standard error: a bar on a terminal, and otherwise a line now and then.
//! Its label and its steps are also the outline of a trace.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use pipeline_record::units::{count, printable, printable_lines};
use pipeline_runtime::trace::{self, Span};
use pipeline_stage::secrets::hide_urls;

/// Work that ends sooner shows nothing.
const QUIET_TIME: Duration = Duration::from_secs(1);
const LINE_INTERVAL: Duration = Duration::from_secs(5);
const BAR_INTERVAL: Duration = Duration::from_millis(200);

/// Writes a line to standard error. A closed one is no reason to stop.
///
/// The line may quote a user's text and may end up in a log, so it is made safe for both.
pub fn say(line: &str) {
    _ = writeln!(std::io::stderr(), "{}", printable_lines(&hide_urls(line)));
}

/// Each placement loads its models afresh, and they would repeat their warnings each time.
pub(crate) fn warn_once(warning: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(warning.clone()) {
        say(&format!("warning: {}", printable(&warning)));
    }
}

pub(crate) struct Progress {
    label: String,
    step: String,
    done: u64,
    total: u64,
    counted_since: Instant,
    next_report: Instant,
    bar: Option<ProgressBar>,
    pub(crate) is_hidden: bool,
    /// It comes before `_whole`, so that it ends first.
    step_span: Option<Span>,
    _whole: Span,
}

impl Progress {
    pub(crate) fn new(label: &str) -> Self {
        let now = Instant::now();
        Self {
            _whole: trace::step(label),
            step_span: None,
            label: label.into(),
            step: String::new(),
            done: 0,
            total: 0,
            counted_since: now,
            next_report: now + QUIET_TIME,
            bar: None,
            is_hidden: false,
        }
    }

    /// Starts a step, which lasts until the next one.
    pub(crate) fn begin(&mut self, step: &str) {
        self.step_span = None;
        self.step_span = Some(trace::step(step));
        self.step = step.into();
        self.expect(0);
    }

    /// Starts to count toward so many rows.
    pub(crate) fn expect(&mut self, rows: u64) {
        self.done = 0;
        self.total = rows;
        self.counted_since = Instant::now();
    }

    pub(crate) fn advance(&mut self, rows: usize) {
        self.done += rows as u64;
        let now = Instant::now();
        if now < self.next_report || self.is_hidden {
            return;
        }
        let Self { label, step, done, total, .. } = self;
        let elapsed = now - self.counted_since;
        let left_s = elapsed.as_secs_f64() * total.saturating_sub(*done) as f64 / *done as f64;
        let status = match Duration::try_from_secs_f64(left_s) {
            Ok(left) => {
                format!("{}/{} rows, {} left", count(*done), count(*total), HumanDuration(left))
            }
            Err(_) => format!("{} so far", HumanDuration(elapsed)),
        };
        let line = format!("{label}: {step}, {status}");
        if std::io::stderr().is_terminal() {
            let bar = self.bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template("{bar:20} {wide_msg}")
                    .unwrap_or(ProgressStyle::default_bar());
                ProgressBar::new(1000).with_style(style).with_finish(ProgressFinish::AndClear)
            });
            bar.set_position(1000 * *done / (*total).max(1));
            bar.set_message(line);
            self.next_report = now + BAR_INTERVAL;
        } else {
            say(&line);
            self.next_report = now + LINE_INTERVAL;
        }
    }

    /// Shows the time passing while `work` runs.
    pub(crate) async fn wait<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            match tokio::time::timeout(QUIET_TIME, &mut work).await {
                Ok(result) => return result,
                Err(_) => self.advance(0),
            }
        }
    }

    /// A step that is just `work`.
    pub(crate) async fn during<T>(&mut self, step: &str, work: impl Future<Output = T>) -> T {
        self.begin(step);
        self.wait(work).await
    }
}
