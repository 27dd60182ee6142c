//! `pipeline bench placement`: where to decode and where to run a model, by measuring each way.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use pipeline_flow::{
    Arrivals, Decoding, Flow, Input, Layout, Mode, Order, Placement, Sink, Site, Source, Workers,
};
use pipeline_operators::{Device, Manifest, ModelSpec, Stage};
use pipeline_record::statistics::Percentiles;
use pipeline_record::units::counted;
use pipeline_record::{
    Column, Description, Plot, Quantity, Rate, Record, Request, Row, Status, Trial, Verdict,
};
use pipeline_runtime::models::ModelUsage;
use pipeline_settings::{
    BatchSize, ChannelName, ColumnFlags, Copies, Count, FRAME_FLAGS, FeaturesOn, ModelFlags,
    Threads, VoiceFlag, hiding, run_command, setting,
};
use pipeline_stage::protocol::ModelInfo;
use serde::Deserialize;
use serde_json::json;

use crate::flags::{ModeFlags, RowCount, TrialFlags};
use crate::model::{self, Workload};
use crate::runner::{Benchmark, Case, Hosts, Method, Plan, Session};

const DEFAULT_MODEL: &str = "whisper";
/// The bound: the rows are in the model's process before the clock starts.
const MODEL_ONLY: &str = "model_only";
const SETTINGS: [&str; 5] = ["device", "features_on", "batch_size", "replicas", "streams"];
/// The rows of a trial are drawn from so many at the input's start.
const READ_ROWS: usize = 4096;
const MAX_TRIAL_ROWS: f64 = 20_000.0;
/// With the model only, all of a trial's audio is in its process at once: some 2 GB of waveforms.
const MAX_HELD_AUDIO_S: f64 = 32_000.0;
/// Threads that work for this share of the time are all but saturated.
const SATURATED: f64 = 0.75;
/// A model that waits for less than this, with its batches this full, is what the rest wait for.
const SELDOM: f64 = 0.15;
const WELL_FED: f64 = 0.4;

// `None` is the bound.
setting!(ModeName(Option<Mode>) = parse_mode);

fn parse_mode(text: &str) -> Result<Option<Mode>, String> {
    let names = || String::from_iter(Mode::all().map(|mode| format!(", {mode}")));
    let mode = (text.trim() != MODEL_ONLY).then(|| text.trim().parse()).transpose();
    mode.map_err(|_| format!("the modes are {MODEL_ONLY}{}", names()))
}

/// Measure a model under each placement of decoding, features and inference
#[derive(Args, Deserialize)]
#[command(mut_args = hiding(&[FRAME_FLAGS]))]
#[command(after_help = "\
Lists are crossed with each other and with the modes. With none, every mode is run, and then one \
setting at a time is varied. The model is whisper unless --model names another.

Examples:
  pipeline bench placement clips/ --model openai/whisper-tiny --quick
  pipeline bench placement clips/ --weights random --forced-length 32 --batch-size 1,64,256 --modes lazy_local
  pipeline bench placement prompts.txt --model python:voices:Speaker --replicas 1,2,4 --json")]
pub(crate) struct Flags {
    /// A folder of audio or a manifest; or prompts as CSV, JSONL or one on each line
    input: PathBuf,
    /// Run only these: model_only, and lazy_ or eager_ with local, feed, cluster or split
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    modes: Vec<ModeName>,
    #[command(flatten)]
    effort: TrialFlags,

    /// Use INPUT's first N rows [default: 32 on a CPU; on a GPU 16 batches, or 2 of speech]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    n_samples: Option<RowCount>,
    /// Passes over the rows in each trial [default: enough for 3 seconds]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    epochs: Option<Count<1_000_000>>,
    /// Average the channels, or take one, counted from 0
    #[arg(long, value_name = "mean|N", default_value = "mean", help_heading = "Workload")]
    channel: ChannelName,

