//! `pipeline bench concurrency`: serial requests, batches, copies of a model or streams, on one device.

mod measure;
mod options;
mod record;
mod render;

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pipeline_operators::Manifest;
use pipeline_operators::inference::{MemoryEstimate, Voices};

use self::measure::Setup;
use self::options::Strategy;
pub use self::options::{Mode, Options};
pub use self::record::Record;
use self::record::{Outcome, Rates, Traffic};

use crate::inference::budget::Budget;
use crate::inference::outputs::{Outputs, Reference, check_comparable, is_exact};
use crate::inference::record::{Verdict, Workload};
use crate::inference::stand::{Loaded, Stand};
use crate::inference::trial::{Facts, poisson_arrivals};
use crate::progress::Progress;
use crate::record::{Head, Status};

const BUILT_IN_PROMPTS: &str = include_str!("prompts.txt");
/// Of a longer file, only so many are used unless `--requests` asks for more.
const USUAL_PROMPTS: usize = 256;

struct Sweep<'a> {
    options: &'a Options,
    prompts: &'a Path,
    voices: Voices,
    stand: Stand,
    needs: Option<MemoryEstimate>,
    requests: usize,
    times: Option<Vec<Duration>>,
    /// The rows that will be tried.
    runnable: usize,
    /// Whether the model has loaded, and taken the prompts.
    has_started: bool,
    results: Vec<Outcome>,
    reference: Reference,
}

/// # Errors
/// If the prompts or the model are unusable. A strategy that fails is a row of the record.
pub async fn run(mut options: Options) -> Result<Record> {
    options.check_sweeps()?;
    let (head, mut built_in) =
        (Head::new("concurrency"), tempfile::Builder::new().suffix(".txt").tempfile()?);
    built_in.write_all(BUILT_IN_PROMPTS.as_bytes())?;
    let prompts = options.prompts.clone().unwrap_or(built_in.path().into());
    let requests = options.request_count(count_prompts(&prompts, &options)?);
    let voices = Voices::open(&options.voices)?;
    let stand = Stand::here(options.model.device, options.threads, options.is_quick).await?;
    options.model.device = stand.budget.device;
    if let Some(needs) = Budget::needs(&options.model)? {
        options.add_default_options(&needs.family);
    }
    let mut sweep = Sweep {
        options: &options,
        prompts: &prompts,
        voices,
        // Asked again, since it depends on the options.
        needs: Budget::needs(&options.model)?,
        requests,
        times: options.rate.map(|rate| poisson_arrivals(requests, rate, options.seed)),
        runnable: 0,
        stand,
        has_started: false,
        results: Vec::new(),
        reference: Reference::default(),
    };
    let strategies = options.strategies();
    sweep.runnable = strategies.iter().filter(|it| sweep.skip_reason(**it).is_none()).count();
    if let Some((row_s, load_s)) = sweep.stand.cpu_times_s(sweep.needs.as_ref()) {
        sweep.announce(row_s * requests as f64, load_s);
    }
    for (index, &strategy) in strategies.iter().enumerate() {
        let progress = Progress::new(format!("{}/{} {strategy}", index + 1, strategies.len()));
        sweep.add_result(strategy, progress).await?;
    }

    let Sweep { mut results, stand, voices, .. } = sweep;
    let workload = Traffic {
        model: Workload::new(
            options.prompts.as_deref(),
            std::slice::from_ref(&options.model),
            options.seed,
            &voices,
        ),
        requests,
        rate: options.rate,
        max_wait_s: options.rate.map(|_| options.model.max_wait.as_secs_f64()),
        max_p99_s: options.max_p99_s,
    };
    record::add_speed_ups(&mut results);
    let best = record::best(&results, &workload);
    let recommendation = render::recommendation(&results, best, &workload);
    let gpus = stand.gpus().await?;
    Ok(Record { head, gpus, workload, results, best, recommendation })
}

/// Only the loaded model can say whether the rows are prompts or audio, so either will do here.
fn count_prompts(path: &Path, options: &Options) -> Result<usize> {
    let open = |are_prompts, have_voices| {
        let mut columns = options.columns.clone();
        (columns.are_prompts, columns.have_voices) = (are_prompts, have_voices);
        Manifest::open_for_models(path, &columns, USUAL_PROMPTS)
    };
    let as_prompts = open(true, true).or_else(|_| open(true, false));
    Ok(as_prompts.or_else(|error| open(false, false).map_err(|_| error))?.len())
}

