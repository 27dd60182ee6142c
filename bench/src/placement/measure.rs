//! The trials of one placement.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use pipeline_operators::inference::{self, Inference, ModelUsage, PIECE_ROWS, Site};
use pipeline_operators::{Cluster, Error, Manifest, Pipeline, Report, StageTimes};

use super::options::{Layout, Mode, Options};

use super::record::Facts;
use super::tally::Tally;
use crate::inference::outputs::Outputs;
use crate::inference::record::Memory;
use crate::progress::Progress;

/// A trial repeats its rows until it takes about this long.
const TRIAL_S: f64 = 3.0;
const QUICK_TRIAL_S: f64 = 0.5;
const MAX_TRIAL_ROWS: f64 = 20_000.0;
/// With the model only, all of a trial's audio is in its process at once: some 2 GB of waveforms.
const MAX_HELD_AUDIO_S: f64 = 32_000.0;
/// Threads that work for this share of the time are all but saturated.
const SATURATED: f64 = 0.75;
/// A model that waits for less than this, with its batches this full, is what the rest wait for.
const SELDOM: f64 = 0.15;
const WELL_FED: f64 = 0.4;

pub(super) struct Setup<'a> {
    pub(super) options: &'a Options,
    pub(super) mode: Mode,
    pub(super) manifest: Manifest,
    pub(super) inference: &'a Inference,
    pub(super) model_site: Site,
    /// The workers that decode, and those that have the model.
    pub(super) clusters: [Option<Cluster>; 2],
}

/// Times are summed over the trials.
#[derive(Default)]
struct Effort {
    wall_s: f64,
    decode: [f64; 3],
    read_wall_s: f64,
}

impl Effort {
    fn add(&mut self, wall: Duration, times: &StageTimes) {
        let parts = [times.read, times.decode + times.resample + times.batch, times.features];
        self.decode.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part.as_secs_f64());
        self.wall_s += wall.as_secs_f64();
        self.read_wall_s += times.read_wall.as_secs_f64();
    }
}

