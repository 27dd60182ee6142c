//! `pipeline bench placement`: where to decode and where to run a model, by measuring each way.

mod measure;
mod options;

mod record;
mod render;
mod sites;
mod tally;

use std::collections::VecDeque;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use pipeline_operators::inference::{Inference, Voices, check_input_exists};
use pipeline_operators::{Device, Manifest, ModelSpec};

use self::measure::Setup;
pub use self::options::{FeaturesOn, Mode, Options};
use self::options::{Layout, Placement};

use self::record::Outcome;
pub use self::record::Record;

use self::sites::{Hosts, Sites};
use crate::inference::budget::announce_cpu_time;
use crate::inference::outputs::{Agreement, Outputs, check_comparable};
use crate::inference::record::{Verdict, Workload};
use crate::progress::Progress;
use crate::record::{Head, Status};

/// Unless the user says, a trial has at most this many different rows: as usual, and with `--quick`.
const CPU_ROWS: [usize; 2] = [32, 8];
const GPU_ROWS: [usize; 2] = [4096, 512];
/// A GPU with small batches gets this many batches of rows, but no fewer than `MIN_GPU_ROWS`.
const GPU_BATCHES: usize = 16;
const MIN_GPU_ROWS: usize = 128;
/// The same where audio is made, which takes far longer for each row.
const SPEECH_BATCHES: usize = 2;
const MIN_SPEECH_ROWS: usize = 8;

struct Loaded {
    hosts: Hosts,
    specs: Vec<ModelSpec>,
    inference: Inference,
    load_s: f64,
}

struct Sweep<'a> {
    options: &'a Options,
    workload: Workload,
    voices: Voices,
    sites: Sites,
    /// The next placement uses it too, if it can.
    loaded: Option<Loaded>,
    manifest: Option<Manifest>,
    /// Whether the first model reads audio, and whether one could make its own features.
    abilities: Option<(bool, bool)>,
    results: Vec<Outcome>,
    /// By the index of their result.
    outputs: Vec<(usize, Outputs)>,
    left: VecDeque<Placement>,
}

/// `program` is the `pipeline` command, which local workers run.
///
/// # Errors
/// If the input or the model is unusable. A placement that fails is a row of the record.
pub async fn run(program: &Path, mut options: Options) -> Result<Record> {
    check_input_exists(&options.input)?;
    let voices = Voices::open(&options.voices)?;
    // A trial repeats its rows, and no result may be reused.
    for model in &mut options.models {
        model.default_options.insert("voice_cache".into(), "false".into());
    }
    let (head, sites) = (Head::new("placement"), Sites::start(program, &options).await?);
    let left = options
        .placements(if sites.gpus.is_empty() { Device::Cpu } else { Device::Cuda(None) })
        .into();
    let (loaded, manifest, abilities, results, outputs) = Default::default();
    let workload = Workload::new(Some(&options.input), &options.models, options.seed, &voices);
    let mut sweep = Sweep {
        options: &options,
        workload,
        voices,
        sites,
        loaded,
        manifest,
        abilities,
        results,
        outputs,
        left,
    };
    while let Some(placement) = sweep.left.pop_front() {
        sweep.add_result(&placement).await?;
    }
    sweep.unload().await;

    let recommendation = render::recommendation(&sweep.results);
    Ok(Record {
        head,
        gpus: sweep.sites.gpus,
        workload: sweep.workload,
        results: sweep.results,
        recommendation,
    })
}

