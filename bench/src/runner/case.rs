//! One row of a table, before it is measured and after.

use anyhow::Result;
use pipeline_flow::{Flow, Placement, StepSpec};
use pipeline_operators::Error;
use pipeline_record::{Row, Status};
use pipeline_stage::protocol::MemoryEstimate;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::outputs::Outputs;

/// A flow under one placement.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Case {
    /// Its mode, name and settings. A case whose row has failed already is not run.
    pub(crate) row: Row,
    pub(crate) flow: Flow,
    pub(crate) placement: Placement,
    /// What its model says that it needs. A case that can't fit is not loaded.
    pub(crate) needs: Option<MemoryEstimate>,
}

impl Case {
    /// The case is named after its mode.
    pub(crate) fn new(mode: &str, flow: Flow, placement: Placement) -> Result<Self> {
        let mut row = Row { name: mode.into(), ..Row::new(mode) };
        if does_more_than_decode(&flow) {
            // A row has every field, even if it is never measured.
            let fields = ["dtype", "load_s", "warm_up_s", "agreement", "same"];
            row.add(&serde_json::Map::from_iter(fields.map(|name| (name.into(), json!(null)))))?;
        }
        let placement = Placement { fails_fast: true, ..placement };
        Ok(Self { row, flow, placement, needs: None })
    }

    /// The batch size that its first model is given, or 1 if that is left to the model.
    pub(crate) fn batch_size(&self) -> usize {
        self.placement.models.first().and_then(|model| model.batch_size).unwrap_or(1)
    }
}

/// Whether a flow has steps that may fail to load, and outputs to compare.
pub(super) fn does_more_than_decode(flow: &Flow) -> bool {
    flow.steps.iter().any(|step| !matches!(step, StepSpec::Decode(_)))
}

/// What became of a case.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Measured {
    pub(crate) row: Row,
    pub(crate) outputs: Outputs,
    /// Whether its models loaded, and took the input.
    pub(crate) was_ready: bool,
}

/// Why a case has no figures.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) status: Status,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    /// What became of the case with this row, if it failed so before it was ready.
    pub(crate) fn measured(self, mut row: Row) -> Measured {
        row.fail(self.status, self.message);
        Measured { row, ..Measured::default() }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let is_oom = matches!(error.downcast_ref(), Some(Error::OutOfMemory(_)));
        Self::new(if is_oom { Status::Oom } else { Status::Error }, format!("{error:#}"))
    }
}
