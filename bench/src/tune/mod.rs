//! `pipeline tune`: searches a job's placements by running it on a sample of its rows.
//!
//! It is the benchmarks' runner, with a search in place of their list.
//!
//! ```text
//! the job as it is ─ sample, space ─ challengers … ─ the winner again ─ forecast
//! ```

mod decoding;
mod forecast;
mod overrides;
mod pacing;
mod projection;
mod record;
mod sample;
mod search;
mod space;
mod trial;

use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use pipeline_datasets::output::Scratch;
use pipeline_operators::Job;
use pipeline_record::{LoadMeter, Quantity, Record, Status};
use pipeline_runtime::launch;
use pipeline_runtime::process::available_memory;
use serde::Serialize;
use tempfile::TempDir;

pub use self::overrides::{KEYS, Overrides};
use self::pacing::Effort;
pub use self::projection::Capacities;
use self::record::Outcome;
use self::sample::Survey;
use self::search::{Runner, Search, Tried};
use self::space::Space;
pub use self::trial::serve_trial;
use self::trial::{Findings, Reply, Request, Rows, Trial};
use crate::progress::{Progress, say};
use crate::runner::{Failure, isolation};
use crate::temporary::private_folder;

/// The hidden subcommand that must call [`serve_trial`]. It gets the arguments that `tune` got.
pub const TRIAL_SUBCOMMAND: &str = "__trial";

/// Parts of the budget: for a timed pass, for drawing the sample, and the most for the first
/// trial's passes. Set-up beyond its part, such as a download, is not charged.
const PASS_SHARE: f64 = 0.05;
const DRAWING_SHARE: f64 = 0.1;
const FIRST_TRIAL_SHARE: f64 = 0.7;
const SETUP_SHARE: f64 = 0.25;
const MIN_DRAWING_S: f64 = 2.0;
const MIN_PASS_S: f64 = 0.2;
const MAX_PASS_S: f64 = 30.0;
/// What is tried first when a model's own batch doesn't fit.
const FALLBACK_BATCH: usize = 8;

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Limits {
    pub max_memory_bytes: Option<u64>,
    pub max_gpu_memory_bytes: Option<u64>,
    pub max_p99_s: Option<f64>,
}

impl Limits {
    fn are_given(&self) -> bool {
        self.max_memory_bytes.or(self.max_gpu_memory_bytes).is_some() || self.max_p99_s.is_some()
    }
}

/// The flags of `pipeline tune`.
pub struct Options {
    pub budget_s: f64,
    pub limits: Limits,
    /// Those of [`KEYS`] that must stay as they are.
    pub pinned: Vec<String>,
    /// The job is about to be run, so its output folder must be fit for it.
    pub minds_output: bool,
    pub price_per_hour: Option<f64>,
    pub step_s: Option<f64>,
    pub step_rows: usize,
    pub capacities: Capacities,
}

/// Where trials write. Dropping it deletes all that, and blocks.
pub struct Workspace {
    scratch: Scratch,
    samples: TempDir,
}

impl Workspace {
    pub fn for_job(job: &Job) -> Result<Self> {
        let samples = private_folder("pipeline-tune-", &std::env::temp_dir())
            .context("a temporary folder")?;
        Ok(Self { scratch: Scratch::near(job.output())?, samples })
    }
}

/// What tuning found.
pub struct Tuned {
    pub record: Record,
    winner: Option<Overrides>,
}

impl Tuned {
    /// # Errors
    /// If nothing that was tried is within the limits.
    pub fn winner(&self) -> Result<Overrides> {
        self.winner.with_context(|| record::no_winner(&self.record))
    }
}

/// Has the runner measure each trial in a new process.
struct Children<'a> {
    workspace: &'a Workspace,
    deadline: Instant,
    survey: Survey,
}

