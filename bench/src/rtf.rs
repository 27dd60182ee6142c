//! `pipeline bench rtf`: one stream of a speech model, in each of its execution modes.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail};
use clap::Args;
use pipeline_flow::{Arrivals, Sink};
use pipeline_operators::{Device, ModelSpec, RowResult};
use pipeline_record::statistics::{median, spread};
use pipeline_record::units::{counted, number, seconds};
use pipeline_record::{Column, Description, Plot, Quantity, Rate, Record, Row, Status, Trial};
use pipeline_settings::{CHAIN_FLAGS, Count, FRAME_FLAGS, TRANSCRIPT_FLAGS, Text, hiding};
use pipeline_stage::protocol::MemoryEstimate;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::flags::TrialFlags;
use crate::model::{self, FORCED_LENGTH, FRAME_CAP, ModelUnderTest, OneModelFlags, Workload};
use crate::runner::{Benchmark, Case, Measure, Method, Plan, Session};

const TEXT: &str = "<|speaker:2|>The ferry leaves at seven, so pack the warm coats tonight and set an alarm before you go to sleep.";
/// The one row of a model that has no modes.
const DEFAULT_MODE: &str = "default";
const DEFAULT_OPTIONS: [(&str, &str); 4] =
    [("temperature", "0.7"), ("top_p", "0.9"), ("top_k", "50"), ("voice_cache", "false")];
const USUAL_FRAMES: usize = 400;
const QUICK_FRAMES: usize = 16;
const WALL_TIME: &str =
    "The model gives no generate_s, so these times are whole requests', codec included.";

/// Measure one stream of a speech model in each of its execution modes
#[derive(Args, Deserialize)]
#[command(mut_args = hiding(&[FRAME_FLAGS, TRANSCRIPT_FLAGS, CHAIN_FLAGS, &["max-wait"]]))]
#[command(mut_arg("trials", |flag| flag.visible_alias("runs")))]
#[command(after_help = "\
The model is audio8 unless --model names another. It runs with --max-new 400, --temperature 0.7, \
--top-p 0.9 and --top-k 50, unless flags say otherwise.

Examples:
  pipeline bench rtf --weights random --quick
  pipeline bench rtf --modes eager,maxat --forced-length 150 --json
  pipeline bench rtf --model python:voices:Speaker --text \"Good morning.\" --voice me.wav")]
pub(crate) struct Flags {
    /// Run only these; Audio8 has stock, fast-ar, eager, graph, compile and maxat
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    modes: Vec<String>,
    #[command(flatten)]
    effort: TrialFlags,
    /// What to say [default: an English sentence]
    #[arg(long, help_heading = "Workload")]
    text: Option<Text>,
    /// Runs of each mode that are not timed [default: 3]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    warmup: Option<Count<65_535, 0>>,
    #[command(flatten)]
    subject: OneModelFlags,
}

pub(crate) struct Rtf {
    model: ModelUnderTest,
    workload: Workload,
    text: String,
    warm_ups: usize,
    trials: usize,
    /// Those of the case that is being measured.
    facts: Facts,
}

/// What a model said of itself and its runs. What it does not say is null.
#[derive(Default, Serialize)]
struct Facts {
    /// A part of `load_s`.
    prepare_s: Option<f64>,
    prompt_tokens: Option<u64>,
    frame_bytes: Option<f64>,
    device_bytes_per_s: Option<f64>,
    runs: Vec<Run>,
}

#[derive(Serialize)]
struct Run {
    /// The time from the request to its whole result.
    wall_s: f64,
    generate_s: Option<f64>,
    codec_s: Option<f64>,
    frames: Option<u64>,
    audio_s: f64,
    failed: bool,
}

impl Run {
    fn seconds(&self) -> f64 {
        self.generate_s.unwrap_or(self.wall_s)
    }

    fn rtf(&self) -> f64 {
        self.seconds() / self.audio_s
    }
}

impl Facts {
    /// Takes the timings out of the row, since they are no outputs to compare.
    fn add_run(&mut self, row: &mut RowResult) {
        let mut take = |name| row.values.remove(name).and_then(|value| value.as_f64());
        self.prompt_tokens = take("prompt_tokens").map(|count| count as u64);
        self.prepare_s = take("prepare_s");
        self.frame_bytes = take("frame_bytes");
        self.device_bytes_per_s = take("device_bytes_per_s");
        self.runs.push(Run {
            frames: take("frames").map(|count| count as u64),
            generate_s: take("generate_s"),
            codec_s: take("codec_s"),
            wall_s: row.latency_s,
            audio_s: row.audio_s,
            failed: row.error.is_some(),
        });
    }

