//! The nodes between a job's rows and its writer.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use pipeline_audio::Channel;

use super::settings::Settings;
use crate::nodes::decode::Decode;
use crate::nodes::infer::Chain;
use crate::nodes::piece::PieceScan;
use crate::nodes::write::Write;
use crate::nodes::{Node, Plan};

/// Audio that goes to files just as the model made it need not pass through memory.
pub(super) fn for_shard(chain: &Chain, order: &Write) -> Chain {
    let features = &order.settings.features;
    match order.settings.has_media() && features.max_length.is_none() {
        true => chain.clone().spooling(order.spool(), features.sample_rate),
        false => chain.clone(),
    }
}

/// What is written is decoded last: it may be audio that a model made, and is not held meanwhile.
pub(super) fn plan(
    scan: Plan,
    chain: &Chain,
    settings: &Settings,
    prefetch_bytes: Option<usize>,
) -> Result<Plan> {
    let inferred = chain.plan(scan, false, prefetch_bytes)?;
    if settings.is_table_only {
        return Ok(inferred);
    }
    let mut decode = Decode::for_table(&settings.features, prefetch_bytes);
    if chain.makes_audio() {
        // That is mono, and `--channel` was for what the models heard.
        decode.layout.features.channel = Channel::Mean;
    }
    Node::<Decode>::plan(decode, Some(inferred))
}

/// Of the rows that reach the writer.
pub(super) fn schema(input: SchemaRef, chain: &Chain, settings: &Settings) -> Result<SchemaRef> {
    let scan = Arc::new(PieceScan { rows: RecordBatch::new_empty(input), batch_size: 1 });
    Ok(plan(Node::<PieceScan>::plan(scan, None)?, chain, settings, None)?.schema())
}