    /// Where the model computes: auto, cpu, cuda or cuda:N [default: auto]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "Placement")]
    device: Vec<Device>,
    /// Where its features are computed [default: cpu]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "Placement")]
    features_on: Vec<FeaturesOn>,
    /// The most rows in a batch [default: the model's]
    #[arg(long, alias = "batch-sizes", value_name = "N,…", value_delimiter = ',')]
    #[arg(help_heading = "Placement")]
    batch_size: Vec<BatchSize>,
    /// Model processes wherever the model runs [default: 1, or one for each GPU]
    #[arg(long, value_name = "N,…", value_delimiter = ',', help_heading = "Placement")]
    replicas: Vec<Copies>,
    /// Batches that each process works on at once [default: the model's]
    #[arg(long, value_name = "N,…", value_delimiter = ',', help_heading = "Placement")]
    streams: Vec<Copies>,
    /// Threads, which local workers divide among them [default: one for each core]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    threads: Option<Threads>,
    #[command(flatten)]
    room: ModeFlags,

    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    models: ModelFlags,
    #[command(flatten)]
    voices: VoiceFlag,
}

/// One value of a swept flag.
#[derive(Clone, Copy)]
enum Setting {
    Device(Device),
    FeaturesOn(FeaturesOn),
    BatchSize(usize),
    Replicas(usize),
    Streams(usize),
}

impl Setting {
    fn apply(self, spec: &mut ModelSpec) {
        match self {
            Self::Device(device) => spec.device = device,
            Self::FeaturesOn(place) => spec.features_on_device = place == FeaturesOn::Gpu,
            Self::BatchSize(size) => spec.batch_size = Some(size),
            Self::Replicas(count) => spec.replicas = Some(count),
            Self::Streams(count) => spec.streams = Some(count),
        }
    }

    /// As it follows a mode in a name.
    fn phrase(self) -> String {
        match self {
            Self::Device(device) => format!(", {device}"),
            Self::FeaturesOn(FeaturesOn::Cpu) => ", features on cpu".into(),
            Self::FeaturesOn(FeaturesOn::Gpu) => ", features on gpu".into(),
            Self::BatchSize(size) => format!(", batch {size}"),
            Self::Replicas(count) => format!(", {}", counted(count as u64, "replica")),
            Self::Streams(count) => format!(", {}", counted(count as u64, "stream")),
        }
    }
}

pub(crate) struct Placements {
    flags: Flags,
    hosts: Hosts,
    workload: Workload,
    /// The settings that every case has.
    fixed: Vec<Setting>,
    /// It is known once a case has loaded.
    input: Option<(Manifest, Vec<ModelInfo>)>,
    owes_variations: bool,
    /// That of the case which is being measured.
    tally: Tally,
}

/// What a case's trials add up to.
#[derive(Default)]
struct Tally {
    usage_before: Vec<ModelUsage>,
    requests: Vec<Request>,
    stages: Vec<Stage>,
    /// The CPU time of reading, of decoding and of features.
    decoding_s: [f64; 3],
    read_wall_s: f64,
}

fn description() -> Description {
    let mut description = Description::new("bench placement", Rate::of_samples("samples/s"));
    description.settings = SETTINGS.map(Into::into).into();
    description.conditions = vec!["dtype".into(), "rows".into()];
    description.columns = vec![
        Column::name("mode"),
        Column::new("device", "device", Quantity::Text).minor(),
        Column::new("dtype", "dtype", Quantity::Text).minor(),
        Column::new("features", "features_on", Quantity::Text).minor(),
        Column::new("batch", "batch_size", Quantity::Count).minor(),
        Column::new("replicas", "replicas", Quantity::Count).minor(),
        Column::new("streams", "streams", Quantity::Count).minor(),
        Column::new("rows", "rows", Quantity::Count).hiding_zero().minor(),
        description.rate.column(),
        Column::new("with fill", "samples_per_s_with_fill", Quantity::Number).essential(),
        Column::new("audio s/s", "audio_s_per_s", Quantity::Number).hiding_zero().minor(),
        Column::new("p50", "latency_s.p50", Quantity::Seconds).minor(),
        Column::new("p99", "latency_s.p99", Quantity::Seconds),
        Column::new("limit", "limited_by", Quantity::Text),
        Column::new("waiting", "model_waiting", Quantity::Share),
    ];
    description.columns.extend(model::closing_columns().into_iter().chain([Column::rank()]));
    description.plots = vec![
        Plot::rates("Throughput by placement"),
        Plot::latency("p99 latency", "latency_s.p99"),
        Plot::memory(),
        Plot::busy_shares(),
        Plot::above_model_only(),
    ];
    description
}

