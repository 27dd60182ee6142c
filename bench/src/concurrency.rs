//! `pipeline bench concurrency`: serial requests, batches, copies of a model or streams, on one device.

use std::collections::VecDeque;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use pipeline_flow::{Arrivals, Input};
use pipeline_operators::{Columns, Manifest};
use pipeline_record::statistics::quantile;
use pipeline_record::units::{counted, seconds};
use pipeline_record::{
    Column, Description, Plot, Quantity, Rate, Record, Request, Row, Score, Status, Trial, Verdict,
};
use pipeline_settings::{
    BatchSize, CHAIN_FLAGS, ColumnFlags, Copies, Count, FRAME_FLAGS, Latency, hiding, setting,
};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde::Deserialize;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::flags::{TrialFlags, mode_named};
use crate::model::{self, ModelUnderTest, OneModelFlags, Workload};
use crate::runner::{Benchmark, Case, Method, Plan, Session};

const MODES: [&str; 5] = ["serial", "batch", "instances", "instances_batch", "streams"];
const LETTERS: [&str; 5] = ["A", "B", "C", "D", "E"];
const BUILT_IN_PROMPTS: &str = include_str!("prompts.txt");
/// Of a longer file, only so many prompts are used unless `--n-samples` asks for more.
const USUAL_PROMPTS: usize = 256;
/// Irodori's options, with their usual values and those for `--quick`.
const IRODORI_OPTIONS: [(&str, &str, &str); 4] = [
    ("steps", "30", "4"),
    ("seconds", "30", "2"),
    ("text_guidance", "3", "3"),
    ("speaker_guidance", "0", "0"),
];
/// With fewer requests than this, none need lie beyond the percentile.
const REQUESTS_FOR: [(&str, u64); 3] = [("p50", 2), ("p90", 10), ("p99", 100)];
const TOO_FEW: &str = "* Too few requests for this percentile, which is then about the slowest \
    one's latency. See --n-samples.";

setting!(ModeName(&'static str) = parse_mode);
setting!(ArrivalRate(f64) = parse_arrival_rate);
setting!(Pair((usize, usize)) = parse_pair);

/// Measure serial requests, batches, copies of a model and streams, on one device
#[derive(Args, Deserialize)]
#[command(mut_args = hiding(&[FRAME_FLAGS, CHAIN_FLAGS]))]
#[command(after_help = "\
The model is irodori unless --model names another. It then runs with 30 steps, 30 seconds, text \
guidance 3 and no speaker guidance, unless flags say otherwise.

Examples:
  pipeline bench concurrency --weights random --quick
  pipeline bench concurrency --modes serial,batch --batch-size 4,32 --json
  pipeline bench concurrency --modes serial,batch --batch-size 8 --rate 8 --n-samples 100 --max-p99 1.5s
  pipeline bench concurrency --model python:voices:Speaker --prompts prompts.csv")]
pub(crate) struct Flags {
    /// Run only these: serial, batch, instances, instances_batch, streams, or their letters A to E
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    modes: Vec<ModeName>,
    /// Name the best row among those whose p99 latency is within this, such as 250ms or 2s
    #[arg(long, value_name = "TIME")]
    max_p99: Option<Latency>,
    #[command(flatten)]
    effort: TrialFlags,

    /// Prompts as CSV, JSONL or one on each line [default: 16 short Japanese sentences]
    #[arg(long, value_name = "FILE", help_heading = "Workload")]
    prompts: Option<PathBuf>,
    /// Requests in each trial; the prompts repeat [default: every prompt, and twice the widest row]
    #[arg(long, visible_aliases = ["requests", "num-prompts"], value_name = "N")]
    #[arg(help_heading = "Workload")]
    n_samples: Option<Count<100_000>>,
    /// Send this many requests a second, as Poisson arrivals [default: all at once]
    #[arg(long, value_name = "R", help_heading = "Workload")]
    rate: Option<ArrivalRate>,

    /// For batch: the rows in a batch [default: 1,2,4,8,16]
    #[arg(long, alias = "batch-sizes", value_name = "N,…", value_delimiter = ',')]
    #[arg(help_heading = "Placement")]
    batch_size: Vec<BatchSize>,
    /// For instances: the model's processes [default: 1,2,4]
    #[arg(long, visible_alias = "instances", value_name = "N,…", value_delimiter = ',')]
    #[arg(help_heading = "Placement")]
    replicas: Vec<Copies>,
    /// For instances_batch: the processes, and the rows in the batch of each [default: 2x4,2x8,4x4]
    #[arg(long, value_name = "NxB,…", value_delimiter = ',', help_heading = "Placement")]
    instances_batch: Vec<Pair>,
    /// For streams: how many share one copy of the weights [default: 2,4]
    #[arg(long, value_name = "N,…", value_delimiter = ',', help_heading = "Placement")]
    streams: Vec<Copies>,

    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    subject: OneModelFlags,
}

fn parse_mode(text: &str) -> Result<&'static str, String> {
    let by_letter = LETTERS.iter().position(|letter| letter.eq_ignore_ascii_case(text.trim()));
    mode_named(&MODES, by_letter.map_or(text, |index| MODES[index]))
        .map_err(|modes| modes + ", or A to E")
}

fn parse_arrival_rate(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (1e-3..=1e9).contains(number));
    number.ok_or("expected a number from 0.001 to 1000000000")
}

