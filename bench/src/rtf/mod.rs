//! `pipeline bench rtf`: one stream of a speech model, in each of its execution modes.

mod measure;
mod record;
mod render;

use std::path::PathBuf;

use anyhow::{Result, bail};
use pipeline_operators::ModelSpec;
use pipeline_operators::inference::{MemoryEstimate, Voices};

use self::measure::Speaker;
pub use self::record::Record;
use self::record::{Facts, FirstAudio, Outcome, Rates, Utterance};
use crate::inference::budget::Budget;
use crate::inference::outputs::{Outputs, Reference, is_exact};
use crate::inference::record::{Verdict, Workload};
use crate::inference::speech;
use crate::inference::stand::{Loaded, Stand};
use crate::progress::Progress;
use crate::record::{Head, Status};

const TEXT: &str = "<|speaker:2|>The ferry leaves at seven, so pack the warm coats tonight and set an alarm before you go to sleep.";
/// The one row of a model that has no modes.
const DEFAULT_MODE: &str = "default";
const OFFERS: [(&str, &str); 4] =
    [("temperature", "0.7"), ("top_p", "0.9"), ("top_k", "50"), ("voice_cache", "false")];
/// As usual, and with `--quick`.
const MAX_FRAMES: [usize; 2] = [400, 16];
const REPEATS: [usize; 2] = [3, 1];

/// What is `None` or empty has its default.
pub struct Options {
    pub model: ModelSpec,
    pub text: Option<String>,
    pub voices: Vec<PathBuf>,
    pub seed: u64,
    pub modes: Vec<String>,
    pub warm_ups: Option<usize>,
    pub runs: Option<usize>,
    pub is_quick: bool,
    pub threads: Option<usize>,
}

struct Ladder {
    model: ModelSpec,
    voices: Voices,
    seed: u64,
    stand: Stand,
    workload: Utterance,
    /// The loads that will be made.
    loads: usize,
    /// Whether the model has loaded, and taken the text.
    has_started: bool,
    results: Vec<Outcome>,
    reference: Reference,
}

/// # Errors
/// If the model, the voice or a mode's name is unusable. A mode that fails is a row of the record.
pub async fn run(options: Options) -> Result<Record> {
    let Options { model, seed, mut modes, is_quick, .. } = options;
    let (head, voices) = (Head::new("rtf"), Voices::open(&options.voices)?);
    let stand = Stand::here(model.device, options.threads, is_quick).await?;
    let mut model = speech::place(&model, 1, &OFFERS);
    model.device = stand.budget.device;
    speech::offer_length(&mut model, speech::FRAME_CAP, MAX_FRAMES[usize::from(is_quick)]);
    if is_quick {
        speech::offer_length(&mut model, speech::FORCED_LENGTH, MAX_FRAMES[1]);
    }
    if let Some(mode) = model.options.remove("mode").filter(|_| modes.is_empty()) {
        modes.push(mode);
    }
    let needs = Budget::needs(&model).or_else(|_| {
        // A small model may have no room for so many frames, and then has a lower cap of its own.
        model.default_options.remove(speech::FRAME_CAP);
        Budget::needs(&model)
    })?;
    let modes = choose_modes(&model, needs.as_ref(), modes)?;
    let workload = Utterance {
        model: Workload::of_text(&model, seed, &voices),
        text: options.text.unwrap_or(TEXT.into()),
        warm_ups: options.warm_ups.unwrap_or(REPEATS[usize::from(is_quick)]),
        runs: options.runs.unwrap_or(REPEATS[usize::from(is_quick)]),
    };
    let loads = 1 + modes.iter().filter(|(_, can_run)| *can_run).count();
    let (has_started, results, reference) = Default::default();
    let mut ladder =
        Ladder { model, voices, seed, stand, workload, loads, has_started, results, reference };
    if let Some((row_s, load_s)) = ladder.stand.cpu_times_s(needs.as_ref()) {
        ladder.announce(row_s, load_s);
    }
    for (index, (mode, can_run)) in modes.iter().enumerate() {
        let progress = Progress::new(format!("{}/{} {mode}", index + 1, modes.len()));
        ladder.add_result(mode, *can_run, progress).await?;
    }
    record::add_speed_ups(&mut ladder.results);
    let best = record::best(&ladder.results);
    let first_audio = match best {
        Some(index) => Some(ladder.first_audio(ladder.results[index].mode.clone()).await?),
        None => None,
    };
    let Ladder { stand, workload, results, .. } = ladder;
    let recommendation = best.and_then(|index| render::recommendation(&results[index]));
    Ok(Record {
        head,
        gpus: stand.gpus().await?,
        workload,
        results,
        best,
        first_audio,
        recommendation,
    })
}