impl Flags {
    /// The lists of settings, with `auto` as the best device that there is.
    fn sweeps(&self, best_device: Device) -> [Vec<Setting>; 5] {
        let settled = |&device| if device == Device::Auto { best_device } else { device };
        let mut devices = Vec::from_iter(self.device.iter().map(settled).map(Setting::Device));
        if devices.is_empty() {
            devices.push(Setting::Device(best_device));
        }
        [
            devices,
            self.features_on.iter().copied().map(Setting::FeaturesOn).collect(),
            self.batch_size.iter().map(|size| Setting::BatchSize(size.0)).collect(),
            self.replicas.iter().map(|count| Setting::Replicas(count.0)).collect(),
            self.streams.iter().map(|count| Setting::Streams(count.0)).collect(),
        ]
    }

    fn modes(&self) -> impl Iterator<Item = Option<Mode>> {
        let is_quick = |mode: Mode| mode.decoding == Decoding::Lazy || mode.layout == Layout::Local;
        [None].into_iter().chain(Mode::all().map(Some)).filter(move |&mode| match self.modes[..] {
            [] => !self.effort.quick || mode.is_none_or(is_quick),
            _ => self.modes.contains(&ModeName(mode)),
        })
    }

    /// A trial repeats its rows until it takes about this long.
    fn trial_s(&self) -> f64 {
        self.effort.usual_or_quick(3.0, 0.5)
    }

    /// How many different rows a trial has, for models that are placed as `spec` and say `infos`.
    fn rows_for(&self, spec: &ModelSpec, infos: &[ModelInfo]) -> usize {
        let ModelInfo { batch_size, streams, .. } = infos[0];
        let most_on_gpu = self.effort.usual_or_quick(READ_ROWS, 512);
        if let Some(rows) = self.n_samples {
            rows.0
        } else if spec.device == Device::Cpu {
            let largest = self.batch_size.iter().map(|size| size.0).max().unwrap_or(0);
            let most = |counts: &[Copies]| counts.iter().map(|count| count.0).max();
            let at_once =
                most(&self.streams).unwrap_or(streams) * most(&self.replicas).unwrap_or(1);
            self.effort.usual_or_quick(32, 8).max(largest * at_once)
        } else if infos.iter().any(|info| info.makes_audio.is_some()) {
            // Speech takes far longer for each row.
            (2 * batch_size * streams * spec.replicas.unwrap_or(1)).clamp(8, most_on_gpu)
        } else {
            (16 * batch_size).clamp(128, most_on_gpu)
        }
    }
}

