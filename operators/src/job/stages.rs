//! The nodes between a job's rows and its writer.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use pipeline_audio::Channel;

use super::settings::Settings;
use crate::nodes::decode::{Decode, WriterTarget};
use crate::nodes::infer::Chain;
use crate::nodes::piece::PieceScan;
use crate::nodes::write::Write;
use crate::nodes::{Node, Plan};

/// What one shard's rows pass through.
pub(super) struct Stages {
    chain: Chain,
    /// `None` in a plan that is made only for its schema.
    writer: Option<WriterTarget>,
}

/// Audio that goes to files just as the model made it need not pass through memory.
pub(super) fn for_shard(chain: &Chain, order: &Write) -> Stages {
    let settings = &order.settings;
    let chain = match settings.has_media() && settings.features.max_length.is_none() {
        true => chain.clone().spooling(order.spool(), settings.features.sample_rate),
        false => chain.clone(),
    };
    let writer = WriterTarget {
        spool: order.spool(),
        audio_format: settings.audio_format,
        holds_files: !settings.has_media(),
    };
    Stages { chain, writer: Some(writer) }
}

/// What is written is decoded last: it may be audio that a model made, and is not held meanwhile.
pub(super) fn plan(
    scan: Plan,
    Stages { chain, writer }: &Stages,
    settings: &Settings,
    prefetch_bytes: Option<usize>,
) -> Result<Plan> {
    let inferred = chain.plan(scan, false, prefetch_bytes)?;
    if settings.is_table_only {
        return Ok(inferred);
    }
    let mut decode = Decode::for_table(&settings.features, prefetch_bytes);
    decode.writer.clone_from(writer);
    if chain.makes_audio() {
        // That is mono, and `--channel` was for what the models heard.
        decode.layout.features.channel = Channel::Mean;
    }
    Node::<Decode>::plan(decode, Some(inferred))
}

/// Of the rows that reach the writer.
pub(super) fn schema(input: SchemaRef, chain: &Chain, settings: &Settings) -> Result<SchemaRef> {
    let scan = Arc::new(PieceScan { rows: RecordBatch::new_empty(input), batch_size: 1 });
    let stages = Stages { chain: chain.clone(), writer: None };
    Ok(plan(Node::<PieceScan>::plan(scan, None)?, &stages, settings, None)?.schema())
}
