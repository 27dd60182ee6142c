//! `pipeline bench placement`: where to decode and where to run a flow's steps, by measuring each way.

mod advice;
mod flags;
mod tally;

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::Result;
use pipeline_flow::{
    Arrivals, Decoding, Flow, Input, Layout, Mode, Order, Placement, Site, Workers,
};
use pipeline_operators::{Device, Manifest, read_rows};
use pipeline_record::{Record, Row, Status, Trial};
use pipeline_settings::{FeaturesOn, run_command};
use pipeline_stage::protocol::ModelInfo;
use serde_json::{Map, Value, json};

use self::flags::{Flags, MODEL_ONLY, Setting};
use self::tally::Tally;
use crate::model::{self, Workload};
use crate::runner::{Benchmark, Case, Hosts, Method, Plan, Session};

const MAX_TRIAL_ROWS: f64 = 20_000.0;
/// With the model only, all of a trial's audio is in its process at once: some 2 GB of waveforms.
const MAX_HELD_AUDIO_S: f64 = 32_000.0;
/// While the rows of a trial pass in less than this part of its time, more different ones are taken.
const GROWTH: usize = 4;

pub(crate) struct Placements {
    flags: Flags,
    hosts: Hosts,
    workload: Workload,
    /// The settings that every case has.
    fixed: Vec<Setting>,
    /// It is known once a case has loaded.
    known: Option<Known>,
    owes_variations: bool,
    /// That of the case which is being measured.
    tally: Tally,
}

/// What the first case that loaded has shown.
struct Known {
    /// The input's first rows.
    rows: Manifest,
    infos: Vec<ModelInfo>,
    /// Whether the first step hears audio, which can then be decoded ahead of it or apart from it.
    decodes_first: bool,
    /// The different rows that every trial has at least, if they have been chosen by timing.
    least_rows: Option<usize>,
}

impl Placements {
    /// `varied` are the settings that not every case has.
    fn case(&self, mode: Option<Mode>, varied: &[Setting]) -> Result<Case> {
        let flags = &self.flags;
        let settings = [&self.fixed, varied].concat();
        let chain = flags.chain(&settings)?;
        let mut flow = flags.flow(&chain)?;
        let is_local = mode.is_none_or(|mode| mode.layout == Layout::Local);
        let mut placement =
            if is_local { self.hosts.local_placement() } else { self.hosts.placement() };
        placement.mode = mode.unwrap_or(placement.mode);
        placement.models = chain.placements();
        placement.cache_limit = flags.room.max_cache.map(|size| size.0);
        let workers = if is_local { &placement.workers } else { &self.hosts.named };
        let as_a_job = Placement { workers: workers.clone(), ..placement.clone() };
        // Only a job that has a model takes a model's settings.
        let settings = settings.iter().filter(|_| !chain.specs.is_empty());
        let keywords = mode.map(|_| keywords_of(&as_a_job, settings));
        let command = mode.and_then(|_| run_command(&flow, &as_a_job).ok());
        if mode.is_none() {
            flow.source.arrivals = Arrivals::Preloaded;
        }

        let name = mode.map_or(MODEL_ONLY.into(), |mode| mode.to_string());
        let mut case = Case::new(&name, flow, placement)?;
        case.row.name.extend(varied.iter().map(|setting| setting.phrase()));
        case.row.is_bound = mode.is_none();
        let first = chain.specs.first();
        let features_on = |on_gpu| if on_gpu { FeaturesOn::Gpu } else { FeaturesOn::Cpu };
        case.row.add(&json!({
            "device": first.map(|spec| spec.device),
            "features_on": first.map(|spec| features_on(spec.features_on_device)),
            "batch_size": first.and_then(|spec| spec.batch_size),
            "replicas": first.and_then(|spec| spec.replicas),
            "streams": first.and_then(|spec| spec.streams),
            "placement": keywords,
            "run_command": command,
            "audio_s": 0.0,
            "epochs": 0,
            "trials_s": [],
            "stages": [],
            "steps": [],
            "model_waiting": null,
            "decode_busy": null,
            "limited_by": null,
            "limiting_step": null,
        }))?;
        self.skip_if_unable(&mut case.row, &case.flow, &case.placement);
        Ok(case)
    }