impl Placements {
    /// `varied` are the settings that not every case has.
    fn case(&self, mode: Option<Mode>, varied: &[Setting]) -> Result<Case> {
        let flags = &self.flags;
        let chain = flags.models.chain_or(DEFAULT_MODEL, |spec| {
            self.fixed.iter().chain(varied).for_each(|setting| setting.apply(spec));
            prepare_spec(spec);
        })?;
        let source = Source {
            columns: flags.columns.columns()?,
            voices: flags.voices.voice.clone(),
            channel: flags.channel.0,
            arrivals: if mode.is_some() { Arrivals::AsNeeded } else { Arrivals::Preloaded },
            ..Source::new(Input::Path(flags.input.clone()))
        };
        let flow =
            Flow { seed: flags.models.seed(), ..Flow::new(source, chain.steps(), Sink::Rows) };
        let is_local = mode.is_none_or(|mode| mode.layout == Layout::Local);
        let mut placement =
            if is_local { self.hosts.local_placement() } else { self.hosts.placement() };
        placement.mode = mode.unwrap_or(placement.mode);
        placement.models = chain.placements();
        placement.cache_limit = flags.room.max_cache.map(|size| size.0);
        let workers = if is_local { &placement.workers } else { &self.hosts.named };
        let as_a_job = Placement { workers: workers.clone(), ..placement.clone() };
        let command = mode.and_then(|_| run_command(&flow, &as_a_job).ok());

        let name = mode.map_or(MODEL_ONLY.into(), |mode| mode.to_string());
        let mut case = Case::new(&name, flow, placement)?;
        case.row.name.extend(varied.iter().map(|setting| setting.phrase()));
        case.row.is_bound = mode.is_none();
        let first = &chain.specs[0];
        case.row.add(&json!({
            "device": first.device,
            "features_on": if first.features_on_device { FeaturesOn::Gpu } else { FeaturesOn::Cpu },
            "batch_size": first.batch_size,
            "replicas": first.replicas,
            "streams": first.streams,
            "run_command": command,
            "audio_s": 0.0,
            "epochs": 0,
            "trials_s": [],
            "stages": [],
            "model_waiting": null,
            "decode_busy": null,
            "limited_by": null,
        }))?;
        self.skip_if_unable(&mut case.row, &case.placement);
        Ok(case)
    }

    fn skip_if_unable(&self, row: &mut Row, placement: &Placement) {
        if let Some(reason) = self.skip_reason(row, placement).filter(|_| row.is_ok()) {
            row.fail(Status::Skipped, reason);
        }
    }

    fn skip_reason(&self, row: &Row, placement: &Placement) -> Option<&'static str> {
        let Placement { mode, models, .. } = placement;
        let infos = self.input.as_ref().map(|(_, infos)| infos);
        let decodes_apart =
            mode.decoding == Decoding::Eager || matches!(mode.layout, Layout::Feed | Layout::Split);
        if row.is_bound && models.len() > 1 {
            return Some("there are several models");
        }
        if decodes_apart && infos.is_some_and(|infos| infos[0].takes_audio.is_none()) {
            return Some("the model reads text, so nothing is decoded for it");
        }
        if mode.layout.least_workers() > self.hosts.workers() {
            return Some(match self.hosts.workers() {
                0 => "there are no workers",
                _ => "it takes two workers",
            });
        }
        let (client, workers) = self.hosts.gpus.split_at(1);
        models.iter().find_map(|model| {
            let has_gpu = |(_, gpus): &(String, Vec<_>)| match model.device {
                Device::Cuda(index) => gpus.len() > index.unwrap_or(0),
                _ => true,
            };
            match (&model.site, mode.layout) {
                _ if model.features_on_device && model.device == Device::Cpu => {
                    Some("features on a GPU need the model there")
                }
                _ if model.features_on_device
                    && infos.is_some_and(|all| all.iter().all(|info| !info.can_make_features)) =>
                {
                    Some("the model has no features of ours to move")
                }
                (Site::Workers(_), Layout::Local) => Some("a model is set to run on workers"),
                (Site::Client, _) | (Site::Auto, Layout::Local | Layout::Feed) => {
                    (!client.iter().any(has_gpu)).then_some("this machine has no such GPU")
                }
                _ => (!workers.iter().any(has_gpu)).then_some("no worker has such a GPU"),
            }
        })
    }

    /// Each differs in one way from the defaults of models that say `infos`.
    fn variations(&self, infos: &[ModelInfo]) -> Vec<Vec<Setting>> {
        let ModelInfo { batch_size, streams, device, .. } = infos[0];
        let effort = &self.flags.effort;
        let mut sizes = effort.usual_or_quick(vec![1, batch_size / 4], vec![1]);
        sizes.dedup();
        sizes.retain(|&size| size > 0 && size != batch_size);
        let mut all = Vec::from_iter(sizes.into_iter().map(|size| vec![Setting::BatchSize(size)]));
        if !effort.quick {
            all.push(vec![Setting::Streams(if streams == 1 { 2 } else { 1 })]);
        }
        all.push(vec![Setting::Replicas(2)]);
        let on_gpu = Setting::Device(Device::Cuda(None));
        all.push(vec![on_gpu, Setting::FeaturesOn(FeaturesOn::Gpu)]);
        if device == Device::Cpu {
            all.push(vec![on_gpu]);
        } else if infos.iter().all(|info| info.makes_audio.is_none()) {
            // Speech on a CPU would take many times as long as all the rest.
            all.push(vec![Setting::Device(Device::Cpu)]);
        }
        all
    }
}

