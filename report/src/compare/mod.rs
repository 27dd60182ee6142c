//! `pipeline compare`: each row's new rate over its old one. `docs/comparing.md` has the method.

mod differences;
mod interval;
mod series;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use pipeline_record::{Record, Status};
use serde::Serialize;
use serde_json::{Value, json};

use self::differences::Facts;
pub use self::interval::{CONFIDENCE, RUNS_TO_MEASURE_NOISE, Ratio};
use self::series::Series;
use crate::records::Saved;

/// Fields may be added within a version, but none is removed or changes its meaning.
const SCHEMA: u32 = 1;

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Options {
    /// The least ratio that passes the gate, if there is one.
    pub fail_below: Option<f64>,
    /// The relative standard deviation between runs, where there are too few to measure it.
    pub noise: f64,
}

/// It serialises as the `--json` output.
#[derive(Debug, Serialize)]
pub struct Comparison {
    schema: u32,
    confidence: f64,
    #[serde(flatten)]
    pub options: Options,
    /// `None` if there is no gate.
    pub passed: Option<bool>,
    pub warnings: Vec<String>,
    pub results: Vec<Outcome>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Faster,
    Slower,
    /// The interval includes 1.
    WithinNoise,
    /// It ended in an error, or lost the rate that it had, or more of its samples failed.
    Failed,
    /// It had a rate, and is gone.
    Missing,
    /// It has a rate, and had none.
    New,
    /// Neither side ran it.
    NotRun,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    benchmark: String,
    pub name: String,
    mode: String,
    settings: Facts,
    pub unit: String,
    pub old: Side,
    pub new: Side,
    #[serde(flatten)]
    pub ratio: Option<Ratio>,
    pub verdict: Verdict,
    /// Why it failed.
    pub message: Option<String>,
    pub fails_gate: bool,
}

#[derive(Debug, Serialize)]
pub struct Side {
    pub rate: Option<f64>,
    pub runs: usize,
}

/// # Errors
/// If the two sides have no benchmark in common.
pub fn compare(old: &[Saved], new: &[Saved], options: Options) -> Result<Comparison> {
    let kinds = [old, new]
        .map(|side| BTreeSet::from_iter(side.iter().map(|saved| saved.record.benchmark.as_str())));
    let [old_kinds, new_kinds] = kinds.clone().map(|it| Vec::from_iter(it).join(" and "));
    ensure!(
        !kinds[0].is_disjoint(&kinds[1]),
        "the old records are of {old_kinds} and the new are of {new_kinds}, so no rows match"
    );
    let mut warnings = Vec::new();
    let [old, new] = [old, new].map(|side| distinct(side, &mut warnings));
    let machines = |side: &[&Record]| -> Vec<Facts> {
        side.iter().map(|record| differences::machine(record)).collect()
    };
    let change = differences::between(&machines(&old), &machines(&new));
    warnings.extend(change.map(|it| format!("the machine differs: {it}")));
    if old.iter().chain(&new).any(|record| record.busy_load().is_some()) {
        warnings.push("the machine was busy during some of these runs, so a difference may be other processes' doing".into());
    }

    let [old, new] = [old, new].map(|side| Series::all_in(&side));
    let pairs = series::pairs(&old, &new);
    let has_runs = |side: &Option<&Series>| side.is_some_and(|it| !it.runs().is_empty());
    let compared = pairs.iter().filter(|pair| pair.iter().all(has_runs)).count();
    let mut results = Vec::new();
    for pair in pairs {
        let Some((own, side)) = pair[0].map(|it| (it, &old)).or(pair[1].map(|it| (it, &new)))
        else {
            continue;
        };
        let outcome = Outcome::new(own, name(own, side), pair, compared, options);
        for warning in outcome.warnings(pair, options) {
            if !warnings.contains(&warning) {
                warnings.push(warning);
            }
        }
        results.push(outcome);
    }
    if compared == 0 {
        warnings.push("no row has a rate on both sides, so nothing was compared".into());
    }
    let passed =
        options.fail_below.map(|_| compared > 0 && !results.iter().any(|it| it.fails_gate));
    Ok(Comparison { schema: SCHEMA, confidence: CONFIDENCE, options, passed, warnings, results })
}