    /// A few dozen rows say little of a filter or a split, and quick steps would get them in pieces
    /// far smaller than a job's. So such a flow gets as many different rows as a trial has time for.
    async fn choose_rows(&mut self, session: &mut Session) -> Result<()> {
        let Some(known) = &mut self.known else { return Ok(()) };
        let mut rows = self.flags.rows_for(&session.steps).max(known.least_rows.unwrap_or(0));
        let has_only_models = session.flow.steps.len() == known.infos.len();
        let works_on_audio =
            |info: &ModelInfo| info.takes_audio.is_some() || info.makes_audio.is_some();
        let is_audio_chain =
            has_only_models && session.steps.keeps_rows() && known.infos.iter().any(works_on_audio);
        if self.flags.n_samples.is_none() && !is_audio_chain && known.least_rows.is_none() {
            let wanted_s = self.flags.trial_s();
            let mut is_cold = true;
            while rows < known.rows.len() {
                session.flow.source.input = Input::Rows(known.rows.sample(rows)?);
                let wall_s = session.pass(|_| ()).await?.trial.wall_s;
                // A first call can be far slower than the rest.
                let deserves_another = std::mem::take(&mut is_cold) && wall_s < 4.0 * wanted_s;
                if wall_s * (GROWTH as f64) < wanted_s {
                    rows *= GROWTH;
                } else if !deserves_another {
                    break;
                }
            }
            known.least_rows = Some(rows);
        }
        session.flow.source.input = Input::Rows(known.rows.sample(rows)?);
        Ok(())
    }

    fn skip_if_unable(&self, row: &mut Row, flow: &Flow, placement: &Placement) {
        if let Some(reason) = self.skip_reason(row, flow, placement).filter(|_| row.is_ok()) {
            row.fail(Status::Skipped, reason);
        }
    }

    fn skip_reason(&self, row: &Row, flow: &Flow, placement: &Placement) -> Option<&'static str> {
        let Placement { mode, models, .. } = placement;
        let infos = self.known.as_ref().map(|known| &known.infos);
        let decodes_apart =
            mode.decoding == Decoding::Eager || matches!(mode.layout, Layout::Feed | Layout::Split);
        if row.is_bound && models.len() > 1 {
            return Some("there are several models");
        }
        if row.is_bound && flow.steps.len() > models.len() {
            return Some("there are steps other than a model");
        }
        if row.is_bound && flow.models().any(|model| placement.spec(0, model).is_function()) {
            return Some("a function takes its rows in blocks, which can't be preloaded");
        }
        if decodes_apart && self.known.as_ref().is_some_and(|known| !known.decodes_first) {
            return Some(match flow.steps.len() == models.len() {
                true => "the model reads text, so nothing is decoded for it",
                false => "the first step hears no audio, so nothing is decoded for it",
            });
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
        let Some(&ModelInfo { batch_size, streams, device, .. }) = infos.first() else {
            return Vec::new();
        };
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

/// What gives `pipeline run` a case's placement, under the names that Python has for its flags.
fn keywords_of<'a>(
    placement: &Placement,
    settings: impl Iterator<Item = &'a Setting>,
) -> Map<String, Value> {
    let mut keywords = vec![("placement", json!(placement.mode))];
    match &placement.workers {
        Workers::Threads(threads) => keywords.push(("threads", json!(threads))),
        Workers::Processes { count, threads_each, .. } => {
            keywords.extend([("workers", json!(count)), ("threads", json!(count * threads_each))]);
        }
        Workers::Running { urls, credentials } => {
            keywords.extend([("cluster", json!(urls)), ("tls_ca", json!(credentials.authority))]);
        }
        _ => {}
    }
    keywords.push(("max_cache", json!(placement.cache_limit)));
    keywords.extend(settings.map(|setting| setting.keyword()));
    let given = keywords.into_iter().filter(|(_, value)| !value.is_null());
    given.map(|(name, value)| (name.into(), value)).collect()
}

impl Benchmark for Placements {
    const NAME: &'static str = "placement";
    const TAKES_JOB_FILE: bool = true;
    type Flags = Flags;