fn parse_pair(text: &str) -> Result<(usize, usize), String> {
    let (count, size) =
        text.split_once(['x', 'X', '×']).ok_or("expected processes x batch size, as in 2x8")?;
    Ok((count.parse::<Copies>()?.0, size.parse::<BatchSize>()?.0))
}

pub(crate) struct Concurrency {
    flags: Flags,
    model: ModelUnderTest,
    workload: Workload,
    requests: usize,
    /// When each request is due. With none, they come in one burst.
    times: Option<Vec<Duration>>,
    _built_in_prompts: NamedTempFile,
}

impl Flags {
    fn runs(&self, mode: &str) -> bool {
        self.modes.is_empty() || self.modes.iter().any(|named| named.0 == mode)
    }

    /// Each row's mode, what its name adds to that, and its replicas, streams and batch size.
    fn rows(&self) -> Result<Vec<(&'static str, String, [usize; 3])>> {
        let [serial, batch, instances, instances_batch, streams] = MODES;
        for (mode, flag, given) in [
            (batch, "--batch-size", self.batch_size.len()),
            (instances, "--replicas", self.replicas.len()),
            (instances_batch, "--instances-batch", self.instances_batch.len()),
            (streams, "--streams", self.streams.len()),
        ] {
            // A sweep that no chosen mode uses would be dropped in silence.
            ensure!(
                self.runs(mode) || given == 0,
                "{flag} is for the mode {mode}, which --modes leaves out"
            );
        }
        let effort = &self.effort;
        let mut rows = vec![(serial, String::new(), [1, 1, 1])];
        for size in effort.sweep(&self.batch_size, &[1, 2, 4, 8, 16], &[2, 4]) {
            rows.push((batch, format!(" {size}"), [1, 1, size]));
        }
        for count in effort.sweep(&self.replicas, &[1, 2, 4], &[2]) {
            rows.push((instances, format!(" {count}"), [count, 1, 1]));
        }
        let mut pairs = Vec::from_iter(self.instances_batch.iter().map(|pair| pair.0));
        if pairs.is_empty() {
            pairs = effort.usual_or_quick(vec![(2, 4), (2, 8), (4, 4)], vec![(2, 2)]);
        }
        for (count, size) in pairs {
            rows.push((instances_batch, format!(" {count}x{size}"), [count, 1, size]));
        }
        for count in effort.sweep(&self.streams, &[2, 4], &[2]) {
            rows.push((streams, format!(" {count}"), [1, count, 1]));
        }
        rows.retain(|(mode, ..)| self.runs(mode));
        Ok(rows)
    }

    /// By default every prompt is used, and the widest row is filled a whole number of times.
    fn request_count(&self, prompts: usize, widest: usize) -> usize {
        let least = match self.effort.quick {
            true if self.prompts.is_none() => 1,
            true => prompts.min(16),
            false => prompts.max(2 * widest),
        };
        self.n_samples.map_or(least.next_multiple_of(widest), usize::from)
    }
}

