//! The consumer of a placement's rows.

use pipeline_operators::inference::Finished;

use super::record::Facts;
use crate::inference::outputs::{Output, Outputs};
use crate::inference::record::{Percentiles, quote_failure};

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
        if let Some(error) = &row.error {
            self.errors += 1;
            quote_failure(&mut self.failures, error);
        } else {
            self.audio_s += row.audio_s;
            self.latencies_s.push(row.latency_s);
            self.first_chunks_s.extend(row.first_chunk_s);
        }
        self.outputs.insert(row.name.clone(), Output::of(row));
    }

    /// It has consumed `passes` over the rows.
    pub(super) fn describe(&mut self, passes: u64, has_latency: bool, facts: &mut Facts) {
        (facts.rows, facts.errors) = (self.rows / passes, self.errors.div_ceil(passes));
        (facts.audio_s, facts.failures) =
            (self.audio_s / passes as f64, std::mem::take(&mut self.failures));
        if has_latency {
            (facts.latency_s, facts.first_chunk_s) =
                (Percentiles::of(&self.latencies_s), Percentiles::of(&self.first_chunks_s));
        }
    }
}
