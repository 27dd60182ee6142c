//! Our nodes on the wire: one line of JSON, then any Arrow data as an IPC stream.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::{exec_datafusion_err, not_impl_err};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::nodes::cache::{CacheFill, CacheScan};
use crate::nodes::control::Command;
use crate::nodes::decode::Decode;
use crate::nodes::infer::{Infer, LiveInfer};
use crate::nodes::info::AudioInfo;
use crate::nodes::piece::PieceScan;
use crate::nodes::scan::Scan;
use crate::nodes::stamp::Stamp;
use crate::nodes::write::Write;
use crate::nodes::{Node, Operator, Plan};

/// The only nodes that a worker runs.
pub(super) const WORKER_NODES: [&str; 11] = [
    Scan::NAME,
    Decode::NAME,
    CacheFill::NAME,
    CacheScan::NAME,
    Command::NAME,
    PieceScan::NAME,
    AudioInfo::NAME,
    Write::NAME,
    Infer::NAME,
    LiveInfer::NAME,
    Stamp::NAME,
];

#[derive(Debug)]
pub(super) struct Codec;

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        node: Plan,
        out: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        if let Some(scan) = operator::<Scan>(&node) {
            write(out, &node, &scan.schedule, Some(&scan.rows))
        } else if let Some(scan) = operator::<CacheScan>(&node) {
            write(out, &node, &scan.replay, Some(&RecordBatch::new_empty(node.schema())))
        } else if let Some(scan) = operator::<PieceScan>(&node) {
            write(out, &node, &scan.batch_size, Some(&scan.rows))
        } else if let Some(info) = operator::<AudioInfo>(&node) {
            write(out, &node, info, None)
        } else if let Some(infer) = operator::<Infer>(&node) {
            write(out, &node, infer, None)
        } else if let Some(live) = operator::<LiveInfer>(&node) {
            write(out, &node, live, None)
        } else if operator::<Stamp>(&node).is_some() {
            write(out, &node, &(), None)
        } else if let Some(shard) = operator::<Write>(&node) {
            write(out, &node, shard, None)
        } else if let Some(decode) = operator::<Decode>(&node) {
            write(out, &node, decode, None)
        } else if let Some(fill) = operator::<CacheFill>(&node) {
            write(out, &node, fill, None)
        } else if let Some(command) = operator::<Command>(&node) {
            write(out, &node, command, None)
        } else {
            not_impl_err!("{} can't be sent to a worker", node.name())
        }
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let (line, data) =
            bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        let (name, settings): (&str, &RawValue) =
            serde_json::from_slice(line).map_err(unreadable)?;
        let rows = || -> Result<RecordBatch> {
            Ok(StreamReader::try_new(data, None)?.next().ok_or_else(|| unreadable("no rows"))??)
        };
        let input = inputs.first().map(Arc::clone);
        match name {
            Scan::NAME => {
                Node::<Scan>::plan(Scan { rows: rows()?, schedule: parse(settings)? }, input)
            }
            CacheScan::NAME => Node::<CacheScan>::plan(
                CacheScan { schema: rows()?.schema(), replay: parse(settings)? },
                input,
            ),
            PieceScan::NAME => Node::<PieceScan>::plan(
                PieceScan { rows: rows()?, batch_size: parse(settings)? },
                input,
            ),
            AudioInfo::NAME => Node::<AudioInfo>::plan(AudioInfo, input),
            Infer::NAME => Node::<Infer>::plan(parse::<Infer>(settings)?, input),
            LiveInfer::NAME => Node::<LiveInfer>::plan(parse::<LiveInfer>(settings)?, input),
            Stamp::NAME => Node::<Stamp>::plan(Stamp, input),
            Write::NAME => Node::<Write>::plan(parse::<Write>(settings)?, input),
            Decode::NAME => Node::<Decode>::plan(parse::<Decode>(settings)?, input),
            CacheFill::NAME => Node::<CacheFill>::plan(parse::<CacheFill>(settings)?, input),
            Command::NAME => Node::<Command>::plan(parse::<Command>(settings)?, input),
            other => Err(unreadable(other)),
        }
    }
}

fn operator<O: Operator>(node: &Plan) -> Option<&O> {
    node.downcast_ref::<Node<O>>().map(|node| &*node.operator)
}

fn write(
    out: &mut Vec<u8>,
    node: &Plan,
    settings: &impl Serialize,
    rows: Option<&RecordBatch>,
) -> Result<()> {
    serde_json::to_writer(&mut *out, &(node.name(), settings)).map_err(unreadable)?;
    out.push(b'\n');
    if let Some(rows) = rows {
        let mut writer = StreamWriter::try_new(out, rows.schema_ref())?;
        writer.write(rows)?;
        writer.finish()?;
    }
    Ok(())
}

fn parse<T: DeserializeOwned>(settings: &RawValue) -> Result<T> {
    serde_json::from_str(settings.get()).map_err(unreadable)
}

fn unreadable(cause: impl std::fmt::Display) -> datafusion::error::DataFusionError {
    exec_datafusion_err!("a plan node is unreadable: {cause}")
}