    /// Adds these facts, and the figures that follow from the runs that did not fail.
    fn describe(&self, row: &mut Row) -> Result<()> {
        let ok_runs = || self.runs.iter().filter(|run| !run.failed);
        let rtfs = Vec::from_iter(ok_runs().map(Run::rtf));
        let best = ok_runs().min_by(|a, b| a.rtf().total_cmp(&b.rtf()));
        let frames = best.and_then(|run| run.frames).filter(|&frames| frames > 0);
        let frame_s = best.zip(frames).map(|(run, frames)| run.seconds() / frames as f64);
        let bytes_per_s = self.frame_bytes.zip(frame_s).map(|(bytes, time_s)| bytes / time_s);
        row.add(self)?;
        row.add(&json!({
            "rows": self.runs.len(),
            "errors": self.runs.len() - rtfs.len(),
            "samples_per_s": median(&Vec::from_iter(ok_runs().map(|run| run.wall_s.recip()))),
            "clock": best.map(|run| if run.generate_s.is_some() { "generate_s" } else { "wall_s" }),
            "seconds": best.map(Run::seconds),
            "frames": best.and_then(|run| run.frames),
            "audio_s": best.map(|run| run.audio_s),
            "rtf": best.map(Run::rtf),
            "times_real_time": best.map(|run| run.rtf().recip()),
            "frame_s": frame_s,
            "bytes_per_s": bytes_per_s,
            "bandwidth_share": bytes_per_s.zip(self.device_bytes_per_s).map(|(own, all)| own / all),
            "codec_s": best.and_then(|run| run.codec_s),
            "median_rtf": median(&rtfs),
            "spread": spread(&rtfs),
            "speed_up": null,
        }))
    }
}

fn description() -> Description {
    let rate = Rate::of_audio("× real time", "times_real_time");
    let mut description = Description::new("bench rtf", rate);
    description.settings = vec!["device".into()];
    description.columns = vec![
        Column::name("mode"),
        Column::new("RTF", "rtf", Quantity::Number).with_decimals(4).essential(),
        Column::new("median", "median_rtf", Quantity::Number).with_decimals(4).minor(),
        description.rate.column(),
        Column::new("speed-up", "speed_up", Quantity::Times),
        Column::new("seconds", "seconds", Quantity::Number).with_decimals(3).minor(),
        Column::new("frames", "frames", Quantity::Count).minor(),
        Column::new("ms/frame", "frame_s", Quantity::Number).scaled(1e3).with_decimals(2),
        Column::new("GB/s", "bytes_per_s", Quantity::Number).scaled(1e-9),
        Column::new("of card", "bandwidth_share", Quantity::Share),
        Column::new("codec", "codec_s", Quantity::Seconds),
        Column::new("prepare", "prepare_s", Quantity::Seconds).minor(),
        Column::new("load", "load_s", Quantity::Seconds).minor(),
    ];
    description.columns.extend(model::closing_columns().into_iter().chain([Column::rank()]));
    description.plots = vec![
        Plot::best_rates("Speed by execution mode"),
        Plot::speech_stages(),
        Plot::above_bandwidth(),
        Plot::memory(),
    ];
    description
}

/// Each mode, with whether it runs on the device. A Python stage can't say which it has.
fn choose_modes(
    name: &str,
    needs: Option<&MemoryEstimate>,
    asked: &[String],
) -> Result<Vec<(String, bool)>> {
    let mut known = match needs {
        Some(needs) => needs.modes.clone(),
        None => asked.iter().map(|mode| (mode.clone(), true)).collect(),
    };
    if known.is_empty() {
        known.push((DEFAULT_MODE.into(), true));
    }
    let names: Vec<&str> = known.iter().map(|(mode, _)| mode.as_str()).collect();
    if let Some(unknown) = asked.iter().find(|mode| !names.contains(&mode.as_str())) {
        bail!("{name} has no mode {unknown:?}; it has {}", names.join(", "));
    }
    known.retain(|(mode, _)| asked.is_empty() || asked.contains(mode));
    Ok(known)
}

