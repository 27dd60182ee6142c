//! Progress on standard error: a bar on a terminal, and otherwise a line now and then.
//! Its label and its steps are also the outline of a trace.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use pipeline_operators::secrets::hide_urls;
use pipeline_operators::trace::{self, Span};

use crate::units::{count, printable_lines};

/// Work that ends sooner shows nothing.
const QUIET_TIME: Duration = Duration::from_secs(1);
const LINE_INTERVAL: Duration = Duration::from_secs(5);

/// Writes a line to standard error. A closed one is no reason to stop.
///
/// The line may quote a user's text and may end up in a log, so it is made safe for both.
pub fn say(line: &str) {
    _ = writeln!(std::io::stderr(), "{}", printable_lines(&hide_urls(line)));
}

pub(crate) struct Progress {
    label: String,
    step: String,
    done: u64,
    total: u64,
    step_start: Instant,
    next_report: Instant,
    bar: Option<ProgressBar>,
    is_hidden: bool,
    /// Before `_whole`, so that it ends first.
    step_span: Option<Span>,
    _whole: Span,
}

impl Progress {
    pub(crate) fn new(label: String) -> Self {
        let now = Instant::now();
        Self {
            _whole: trace::step(&label),
            step_span: None,
            label,
            step: String::new(),
            done: 0,
            total: 0,
            step_start: now,
            next_report: now + QUIET_TIME,
            bar: None,
            is_hidden: false,
        }
    }

    pub(crate) fn hidden_if(self, is_hidden: bool) -> Self {
        Self { is_hidden, ..self }
    }

    /// Starts a step of `total` rows.
    pub(crate) fn begin(&mut self, step: String, total: u64) {
        self.end();
        self.step_span = Some(trace::step(&step));
        self.show(step, total);
    }

    /// Ends a step whose rows were not counted.
    pub(crate) fn end(&mut self) {
        self.step_span = None;
    }

    fn show(&mut self, step: String, total: u64) {
        (self.step, self.done, self.total, self.step_start) = (step, 0, total, Instant::now());
    }

    pub(crate) fn advance(&mut self, rows: u64) {
        self.done += rows;
        if rows > 0 && self.done >= self.total {
            self.end();
        }
        let now = Instant::now();
        if now < self.next_report || self.is_hidden {
            return;
        }
        let Self { label, step, done, total, .. } = self;
        let elapsed = now - self.step_start;
        let status = match Duration::try_from_secs_f64(
            elapsed.as_secs_f64() * total.saturating_sub(*done) as f64 / *done as f64,
        ) {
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
            self.next_report = now + Duration::from_millis(200);
        } else {
            say(&line);
            self.next_report = now + LINE_INTERVAL;
        }
    }

    /// Shows the time passing while `work`, which reports no rows, runs.
    pub(crate) async fn during<T>(&mut self, step: &str, work: impl Future<Output = T>) -> T {
        self.show(step.into(), 0);
        let _span = trace::step(step);
        let mut work = std::pin::pin!(work);
        loop {
            match tokio::time::timeout(QUIET_TIME, &mut work).await {
                Ok(result) => return result,
                Err(_) => self.advance(0),
            }
        }
    }
}
