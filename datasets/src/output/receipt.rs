//! What a shard says about itself.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::causes::Causes;
use super::step_counts::StepTotals;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub shards: u64,
    /// In the output, failed ones included.
    pub rows: u64,
    pub errors: u64,
    /// The rows that the job's filter or a step dropped. Once a row is split, each part counts as one.
    pub filtered: u64,
    pub warnings: u64,
    pub audio_s: f64,
    pub bytes: u64,
    /// Only where a step splits rows. Elsewhere each input row is either written or filtered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_rows: Option<u64>,
}

impl Tally {
    pub fn input_rows(&self) -> u64 {
        self.input_rows.unwrap_or(self.rows + self.filtered)
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.input_rows = Some(self.input_rows() + other.input_rows());
        self.shards += other.shards;
        self.rows += other.rows;
        self.errors += other.errors;
        self.filtered += other.filtered;
        self.warnings += other.warnings;
        self.audio_s += other.audio_s;
        self.bytes += other.bytes;
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Receipt {
    pub job: String,
    pub shard: u64,
    /// The digest of the piece of input that it was made from.
    pub piece: String,
    /// In a footer, `bytes` leaves out the Parquet file itself.
    pub tally: Tally,
    /// Where the failed rows are in that piece. A position is repeated for each of its failed parts.
    pub failed: Vec<u32>,
    /// The first few of their errors.
    pub failures: Vec<String>,
    /// Empty in the shards of releases that did not count them.
    #[serde(default, skip_serializing_if = "Causes::is_empty")]
    pub causes: Causes,
    /// The errors of failed rows that each stand for an unknown number of lost ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<String>,
    /// How many of the filtered rows were decoded before they were dropped.
    #[serde(default)]
    pub dropped_late: u64,
    /// `None` in the shards of releases that did not count what each step did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps: Option<StepTotals>,
}