impl Rtf {
    /// The model in one mode, with the option `switch` on.
    fn spec(&self, mode: &str, switch: &str) -> ModelSpec {
        let mut spec = self.model.spec.clone();
        model::add_default_options(&mut spec, &[(switch, "true")]);
        spec.options.extend((mode != DEFAULT_MODE).then(|| ("mode".into(), mode.into())));
        spec
    }

    /// Loads a mode once more, to stream, and adds `first_audio` to the record.
    async fn first_audio(&mut self, mode: &str, record: &mut Record) -> Result<()> {
        let spec = self.spec(mode, "stream");
        let mut case = self.model.case(mode, &spec, model::one_text(&self.text))?;
        case.flow.sink = Sink::Chunks;
        let mut row = self.measure(case, &format!("{mode}, streaming"), |_, _| ()).await.row;
        let streams = row.trials.iter().flat_map(|trial| &trial.requests);
        let times = streams.map(|stream| stream.first_chunk_s.filter(|_| stream.chunks.len() > 1));
        let runs_s: Vec<f64> = times.collect::<Option<_>>().unwrap_or_default();
        if row.is_ok() && runs_s.is_empty() {
            row.fail(Status::Skipped, "the audio came as one chunk, so it was not streamed");
        }
        row.name = "first audio".into();
        record.description.problems.extend(row.problem());
        record.has_failed |= row.status == Status::Error;
        let best_s = runs_s.iter().copied().reduce(f64::min);
        let median_s = median(&runs_s);
        if let Some((best_s, median_s)) = best_s.zip(median_s) {
            record.description.findings.push(format!(
                "Streaming in {mode}, the first audio came in {} at best, and {} at the median.",
                seconds(best_s),
                seconds(median_s)
            ));
        }
        record.add(&json!({"first_audio": {
            "mode": mode,
            "status": row.status,
            "message": row.message,
            "best_s": best_s,
            "median_s": median_s,
            "runs_s": runs_s,
        }}))
    }

    fn add_heading(&self, record: &mut Record) {
        let tokens = record.results.iter().find_map(|row| row.extra["prompt_tokens"].as_u64());
        let prompt = tokens.map(|tokens| format!(" in a prompt of {}", counted(tokens, "token")));
        let heading = format!(
            "{}{}, the best of {} after {}, {}",
            counted(self.text.chars().count() as u64, "character"),
            prompt.unwrap_or_default(),
            counted(self.trials as u64, "run"),
            counted(self.warm_ups as u64, "warm-up"),
            self.model.place(record),
        );
        record.description.heading.push(heading);
    }
}

impl Benchmark for Rtf {
    const NAME: &'static str = "rtf";
    type Flags = Flags;

    async fn plan(flags: Flags) -> Result<(Self, Plan)> {
        let Flags { mut modes, effort, text, warmup, subject } = flags;
        let mut model = ModelUnderTest::here(&subject, "audio8").await?;
        model::add_default_options(&mut model.spec, &DEFAULT_OPTIONS);
        model.default_length(FRAME_CAP, effort.usual_or_quick(USUAL_FRAMES, QUICK_FRAMES));
        if effort.quick {
            model.default_length(FORCED_LENGTH, QUICK_FRAMES);
        }
        if let Some(mode) = model.spec.options.remove("mode").filter(|_| modes.is_empty()) {
            modes.push(mode);
        }
        let needs = model::needs(&model.spec).or_else(|_| {
            // A small model may have no room for so many frames, and then has a lower cap of its own.
            model.spec.default_options.remove(FRAME_CAP);
            model::needs(&model.spec)
        })?;
        let benchmark = Self {
            workload: model.workload(None),
            text: text.map_or(TEXT.into(), |text| text.0),
            warm_ups: warmup.map_or(effort.usual_or_quick(3, 1), usize::from),
            trials: effort.count(),
            facts: Facts::default(),
            model,
        };
        let model = &benchmark.model;
        let mut cases = VecDeque::new();
        for (mode, can_run) in choose_modes(&model.spec.name, needs.as_ref(), &modes)? {
            let spec = benchmark.spec(&mode, "timing");
            let mut case = model.case(&mode, &spec, model::one_text(&benchmark.text))?;
            Facts::default().describe(&mut case.row)?;
            if can_run {
                case.needs = model::needs(&spec)?;
            } else if spec.device == Device::Cpu {
                case.row.fail(Status::Skipped, "it needs a GPU");
            } else {
                case.row.fail(Status::Skipped, "it can't run on this GPU in this precision");
            }
            cases.push_back(case);
        }
        let plan = model.plan(Self::NAME, description(), cases);
        Ok((benchmark, plan))
    }