fn description() -> Description {
    let mut description = Description::new("bench concurrency", Rate::of_samples("requests/s"));
    description.settings = ["device", "replicas", "streams", "batch_size"].map(Into::into).into();
    description.columns = vec![
        Column::name("strategy"),
        Column::new("requests", "rows", Quantity::Count).hiding_zero().minor(),
        Column::new("errors", "errors", Quantity::Count).hiding_zero(),
        Column::new("wall", "wall_s", Quantity::Seconds).minor(),
        Column::new("audio s", "audio_s", Quantity::Number).hiding_zero().minor(),
        description.rate.column(),
        Column::new("× real time", "audio_s_per_s", Quantity::Number).hiding_zero(),
        Column::new("service", "service_s.mean", Quantity::Seconds),
        Column::new("mean", "latency_s.mean", Quantity::Seconds),
        Column::new("p50", "latency_s.p50", Quantity::Seconds).minor(),
        Column::new("p99", "latency_s.p99", Quantity::Seconds).essential(),
        Column::new("speed-up", "speed_up", Quantity::Times),
    ];
    description.columns.extend(model::closing_columns().into_iter().chain([Column::rank()]));
    description.plots = vec![
        Plot::rates("Throughput by strategy"),
        Plot::latency("p99 latency", "latency_s.p99"),
        Plot::memory(),
        Plot::first_chunk(),
    ];
    description
}

impl Benchmark for Concurrency {
    const NAME: &'static str = "concurrency";
    type Flags = Flags;

    async fn plan(flags: Flags) -> Result<(Self, Plan)> {
        let rows = flags.rows()?;
        let columns = flags.columns.columns_of(flags.prompts.as_deref())?;
        let mut built_in = tempfile::Builder::new().suffix(".txt").tempfile()?;
        built_in.write_all(BUILT_IN_PROMPTS.as_bytes())?;
        let prompts = flags.prompts.clone().unwrap_or(built_in.path().into());
        let widest = rows.iter().map(|(.., counts)| counts.iter().product()).max().unwrap_or(1);
        let requests = flags.request_count(count_prompts(&prompts, &columns)?, widest);

        let mut model = ModelUnderTest::here(&flags.subject, "irodori").await?;
        let mut needs = model::needs(&model.spec)?;
        if needs.as_ref().is_some_and(|needs| needs.family == "irodori") {
            for (name, usual, quick) in IRODORI_OPTIONS {
                let value = flags.effort.usual_or_quick(usual, quick);
                model.spec.options.entry(name.into()).or_insert(value.into());
            }
            needs = model::needs(&model.spec)?;
        }
        let mut cases = VecDeque::new();
        for (mode, suffix, [replicas, streams, batch_size]) in rows {
            let mut spec = model.spec.clone();
            spec.replicas = Some(replicas);
            spec.streams = Some(streams);
            spec.batch_size = Some(batch_size);
            let mut case = model.case(mode, &spec, Input::Path(prompts.clone()))?;
            case.flow.source.columns = columns.clone();
            case.needs = needs.clone();
            case.row.name += &suffix;
            case.row.add(&json!({
                "replicas": replicas,
                "streams": streams,
                "batch_size": batch_size,
                "too_few_for": [],
                "speed_up": null,
            }))?;
            let width = replicas * streams * batch_size;
            if requests < width {
                let reason = format!("it takes {width} requests to fill, and there are {requests}");
                case.row.fail(Status::Skipped, reason);
            }
            cases.push_back(case);
        }
        let plan = model.plan(Self::NAME, description(), cases);
        let times = flags.rate.as_ref().map(|rate| poisson_arrivals(requests, rate.0, model.seed));
        let workload = model.workload(flags.prompts.as_deref());
        Ok((Self { flags, model, workload, requests, times, _built_in_prompts: built_in }, plan))
    }

    fn expected_s(&self, _case: &Case, row_s: f64) -> Option<f64> {
        let pass_s = row_s * self.requests as f64;
        let last_due_s = self.times.iter().flatten().last().map_or(0.0, Duration::as_secs_f64);
        Some(pass_s + self.flags.effort.count() as f64 * pass_s.max(last_due_s))
    }

