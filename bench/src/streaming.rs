//! `pipeline bench streaming`: how many live voices a device carries, and how long each listener waits.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Result, ensure};
use clap::Args;
use pipeline_flow::{Arrivals, Sink, Workers};
use pipeline_record::statistics::{Percentiles, mean};
use pipeline_record::units::{counted, seconds};
use pipeline_record::{
    Column, Description, Plot, Quantity, Rate, Record, Request, Row, Status, Trial,
};
use pipeline_settings::{
    BatchSize, CHAIN_FLAGS, ClusterFlags, FRAME_FLAGS, TRANSCRIPT_FLAGS, Text, WorkerCount, hiding,
    setting,
};
use serde::Deserialize;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::flags::{TrialFlags, mode_named};
use crate::model::{self, FORCED_LENGTH, ModelUnderTest, OneModelFlags, Workload, voice};
use crate::runner::{Benchmark, Case, Method, Plan, Session};

const TEXT: &str = "सुबह की पहली रेलगाड़ी आज समय पर पहुँची। यात्री चाय पीकर अपने गाँव की ओर निकल पड़े और स्टेशन फिर से शांत हो गया।";
const DEFAULT_OPTIONS: [(&str, &str); 3] =
    [("stream", "true"), ("ddpm_steps", "20"), ("cfg_scale", "1.3")];
const VOICE_CACHE: &str = "voice_cache";
const QUICK_FRAMES: usize = 8;
/// The modes say whether the model may keep what it made of a voice.
const UNCACHED: &str = "uncached";
const CACHED: &str = "cached";