fn prepare_spec(spec: &mut ModelSpec) {
    spec.halves_batch = false;
    // A trial repeats its rows, and no result may be reused.
    model::add_default_options(spec, &[("voice_cache", "false")]);
}

impl Benchmark for Placements {
    const NAME: &'static str = "placement";
    type Flags = Flags;

    async fn plan(flags: Flags) -> Result<(Self, Plan)> {
        let threads = flags.threads.map(usize::from);
        let mut workers = flags.room.running.or_local(flags.room.workers.0, threads)?;
        if flags.modes().flatten().all(|mode| mode.layout == Layout::Local) {
            workers = Workers::Threads(threads);
        }
        let hosts = Hosts::start(workers, threads).await?;
        let mut record = Record::new(Self::NAME, description());
        record.gpus = hosts.gpus.iter().filter(|(_, gpus)| !gpus.is_empty()).cloned().collect();
        let best_device = if record.gpus.is_empty() { Device::Cpu } else { Device::Cuda(None) };

        let mut fixed = Vec::new();
        let mut crossed = vec![Vec::new()];
        for sweep in flags.sweeps(best_device) {
            if sweep.len() < 2 {
                fixed.extend(sweep);
                continue;
            }
            let longer = |settings: &Vec<Setting>| {
                Vec::from_iter(sweep.iter().map(|next| [&settings[..], &[*next]].concat()))
            };
            crossed = crossed.iter().flat_map(longer).collect();
        }
        let specs = flags.models.chain_or(DEFAULT_MODEL, prepare_spec)?.specs;
        let benchmark = Self {
            workload: Workload::new(
                Some(&flags.input),
                &specs,
                flags.models.seed(),
                &flags.voices.voice,
            ),
            // With no list, only the device is fixed.
            owes_variations: flags.modes.is_empty() && crossed.len() == 1 && fixed.len() == 1,
            input: None,
            tally: Tally::default(),
            flags,
            hosts,
            fixed,
        };
        let mut cases = VecDeque::new();
        for settings in &crossed {
            for mode in benchmark.flags.modes() {
                cases.push_back(benchmark.case(mode, settings)?);
            }
        }
        Ok((benchmark, Plan { record, cases, device: None }))
    }

    fn expected_s(&self, _case: &Case, row_s: f64) -> Option<f64> {
        let flags = &self.flags;
        let rows = self.input.as_ref()?.0.len().min(flags.n_samples.map_or(32, usize::from));
        let epoch_s = rows as f64 * row_s;
        let trial_s = flags.epochs.map_or(epoch_s.max(flags.trial_s()), |n| n.0 as f64 * epoch_s);
        (!flags.effort.quick).then(|| (1 + flags.effort.count()) as f64 * trial_s)
    }

    fn revise(&mut self, _results: &mut Vec<Row>, left: &mut VecDeque<Case>) -> Result<()> {
        let Some((_, infos)) = &self.input else { return Ok(()) };
        left.iter_mut().for_each(|case| self.skip_if_unable(&mut case.row, &case.placement));
        if std::mem::take(&mut self.owes_variations) {
            for settings in self.variations(infos) {
                left.push_back(self.case(Mode::all().next(), &settings)?);
            }
        }
        Ok(())
    }

