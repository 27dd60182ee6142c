//! Writes its whole input as one shard and commits it, replying with its progress and its receipt.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use futures::future::OptionFuture;
use futures::{StreamExt, TryStreamExt};
use pipeline_datasets::output::{BusyTime, Receipt};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use super::blame::Sources;
use super::order::{ShardOrder, WriteProgress};
use super::writer::ShardWriter;
use crate::columns::BatchStream;
use crate::step::{Step, StepContext};
use crate::steps::control::{reply, reply_schema};
use crate::steps::stamp::seconds_since_stamp;
use datafusion::execution::SendableRecordBatchStream;
use pipeline_runtime::trace;

const REPORT_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Write {
    pub(crate) order: ShardOrder,
    /// Whether it is for this process to judge the rows whose files were missing. It is not if
    /// other workers read all the files, since this one may not see them.
    pub(crate) judges_sources: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum WriteReply {
    Progress(WriteProgress),
    /// The seconds from when a stamped batch entered the plan until it was written.
    Latency(f64),
    Committed {
        receipt: Box<Receipt>,
        sources: Sources,
    },
}

/// What the writer does next.
enum Next {
    Rows(RecordBatch),
    Report,
    End,
}

impl Step for Write {
    const NAME: &'static str = "WriteExec";

    fn schema(&self, _: SchemaRef) -> Result<SchemaRef> {
        Ok(reply_schema())
    }

    fn execute(
        self: Arc<Self>,
        mut input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let runtime = Handle::current();
        let mut builder = RecordBatchReceiverStreamBuilder::new(context.schema, 2);
        let replies = builder.tx();
        builder.spawn_blocking(move || {
            let mut writer = ShardWriter::new(&self.order, &context.resources, input.schema())?;
            // A report that is due is sent even if no more rows come for a while.
            let mut report_at = None;
            let mut last_report = None;
            let mut writing = Duration::ZERO;
            loop {
                let next = runtime.block_on(async {
                    tokio::select! {
                        biased;
                        () = replies.closed() => exec_err!("cancelled"),
                        Some(()) = OptionFuture::from(report_at.map(sleep_until)) => Ok(Next::Report),
                        rows = input.try_next() => Ok(rows?.map_or(Next::End, Next::Rows)),
                    }
                })?;
                match next {
                    Next::Report => {
                        report_at = None;
                        last_report = Some(Instant::now());
                        _ = replies.try_send(reply(&WriteReply::Progress(writer.progress().clone())));
                    }
                    Next::Rows(rows) => {
                        let start = Instant::now();
                        trace::within("write", || writer.push(&rows))?;
                        writing += start.elapsed();
                        report_at.get_or_insert(last_report.map_or_else(Instant::now, |last| last + REPORT_INTERVAL));
                        if let Some(seconds) = seconds_since_stamp(&rows) {
                            _ = replies.blocking_send(reply(&WriteReply::Latency(seconds)));
                        }
                    }
                    Next::End => break,
                }
            }
            _ = replies.blocking_send(reply(&WriteReply::Progress(writer.progress().clone())));
            if self.judges_sources {
                writer.confirm_sources()?;
            }
            let sources = writer.sources();
            let mut log = context.meters.read();
            log.merge(&self.order.dropped_early);
            log.times.write = BusyTime(writing);
            let receipt = trace::within("commit", || writer.commit(&log))?.into();
            _ = replies.blocking_send(reply(&WriteReply::Committed { receipt, sources }));
            Ok(())
        });
        Ok(builder.build().boxed())
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shard={}, folder={}", self.order.empty_receipt.shard, self.order.lease.root)
    }
}