    async fn conclude(self, record: &mut Record) -> Result<()> {
        let rate = self.flags.rate.as_ref().map(|rate| rate.0);
        let max_p99_s = self.flags.max_p99.map(|time| time.0);
        self.workload.describe(record)?;
        record.add_workload(&json!({
            "requests": self.requests,
            "rate": rate,
            "max_wait_s": rate.map(|_| self.model.spec.max_wait.as_secs_f64()),
            "max_p99_s": max_p99_s,
        }))?;
        let arrivals = rate
            .map_or("in one burst".into(), |rate| format!("arriving at random, {rate} a second"));
        let requests = counted(self.requests as u64, "request");
        let heading = format!("{requests} {arrivals}, {}", self.model.place(record));
        record.description.heading.push(heading);
        if record.results.iter().any(|row| !row.starred.is_empty()) {
            record.notes.push(TOO_FEW.into());
        }
        let serial = record.results.iter().filter(|row| is_serial(row)).find_map(rate_of);
        for row in &mut record.results {
            row.add(
                &json!({"speed_up": rate_of(row).zip(serial).map(|(own, serial)| own / serial)}),
            )?;
        }
        let mut verdict = record.judge(|row| max_p99_s.is_none_or(|most| p99_s(row) <= most));
        if rate.is_some() {
            verdict = verdict.and_then(|verdict| judge_latency(record, &verdict.tied));
        }
        let figure = if rate.is_some() { "lowest p99" } else { "fastest" };
        record.recommendation = recommendation(record, verdict, figure, max_p99_s);
        Ok(())
    }
}

impl Method for Concurrency {
    async fn prepare(&mut self, session: &mut Session) -> Result<()> {
        model::check_comparable(&session.steps)?;
        ensure!(
            session.steps.columns().are_prompts || self.flags.prompts.is_some(),
            "{} hears audio, so give it a folder or a manifest with --prompts",
            self.model.spec.name
        );
        session.read_input(self.requests)
    }

    /// Makes every request once in full batches. Then every process and stream gets a batch of each
    /// other size that a trial may bring it.
    async fn warm_up(&mut self, session: &mut Session) -> Result<()> {
        model::check_placed_as_asked(session)?;
        let info = session.info()?;
        let full = info.batch_size;
        let at_once = info.streams * session.engine.placement().models[0].replicas.unwrap_or(1);
        let all = Vec::from_iter(0..self.requests as u32);
        session.set_requests(vec![all.clone()], Arrivals::Dealt { batch_size: full });
        let requests = session.pass(|_| ()).await?.trial.requests;
        let ok_rows = Vec::from_iter(all.into_iter().filter(|&at| !requests[at as usize].failed));
        let may_come = |&size: &usize| match size == full {
            // Requests that failed may have left a stream short.
            true => ok_rows.len() < at_once * full,
            false => {
                self.times.is_some() || [ok_rows.len() % full, self.requests % full].contains(&size)
            }
        };
        // These passes number their requests in another way, so their outputs are not compared.
        let first_outputs = session.outputs.take_last_pass();
        for size in (1..=full).filter(may_come).filter(|_| !ok_rows.is_empty()) {
            let numbers = ok_rows.iter().copied().cycle().take(size * at_once).collect();
            session.set_requests(vec![numbers], Arrivals::Dealt { batch_size: size });
            session.pass(|_| ()).await?;
            session.outputs.take_last_pass();
        }
        session.outputs.add_pass(first_outputs);
        let arrivals = self.times.clone().map_or(Arrivals::Burst, Arrivals::At);
        session.set_requests(vec![Vec::from_iter(0..self.requests as u32)], arrivals);
        Ok(())
    }

    fn wants_trial(&self, trials: &[Trial]) -> bool {
        trials.len() < self.flags.effort.count()
    }

    async fn summarize(&mut self, session: &mut Session) -> Result<()> {
        let row = &mut session.row;
        let short = REQUESTS_FOR.iter().filter(|(_, least)| row.samples() < *least);
        let too_few_for = Vec::from_iter(short.map(|(name, _)| name));
        row.starred = too_few_for.iter().map(|name| format!("latency_s.{name}")).collect();
        row.add(&json!({"too_few_for": too_few_for}))
    }
}

/// Only the loaded model can say whether the rows are prompts or audio, so either will do here.
fn count_prompts(path: &Path, columns: &Columns) -> Result<usize> {
    let open = |change: fn(&mut Columns)| {
        let mut columns = columns.clone();
        columns.are_prompts = true;
        change(&mut columns);
        Manifest::open_for_models(path, &columns, USUAL_PROMPTS)
    };
    let as_prompts = open(|columns| columns.have_voices = true).or_else(|_| open(|_| ()));
    let as_audio = |error| open(|columns| columns.are_prompts = false).map_err(|_| error);
    Ok(as_prompts.or_else(as_audio)?.len())
}

