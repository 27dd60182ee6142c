//! Runs a long query on a runtime of its own, since DataFusion spawns tasks on whichever runtime
//! polls it, and the caller's threads have small stacks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc as blocking;
use std::task::{Context, Poll};
use std::thread;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use datafusion::common::exec_err;
use datafusion::error::Result as PlanResult;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, stream};
use tokio::runtime::Builder;
use tokio::sync::{mpsc, oneshot};

use super::{MAX_LEVELS, Stack, USUAL_STACK_BYTES};
use crate::error::{Error, Result};

/// Decoding and models have threads of their own, so these only move rows.
const THREADS: usize = 2;
/// For a query that is dropped to remove the file that it had begun.
const TIDYING_TIME: Duration = Duration::from_secs(1);
const PANICKED: &str = "the query ended with a panic";

/// The rows that the query's thread sends. Dropping this ends the query.
struct Remote {
    batches: mpsc::Receiver<PlanResult<RecordBatch>>,
    /// It closes when the thread has ended.
    has_ended: blocking::Receiver<()>,
}

impl Remote {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<PlanResult<RecordBatch>>> {
        self.batches.poll_recv(context)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.batches.close();
        _ = self.has_ended.recv_timeout(TIDYING_TIME);
    }
}

impl Stack {
    /// Starts a query and reads its rows, on threads that all have this much stack.
    pub(crate) async fn run_query(
        self,
        start: impl Future<Output = Result<SendableRecordBatchStream>> + Send + 'static,
    ) -> Result<SendableRecordBatchStream> {
        let bytes = self.bytes + USUAL_STACK_BYTES;
        let (schema_sender, schema) = oneshot::channel();
        let (batch_sender, batches) = mpsc::channel(1);
        let (ending, has_ended) = blocking::channel();
        let serve = move || {
            let _ending = ending;
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(THREADS).thread_stack_size(bytes).enable_all();
            let runtime = match builder.build() {
                Ok(runtime) => runtime,
                Err(error) => return drop(schema_sender.send(Err(no_threads(error)))),
            };
            let send_rows = async {
                let mut rows = match start.await.and_then(check_types) {
                    Ok(rows) => rows,
                    Err(error) => return drop(schema_sender.send(Err(error))),
                };
                _ = schema_sender.send(Ok(rows.schema()));
                while let Some(batch) = rows.next().await {
                    _ = batch_sender.send(batch).await;
                }
            };
            let work = async {
                tokio::select! {
                    biased;
                    () = batch_sender.closed() => {}
                    () = send_rows => {}
                }
            };
            // Otherwise a panic would look like the end of the rows.
            if catch_unwind(AssertUnwindSafe(|| runtime.block_on(work))).is_err() {
                _ = batch_sender.blocking_send(exec_err!("{PANICKED}"));
            }
            runtime.shutdown_timeout(TIDYING_TIME);
        };
        let thread = thread::Builder::new().name("query".into()).stack_size(bytes);
        thread.spawn(serve).map_err(no_threads)?;
        let mut remote = Remote { batches, has_ended };
        let schema = schema.await.map_err(|_| Error::Execution(PANICKED.into()))??;
        let rows = stream::poll_fn(move |context| remote.poll_next(context));
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, rows)))
    }
}

/// The rows go on to the caller's thread, which has no room for a deeply nested type.
fn check_types(rows: SendableRecordBatchStream) -> Result<SendableRecordBatchStream> {
    if rows.schema().fields().iter().any(|field| levels_of(field.data_type()) > MAX_LEVELS) {
        return Err(Error::Settings(format!(
            "a column's type is nested too deeply; the limit is {MAX_LEVELS} levels"
        )));
    }
    Ok(rows)
}

fn levels_of(data_type: &DataType) -> usize {
    let inner: Vec<&DataType> = match data_type {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => vec![item.data_type()],
        DataType::Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        DataType::Union(fields, _) => fields.iter().map(|(_, field)| field.data_type()).collect(),
        DataType::Dictionary(keys, values) => vec![keys.as_ref(), values.as_ref()],
        DataType::RunEndEncoded(ends, values) => vec![ends.data_type(), values.data_type()],
        _ => return 0,
    };
    1 + inner.into_iter().map(levels_of).max().unwrap_or(0)
}

fn no_threads(error: std::io::Error) -> Error {
    Error::Execution(format!("can't start threads for so long a query: {error}"))
}