impl Sweep<'_> {
    async fn add_result(&mut self, placement: &Placement) -> Result<()> {
        let mut outcome = Outcome::of(placement);
        match self.measure(placement, &mut outcome).await {
            Ok(None) => outcome.rates = outcome.facts.rates(),
            Ok(Some(reason)) => outcome.verdict = Verdict::new(Status::Skipped, reason),
            Err(error) => {
                let has_started = self.manifest.is_some() || placement.mode.layout != Layout::Local;
                outcome.verdict = Verdict::of_failure(error, has_started)?;
                self.unload().await;
            }
        }
        self.results.push(outcome);
        Ok(())
    }

    fn reason_to_skip(&self, placement: &Placement) -> Option<&'static str> {
        let (reads_audio, can_make_features) = self.abilities.unwrap_or((true, true));
        let Mode { layout, is_eager, is_model_only } = placement.mode;
        match placement.features_on {
            _ if is_model_only && self.options.models.len() > 1 => Some("there are several models"),
            _ if !reads_audio && (is_eager || matches!(layout, Layout::Feed | Layout::Split)) => {
                Some("the model reads text, so nothing is decoded for it")
            }
            FeaturesOn::Gpu if placement.device == Device::Cpu => {
                Some("features on a GPU need the model there")
            }
            FeaturesOn::Gpu if !can_make_features => {
                Some("the model has no features of ours to move")
            }
            _ => None,
        }
    }

    async fn unload(&mut self) {
        if let Some(loaded) = self.loaded.take() {
            // A worker that has failed holds no model.
            _ = loaded.inference.unload().await;
        }
    }

    async fn load(&mut self, placement: &Placement, hosts: &Hosts) -> Result<()> {
        let (options, specs) = (self.options, placement.specs(&self.options.models));
        if self.loaded.as_ref().is_some_and(|it| it.hosts == *hosts && it.specs == specs) {
            return Ok(());
        }
        self.unload().await;
        let (start, site) = (Instant::now(), self.sites.site(hosts)?);
        let inference = site.load(specs.clone(), options.seed, options.channel).await?;
        let (load_s, infos) = (start.elapsed().as_secs_f64(), inference.infos());
        check_comparable(&infos)?;
        if self.manifest.is_none() {
            let columns = inference.columns(&options.columns, &self.voices)?;
            let rows = options.n_samples.unwrap_or(GPU_ROWS[0]);
            self.manifest = Some(Manifest::open_for_models(&options.input, &columns, rows)?);
            self.abilities =
                Some((inference.features().is_some(), infos.iter().any(|it| it.can_make_features)));
            specs.iter().zip(&infos).for_each(|(spec, info)| self.workload.add_offers(spec, info));
            if options.varies_settings() {
                self.left.extend(placement.variations(&infos, options.is_quick));
            }
        }
        self.loaded = Some(Loaded { hosts: hosts.clone(), specs, inference, load_s });
        Ok(())
    }

    /// Returns the reason if it is skipped.
    async fn measure(
        &mut self,
        placement: &Placement,
        outcome: &mut Outcome,
    ) -> Result<Option<&'static str>> {
        let [decoders, hosts] = match self
            .reason_to_skip(placement)
            .map_or_else(|| self.sites.choose(placement), Err)
        {
            Ok(hosts) => hosts,
            Err(reason) => return Ok(Some(reason)),
        };
        self.load(placement, &hosts).await?;
        let (Some(Loaded { inference, load_s, .. }), Some(manifest), None) =
            (&self.loaded, &self.manifest, self.reason_to_skip(placement))
        else {
            return Ok(self.reason_to_skip(placement));
        };
        let (options, info) = (self.options, &inference.infos()[0]);
        (outcome.batch_size, outcome.streams, outcome.dtype) =
            (Some(info.batch_size), Some(info.streams), info.precision);
        outcome.facts.load_s = Some(*load_s);
        let rows = options.n_samples.unwrap_or(match placement.device {
            Device::Cpu => {
                CPU_ROWS[usize::from(options.is_quick)].max(options.rows_to_fill(info.streams))
            }
            _ if inference.infos().iter().any(|it| it.makes_audio.is_some()) => {
                let width = info.batch_size * info.streams * placement.replicas.unwrap_or(1);
                (SPEECH_BATCHES * width)
                    .clamp(MIN_SPEECH_ROWS, GPU_ROWS[usize::from(options.is_quick)])
            }
            _ => (GPU_BATCHES * info.batch_size)
                .clamp(MIN_GPU_ROWS, GPU_ROWS[usize::from(options.is_quick)]),
        });
        let setup = Setup {
            options,
            mode: placement.mode,
            manifest: manifest.sample(rows)?,
            inference,
            model_site: self.sites.site(&hosts)?,
            clusters: [self.sites.cluster(&decoders)?, self.sites.cluster(&hosts)?],
        };
        let (number, is_first) = (self.results.len() + 1, self.outputs.is_empty());
        let label = format!("{number}/{} {}", number + self.left.len(), render::describe(outcome));
        let runnable = 1 + self
            .left
            .iter()
            .filter(|it| self.reason_to_skip(it).is_none() && self.sites.choose(it).is_ok())
            .count();
        let announce = |each_s: f64| {
            if is_first && self.sites.gpus.is_empty() && !options.is_quick {
                announce_cpu_time(runnable as f64 * (each_s + load_s), false);
            }
        };
        let (outputs, replicas) =
            setup.measure(&mut Progress::new(label), announce, &mut outcome.facts).await?;
        outcome.replicas = Some(replicas).filter(|&count| count > 0);
        self.check(outcome, &outputs);
        self.outputs.push((self.results.len(), outputs));
        Ok(None)
    }

    fn check(&self, outcome: &mut Outcome, outputs: &Outputs) {
        if let Some(first) =
            outcome.facts.failures.first().filter(|_| outcome.facts.errors == outcome.facts.rows)
        {
            outcome.verdict = Verdict::new(Status::Error, format!("every row failed: {first}"));
            return;
        }
        // A CPU and a GPU draw different random weights.
        let earlier =
            || self.outputs.iter().filter(|(index, _)| self.results[*index].verdict.is_ok());
        let alike =
            earlier().find(|(index, _)| self.results[*index].is_exact() == outcome.is_exact());
        let reference =
            alike.or(earlier().next().filter(|_| !self.options.models[0].random_weights));
        let Some((against, theirs)) = reference else { return };
        let agreement = Agreement::of(outputs, theirs, *against);
        if outcome.is_exact()
            && alike.is_some()
            && let Some(fault) = agreement.fault(&self.results[*against].mode)
        {
            outcome.verdict = Verdict::new(Status::Error, fault);
        }
        outcome.facts.agreement = Some(agreement);
    }
}
