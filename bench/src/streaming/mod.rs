//! `pipeline bench streaming`: how many live voices a device carries, and how long each listener waits.

mod options;
mod record;
mod render;
mod voice;

use std::path::Path;

use anyhow::{Result, ensure};
use pipeline_operators::ModelSpec;
use pipeline_operators::inference::{MemoryEstimate, Voices};

pub use self::options::{Mode, Options};
pub use self::record::Record;
use self::record::{Broadcast, Outcome, Rates};
use crate::inference::budget::Budget;
use crate::inference::listening::listen;
use crate::inference::outputs::{Outputs, Reference, is_exact};
use crate::inference::record::{Verdict, Workload};
use crate::inference::speech;
use crate::inference::stand::{Loaded, Stand};
use crate::inference::trial::Facts;
use crate::progress::Progress;
use crate::record::{Head, Status};

const TEXT: &str = "सुबह की पहली रेलगाड़ी आज समय पर पहुँची। यात्री चाय पीकर अपने गाँव की ओर निकल पड़े और स्टेशन फिर से शांत हो गया।";
const OFFERS: [(&str, &str); 3] = [("stream", "true"), ("ddpm_steps", "20"), ("cfg_scale", "1.3")];
const VOICE_CACHE: &str = "voice_cache";
const QUICK_FRAMES: usize = 8;

struct Sweep {
    model: ModelSpec,
    seed: u64,
    voices: Voices,
    /// Then a model that takes no voice goes without.
    is_voice_generated: bool,
    is_remote: bool,
    rows: Vec<(Mode, usize)>,
    stand: Stand,
    workload: Broadcast,
    /// Whether the model has loaded, and taken the text.
    has_started: bool,
    results: Vec<Outcome>,
    reference: Reference,
}

/// `program` is the `pipeline` command, which local workers run.
///
/// # Errors
/// If the model or the voice is unusable. A batch size that fails is a row of the record.
pub async fn run(program: &Path, options: Options) -> Result<Record> {
    let (head, rows, trials) = (Head::new("streaming"), options.sweep(), options.trial_count());
    let Options { model, seed, is_quick, threads, workers, .. } = options;
    ensure!(
        !model.options.contains_key(VOICE_CACHE),
        "this benchmark sets voice_cache; give --voice-cache"
    );
    let generated = options.voices.is_none().then(voice::generate).transpose()?;
    let own = generated.iter().map(|file| file.path().into()).collect();
    let voices = Voices::open(&options.voices.unwrap_or(own))?;
    let (cluster, is_remote) = (workers.start(program, threads).await?, !workers.urls.is_empty());
    let worker_count = cluster.as_ref().map_or(0, |cluster| cluster.worker_count());
    let stand = Stand::new(cluster, !is_remote, model.device, threads, is_quick).await?;
    let mut model = speech::place(&model, 1, &OFFERS);
    model.device = stand.budget.device;
    if is_quick {
        speech::offer_length(&mut model, speech::FORCED_LENGTH, QUICK_FRAMES);
    }
    model
        .default_options
        .extend(generated.as_ref().map(|_| ("voice_text".into(), voice::TRANSCRIPT.into())));
    // Running workers may have the built-in models where this machine has not.
    let needs =
        Budget::needs(&model).or_else(|error| if is_remote { Ok(None) } else { Err(error) })?;
    let workload = Broadcast {
        model: Workload::of_text(&model, seed, &voices),
        text: options.text.unwrap_or(TEXT.into()),
        trials,
        workers: worker_count,
    };
    let (has_started, results, reference) = Default::default();
    let mut sweep = Sweep {
        model,
        seed,
        voices,
        is_voice_generated: generated.is_some(),
        is_remote,
        rows: rows.clone(),
        stand,
        workload,
        has_started,
        results,
        reference,
    };
    if let Some((row_s, load_s)) = sweep.stand.cpu_times_s(needs.as_ref()) {
        sweep.announce(row_s, load_s);
    }
    for (index, &(mode, size)) in rows.iter().enumerate() {
        let progress =
            Progress::new(format!("{}/{} {}", index + 1, rows.len(), render::name(mode, size)));
        sweep.add_result((mode, size), needs.as_ref(), progress).await?;
    }
    let Sweep { stand, workload, results, .. } = sweep;
    let largest_live_batch = record::largest_live_batch(&results);
    let recommendation = render::recommendation(&results, &largest_live_batch);
    let gpus = stand.gpus().await?;
    Ok(Record { head, gpus, workload, results, largest_live_batch, recommendation })
}