setting!(ModeName(&'static str) = parse_mode);

fn parse_mode(text: &str) -> Result<&'static str, String> {
    mode_named(&[UNCACHED, CACHED], text)
}

/// Measure the time to first audio, and whether streams run dry, at each batch size
#[derive(Args, Deserialize)]
#[command(mut_args = hiding(&[FRAME_FLAGS, TRANSCRIPT_FLAGS, CHAIN_FLAGS, &["max-wait"]]))]
#[command(after_help = "\
The model is vibevoice unless --model names another. It runs with --ddpm-steps 20, --cfg-scale 1.3, \
--seed 42 and a generated voice of 10 s, unless flags say otherwise.

Examples:
  pipeline bench streaming --weights random --quick
  pipeline bench streaming --voice me.wav --batch-size 1,32,128 --voice-cache --json
  pipeline bench streaming --model python:voices:Speaker --no-voice --cluster node1:50051")]
pub(crate) struct Flags {
    /// Run only these: uncached, cached [default: uncached]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    modes: Vec<ModeName>,
    /// Sweep again with the voice cache that jobs use
    #[arg(long, conflicts_with = "modes")]
    voice_cache: bool,
    #[command(flatten)]
    effort: TrialFlags,
    /// What every stream says [default: two Hindi sentences]
    #[arg(long, help_heading = "Workload")]
    text: Option<Text>,
    /// Give the model no voice to speak in
    #[arg(long, conflicts_with = "voice", help_heading = "Workload")]
    no_voice: bool,

    /// Streams that start together [default: 1,2,4,8,12,16,24,32]
    #[arg(long, visible_alias = "batch-sizes", value_name = "N,…", value_delimiter = ',')]
    #[arg(help_heading = "Placement")]
    batch_size: Vec<BatchSize>,
    /// Run a batch in each of this many new worker processes [default: 0, in this process]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    workers: Option<WorkerCount>,
    #[command(flatten)]
    running: ClusterFlags,
    #[command(flatten)]
    subject: OneModelFlags,
}

pub(crate) struct Streaming {
    model: ModelUnderTest,
    workload: Workload,
    text: String,
    trials: usize,
    /// It is given to a model that takes a voice, if the user named none.
    generated_voice: Option<NamedTempFile>,
}

fn description() -> Description {
    let rate = Rate::of_audio("audio s/s", "audio_s_per_s");
    let mut description = Description::new("bench streaming", rate);
    description.settings = vec!["device".into(), "batch_size".into()];
    description.columns = vec![
        Column::name("batch"),
        Column::new("status", "status", Quantity::Text).minor(),
        Column::new("errors", "errors", Quantity::Count).hiding_zero(),
        Column::new("time", "wall_s", Quantity::Seconds).minor(),
        Column::new("audio s", "audio_s", Quantity::Number).minor(),
        description.rate.column(),
        Column::new("first: min", "first_audio_s.min", Quantity::Seconds).minor(),
        Column::new("mean", "first_audio_s.mean", Quantity::Seconds).minor(),
        Column::new("max", "first_audio_s.max", Quantity::Seconds).essential(),
        Column::new("p99 gap", "gap_s.p99", Quantity::Seconds),
        Column::new("ran dry", "dry_streams", Quantity::Count).essential(),
        Column::new("stall", "longest_stall_s", Quantity::Seconds).hiding_zero(),
    ];
    description.columns.extend(model::closing_columns());
    description.plots = vec![
        Plot::first_audio(),
        Plot::rates("Throughput by batch size"),
        Plot::latency("longest wait for first audio", "first_audio_s.max"),
        Plot::memory(),
    ];
    description
}

impl Benchmark for Streaming {
    const NAME: &'static str = "streaming";
    type Flags = Flags;

    async fn plan(flags: Flags) -> Result<(Self, Plan)> {
        let Flags { effort, subject, .. } = &flags;
        let count = flags.workers.map_or(0, usize::from);
        let workers = flags.running.or_local(count, subject.threads())?;
        let mut model = ModelUnderTest::on(workers, subject, "vibevoice").await?;
        ensure!(
            !model.spec.options.contains_key(VOICE_CACHE),
            "this benchmark sets voice_cache; give --voice-cache"
        );
        model.seed = subject.models.seed_or(42);
        model::add_default_options(&mut model.spec, &DEFAULT_OPTIONS);
        if effort.quick {
            model.default_length(FORCED_LENGTH, QUICK_FRAMES);
        }
        let mut generated_voice = None;
        if model.voices.is_empty() && !flags.no_voice {
            generated_voice = Some(voice::generate()?);
            model::add_default_options(&mut model.spec, &[("voice_text", voice::TRANSCRIPT)]);
        }
        let needs = match model::needs(&model.spec) {
            // Running workers may have the built-in models where this machine has not.
            Err(_) if is_remote(&model) => None,
            needs => needs?,
        };
        let text = flags.text.as_ref().map_or(TEXT, |text| &text.0).to_string();
        let mut sizes = effort.sweep(&flags.batch_size, &[1, 2, 4, 8, 12, 16, 24, 32], &[1, 2, 4]);
        sizes.sort_unstable();
        sizes.dedup();
        let is_run = |mode: &&str| match &flags.modes[..] {
            [] => flags.voice_cache || *mode == UNCACHED,
            named => named.iter().any(|name| name.0 == *mode),
        };
        let mut cases = VecDeque::new();
        for mode in [UNCACHED, CACHED].into_iter().filter(is_run) {
            for &size in &sizes {
                let mut spec = model.spec.clone();
                spec.batch_size = Some(size);
                spec.default_options.insert(VOICE_CACHE.into(), (mode == CACHED).to_string());
                let mut case = model.case(mode, &spec, model::one_text(&text))?;
                case.flow.sink = Sink::Chunks;
                case.needs = needs.clone();
                case.row.name =
                    format!("batch {size}{}", if mode == CACHED { ", cached" } else { "" });
                case.row.add(&json!({"batch_size": size}))?;
                add_waits(&mut case.row)?;
                cases.push_back(case);
            }
        }
        let plan = model.plan(Self::NAME, description(), cases);
        let workload = model.workload(None);
        Ok((Self { model, workload, text, trials: effort.count(), generated_voice }, plan))
    }

    fn expected_s(&self, case: &Case, row_s: f64) -> Option<f64> {
        Some(((1 + self.trials) * case.batch_size()) as f64 * row_s)
    }

    /// A batch that does not fit, or can't be run, ends its sweep.
    fn revise(&mut self, results: &mut Vec<Row>, left: &mut VecDeque<Case>) -> Result<()> {
        let Some(last) = results.last_mut() else { return Ok(()) };
        if matches!(last.status, Status::Oom | Status::Skipped) {
            left.retain(|case| case.row.mode != last.mode);
        }
        let has_own_voice = self.generated_voice.is_some() && self.workload.voice.is_some();
        if let Some(message) = &mut last.message
            && has_own_voice
            && is_remote(&self.model)
            && last.rows > 0
            && last.errors == last.rows
        {
            *message += "; workers on other hosts need a --voice that they can read";
        }
        Ok(())
    }

    async fn conclude(self, record: &mut Record) -> Result<()> {
        let workers = self.model.hosts.workers();
        self.workload.describe(record)?;
        record
            .add_workload(&json!({"text": self.text, "trials": self.trials, "workers": workers}))?;
        let mut heading = format!(
            "{}, {} after a warm-up, {}",
            counted(self.text.chars().count() as u64, "character"),
            counted(self.trials as u64, "trial"),
            self.model.place(record),
        );
        if workers > 0 {
            heading += &format!(", with a batch on each of {}", counted(workers as u64, "worker"));
        }
        record.description.heading.push(heading);

        let mut largest = BTreeMap::new();
        let mut findings = Vec::new();
        for sweep in record.results.chunk_by(|a, b| a.mode == b.mode) {
            if sweep.iter().any(Row::is_ok) {
                let live = largest_live_batch(sweep);
                largest
                    .insert(sweep[0].mode.clone(), live.map(|row| row.extra["batch_size"].clone()));
                findings.push(finding(sweep, live));
            }
        }
        if !findings.is_empty() && record.results.iter().all(|row| row.extra["gap_s"].is_null()) {
            findings =
                vec!["Each row's audio came as one chunk, so the model does not stream.".into()];
        }
        record.recommendation = (!findings.is_empty()).then(|| findings.join("\n"));
        record.add(&json!({"largest_live_batch": largest}))
    }
}

impl Method for Streaming {
    async fn prepare(&mut self, session: &mut Session) -> Result<()> {
        self.workload.add_used_defaults(&session.steps);
        model::check_speaks(&session.steps)?;
        if let Some(voice) = &self.generated_voice
            && session.steps.columns().have_voices
        {
            self.workload.voice = Some("generated".into());
            session.flow.source.voices = vec![voice.path().into()];
            session.steps = session.engine.load(&session.flow).await?;
        }
        let info = session.info()?;
        let has_cache = info.used_options.iter().any(|name| name == VOICE_CACHE);
        if session.row.mode == CACHED && (session.flow.source.voices.is_empty() || !has_cache) {
            session.row.fail(Status::Skipped, "it takes a voice, and a model that can cache one");
        }
        let size = info.batch_size as u32;
        let copies = self.model.hosts.workers().max(1) as u32;
        let groups = (0..copies).map(|copy| Vec::from_iter(copy * size..(copy + 1) * size));
        session.set_requests(groups.collect(), Arrivals::Burst);
        Ok(())
    }

    fn wants_trial(&self, trials: &[Trial]) -> bool {
        trials.len() < self.trials
    }

    async fn trial(&mut self, session: &mut Session) -> Result<Trial> {
        model::check_placed_as_asked(session)?;
        session.listen().await
    }

    async fn summarize(&mut self, session: &mut Session) -> Result<()> {
        add_waits(&mut session.row)
    }
}

fn is_remote(model: &ModelUnderTest) -> bool {
    matches!(model.hosts.named, Workers::Running { .. })
}

/// Adds what listeners would make of the streams that did not fail.
fn add_waits(row: &mut Row) -> Result<()> {
    let streams = || row.trials.iter().flat_map(Trial::answered);
    let firsts_s = Vec::from_iter(streams().filter_map(|stream| stream.first_chunk_s));
    let first_audio_s = mean(&firsts_s).map(|mean| {
        let least = firsts_s.iter().copied().reduce(f64::min);
        json!({"min": least, "mean": mean, "max": firsts_s.iter().copied().reduce(f64::max)})
    });
    let pairs = streams().flat_map(|stream| stream.chunks.windows(2));
    // With no stream of two chunks, nothing can be said of gaps or of running dry.
    let gap_s = Percentiles::of(&Vec::from_iter(pairs.map(|pair| pair[1].0 - pair[0].0)));
    let dry = |trial: &Trial| trial.answered().filter(|stream| stalled_s(stream) > 0.0).count();
    let waits = json!({
        "first_audio_s": first_audio_s,
        "gap_s": gap_s,
        "dry_streams": gap_s.and(row.trials.iter().map(dry).max()),
        "longest_stall_s": gap_s.and(streams().map(stalled_s).reduce(f64::max)),
    });
    row.add(&waits)
}

/// How long playback would stand still in all, if it began with the first chunk.
fn stalled_s(stream: &Request) -> f64 {
    let mut due_s = stream.first_chunk_s.unwrap_or_default();
    let mut stalled_s = 0.0f64;
    for (came_s, lasts_s) in &stream.chunks {
        stalled_s = stalled_s.max(came_s - due_s);
        due_s += lasts_s;
    }
    stalled_s
}

fn keeps_up(row: &Row) -> bool {
    row.is_ok() && row.errors == 0 && row.extra["dry_streams"] == 0
}

/// The last of a sweep's batches up to which no stream ran dry or failed.
fn largest_live_batch(sweep: &[Row]) -> Option<&Row> {
    sweep.iter().take_while(|row| keeps_up(row)).last()
}

fn finding(sweep: &[Row], live: Option<&Row>) -> String {
    let size = |row: &Row| row.extra["batch_size"].to_string();
    let caption = match sweep[0].mode.as_str() {
        CACHED => "With the voice cache, as in a job",
        _ => "With no voice cache",
    };
    let mut finding = match live {
        // A model that serves its rows in turn never runs dry either, and only the wait shows it.
        Some(row) => format!(
            "{caption}, the largest batch that never runs dry is {}. Its last listener waits {} for a sound.",
            size(row),
            seconds(row.extra["first_audio_s"]["max"].as_f64().unwrap_or_default())
        ),
        None if sweep.iter().any(keeps_up) => format!("{caption}, no batch can be relied on."),
        None => format!("{caption}, a stream runs dry or fails in every batch."),
    };
    let mut from_first_failure = sweep.iter().skip_while(|row| keeps_up(row));
    if let Some(failed) = from_first_failure.next()
        && let Some(larger) = from_first_failure.filter(|row| keeps_up(row)).last()
    {
        finding += &format!(
            " A batch of {} kept up, but in one of {} a stream ran dry or failed.",
            size(larger),
            size(failed)
        );
    }
    finding
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn a_stream_stalls_for_as_long_as_a_player_that_counts_ticks() {
        let mut random = ChaCha8Rng::seed_from_u64(2);
        let mut dry = 0;
        for _ in 0..300 {
            let mut came = 0;
            let chunk = |_| {
                came += random.next_u32() % 8;
                (came, 1 + random.next_u32() % 8)
            };
            let chunks: Vec<(u32, u32)> = (0..12).map(chunk).collect();
            let mut buffered = 0;
            let mut silent = 0;
            for tick in chunks[0].0..came {
                let arrived = chunks.iter().filter(|(at, _)| *at == tick);
                buffered += arrived.map(|(_, ticks)| ticks).sum::<u32>();
                silent += u32::from(buffered == 0);
                buffered = buffered.saturating_sub(1);
            }
            let chunks: Vec<(f64, f64)> =
                chunks.iter().map(|&(at, ticks)| (at.into(), ticks.into())).collect();
            let stream = Request { first_chunk_s: Some(chunks[0].0), chunks, ..Request::default() };
            assert_eq!(stalled_s(&stream), f64::from(silent));
            dry += u32::from(silent > 0);
        }
        assert!((30..270).contains(&dry));
    }
}
