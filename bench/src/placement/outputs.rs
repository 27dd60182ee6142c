//! What a placement's rows came to, and whether another's came to the same.

use std::collections::BTreeMap;

use pipeline_operators::inference::Finished;
use serde_json::{Value, json};

use super::record::{Facts, Percentiles};
use crate::statistics::quantile;

const QUOTED_FAILURES: usize = 10;
const TOLERANCE: f64 = 1e-3;

/// By each row's name. Null is a failure.
pub(super) type Outputs = BTreeMap<String, Value>;

/// The consumer of one trial.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) outputs: Outputs,
    pub(super) rows: u64,
    errors: u64,
    pub(super) audio_s: f64,
    failures: Vec<String>,
    latencies_s: Vec<f64>,
    first_chunks_s: Vec<f64>,
}

impl Tally {
    pub(super) fn add(&mut self, row: Finished) {
        self.rows += 1;
        let output = match row.error {
            Some(error) => {
                self.errors += 1;
                if self.failures.len() < QUOTED_FAILURES && !self.failures.contains(&error) {
                    self.failures.push(error);
                }
                Value::Null
            }
            None => {
                self.audio_s += row.audio_s;
                self.latencies_s.push(row.latency_s);
                self.first_chunks_s.extend(row.first_chunk_s);
                json!([row.values, row.audio_s, row.loudness])
            }
        };
        self.outputs.insert(row.name, output);
    }

    /// It has consumed `passes` over the rows.
    pub(super) fn describe(&mut self, passes: u64, has_latency: bool, facts: &mut Facts) {
        let percentiles = |seconds: &[f64]| {
            let at = |fraction| quantile(seconds, fraction).filter(|_| has_latency);
            Some(Percentiles { p50: at(0.5)?, p90: at(0.9)?, p99: at(0.99)? })
        };
        (facts.rows, facts.errors) = (self.rows / passes, self.errors.div_ceil(passes));
        (facts.audio_s, facts.failures) =
            (self.audio_s / passes as f64, std::mem::take(&mut self.failures));
        (facts.latency_s, facts.first_chunk_s) =
            (percentiles(&self.latencies_s), percentiles(&self.first_chunks_s));
    }
}

/// How many rows both have, and the names of those that differ.
pub(super) fn compare<'a>(ours: &'a Outputs, theirs: &Outputs) -> (usize, Vec<&'a str>) {
    let pairs = ours.iter().filter_map(|(name, output)| Some((name, output, theirs.get(name)?)));
    let differing = pairs.clone().filter(|(_, ours, theirs)| !is_alike(ours, theirs));
    (pairs.count(), differing.map(|(name, ..)| name.as_str()).collect())
}

fn is_alike(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_alike(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| is_alike(a, b))
        }
        _ => match a.as_f64().zip(b.as_f64()).filter(|_| a.is_f64()) {
            Some((a, b)) => (a - b).abs() <= TOLERANCE * a.abs().max(b.abs()).max(0.1),
            None => a == b,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_floats_may_differ_and_only_by_rounding() {
        let of = |rows: [Value; 5]| {
            ["a", "b", "c", "d", "e"].map(String::from).into_iter().zip(rows).collect()
        };
        let ours: Outputs =
            of([json!({"x": [1.0]}), json!(1.0), json!("text"), json!(100_000), json!(null)]);
        let mut theirs: Outputs =
            of([json!({"x": [1.0001]}), json!(1.01), json!("Text"), json!(100_001), json!(0)]);
        assert_eq!(compare(&ours, &theirs), (5, vec!["b", "c", "d", "e"]));
        theirs.retain(|name, _| name == "a");
        assert_eq!(compare(&ours, &theirs), (1, vec![]));
    }
}