impl Setup<'_> {
    /// Returns the outputs and the number of replicas. `announce` hears how long a trial will take.
    pub(super) async fn measure(
        &self,
        progress: &mut Progress,
        announce: impl FnOnce(f64),
        facts: &mut Facts,
    ) -> Result<(Outputs, usize), Error> {
        let Self { options, mode, inference, .. } = *self;
        inference::reset_peak_memory();
        for cluster in self.clusters.iter().flatten() {
            cluster.reset_peak_memory().await?;
        }
        inference.usage(true).await?;
        let mut builder = Pipeline::builder(self.manifest.clone()).batch_size(self.piece_rows());
        builder = options.threads.into_iter().fold(builder, |it, threads| it.threads(threads));
        builder = self.clusters[0].iter().fold(builder, |it, cluster| it.cluster(cluster.clone()));
        let start = Instant::now();
        let feeder = inference.feeder(if mode.is_eager { builder.eager() } else { builder });
        let feeder = progress.during("decoding", feeder).await?;
        facts.fill_s = mode.is_eager.then(|| start.elapsed().as_secs_f64());

        let trials = options.trials.unwrap_or(if options.is_quick { 1 } else { 3 });
        let (epochs, trial_s) = self.warm_up(&feeder, progress).await?;
        announce(trial_s * (trials + 1) as f64);
        let (before, mut tally, mut effort) =
            (inference.usage(false).await?, Tally::default(), Effort::default());
        for trial in 1..=trials {
            progress
                .begin(format!("trial {trial} of {trials}"), epochs * self.manifest.len() as u64);
            let (wall, report) = self.trial(&feeder, epochs, &mut tally, progress).await?;
            effort.add(wall, &report.times);
            facts.trials_s.push(wall.as_secs_f64());
            facts.stages = report.stages;
        }
        let after = inference.usage(false).await?;
        facts.epochs = epochs;
        tally.describe(epochs * trials as u64, !mode.is_model_only, facts);
        self.describe_memory(&feeder, &after, facts).await?;
        let processes = feeder.processes().await?;
        let threads =
            processes.iter().skip(usize::from(self.clusters[0].is_some())).map(|it| it.threads);
        self.find_limit(&effort, threads.sum(), [&before, &after], facts);
        Ok((tally.outputs, after.iter().filter(|usage| usage.stage == 0).count()))
    }

    /// Small, so that the model starts soon, and so that few rows wait outside its queue.
    fn piece_rows(&self) -> usize {
        let tasks = self.clusters[0].as_ref().map_or(1, Cluster::worker_count);
        tasks * self.inference.infos()[0].batch_size.min(PIECE_ROWS)
    }

    async fn trial(
        &self,
        feeder: &Pipeline,
        epochs: u64,
        tally: &mut Tally,
        progress: &mut Progress,
    ) -> Result<(Duration, Report), Error> {
        let rows_before = tally.rows;
        let result = if self.mode.is_model_only {
            let run = self.inference.run_model_only(feeder, epochs, |row| tally.add(row));
            (progress.during("running", run).await?, Report::default())
        } else {
            let is_beside = matches!(self.mode.layout, Layout::Local | Layout::Cluster);
            let consume = |row| {
                tally.add(row);
                progress.advance(1);
            };
            self.inference.run(feeder, is_beside, epochs, consume).await?
        };
        progress.end();
        match (tally.rows - rows_before, epochs * self.manifest.len() as u64) {
            (came, sent) if came == sent => Ok(result),
            (came, sent) => {
                Err(Error::Execution(format!("{sent} rows went in, and {came} came out")))
            }
        }
    }

    /// Returns the epochs for a trial, and how long that should take.
    async fn warm_up(
        &self,
        feeder: &Pipeline,
        progress: &mut Progress,
    ) -> Result<(u64, f64), Error> {
        let (rows, mut epochs, mut is_cold) = (self.manifest.len() as u64, 1, true);
        let wanted_s = if self.options.is_quick { QUICK_TRIAL_S } else { TRIAL_S };
        loop {
            let mut tally = Tally::default();
            progress.begin("warming up".into(), epochs * rows);
            let epoch_s = self.trial(feeder, epochs, &mut tally, progress).await?.0.as_secs_f64()
                / epochs as f64;
            let mut most = MAX_TRIAL_ROWS / rows as f64;
            if self.mode.is_model_only {
                most = most.min(MAX_HELD_AUDIO_S * epochs as f64 / tally.audio_s);
            }
            let next = self
                .options
                .epochs
                .unwrap_or((wanted_s / epoch_s).ceil().min(most).max(1.0) as u64);
            // A first call can be far slower than the rest.
            if std::mem::take(&mut is_cold) && epoch_s < wanted_s && self.options.epochs.is_none() {
                continue;
            }
            // A few rows don't fill a batch, so more of them go faster.
            if next <= 4 * epochs || self.options.epochs.is_some() {
                return Ok((next, next as f64 * epoch_s));
            }
            epochs = next / 2;
        }
    }

    async fn describe_memory(
        &self,
        feeder: &Pipeline,
        models: &[ModelUsage],
        facts: &mut Facts,
    ) -> Result<(), Error> {
        let engines =
            feeder.processes().await?.into_iter().chain(self.model_site.processes().await?);
        let engines: BTreeMap<_, _> = engines.map(|it| (it.name, it.peak_memory_bytes)).collect();
        facts.memory = Memory::of(engines.into_values(), models);
        if self.inference.infos().iter().any(|info| info.device != pipeline_operators::Device::Cpu)
        {
            let hosts: BTreeMap<_, _> = self.model_site.gpus().await?.into_iter().collect();
            facts.memory.gpu_driver_memory_bytes =
                Some(hosts.values().flatten().map(|gpu| gpu.used_bytes).sum());
        }
        Ok(())
    }

    fn find_limit(
        &self,
        effort: &Effort,
        threads: usize,
        [before, after]: [&[ModelUsage]; 2],
        facts: &mut Facts,
    ) {
        let infos = self.inference.infos();
        let stage_shares = |stage: usize| {
            let (mut replicas, mut busy_s, mut batches_s) = (0.0, 0.0, 0.0);
            for usage in after.iter().filter(|usage| usage.stage == stage) {
                let earlier = before.iter().find(|earlier| earlier.name == usage.name);
                replicas += 1.0;
                busy_s += usage.busy_s - earlier.map_or(0.0, |it| it.busy_s);
                batches_s += usage.batches_s - earlier.map_or(0.0, |it| it.batches_s);
            }
            let batches = (facts.rows * facts.epochs) as f64 / infos[stage].batch_size as f64;
            let capacity = batches.min(replicas * infos[stage].streams as f64);
            (stage, 1.0 - busy_s / replicas / effort.wall_s, batches_s / capacity / effort.wall_s)
        };
        let busiest = (0..infos.len())
            .map(stage_shares)
            .filter(|it| it.1.is_finite())
            .min_by(|a, b| a.1.total_cmp(&b.1));
        let Some((stage, waiting, fill)) = busiest else { return };
        let thread_s = threads as f64 * effort.wall_s;
        let decode_busy = effort.decode.iter().sum::<f64>() / thread_s;
        let parts = ["read", "decode", "features"].into_iter().zip(effort.decode);
        let limit = if decode_busy > SATURATED {
            parts.max_by(|a, b| a.1.total_cmp(&b.1)).map_or("decode", |(name, _)| name)
        } else if self.mode.is_model_only
            || waiting < SELDOM && fill > WELL_FED
            || fill > 1.0 - SELDOM
        {
            if infos.len() == 1 { "model" } else { &self.options.models[stage].name }
        } else if effort.read_wall_s > SATURATED * thread_s {
            "read"
        } else if decode_busy > WELL_FED {
            "decode"
        } else {
            "transfer"
        };
        (facts.model_waiting, facts.limited_by) =
            (Some(waiting.clamp(0.0, 1.0)), Some(limit.into()));
        facts.decode_busy = Some(decode_busy);
    }
}