impl Sweep {
    fn announce(&mut self, row_s: f64, load_s: f64) {
        let passes = (1 + self.workload.trials) as f64;
        let each = self.rows.iter().map(|&(_, size)| load_s + passes * size as f64 * row_s);
        self.stand.announce(each.sum());
    }

    async fn add_result(
        &mut self,
        (mode, batch_size): (Mode, usize),
        needs: Option<&MemoryEstimate>,
        progress: Progress,
    ) -> Result<()> {
        let is_the_end = |it: &Outcome| {
            it.mode == mode && [Status::Oom, Status::Skipped].contains(&it.verdict.status)
        };
        if self.results.last().is_some_and(is_the_end) {
            return Ok(());
        }
        let is_cached = (mode == Mode::Cached).to_string();
        let spec = speech::place(&self.model, batch_size, &[(VOICE_CACHE, &is_cached)]);
        let (device, mut facts) = (spec.device, Facts::default());
        let verdict = match self.stand.skip_reason(needs, &spec) {
            Some(skip_reason) => skip_reason,
            None => {
                match self.load_and_measure(spec, (mode, batch_size), progress, &mut facts).await {
                    Ok(verdict) => verdict,
                    Err(error) => {
                        facts.trials.clear();
                        Verdict::of_failure(error, self.has_started)?
                    }
                }
            }
        };
        let rates = Rates::of(&facts.trials);
        self.results.push(Outcome { mode, batch_size, verdict, device, rates, facts });
        Ok(())
    }

    async fn load_and_measure(
        &mut self,
        spec: ModelSpec,
        row: (Mode, usize),
        mut progress: Progress,
        facts: &mut Facts,
    ) -> Result<Verdict> {
        let loaded = self.stand.load(spec, self.seed, &mut progress).await?;
        (facts.load_s, facts.dtype) = (Some(loaded.load_s), loaded.info.precision);
        self.workload.model.add_offers(&self.model, &loaded.info);
        if self.is_voice_generated {
            let takes_voice =
                loaded.info.takes_audio.as_ref().is_some_and(|it| it.voice_samples.is_some());
            self.workload.model.voice = takes_voice.then(|| "generated".into());
            if !takes_voice {
                self.voices = Voices::default();
            }
        }
        let verdict = self.measure(&loaded, row, progress, facts).await;
        loaded.inference.unload().await?;
        verdict
    }

    async fn measure(
        &mut self,
        loaded: &Loaded,
        (mode, size): (Mode, usize),
        mut progress: Progress,
        facts: &mut Facts,
    ) -> Result<Verdict> {
        let prompt = speech::prompt(&self.model.name, loaded, &self.workload.text, &self.voices)?;
        self.has_started = true;
        loaded.check_batch(size, 1)?;
        let has_cache = loaded.info.used_options.iter().any(|it| it == VOICE_CACHE);
        if mode == Mode::Cached && (self.voices.is_empty() || !has_cache) {
            return Ok(Verdict::new(
                Status::Skipped,
                "it takes a voice, and a model that can cache one",
            ));
        }
        let (trials, mut outputs) = (self.workload.trials, Outputs::new());
        for pass in 0..=trials {
            let step =
                if pass == 0 { "warming up".into() } else { format!("trial {pass} of {trials}") };
            let listening = listen(&loaded.inference, &prompt, size, &mut facts.failures);
            let trial;
            (trial, outputs) = progress.during(&step, listening).await?;
            self.announce(trial.wall_s / size as f64, loaded.load_s);
            if pass == 0 { facts.warm_up_s = Some(trial.wall_s) } else { facts.trials.push(trial) }
        }
        facts.memory = self.stand.memory(&loaded.inference).await?;
        if let Some(mut verdict) = Verdict::if_all_failed(&facts.trials, &facts.failures) {
            if self.is_remote && self.is_voice_generated && !self.voices.is_empty() {
                let hint = "; workers on other hosts need a --voice that they can read";
                verdict.message.iter_mut().for_each(|message| *message += hint);
            }
            return Ok(verdict);
        }
        let (result, is_exact) = (
            (self.results.len(), render::name(mode, size)),
            is_exact(loaded.info.device, facts.dtype),
        );
        let (agreement, verdict) = self.reference.check(result, outputs, is_exact);
        facts.agreement = agreement;
        Ok(verdict)
    }
}
