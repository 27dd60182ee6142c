//! Our nodes on the wire: the step's name, its settings and its role in JSON, and any rows as an IPC stream.

use std::sync::Arc;

use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::{exec_datafusion_err, not_impl_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};

use super::collect::Collect;
use super::large_lists::LargeLists;
use super::send_counts::SendCounts;
use crate::built_in::with_built_in;
use crate::checkpoint::Checkpoint;
use crate::shard::source_check::SourceCheck;
use crate::shard::tabulate::Tabulate;
use crate::shard::write::Write;
use crate::sql_steps::SqlStep;
use crate::step::node::{Node, NodeInput, Plan};
use crate::step::{Steps, metered};
use crate::steps::ahead::DecodeAhead;
use crate::steps::cache::{CacheFill, CacheScan};
use crate::steps::control::Command;
use crate::steps::decode::Decode;
use crate::steps::function::Function;
use crate::steps::infer::{Infer, LiveInfer};
use crate::steps::info::AudioInfo;
use crate::steps::measure::Measure;
use crate::steps::scan::Scan;
use crate::steps::stamp::Stamp;
use crate::steps::vad::SpeechSpans;

/// It reads only the steps that it has, so those are all that a worker runs.
#[derive(Debug, Clone, Default)]
pub(super) struct Codec(Arc<Steps>);

impl Codec {
    /// With the engine's own steps, and the `named` ones that flows may use.
    pub(super) fn new(named: Steps) -> Self {
        let all = with_built_in(named)
            .with::<AudioInfo>()
            .with::<CacheFill>()
            .with::<CacheScan>()
            .with::<Checkpoint>()
            .with::<Collect>()
            .with::<Command>()
            .with::<Decode>()
            .with::<DecodeAhead>()
            .with::<Function>()
            .with::<Infer>()
            .with::<LargeLists>()
            .with::<LiveInfer>()
            .with::<Measure>()
            .with::<Scan>()
            .with::<SendCounts>()
            .with::<SourceCheck>()
            .with::<SpeechSpans>()
            .with::<SqlStep>()
            .with::<Stamp>()
            .with::<Tabulate>()
            .with::<Write>();
        Self(Arc::new(all))
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        plan: Plan,
        out: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(Node { step, input, .. }) = plan.downcast_ref() else {
            return not_impl_err!("{} can't be sent to a worker", plan.name());
        };
        let settings = step.to_json().map_err(unreadable)?;
        let role = serde_json::json!(step.role());
        out.extend(format!("{}\n{settings}\n{role}\n", step.name()).as_bytes());
        if let NodeInput::Rows(rows) = input {
            let mut writer = StreamWriter::try_new(out, rows.schema_ref())?;
            writer.write(rows)?;
            writer.finish()?;
        }
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let mut parts = bytes.splitn(4, |&byte| byte == b'\n');
        let mut line = || str::from_utf8(parts.next().unwrap_or_default()).map_err(unreadable);
        let step = self.0.read(line()?, line()?).map_err(DataFusionError::Execution)?;
        let step = metered(step, serde_json::from_str(line()?).map_err(unreadable)?);
        let input = match inputs.first() {
            Some(plan) => NodeInput::Plan(Arc::clone(plan)),
            None => {
                let mut batches = StreamReader::try_new(parts.next().unwrap_or_default(), None)?;
                NodeInput::Rows(batches.next().ok_or_else(|| unreadable("no rows"))??)
            }
        };
        Node::plan(step, input)
    }
}

fn unreadable(cause: impl std::fmt::Display) -> DataFusionError {
    exec_datafusion_err!("a plan node is unreadable: {cause}")
}