    async fn conclude(self, record: &mut Record) -> Result<()> {
        self.workload.describe(record)?;
        for index in 0..record.results.len() {
            drop_limit_that_the_bound_denies(record, index);
        }
        let verdict =
            record.judge_by(|row| Mode::all().position(|mode| mode.to_string() == row.mode));
        let advised = verdict.as_ref().map(|verdict| &record.results[verdict.advised]);
        let command = advised.and_then(|row| row.extra["run_command"].as_str()).map(String::from);
        record.recommendation = verdict.map(|verdict| {
            let run = command.as_ref().map(|command| format!("\nTo run it as a job:\n  {command}"));
            advice(record, &verdict) + &run.unwrap_or_default()
        });
        record.add(&json!({"run_command": command}))
    }
}

impl Method for Placements {
    async fn prepare(&mut self, session: &mut Session) -> Result<()> {
        model::check_comparable(&session.steps)?;
        self.workload.add_used_defaults(&session.steps);
        let infos = Vec::from_iter(session.steps.models().map(|(_, info)| info.clone()));
        let all_rows = match self.input.take() {
            Some((rows, _)) => rows,
            None => {
                let rows = self.flags.n_samples.map_or(READ_ROWS, usize::from);
                Manifest::open_for_models(&self.flags.input, session.steps.columns(), rows)?
            }
        };
        let (spec, info) = session.steps.models().next().context("there is no model")?;
        let rows = all_rows.sample(self.flags.rows_for(spec, &infos))?;
        session.row.add(&json!({"batch_size": info.batch_size, "streams": info.streams}))?;
        session.flow.source.input = Input::Rows(rows);
        self.input = Some((all_rows, infos));
        self.skip_if_unable(&mut session.row, session.engine.placement());
        Ok(())
    }

    /// Fills any cache, and finds how many epochs make a trial long enough.
    async fn warm_up(&mut self, session: &mut Session) -> Result<()> {
        // What loading took for a moment is no part of a placement's memory.
        let replicas = session.engine.model_usage(&session.steps, true).await?.len();
        if session.engine.placement().mode.decoding == Decoding::Eager {
            let start = Instant::now();
            session.progress.wait(session.engine.fill(&session.flow)).await?;
            session.row.fill_s = Some(start.elapsed().as_secs_f64());
        }
        let wanted_s = self.flags.trial_s();
        let rows = session.rows_in_pass()? as f64;
        // The bound's rows come as whole batches, so too few of them would leave streams idle, and
        // a placement whose rows trickle in to every stream would beat it.
        let info = session.info()?;
        let at_once =
            if session.row.is_bound { info.batch_size * info.streams * replicas } else { 1 };
        let least = (at_once as f64 / rows).ceil() as u64;
        let mut epochs = if self.flags.epochs.is_some() { 1 } else { least };
        let mut is_cold = true;
        let trial_epochs = loop {
            session.flow.source.order = Order::passes(epochs);
            let trial = session.pass(|_| ()).await?.trial;
            if let Some(asked) = self.flags.epochs {
                break asked.0 as u64;
            }
            let epoch_s = trial.wall_s / epochs as f64;
            // A first call can be far slower than the rest.
            if std::mem::take(&mut is_cold) && epoch_s < wanted_s {
                continue;
            }
            let mut most = MAX_TRIAL_ROWS / rows;
            if session.row.is_bound {
                let audio_s: f64 = trial.answered().map(|request| request.audio_s).sum();
                most = most.min(MAX_HELD_AUDIO_S * epochs as f64 / audio_s.abs());
            }
            let wanted = (wanted_s / epoch_s).ceil().min(most).max(1.0) as u64;
            let next = wanted.next_multiple_of(least);
            // A few rows don't fill a batch, so more of them go faster.
            if next <= 4 * epochs {
                break next;
            }
            epochs = next / 2;
        };
        session.flow.source.order = Order::passes(trial_epochs);
        session.row.epochs = Some(trial_epochs);
        let usage_before = session.engine.model_usage(&session.steps, false).await?;
        self.tally = Tally { usage_before, ..Tally::default() };
        Ok(())
    }

    fn wants_trial(&self, trials: &[Trial]) -> bool {
        trials.len() < self.flags.effort.count()
    }

