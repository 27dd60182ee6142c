//! What one placement's trials add up to, and what limited it.

use std::collections::BTreeSet;

use anyhow::Result;
use pipeline_flow::Layout;
use pipeline_operators::{RowResult, Stage, StepSummary};
use pipeline_record::statistics::Percentiles;
use pipeline_record::{Request, Trial};
use pipeline_runtime::models::ModelUsage;
use pipeline_stage::protocol::ModelInfo;
use serde_json::json;

use crate::runner::Session;
use crate::step_load::{self, Room, SATURATED, StepLoad};

/// A model that waits for less than this, with its batches this full, is what the rest wait for.
pub(super) const SELDOM: f64 = 0.15;
const WELL_FED: f64 = 0.4;

#[derive(Default)]
pub(super) struct Tally {
    usage_before: Vec<ModelUsage>,
    /// One for each row that came out.
    requests: Vec<Request>,
    /// The names of the input rows that failed, whole or in a part.
    failed_rows: BTreeSet<String>,
    stages: Vec<Stage>,
    steps: Vec<StepSummary>,
    /// The CPU time of reading, of decoding and of features.
    decoding_s: [f64; 3],
    read_wall_s: f64,
}

/// How one model spent the trials.
struct ModelShares {
    /// Its place among the models.
    number: usize,
    /// The share of the time in which it had no row.
    waiting: f64,
    /// The batches that it held, as a share of those that it could work on at once.
    fullness: f64,
}

impl ModelShares {
    fn is_saturated(&self) -> bool {
        self.waiting < SELDOM && self.fullness > WELL_FED || self.fullness > 1.0 - SELDOM
    }
}

/// The name of the input row that a row is, or is a part of.
fn input_row(mut name: &str) -> &str {
    while let Some((parent, number)) = name.rsplit_once('#')
        && number.parse::<u32>().is_ok()
    {
        name = parent;
    }
    name
}

impl Tally {
    /// Call it when the warm-up has ended.
    pub(super) async fn start(session: &Session) -> Result<Self> {
        let usage_before = session.engine.model_usage(&session.steps, false).await?;
        Ok(Self { usage_before, ..Self::default() })
    }

