//! The one runner: it takes a benchmark's cases in turn, and makes a record of them.
//!
//! ```text
//! plan ─┬─ check the fit ─ load ─ warm up ─ trials ─ memory ─ unload ─ compare outputs ─┬─ conclude
//!       └──────────────────────────────── for each case ────────────────────────────────┘
//! ```

mod case;
mod device;
pub(crate) mod isolation;
mod method;
mod session;

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Command};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use indicatif::HumanDuration;
use pipeline_flow::Layout;
use pipeline_record::{LoadMeter, Record, Row, Status};
use pipeline_settings::{KeyError, Keys};
use serde::de::DeserializeOwned;

pub(crate) use self::case::{Case, Failure, Measured};
pub(crate) use self::device::{DeviceUnderTest, Hosts, start_workers};
pub(crate) use self::method::{Method, Pace};
pub(crate) use self::session::Session;
use crate::outputs::References;
use crate::progress::say;

/// What a benchmark is to measure.
pub(crate) struct Plan {
    /// It has the benchmark's description, and no results yet.
    pub(crate) record: Record,
    /// The rows of the table, in order.
    pub(crate) cases: VecDeque<Case>,
    /// If all cases run on one device, each is checked against its memory.
    pub(crate) device: Option<DeviceUnderTest>,
}

/// Measures one case. A [`Method`] does so in this process, and a benchmark may instead have a child do it.
pub(crate) trait Measure: Sized {
    async fn measure(
        &mut self,
        case: Case,
        label: &str,
        on_warm: impl FnOnce(&Self, Pace),
    ) -> Measured;
}

impl<M: Method> Measure for M {
    async fn measure(
        &mut self,
        case: Case,
        label: &str,
        on_warm: impl FnOnce(&Self, Pace),
    ) -> Measured {
        method::measure(self, case, label, on_warm).await
    }
}

/// A flow under a list of placements.
pub(crate) trait Benchmark: Measure + 'static {
    /// Its subcommand, and its name in a record.
    const NAME: &'static str;
    /// With one thread, the runtime would be the limit when rows pass through it side by side.
    const RUNTIME_THREADS: usize = 4;
    /// Whether its input may be a job file, which then gives the settings that it shares with a job.
    const TAKES_JOB_FILE: bool = false;
    type Flags: Args + DeserializeOwned;

    async fn plan(flags: Self::Flags) -> Result<(Self, Plan)>;

    /// How long a case takes after loading, if one row takes `row_s`. With no GPU, the user is told.
    fn expected_s(&self, _case: &Case, _row_s: f64) -> Option<f64> {
        None
    }

    /// Changes the cases that are left, in the light of the results so far.
    fn revise(&mut self, _results: &mut Vec<Row>, _left: &mut VecDeque<Case>) -> Result<()> {
        Ok(())
    }

    /// Adds the findings and the verdict.
    async fn conclude(self, record: &mut Record) -> Result<()> {
        record.recommendation = record.judge(|_| true).map(|verdict| record.advice(&verdict));
        Ok(())
    }
}

/// A benchmark's work, which starts when it is polled. Dropping it stops all that it started.
type Work = LocalBoxFuture<'static, Result<Record>>;

/// A benchmark, as the command line sees it.
pub struct Entry {
    /// Its subcommand.
    pub name: &'static str,
    /// The threads of the runtime that its work needs.
    pub runtime_threads: usize,
    /// Whether its input may be a job file.
    pub takes_job_file: bool,
    /// Gives a command the benchmark's flags and help.
    pub add_flags: fn(Command) -> Command,
    /// Checks the settings. A placement that fails later is a row of the record, and no error.
    pub read: fn(&Keys) -> Result<Work, KeyError>,
}

impl Entry {
    pub(crate) const fn of<B: Benchmark>() -> Self {
        Self {
            name: B::NAME,
            runtime_threads: B::RUNTIME_THREADS,
            takes_job_file: B::TAKES_JOB_FILE,
            add_flags: <B::Flags as Args>::augment_args,
            read: |keys| Ok(run::<B>(keys.read()?).boxed_local()),
        }
    }
}

async fn run<B: Benchmark>(flags: B::Flags) -> Result<Record> {
    let (mut benchmark, Plan { mut record, cases: mut left, device }) = B::plan(flags).await?;
    // Only a run on the CPU is slow enough to warn of.
    let mut owes_estimate = record.gpus.is_empty();
    if let Some(device) = &device {
        left.iter_mut().for_each(|case| check_fit(device, case));
        let guess = left.iter().find_map(|case| device.cpu_times_s(case.needs.as_ref()?));
        if let Some((load_s, row_s)) = guess.filter(|_| std::mem::take(&mut owes_estimate)) {
            announce(&benchmark, left.iter(), Pace { load_s, row_s });
        }
    }
    let mut references = References::default();
    let mut has_started = false;
    let meter = LoadMeter::start();
    while let Some(case) = left.pop_front() {
        let mut row = case.row.clone();
        if row.is_ok() {
            let number = record.results.len() + 1;
            let label = format!("[{number}/{}] {}", number + left.len(), row.name);
            let on_warm = |benchmark: &B, pace| {
                if std::mem::take(&mut owes_estimate) {
                    announce(benchmark, left.iter().chain([&case]), pace);
                }
            };
            let measured = benchmark.measure(case.clone(), &label, on_warm).await;
            row = measured.row;
            has_started |= measured.was_ready;
            if !has_started && row.status == Status::Error && stands_for_all(&case, &left) {
                bail!(row.message.unwrap_or_default());
            }
            references.check(&record.results, &mut row, measured.outputs, &case.flow)?;
            if number + left.len() > 1 {
                say(&format!("{label}: {}", brief(&record, &row)));
            }
        }
        record.results.push(row);
        benchmark.revise(&mut record.results, &mut left)?;
    }
    record.other_load = meter.stop();
    references.describe(&mut record)?;
    benchmark.conclude(&mut record).await?;
    record.finish()?;
    Ok(record)
}

fn check_fit(device: &DeviceUnderTest, case: &mut Case) {
    let placed = case.needs.as_ref().zip(case.placement.models.first());
    let shortfall = placed.and_then(|(needs, placed)| device.shortfall(needs, placed));
    if let Some(shortfall) = shortfall.filter(|_| case.row.is_ok()) {
        case.row.fail(Status::Oom, shortfall);
    }
}

/// Whether all the cases would fail as one did whose models did not load, or refused the input.
/// Workers may lack a model that the client has.
fn stands_for_all(case: &Case, left: &VecDeque<Case>) -> bool {
    let layout = case.placement.mode.layout;
    let is_alike = left.iter().all(|other| other.placement.mode.layout == layout);
    case::does_more_than_decode(&case.flow) && (layout == Layout::Local || is_alike)
}

fn announce<'a>(benchmark: &impl Benchmark, cases: impl Iterator<Item = &'a Case>, pace: Pace) {
    let runnable = cases.filter(|case| case.row.is_ok());
    let each = runnable.filter_map(|case| benchmark.expected_s(case, pace.row_s));
    if let Some(total_s) = each.map(|work_s| pace.load_s + work_s).reduce(|sum, next| sum + next) {
        let total = HumanDuration(Duration::from_secs_f64(total_s.clamp(1.0, 1e12)));
        say(&format!("With no GPU, this will take about {total}."));
    }
}

/// A row in a few words, for a line of progress.
fn brief(record: &Record, row: &Row) -> String {
    let rate = &record.description.rate;
    match rate.column().cell(&serde_json::json!(row)) {
        figure if row.is_ok() => format!("{figure} {}", rate.unit),
        _ => row.status.to_string(),
    }
}