/// Each mode, with whether it runs on the device. A Python stage can't say which it has.
fn choose_modes(
    model: &ModelSpec,
    needs: Option<&MemoryEstimate>,
    asked: Vec<String>,
) -> Result<Vec<(String, bool)>> {
    let mut known = match needs {
        Some(needs) => needs.modes.clone(),
        None => asked.iter().map(|mode| (mode.clone(), true)).collect(),
    };
    if known.is_empty() {
        known.push((DEFAULT_MODE.into(), true));
    }
    let names: Vec<&str> = known.iter().map(|(name, _)| name.as_str()).collect();
    if let Some(unknown) = asked.iter().find(|mode| !names.contains(&mode.as_str())) {
        bail!("{} has no mode {unknown:?}; it has {}", model.name, names.join(", "));
    }
    known.retain(|(name, _)| asked.is_empty() || asked.contains(name));
    Ok(known)
}

impl Ladder {
    fn spec(&self, mode: &str, offer: &str) -> ModelSpec {
        let mut spec = speech::place(&self.model, 1, &[(offer, "true")]);
        spec.options.extend((mode != DEFAULT_MODE).then(|| ("mode".into(), mode.into())));
        spec
    }

    fn announce(&mut self, row_s: f64, load_s: f64) {
        let rows = self.workload.warm_ups + self.workload.runs;
        self.stand.announce(self.loads as f64 * (load_s + rows as f64 * row_s));
    }

    async fn add_result(&mut self, mode: &str, can_run: bool, progress: Progress) -> Result<()> {
        let (spec, device) = (self.spec(mode, "timing"), self.stand.budget.device);
        let skip_reason = match can_run {
            true => self.stand.skip_reason(Budget::needs(&spec)?.as_ref(), &spec),
            false if self.stand.budget.gpu.is_none() => {
                Some(Verdict::new(Status::Skipped, "it needs a GPU"))
            }
            false => {
                Some(Verdict::new(Status::Skipped, "it can't run on this GPU in this precision"))
            }
        };
        let mut facts = Facts::default();
        let verdict = match skip_reason {
            Some(skip_reason) => skip_reason,
            None => match self.time(spec, progress, &mut facts).await {
                Ok(outputs) => self.check(mode, outputs, &mut facts),
                Err(error) => Verdict::of_failure(error, self.has_started)?,
            },
        };
        let rates = Rates::of(&facts);
        self.results.push(Outcome { mode: mode.into(), verdict, device, rates, facts });
        Ok(())
    }

    /// Leaves the model warm.
    async fn ready<'a>(&mut self, loaded: &'a Loaded, progress: Progress) -> Result<Speaker<'a>> {
        let Utterance { text, warm_ups, .. } = &self.workload;
        let prompt = speech::prompt(&self.model.name, loaded, text, &self.voices)?;
        self.has_started = true;
        let mut speaker = Speaker { inference: &loaded.inference, prompt, progress };
        for _ in 0..*warm_ups {
            let row = speaker.say("warming up").await?;
            self.announce(row.latency_s, loaded.load_s);
        }
        Ok(speaker)
    }

    async fn time(
        &mut self,
        spec: ModelSpec,
        mut progress: Progress,
        facts: &mut Facts,
    ) -> Result<Outputs> {
        let loaded = self.stand.load(spec, self.seed, &mut progress).await?;
        (facts.load_s, facts.dtype) = (Some(loaded.load_s), loaded.info.precision);
        self.workload.model.add_offers(&self.model, &loaded.info);
        let measure = async {
            let mut speaker = self.ready(&loaded, progress).await?;
            let outputs = speaker.time(self.workload.runs, facts).await?;
            facts.memory = self.stand.memory(&loaded.inference).await?;
            anyhow::Ok(outputs)
        };
        let outputs = measure.await;
        loaded.inference.unload().await?;
        outputs
    }

    fn check(&mut self, mode: &str, outputs: Outputs, facts: &mut Facts) -> Verdict {
        if let Some(failure) = facts.failures.first() {
            return Verdict::new(Status::Error, format!("a run failed: {failure}"));
        }
        let is_exact = is_exact(self.stand.budget.device, facts.dtype);
        let (agreement, verdict) =
            self.reference.check((self.results.len(), mode.into()), outputs, is_exact);
        facts.agreement = agreement;
        verdict
    }

    async fn first_audio(&mut self, mode: String) -> Result<FirstAudio> {
        let mut progress = Progress::new(format!("{mode}, streaming"));
        let measure = async {
            let loaded =
                self.stand.load(self.spec(&mode, "stream"), self.seed, &mut progress).await?;
            let mut speaker = self.ready(&loaded, progress).await?;
            speaker.listen(self.workload.runs).await
        };
        let (verdict, runs_s) = match measure.await {
            Ok(Some(runs_s)) => (Verdict::default(), runs_s),
            Ok(None) => (
                Verdict::new(
                    Status::Skipped,
                    "the audio came as one chunk, so it was not streamed",
                ),
                Vec::new(),
            ),
            Err(error) => (Verdict::of_failure(error, true)?, Vec::new()),
        };
        Ok(FirstAudio::new(mode, verdict, runs_s))
    }
}