    async fn trial(&mut self, session: &mut Session) -> Result<Trial> {
        let pass = session.pass(|_| ()).await?;
        let report = pass.run.report().await?;
        let times = report.times;
        let tally = &mut self.tally;
        let parts = [times.read, times.decode + times.resample + times.batch, times.features];
        tally.decoding_s.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part.as_secs_f64());
        tally.read_wall_s += times.read_wall.as_secs_f64();
        tally.stages = report.stages;
        tally.requests.extend(pass.trial.requests);
        Ok(Trial::timed(pass.trial.wall_s))
    }

    async fn summarize(&mut self, session: &mut Session) -> Result<()> {
        let tally = std::mem::take(&mut self.tally);
        tally.describe_rows(&mut session.row)?;
        tally.describe_limit(session).await
    }

    fn counts_every_gpu(&self) -> bool {
        true
    }
}

impl Tally {
    fn describe_rows(&self, row: &mut Row) -> Result<()> {
        let trials = std::mem::take(&mut row.trials);
        let epochs = row.epochs.unwrap_or(1);
        let passes = epochs * trials.len() as u64;
        let answered = || self.requests.iter().filter(|request| !request.failed);
        row.rows = self.requests.len() as u64 / passes;
        row.errors = ((self.requests.len() - answered().count()) as u64).div_ceil(passes);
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

    /// Says how busy the models and the decoders were, and names a limit if one of them plainly was.
    async fn describe_limit(&self, session: &mut Session) -> Result<()> {
        let Session { engine, steps, row, .. } = session;
        let usage = engine.model_usage(steps, false).await?;
        let wall_s: f64 = row.trials.iter().map(|trial| trial.wall_s).sum();
        let trial_rows = (row.rows * row.epochs.unwrap_or(1)) as f64;
        let shares = |(stage, (spec, info)): (usize, (&ModelSpec, &ModelInfo))| {
            let spent = |part: fn(&ModelUsage) -> f64| {
                let own = usage.iter().filter(|now| now.stage == stage);
                let then =
                    |now: &ModelUsage| self.usage_before.iter().find(|old| old.name == now.name);
                own.map(|now| part(now) - then(now).map_or(0.0, part)).sum::<f64>() / wall_s
            };
            let replicas = usage.iter().filter(|now| now.stage == stage).count() as f64;
            let capacity =
                (trial_rows / info.batch_size as f64).min(replicas * info.streams as f64);
            let waiting = 1.0 - spent(|now| now.busy_s) / replicas;
            (spec.name.clone(), waiting, spent(|now| now.batches_s) / capacity)
        };
        let all = steps.models().enumerate().map(shares);
        let busiest = all.filter(|shares| shares.1.is_finite()).min_by(|a, b| a.1.total_cmp(&b.1));
        let Some((name, waiting, fullness)) = busiest else { return Ok(()) };
        let thread_s = engine.decode_threads(steps).await? as f64 * wall_s;
        let decode_busy = self.decoding_s.iter().sum::<f64>() / thread_s;
        let limit = if decode_busy > SATURATED {
            let parts = ["read", "decode", "features"].into_iter().zip(self.decoding_s);
            parts.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(part, _)| part)
        } else if row.is_bound || waiting < SELDOM && fullness > WELL_FED || fullness > 1.0 - SELDOM
        {
            Some(if steps.models().count() == 1 { "model" } else { &name })
        } else if self.read_wall_s > SATURATED * thread_s {
            Some("read")
        } else {
            // Rows cross the network to the model only in these layouts, and then both ends wait.
            let is_apart = matches!(engine.placement().mode.layout, Layout::Feed | Layout::Split);
            (is_apart && waiting > 1.0 - WELL_FED && decode_busy < WELL_FED).then_some("transfer")
        };
        row.add(&json!({
            "replicas": usage.iter().filter(|model| model.stage == 0).count(),
            "model_waiting": waiting.clamp(0.0, 1.0),
            "decode_busy": decode_busy,
            "limited_by": limit,
        }))
    }
}