    async fn plan(flags: Flags) -> Result<(Self, Plan)> {
        let threads = flags.threads.map(usize::from);
        let mut workers = flags.room.running.or_local(flags.room.workers.0, threads)?;
        if flags.modes().flatten().all(|mode| mode.layout == Layout::Local) {
            workers = Workers::Threads(threads);
        }
        let hosts = Hosts::start(workers, threads).await?;
        let mut record = Record::new(Self::NAME, advice::description());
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
        let specs = flags.chain(&[])?.specs;
        let benchmark = Self {
            workload: Workload::new(
                flags.input.first().map(AsRef::as_ref),
                &specs,
                flags.steps.models.seed(),
                &flags.voices.voice,
            ),
            // With no list, only the device is fixed.
            owes_variations: flags.modes.is_empty() && crossed.len() == 1 && fixed.len() == 1,
            known: None,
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
        let rows = self.known.as_ref()?.rows.len().min(flags.n_samples.map_or(32, usize::from));
        let epoch_s = rows as f64 * row_s;
        let trial_s = flags.epochs.map_or(epoch_s.max(flags.trial_s()), |n| n.0 as f64 * epoch_s);
        (!flags.effort.quick).then(|| (1 + flags.effort.count()) as f64 * trial_s)
    }

    fn revise(&mut self, _results: &mut Vec<Row>, left: &mut VecDeque<Case>) -> Result<()> {
        let Some(Known { infos, .. }) = &self.known else { return Ok(()) };
        left.iter_mut()
            .for_each(|case| self.skip_if_unable(&mut case.row, &case.flow, &case.placement));
        if std::mem::take(&mut self.owes_variations) {
            let usual = self.flags.chain(&self.fixed)?.specs;
            for settings in self.variations(infos) {
                // A model's own settings win, so a variation may change nothing.
                if self.flags.chain(&[&self.fixed[..], &settings].concat())?.specs != usual {
                    left.push_back(self.case(Mode::all().next(), &settings)?);
                }
            }
        }
        Ok(())
    }

    async fn conclude(self, record: &mut Record) -> Result<()> {
        self.workload.describe(record)?;
        advice::judge(record)
    }
}

impl Method for Placements {
    async fn prepare(&mut self, session: &mut Session) -> Result<()> {
        model::check_comparable(&session.steps)?;
        self.workload.add_used_defaults(&session.steps);
        let (rows, least_rows) = match self.known.take() {
            Some(known) => (known.rows, known.least_rows),
            None => {
                let rows = self.flags.rows_to_read();
                (read_rows(&session.flow.source.input, session.steps.columns(), rows)?, None)
            }
        };
        let infos = Vec::from_iter(session.steps.models().map(|(_, info)| info.clone()));
        if let Some(info) = infos.first() {
            session.row.add(&json!({"batch_size": info.batch_size, "streams": info.streams}))?;
        }
        let decodes_first = session.steps.first_features().is_some();
        self.known = Some(Known { rows, infos, decodes_first, least_rows });
        self.skip_if_unable(&mut session.row, &session.flow, session.engine.placement());
        Ok(())
    }

    /// Fills any cache, and finds how many epochs make a trial long enough.
    async fn warm_up(&mut self, session: &mut Session) -> Result<()> {
        // What loading took for a moment is no part of a placement's memory.
        let replicas = session.engine.model_usage(&session.steps, true).await?.len();
        self.choose_rows(session).await?;
        if session.engine.placement().mode.decoding == Decoding::Eager {
            let start = Instant::now();
            session.progress.wait(session.engine.fill(&session.flow)).await?;
            session.row.fill_s = Some(start.elapsed().as_secs_f64());
        }
        let wanted_s = self.flags.trial_s();
        let rows = session.rows_in_pass()? as f64;
        // The bound's rows come as whole batches, so too few of them would leave streams idle, and
        // a placement whose rows trickle in to every stream would beat it.
        let bound = session.steps.models().next().filter(|_| session.row.is_bound);
        let at_once = bound.map_or(1, |(_, info)| info.batch_size * info.streams * replicas);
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
        self.tally = Tally::start(session).await?;
        Ok(())
    }

    fn wants_trial(&self, trials: &[Trial]) -> bool {
        trials.len() < self.flags.effort.count()
    }

    async fn trial(&mut self, session: &mut Session) -> Result<Trial> {
        self.tally.run_trial(session).await
    }

    async fn summarize(&mut self, session: &mut Session) -> Result<()> {
        let tally = std::mem::take(&mut self.tally);
        tally.describe_rows(session)?;
        tally.describe_limit(session).await
    }

    fn counts_every_gpu(&self) -> bool {
        true
    }
}