/// A copy would pass for a run that agrees perfectly, and narrow the intervals.
fn distinct<'a>(records: &'a [Saved], warnings: &mut Vec<String>) -> Vec<&'a Record> {
    let mut kept: Vec<(&Saved, Value)> = Vec::new();
    for saved in records {
        let json = json!(saved.record);
        match kept.iter().find(|(_, earlier)| *earlier == json) {
            Some((first, _)) => {
                warnings.push(format!(
                    "{} is a copy of {}, and is left out",
                    saved.source, first.source
                ));
            }
            None => kept.push((saved, json)),
        }
    }
    kept.into_iter().map(|(saved, _)| &saved.record).collect()
}

/// Its name in its own table, with what tells it from namesakes in the side's other records.
fn name(own: &Series, side: &[Series]) -> String {
    let facts = |series: &Series| {
        Facts::from_iter(series.workload.clone().into_iter().chain(series.settings.clone()))
    };
    let benchmark = &own.record.benchmark;
    let of_benchmark = side.iter().filter(|other| other.record.benchmark == *benchmark);
    let namesakes = of_benchmark.clone().filter(|other| other.name() == own.name());
    let namesakes: Vec<Facts> = namesakes.map(facts).collect();
    let own_facts = facts(own);
    let mut parts = vec![own.name().to_string()];
    let varying = differences::varying(namesakes.iter()).into_iter();
    parts.extend(varying.filter_map(|key| Some(format!("{key} {}", own_facts.get(key)?))));
    match of_benchmark.count() == side.len() {
        true => parts.join(", "),
        false => format!("{benchmark}: {}", parts.join(", ")),
    }
}

/// What went wrong with a new row. A shortage that is not new is no fault.
fn fault(old: Option<&Series>, new: &Series) -> Option<String> {
    let measured = old.filter(|it| !it.runs().is_empty());
    if let Some(row) = new.failure().filter(|it| it.status == Status::Error || measured.is_some()) {
        let cause = row.message.as_deref().unwrap_or("it has no rate");
        return Some(format!("{}: {cause}", row.status));
    }
    let (before, now) = (measured?.errors(), new.errors());
    (now > before).then(|| format!("its failed samples rose from {before} to {now}"))
}

impl Outcome {
    fn new(
        own: &Series,
        name: String,
        pair: [Option<&Series>; 2],
        compared: usize,
        options: Options,
    ) -> Self {
        let [old, new] = pair.map(|side| side.map(Series::runs).unwrap_or_default());
        let ratio = (!old.is_empty() && !new.is_empty())
            .then(|| interval::ratio(&old, &new, compared, options.noise));
        let message = pair[1].and_then(|it| fault(pair[0], it));
        let verdict = match ratio {
            _ if message.is_some() => Verdict::Failed,
            Some(it) if it.low > 1.0 => Verdict::Faster,
            Some(it) if it.high < 1.0 => Verdict::Slower,
            Some(_) => Verdict::WithinNoise,
            None if !old.is_empty() => Verdict::Missing,
            None if !new.is_empty() => Verdict::New,
            None => Verdict::NotRun,
        };
        let fails_gate = options.fail_below.is_some_and(|least| {
            // A bound is no way to run, and `--report` may have added it.
            matches!(verdict, Verdict::Failed)
                || matches!(verdict, Verdict::Missing) && !own.row().is_bound
                || ratio.is_some_and(|it| it.ratio < least && it.high < least.max(1.0))
        });
        let [old, new] =
            [old, new].map(|runs| Side { rate: interval::typical_rate(&runs), runs: runs.len() });
        Self {
            benchmark: own.record.benchmark.clone(),
            name,
            mode: own.row().mode.clone(),
            settings: own.settings.clone(),
            unit: own.record.description.rate.unit.clone(),
            old,
            new,
            ratio,
            verdict,
            message,
            fails_gate,
        }
    }

    fn warnings(&self, pair: [Option<&Series>; 2], options: Options) -> Vec<String> {
        let ([Some(old), Some(new)], Some(Ratio { ratio, .. })) = (pair, self.ratio) else {
            return Vec::new();
        };
        let (name, setup) = (&self.name, differences::between(&old.setups(), &new.setups()));
        let doubted = options.fail_below.filter(|&least| ratio < least && !self.fails_gate);
        let warnings = [
            old.workload_change(new).map(|it| format!("the workload differs: {it}")),
            setup.map(|it| format!("{name} was run differently: {it}")),
            doubted.map(|least| {
                format!("{name} is below {least}, but passes as noise; more runs would settle it")
            }),
        ];
        warnings.into_iter().flatten().collect()
    }
}