/// The times of `count` arrivals at `rate` a second. The first is at zero.
///
/// They are scaled to come at just that rate, which a few free draws would miss by far.
fn poisson_arrivals(count: usize, rate: f64, seed: u64) -> Vec<Duration> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let after_a_gap = |time: &f64| {
        let above_zero = ((random.next_u64() >> 11) + 1) as f64 / (1u64 << 53) as f64;
        Some(time - above_zero.ln())
    };
    let times: Vec<f64> = std::iter::successors(Some(0.0), after_a_gap).take(count + 1).collect();
    let scale = count as f64 / rate / times[count].max(f64::MIN_POSITIVE);
    times[..count].iter().map(|time| Duration::from_secs_f64(time * scale)).collect()
}

fn is_serial(row: &Row) -> bool {
    ["replicas", "streams", "batch_size"].iter().all(|name| row.extra[*name] == 1)
}

fn rate_of(row: &Row) -> Option<f64> {
    row.samples_per_s.filter(|_| row.is_ok())
}

fn p99_s(row: &Row) -> f64 {
    row.latency_s.map_or(f64::INFINITY, |latency| latency.p99)
}

/// Under a set rate, all rows that keep up are as fast as each other, so their p99s decide.
fn judge_latency(record: &mut Record, fastest: &[usize]) -> Option<Verdict> {
    let pace = |trial: &Trial| {
        let latencies = Vec::from_iter(trial.answered().map(Request::latency_s));
        quantile(&latencies, 0.99).map(f64::recip)
    };
    let score = |&index: &usize| {
        let row = &record.results[index];
        let paces = Vec::from_iter(row.trials.iter().filter_map(pace));
        (index, Score::new(p99_s(row).recip(), &paces, record.other_load))
    };
    let verdict = Verdict::of(&Vec::from_iter(fastest.iter().map(score)));
    record.set_verdict(verdict.as_ref());
    verdict
}

/// `figure` is what the rows were judged by.
fn recommendation(
    record: &Record,
    verdict: Option<Verdict>,
    figure: &str,
    max_p99_s: Option<f64>,
) -> Option<String> {
    let bound = max_p99_s.map(|most| format!(" with a p99 within {}", seconds(most)));
    let bound = bound.unwrap_or_default();
    let Some(verdict) = verdict else {
        let measured = record.results.iter().filter(|row| row.is_ok());
        let nearest = measured.min_by(|a, b| p99_s(a).total_cmp(&p99_s(b)))?;
        let p99 = seconds(p99_s(nearest));
        return Some(format!("There is no row{bound}. The nearest is {}, at {p99}.", nearest.name));
    };
    let row = &record.results[verdict.advised];
    let choice = match record.tie(&verdict) {
        Some(tie) => format!("{} The simplest{bound}", tie.replace("fastest", figure)),
        None => format!("The best{bound}"),
    };
    let gain = row.extra["speed_up"].as_f64().filter(|_| !is_serial(row));
    Some(format!(
        "{choice} is {}: {} requests/s{}, with a p99 of {}{}.",
        row.name,
        Quantity::Number.show(row.samples_per_s?),
        gain.map(|gain| format!(", {gain:.2}× serial")).unwrap_or_default(),
        seconds(p99_s(row)),
        if row.starred.is_empty() { "" } else { "*" },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_exponential_and_depend_only_on_the_seed() {
        for (seed, rate) in (0..).zip([0.01, 1.0, 16.0, 5000.0]) {
            let times = poisson_arrivals(20_001, rate, seed);
            let gaps: Vec<f64> =
                times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * rate).collect();
            assert!((gaps.iter().sum::<f64>() / 20_000.0 - 1.0).abs() < 0.03);
            for length in [0.1, 1.0, 3.0] {
                let longer = gaps.iter().filter(|&&gap| gap > length).count() as f64 / 20_000.0;
                assert!((longer - f64::exp(-length)).abs() < 0.012);
            }
            assert_eq!(times, poisson_arrivals(20_001, rate, seed));
            let few = poisson_arrivals(32, rate, seed);
            assert!((26.0..32.0).contains(&(few[31].as_secs_f64() * rate)));
            assert_ne!(few, poisson_arrivals(32, rate, seed + 1));
        }
    }
}
