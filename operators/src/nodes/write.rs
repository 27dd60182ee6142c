//! Writes its whole input as one shard and commits it, replying with its progress and its receipt.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use futures::{StreamExt, TryStreamExt, stream};
use pipeline_datasets::output::{LeaseToken, Receipt};
use pipeline_datasets::storage::{Stamp, Witnesses};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::control::{reply, reply_schema};
use super::stamp::seconds_since_stamp;
use super::{BatchStream, Operator, Run};
use crate::job::{MayFail, Settings, ShardWriter, Sources};
use crate::models::spool::SpoolOrder;
use crate::trace;

const REPORT_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Write {
    pub(crate) lease: LeaseToken,
    pub(crate) settings: Arc<Settings>,
    /// Says which shard this is. Its `filtered` is all the rows of the piece, until some are written.
    pub(crate) blank: Receipt,
    /// The positions of the input's rows, if they are to replace failed ones in the existing shard.
    pub(crate) retried: Option<Vec<u32>>,
    /// Some of the piece's files. A worker that can reach none of them is wrongly set up.
    pub(crate) probes: Vec<String>,
    /// Files that can tell a missing file from storage that is away.
    pub(crate) witnesses: Witnesses,
    /// Set if the shard is being made again.
    pub(crate) may_fail: Option<MayFail>,
    /// For each row of the piece, the version of its files that the client sees. It may be empty.
    pub(crate) expected: Vec<Stamp>,
    /// Whether files of another version than that are taken.
    pub(crate) accepts_changes: bool,
}

impl Write {
    pub(crate) fn spool(&self) -> SpoolOrder {
        SpoolOrder { lease: self.lease.clone(), shard: self.blank.shard }
    }
}

/// What has reached the writer so far.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) rows: u64,
    pub(crate) errors: u64,
    pub(crate) audio_s: f64,
    /// The first few errors.
    pub(crate) failures: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum WriteReply {
    Step(Step),
    /// Of a stamped batch, in seconds.
    Latency(f64),
    Committed {
        receipt: Box<Receipt>,
        sources: Sources,
    },
}

impl Operator for Write {
    const NAME: &'static str = "WriteExec";

    fn schema(&self, _: Option<SchemaRef>) -> Result<SchemaRef> {
        Ok(reply_schema())
    }

    fn execute(self: Arc<Self>, mut run: Run) -> Result<BatchStream> {
        // A worker is sent a second, idle task; see `Placement::run_piece`.
        if run.share.task > 0 {
            return Ok(stream::empty().boxed());
        }
        let (mut input, runtime) = (run.only_input()?, Handle::current());
        let mut builder = RecordBatchReceiverStreamBuilder::new(run.schema, 2);
        let replies = builder.tx();
        builder.spawn_blocking(move || {
            let mut writer = ShardWriter::new(&self, &run.resources, input.schema())?;
            let mut next = || {
                runtime.block_on(async {
                    tokio::select! {
                        biased;
                        () = replies.closed() => exec_err!("cancelled"),
                        batch = input.try_next() => batch,
                    }
                })
            };
            let mut next_report = Instant::now();
            while let Some(batch) = next()? {
                trace::within("write", || writer.push(&batch))?;
                if Instant::now() >= next_report {
                    next_report = Instant::now() + REPORT_INTERVAL;
                    _ = replies.try_send(reply(&WriteReply::Step(writer.step().clone())));
                }
                if let Some(seconds) = seconds_since_stamp(&batch) {
                    _ = replies.blocking_send(reply(&WriteReply::Latency(seconds)));
                }
            }
            _ = replies.blocking_send(reply(&WriteReply::Step(writer.step().clone())));
            let sources = writer.sources();
            let receipt = trace::within("commit", || writer.commit())?.into();
            _ = replies.blocking_send(reply(&WriteReply::Committed { receipt, sources }));
            Ok(())
        });
        Ok(builder.build().boxed())
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shard={}, folder={}", self.blank.shard, self.lease.root)
    }
}
