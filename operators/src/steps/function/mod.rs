//! Runs a Python function from the caller's script, and keeps the rows' order.
//!
//! It is loaded, restarted and counted as any model is. But its queue holds *blocks*: as many rows
//! as it gets through in a moment, in one message each way, so that a row costs next to nothing.

mod block;
mod in_place;
mod queueing;
mod seen;

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use futures::StreamExt;
use pipeline_runtime::models::Unpacker;
use pipeline_stage::protocol::ValueKind;
use serde::{Deserialize, Serialize};

use self::in_place::with_replacements;
use self::queueing::Queueing;
pub(crate) use self::seen::{Doubt, Findings};
use super::infer::Infer;
use crate::columns::BatchStream;
use crate::results::{Given, Results};
use crate::step::{Rows, Step, StepContext};

/// The one output of a trial, which [`Findings`] reads.
pub(crate) const SEEN: &str = "types seen";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Function {
    infer: Infer,
    /// Whether each row gives only a description of its results.
    is_trial: bool,
}

impl Function {
    pub(crate) fn new(infer: Infer) -> Self {
        Self { infer, is_trial: false }
    }

    pub(crate) fn on_trial(mut infer: Infer) -> Self {
        infer.info.outputs = vec![(SEEN.into(), ValueKind::Text)];
        infer.info.makes_rows = false;
        Self { infer, is_trial: true }
    }

    /// What its rows' errors call it.
    pub(crate) fn label(&self) -> String {
        let name = &self.infer.spec.name;
        if self.is_trial { format!("{name}, on trial") } else { name.clone() }
    }

    fn unpacker(&self) -> Unpacker {
        Unpacker::new(&self.infer.info.outputs, self.infer.info.makes_rows)
    }
}

impl Step for Function {
    const NAME: &'static str = "FunctionExec";

    fn rows(&self) -> Rows {
        self.infer.rows()
    }

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        let given = Given::of_unpacked(Vec::new(), self.unpacker().finish()?);
        let made = Results::schema(Arc::clone(&input), self.rows(), given.columns)?;
        Ok(with_replacements(&input, RecordBatch::new_empty(made))?.schema())
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let served = context.resources.models.get(&self.infer.spec, context.resources.threads())?;
        let mut builder = RecordBatchReceiverStreamBuilder::new(context.schema(), 2);
        let sender = builder.tx();
        builder.spawn(async move {
            let queueing = Queueing::start(self, Arc::clone(&served), &context).await?;
            let mut batches = queueing.work_on(input.boxed());
            while let Some(rows) = batches.next().await
                && sender.send(Ok(rows?)).await.is_ok()
            {}
            context.busy_time().add_duration(served.take_busy_time());
            Ok(())
        });
        Ok(builder.build().boxed())
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Infer { spec, info, .. } = &self.infer;
        let names = Vec::from_iter(info.outputs.iter().map(|(name, _)| name.as_str()));
        write!(f, "function={}, rows={:?}, outputs=[{}]", spec.name, self.rows(), names.join(", "))
    }
}