/// The bound that ran the model as a result did, on as many rows and on the same machine.
fn bound_of(record: &Record, index: usize) -> Option<usize> {
    let row = &record.results[index];
    let layout = row.mode.parse::<Mode>().ok()?.layout;
    let is_alike = |bound: &Row| {
        bound.is_bound
            && bound.is_ok()
            && bound.rows == row.rows
            && SETTINGS.iter().all(|name| bound.extra[*name] == row.extra[*name])
    };
    let is_on_client = matches!(layout, Layout::Local | Layout::Feed);
    record.results.iter().position(is_alike).filter(|_| is_on_client)
}

/// A model can look busy because it shares its cores, and then goes far below its own rate.
/// Where that rate was not measured, only idle decoders show that this was not so.
fn drop_limit_that_the_bound_denies(record: &mut Record, index: usize) {
    let own_rate = bound_of(record, index).and_then(|bound| record.results[bound].samples_per_s);
    let row = &mut record.results[index];
    let share = row.samples_per_s.zip(own_rate).map(|(rate, own_rate)| rate / own_rate);
    let are_decoders_idle = row.extra["decode_busy"].as_f64().is_none_or(|busy| busy < SELDOM);
    let is_borne_out = share.map_or(are_decoders_idle, |share| share >= 1.0 - SELDOM);
    if row.extra["limited_by"] == "model" && !is_borne_out {
        row.extra["limited_by"] = json!(null);
    }
}

/// The verdict, with how the advised placement stands to the model's own rate and what limits it.
fn advice(record: &Record, verdict: &Verdict) -> String {
    let row = &record.results[verdict.advised];
    let mut advice = record.advice(verdict);
    let beside_bound = bound_of(record, verdict.advised).and_then(|bound| {
        let rate = row.samples_per_s_with_fill.or(row.samples_per_s)?;
        let share = rate / record.results[bound].samples_per_s?;
        let ours = record.score(verdict.advised)?;
        let theirs = record.score(bound)?;
        Some(if ours.beats(&theirs) {
            " It was faster than model_only, so that run does not show the model's own rate.".into()
        } else if share < 1.0 {
            let caveat = if theirs.beats(&ours) { "" } else { ", a gap that is within the noise" };
            format!(" That is {:.0}% of the model's own rate{caveat}.", 100.0 * share)
        } else {
            " That can't be told from the model's own rate.".into()
        })
    });
    advice += &beside_bound.unwrap_or_default();
    // An eager row's limit is that of its replay, and its fill may take longer than that.
    if let Some(limit) = row.extra["limited_by"].as_str().filter(|_| row.fill_s.is_none()) {
        advice += &format!(" It is limited by {limit}.");
    }
    advice
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The advice where `lazy_local` reaches `share` of the bound's rate, and its model looked busy.
    fn advice_at(share: f64) -> String {
        let mut record = Record::new(Placements::NAME, description());
        for (mode, wall_s) in [(MODEL_ONLY, share), ("lazy_local", 1.0)] {
            let mut row = Row { rows: 10, is_bound: mode == MODEL_ONLY, ..Row::new(mode) };
            row.extra.extend(SETTINGS.map(|name| (name.into(), json!(1))));
            row.add(&json!({"limited_by": "model", "decode_busy": 0.9})).unwrap();
            row.set_trials(vec![Trial::timed(wall_s); 3]);
            record.results.push(row);
        }
        drop_limit_that_the_bound_denies(&mut record, 1);
        let verdict = record.judge(|_| true).unwrap();
        advice(&record, &verdict).split_once("samples/s. ").unwrap().1.into()
    }

    #[test]
    fn a_share_is_never_above_the_bound_and_the_model_is_the_limit_only_near_it() {
        assert_eq!(advice_at(0.66), "That is 66% of the model's own rate.");
        assert!(advice_at(0.95).ends_with("within the noise. It is limited by model."));
        assert!(advice_at(1.05).starts_with("That can't be told from the model's own rate."));
        assert!(advice_at(1.88).starts_with("It was faster than model_only"));
    }
}
