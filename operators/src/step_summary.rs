//! What each of a flow's steps did, as a job's summary and a run's report tell it.

use pipeline_datasets::output::{Counts, StepTotals};
use serde::{Deserialize, Serialize};

/// One step's work. A row that had failed before the step passes it by, and is in none of its counts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepSummary {
    /// A model's name, a filter's condition, or the name that the step is registered under.
    pub name: String,
    /// The rows that reached it.
    pub took: u64,
    /// The rows that it passed on. A step that splits rows may give more than it took.
    pub gave: u64,
    /// The rows for which it gave nothing.
    pub dropped: u64,
    /// The rows that failed in it, or whose audio could not be decoded for it.
    pub failed: u64,
    /// The time that it spent working, added up over its threads or its model's processes. That
    /// leaves out its wait for rows, and the decoding of their audio.
    pub seconds: f64,
}

impl StepSummary {
    /// `names` are those of the steps that were counted, in order.
    pub(crate) fn all(names: &[String], totals: &StepTotals) -> Vec<Self> {
        let summary = |(index, name): (usize, &String)| {
            let Counts { took, gave, dropped, failed } =
                totals.counts.get(index).copied().unwrap_or_default();
            let seconds = totals.times.steps.get(index).map_or(0.0, |time| time.0.as_secs_f64());
            Self { name: name.clone(), took, gave, dropped, failed, seconds }
        };
        names.iter().enumerate().map(summary).collect()
    }
}
