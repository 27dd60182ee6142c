//! Deals the rows that workers send back into a schedule's batches, and pads them.
//!
//! Each worker sends its own share in the schedule's order, cut however it likes. So the batches are
//! the same as on one machine, for any number of workers.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{TryStreamExt, stream};
use parking_lot::Mutex;
use serde::Serialize;

use super::assemble::{Picks, assemble};
use crate::columns::BatchStream;
use crate::layout::{FeatureView, Layout};
use crate::schedule::{Schedule, Share};
use crate::step::{Step, StepContext};

/// It runs only on the client. Its input has no rows, and only says what columns the shares have.
#[derive(Serialize)]
pub(crate) struct Gather {
    pub(crate) schedule: Schedule,
    pub(crate) layout: Layout,
    pub(crate) prefetch_bytes: Option<usize>,
    /// The rows of each share, from whichever worker has it now.
    #[serde(skip)]
    pub(crate) shares: Mutex<Vec<BatchStream>>,
}

/// The rows of one share that have come, and are not yet dealt.
struct Queue {
    input: BatchStream,
    current: Option<Arc<FeatureView>>,
    next_row: usize,
}

impl Queue {
    async fn deal(&mut self, picks: &mut Picks) -> Result<()> {
        loop {
            if let Some(current) =
                self.current.as_ref().filter(|view| self.next_row < view.batch.num_rows())
            {
                picks.push(current, self.next_row);
                self.next_row += 1;
                return Ok(());
            }
            let batch = self
                .input
                .try_next()
                .await?
                .ok_or_else(|| exec_datafusion_err!("a worker sent too few rows"))?;
            self.current = Some(Arc::new(FeatureView::new(batch)));
            self.next_row = 0;
        }
    }
}

impl Step for Gather {
    const NAME: &'static str = "GatherExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(input)
    }

    fn execute(
        self: Arc<Self>,
        _: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let inputs = std::mem::take(&mut *self.shares.lock()).into_iter();
        let queues: Vec<_> =
            inputs.map(|input| Queue { input, current: None, next_row: 0 }).collect();
        let picks = stream::try_unfold(
            (self.schedule.batches(), queues),
            |(mut batches, mut queues)| async {
                let Some(rows) = batches.next() else {
                    // Workers report their metrics only once they have been read to the end.
                    for queue in &mut queues {
                        while queue.input.try_next().await?.is_some() {}
                    }
                    return Ok(None);
                };
                let mut picks = Picks::default();
                let shares = queues.len() as u32;
                for row in rows {
                    queues[Share::owner(row, shares) as usize].deal(&mut picks).await?;
                }
                Ok(Some((picks, (batches, queues))))
            },
        );
        Ok(assemble(picks, self.layout.clone(), self.prefetch_bytes, context))
    }
}

impl fmt::Display for Gather {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.schedule)
    }
}

impl fmt::Debug for Gather {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gather({self})")
    }
}
