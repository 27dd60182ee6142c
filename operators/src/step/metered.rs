//! A step that is counted and timed as it runs. To a plan, it looks like the step itself.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use pipeline_audio::Features;

use super::context::StepContext;
use super::meter::{Meter, Role};
use super::{AnyStep, DynStep, Rows};
use crate::columns::BatchStream;

#[derive(Debug)]
struct Metered {
    step: AnyStep,
    role: Role,
}

/// `step`, with its work counted as `role` if it has one.
pub(crate) fn metered(step: AnyStep, role: Option<Role>) -> AnyStep {
    match role {
        Some(role) => Arc::new(Metered { step, role }),
        None => step,
    }
}

impl DynStep for Metered {
    fn name(&self) -> &'static str {
        self.step.name()
    }

    fn role(&self) -> Option<Role> {
        Some(self.role)
    }

    fn appends_columns(&self) -> bool {
        self.step.appends_columns()
    }

    fn output_rows(&self) -> Rows {
        self.step.output_rows()
    }

    fn heard_features(&self) -> Option<Features> {
        self.step.heard_features()
    }

    fn to_json(&self) -> serde_json::Result<String> {
        self.step.to_json()
    }

    fn output_schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        self.step.output_schema(input)
    }

    fn start(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let splits_rows = self.output_rows() == Rows::Many;
        let meter = Arc::new(Meter::new(self.role, splits_rows, context.metrics.clone()));
        context.meters.add(Arc::clone(&meter));
        let input = Arc::clone(&meter).watch_input(input);
        Ok(meter.watch_output(Arc::clone(&self.step).start(input, context)?))
    }
}

impl fmt::Display for Metered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.step, f)
    }
}