    fn expected_s(&self, _case: &Case, row_s: f64) -> Option<f64> {
        Some((self.warm_ups + self.trials) as f64 * row_s)
    }

    async fn conclude(mut self, record: &mut Record) -> Result<()> {
        self.workload.describe(record)?;
        let workload = json!({"text": self.text, "warm_ups": self.warm_ups, "runs": self.trials});
        record.add_workload(&workload)?;
        self.add_heading(record);
        if record.results.iter().any(|row| row.extra["clock"] == "wall_s") {
            record.notes.push(WALL_TIME.into());
        }
        let rtf_of = |row: &Row| row.extra["rtf"].as_f64().filter(|_| row.is_ok());
        let first = record.results.iter().find_map(rtf_of);
        for row in &mut record.results {
            row.add(&json!({"speed_up": first.zip(rtf_of(row)).map(|(first, own)| first / own)}))?;
        }
        let Some(verdict) = record.judge(|_| true) else {
            return record.add(&json!({"first_audio": null}));
        };
        let advised = &record.results[verdict.advised];
        let rtf = rtf_of(advised).unwrap_or_default();
        let choice = record.tie(&verdict).map_or("The fastest".into(), |tie| tie + " The simplest");
        record.recommendation = Some(format!(
            "{choice} is {}: RTF {rtf:.4}, or {}× real time.",
            advised.name,
            number(rtf.recip())
        ));
        let fastest = record.results[verdict.best].mode.clone();
        self.first_audio(&fastest, record).await
    }
}

impl Method for Rtf {
    async fn prepare(&mut self, session: &mut Session) -> Result<()> {
        self.workload.add_used_defaults(&session.steps);
        // It is the same row each time, and so has the same seed.
        session.set_requests(vec![vec![0]], Arrivals::Burst);
        model::check_speaks(&session.steps)
    }

    async fn warm_up(&mut self, session: &mut Session) -> Result<()> {
        for _ in 0..self.warm_ups {
            self.trial(session).await?;
        }
        self.facts = Facts::default();
        Ok(())
    }

    fn wants_trial(&self, trials: &[Trial]) -> bool {
        trials.len() < self.trials
    }

    async fn trial(&mut self, session: &mut Session) -> Result<Trial> {
        if matches!(session.flow.sink, Sink::Chunks) {
            return session.listen().await;
        }
        session.pass(|row| self.facts.add_run(row)).await?;
        let run = self.facts.runs.last().context("a request gave no row")?;
        Ok(Trial { audio_s: Some(run.audio_s), ..Trial::timed(run.seconds()) })
    }

    async fn summarize(&mut self, session: &mut Session) -> Result<()> {
        self.facts.describe(&mut session.row)?;
        if let Some(failure) = session.row.failures.first() {
            bail!("a run failed: {failure}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_run_has_the_lowest_rtf_and_the_codec_is_not_in_it() {
        let run = |generate_s, frames: u64| Run {
            wall_s: 8.0,
            generate_s: Some(generate_s),
            codec_s: Some(generate_s * 3.0),
            frames: Some(frames),
            audio_s: frames as f64 / 16.0,
            failed: frames == 0,
        };
        let facts = Facts {
            runs: vec![run(1.0, 32), run(0.0, 0), run(2.0, 128), run(4.0, 64)],
            frame_bytes: Some(10.0),
            device_bytes_per_s: Some(2560.0),
            ..Facts::default()
        };
        let mut row = Row::default();
        facts.describe(&mut row).unwrap();
        assert_eq!((row.rows, row.errors, row.samples_per_s), (4, 1, Some(0.125)));
        let figures = ["rtf", "median_rtf", "frames", "codec_s", "bytes_per_s", "bandwidth_share"];
        assert_eq!(
            figures.map(|name| row.extra[name].as_f64().unwrap()),
            [0.25, 0.5, 128.0, 6.0, 640.0, 0.25]
        );
    }
}