impl Sweep<'_> {
    /// Why a strategy is not worth loading the model for.
    fn skip_reason(&self, strategy: Strategy) -> Option<Verdict> {
        let (width, requests) = (strategy.width(), self.requests);
        if requests < width {
            return Some(Verdict::new(
                Status::Skipped,
                format!("it takes {width} requests to fill, and there are {requests}"),
            ));
        }
        let spec = strategy.place(self.options.model.clone());
        self.stand.skip_reason(self.needs.as_ref(), &spec)
    }

    /// `pass_s` is the time that all the requests take, one after another.
    fn announce(&mut self, pass_s: f64, load_s: f64) {
        if self.runnable > 0 {
            let last_due = self.times.iter().flatten().last().map_or(0.0, Duration::as_secs_f64);
            let each_s = load_s + pass_s + self.options.trial_count() as f64 * pass_s.max(last_due);
            self.stand.announce(self.runnable as f64 * each_s);
        }
    }

    async fn add_result(&mut self, strategy: Strategy, progress: Progress) -> Result<()> {
        let mut facts = Facts::default();
        let verdict = match self.skip_reason(strategy) {
            Some(skip_reason) => skip_reason,
            None => match self.load_and_measure(strategy, progress, &mut facts).await {
                Ok(outputs) => self.check(strategy, outputs, &mut facts),
                Err(error) => {
                    facts.trials.clear();
                    Verdict::of_failure(error, self.has_started)?
                }
            },
        };

        let (device, rates) = (self.stand.budget.device, Rates::of(&facts.trials));
        self.results.push(Outcome { strategy, verdict, device, rates, facts });
        Ok(())
    }

    /// Each strategy has processes of its own, so that their peaks are its own.
    async fn load_and_measure(
        &mut self,
        strategy: Strategy,
        mut progress: Progress,
        facts: &mut Facts,
    ) -> Result<Outputs> {
        let spec = strategy.place(self.options.model.clone());
        let loaded = self.stand.load(spec, self.options.seed, &mut progress).await?;
        check_comparable(&loaded.inference.infos())?;
        facts.load_s = Some(loaded.load_s);
        let outputs = self.measure(strategy, &loaded, progress, facts).await;
        loaded.inference.unload().await?;
        outputs
    }

    async fn measure(
        &mut self,
        strategy: Strategy,
        loaded: &Loaded,
        progress: Progress,
        facts: &mut Facts,
    ) -> Result<Outputs> {
        let (options, Loaded { inference, info, .. }) = (self.options, loaded);
        let columns = inference.columns(&options.columns, &self.voices)?;
        ensure!(
            columns.are_prompts || options.prompts.is_some(),
            "{} hears audio, so give it a folder or a manifest with --prompts",
            options.model.name
        );
        let prompts = Manifest::open_for_models(self.prompts, &columns, self.requests)?;
        self.has_started = true;
        loaded.check_batch(strategy.batch_size, strategy.streams)?;
        facts.dtype = info.precision;

        let (times, requests, start) = (self.times.clone(), self.requests, Instant::now());
        let mut setup =
            Setup { strategy, inference, prompts, requests, times: times.as_deref(), progress };
        let sound = setup.warm_up().await?;
        self.announce(start.elapsed().as_secs_f64(), facts.load_s.unwrap_or_default());
        setup.warm_up_other_sizes(&sound).await?;
        facts.warm_up_s = Some(start.elapsed().as_secs_f64());
        let (trials, mut outputs) = (options.trial_count(), Outputs::new());
        for trial in 1..=trials {
            outputs = setup.trial(format!("trial {trial} of {trials}"), facts).await?;
        }
        facts.memory = self.stand.memory(inference).await?;
        Ok(outputs)
    }

    fn check(&mut self, strategy: Strategy, outputs: Outputs, facts: &mut Facts) -> Verdict {
        if let Some(verdict) = Verdict::if_all_failed(&facts.trials, &facts.failures) {
            return verdict;
        }
        let (result, is_exact) = (
            (self.results.len(), strategy.to_string()),
            is_exact(self.stand.budget.device, facts.dtype),
        );
        let (agreement, verdict) = self.reference.check(result, outputs, is_exact);
        facts.agreement = agreement;
        verdict
    }
}