impl Children<'_> {
    async fn ask(&self, overrides: Overrides, effort: Effort, rows: Rows) -> Reply {
        let request = Request {
            overrides,
            effort,
            scratch: self.workspace.scratch.location().into(),
            sample_file: self.workspace.samples.path().join("sample.arrow"),
            rows,
        };
        let mut arguments = vec![OsString::from(TRIAL_SUBCOMMAND)];
        arguments.extend(launch::arguments().into_iter().skip(2));
        let name = overrides.describe();
        let asking = isolation::ask::<Reply>(&arguments, &request);
        let (trial, findings) = Progress::new("tuning").during(&name, asking).await??;
        let rate = Quantity::Number.show((trial.rows - trial.errors) as f64 / trial.wall_s);
        say(&format!("tuning: {name}: {rate} samples/s"));
        Ok((trial, findings))
    }

    /// The job as it is, with smaller batches until it fits. `None` if it is finished already.
    async fn first(
        &self,
        job: &Job,
        options: &Options,
        effort: Effort,
        unfit: &mut Vec<(Overrides, Failure)>,
    ) -> Result<Option<(Trial, Findings)>> {
        let own = job.models.first().map_or(Some(job.batch_size), |spec| spec.batch_size);
        let is_pinned = options.pinned.iter().any(|key| key == "batch-size");
        let mut overrides = Overrides::default();
        loop {
            let rows = Rows::ToDraw {
                drawing_s: (DRAWING_SHARE * options.budget_s).max(MIN_DRAWING_S),
                minds_output: options.minds_output,
                decoding_s: effort.pass_s / if options.step_s.is_some() { 1.0 } else { 5.0 },
                step_rows: options.step_rows,
            };
            let size = overrides.batch_size.or(own);
            match self.ask(overrides, effort, rows).await {
                Ok((trial, found)) => {
                    return Ok(Some((trial, found.context("the first trial drew no sample")?)));
                }
                Err(Failure { status: Status::Skipped, .. }) => return Ok(None),
                Err(failure) if failure.status == Status::Oom && size != Some(1) && !is_pinned => {
                    unfit.push((overrides, failure));
                    overrides.batch_size =
                        Some(size.map_or(FALLBACK_BATCH, |size| size.div_ceil(4)));
                }
                Err(failure) => bail!(failure.message),
            }
        }
    }
}

impl Runner for Children<'_> {
    fn left_s(&self) -> f64 {
        self.deadline.saturating_duration_since(Instant::now()).as_secs_f64()
    }

    async fn run(&mut self, overrides: Overrides, effort: Effort) -> Result<Trial, Failure> {
        // A trial that is nearly done is worth a moment past the budget.
        let time = Duration::from_secs_f64(self.left_s() + effort.pass_s.min(2.0));
        let asking = self.ask(overrides, effort, Rows::Drawn(self.survey.clone()));
        let too_late = |_| Failure::new(Status::Skipped, "the --budget ended while it ran");
        Ok(tokio::time::timeout(time, asking).await.map_err(too_late)??.0)
    }
}

/// Returns `None` if the job's output folder is minded, and holds the finished job.
pub async fn run(job: &Job, options: &Options, workspace: &Workspace) -> Result<Option<Tuned>> {
    let mut record = Record::new("tune", record::description());
    let meter = LoadMeter::start();
    let start = Instant::now();
    let budget_s = options.budget_s;
    let effort = Effort {
        pass_s: (PASS_SHARE * budget_s).clamp(MIN_PASS_S, MAX_PASS_S),
        // Only in a second wave do rows queue behind others, with the memory and the wait of that.
        waves: if options.limits.are_given() { 2 } else { 1 },
        allowed_s: (FIRST_TRIAL_SHARE * budget_s).max(MIN_PASS_S),
        likely_rate: None,
        first_row: 0,
    };
    let deadline = start + Duration::from_secs_f64(budget_s);
    let mut children = Children { workspace, deadline, survey: Survey::default() };
    let mut unfit = Vec::new();
    let Some((trial, findings)) = children.first(job, options, effort, &mut unfit).await? else {
        return Ok(None);
    };
    children.survey = findings.survey.clone();
    children.deadline += Duration::from_secs_f64((trial.setup_s - SETUP_SHARE * budget_s).max(0.0));

    let mut space = Space::new(&findings.shape, &options.pinned, options.limits.are_given());
    if !unfit.is_empty() {
        space.start_with_batch(findings.shape.batch_size);
    }
    let first = Tried { point: space.start.clone(), trials: vec![trial], failure: None };
    let mut search = Search {
        space,
        shape: findings.shape.clone(),
        limits: options.limits,
        effort: Effort { waves: effort.waves.max(findings.shape.least_waves()), ..effort },
        budget_s,
        job_rows: findings.survey.census.kept_rows as usize,
        free_memory: available_memory() as f64,
        log: vec![first],
    };
    let leader = search.climb(&mut children).await;
    record.other_load = meter.stop();
    let verdict = leader.map(|leader| search.verdict(leader, record.other_load));
    let wall_s = start.elapsed().as_secs_f64();
    let outcome = Outcome { job, options, findings, unfit, search, verdict, wall_s };
    let winner = outcome.describe(&mut record)?;
    record.finish()?;
    Ok(Some(Tuned { record, winner }))
}