    pub(super) async fn run_trial(&mut self, session: &mut Session) -> Result<Trial> {
        let splits_rows = session.steps.splits_rows();
        let note_failure = |row: &mut RowResult| {
            if row.error.is_some() {
                let name = if splits_rows { input_row(&row.name) } else { &row.name };
                self.failed_rows.insert(name.into());
            }
        };
        let pass = session.pass(note_failure).await?;
        let report = pass.run.report().await?;
        let times = report.times;
        let parts = [times.read, times.decode + times.resample + times.batch, times.features];
        self.decoding_s.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part.as_secs_f64());
        self.read_wall_s += times.read_wall.as_secs_f64();
        self.stages = report.stages;
        self.add_steps(report.steps);
        self.requests.extend(pass.trial.requests);
        Ok(Trial::timed(pass.trial.wall_s))
    }

    fn add_steps(&mut self, mut steps: Vec<StepSummary>) {
        for (step, earlier) in steps.iter_mut().zip(&self.steps) {
            step.took += earlier.took;
            step.gave += earlier.gave;
            step.dropped += earlier.dropped;
            step.failed += earlier.failed;
            step.seconds += earlier.seconds;
        }
        self.steps = steps;
    }

    /// The counts and the rates are of input rows, whatever the steps make of them.
    pub(super) fn describe_rows(&self, session: &mut Session) -> Result<()> {
        let rows_in_trial = session.rows_in_pass()? as u64;
        let row = &mut session.row;
        let trials = std::mem::take(&mut row.trials);
        let epochs = row.epochs.unwrap_or(1);
        let passes = epochs * trials.len() as u64;
        let answered = || self.requests.iter().filter(|request| !request.failed);
        row.rows = rows_in_trial / epochs;
        row.errors = match session.steps.splits_rows() {
            true => self.failed_rows.len() as u64,
            false => ((self.requests.len() - answered().count()) as u64).div_ceil(passes),
        };
        row.audio_s =
            Some(answered().fold(0.0, |sum, request| sum + request.audio_s) / passes as f64);
        let trials_s = Vec::from_iter(trials.iter().map(|trial| trial.wall_s));
        row.set_trials(trials);
        // A job passes over its rows once, so one epoch pays for the whole fill.
        let pass_s = row.fill_s.zip(row.wall_s).map(|(fill, wall)| fill + wall / epochs as f64);
        row.samples_per_s_with_fill = pass_s.map(|pass_s| row.samples() as f64 / pass_s);
        if !row.is_bound {
            let first_chunk_s =
                |request: &Request| Some(request.first_chunk_s? - request.arrival_s);
            row.latency_s = Percentiles::of(&Vec::from_iter(answered().map(Request::latency_s)));
            row.first_chunk_s =
                Percentiles::of(&Vec::from_iter(answered().filter_map(first_chunk_s)));
        }
        row.add(&json!({"trials_s": trials_s, "stages": self.stages}))
    }

    /// The model that waited least.
    fn busiest_model(
        &self,
        session: &Session,
        room: &Room<'_>,
        loads: &[StepLoad],
    ) -> Option<ModelShares> {
        let row = &session.row;
        let shares = |(number, info): (usize, &ModelInfo)| {
            let own = room.replicas.iter().filter(|now| now.stage == number);
            let spent = |part: fn(&ModelUsage) -> f64| {
                let then =
                    |now: &ModelUsage| self.usage_before.iter().find(|old| old.name == now.name);
                own.clone().map(|now| part(now) - then(now).map_or(0.0, part)).sum::<f64>()
                    / room.wall_s
            };
            let replicas = own.clone().count() as f64;
            let trial_rows = match loads.iter().find(|load| load.model == Some(number)) {
                Some(load) => load.step.took as f64 / row.trials.len() as f64,
                None => (row.rows * row.epochs.unwrap_or(1)) as f64,
            };
            let capacity =
                (trial_rows / info.batch_size as f64).min(replicas * info.streams as f64);
            let waiting = 1.0 - spent(|now| now.busy_s) / replicas;
            ModelShares { number, waiting, fullness: spent(|now| now.batches_s) / capacity }
        };
        let all = session.steps.models().map(|(_, info)| info).enumerate().map(shares);
        all.filter(|model| model.waiting.is_finite()).min_by(|a, b| a.waiting.total_cmp(&b.waiting))
    }

    /// Says how busy each step and the decoders were, and names a limit if one of them plainly was.
    pub(super) async fn describe_limit(&self, session: &mut Session) -> Result<()> {
        let Session { engine, steps, flow, row, .. } = &*session;
        let room = Room {
            wall_s: row.trials.iter().map(|trial| trial.wall_s).sum(),
            threads: engine.decode_threads(steps).await?,
            replicas: &engine.model_usage(steps, false).await?,
        };
        let thread_s = room.threads as f64 * room.wall_s;
        let decoding_s = self.decoding_s.iter().sum::<f64>();
        let decode_busy = decoding_s / thread_s;
        let loads = step_load::loads(flow, &self.steps, decoding_s, &room);
        let model = self.busiest_model(session, &room, &loads);

        let parts = ["read", "decode", "features"].into_iter().zip(self.decoding_s);
        let (decoding, _) = parts.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
        let (limit, step) = if let Some(name) =
            step_load::thread_limit(&loads, &[(decoding, decode_busy)])
        {
            (Some(name), Some(name).filter(|&name| name != decoding))
        } else if let Some(model) =
            model.as_ref().filter(|model| row.is_bound || model.is_saturated())
        {
            let name = steps.models().nth(model.number).map(|(spec, _)| spec.name.as_str());
            (if flow.steps.len() == 1 { Some("model") } else { name }, name)
        } else if self.read_wall_s > SATURATED * thread_s {
            (Some("read"), None)
        } else {
            // Rows cross the network to the model only in these layouts, and then both ends wait.
            let is_apart = matches!(engine.placement().mode.layout, Layout::Feed | Layout::Split);
            let model_waits = model.as_ref().is_some_and(|model| model.waiting > 1.0 - WELL_FED);
            ((is_apart && model_waits && decode_busy < WELL_FED).then_some("transfer"), None)
        };
        let first_replicas = room.replicas.iter().filter(|replica| replica.stage == 0).count();
        let findings = json!({
            "replicas": (first_replicas > 0).then_some(first_replicas),
            "model_waiting": model.map(|model| model.waiting.clamp(0.0, 1.0)),
            "decode_busy": decode_busy,
            "limited_by": limit,
            "limiting_step": step,
            "steps": loads,
        });
        session.row.add(&findings)
    }
}
