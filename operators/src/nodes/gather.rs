//! Deals the rows that tasks send back into a schedule's batches, and pads them.
//!
//! Each task sends its own rows in the schedule's order, cut however it likes. So the batches are
//! the same as on one machine, for any number of workers.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use futures::{TryStreamExt, stream};

use super::assemble::{Picks, assemble};
use super::{BatchStream, Operator, Run, required_input};
use crate::layout::{FeatureView, Layout};
use crate::schedule::{Schedule, Share};

#[derive(Debug)]
pub(crate) struct Gather {
    pub(crate) schedule: Schedule,
    pub(crate) layout: Layout,
    pub(crate) prefetch_bytes: Option<usize>,
    /// Each task's worker, for error messages.
    pub(crate) workers: Vec<String>,
}

/// The rows that one task has sent and that are not yet dealt.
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
            (self.current, self.next_row) = (Some(Arc::new(FeatureView::new(batch))), 0);
        }
    }
}

impl Operator for Gather {
    const NAME: &'static str = "GatherExec";

    fn schema(&self, input: Option<SchemaRef>) -> Result<SchemaRef> {
        required_input(input)
    }

    fn execute(self: Arc<Self>, mut run: Run) -> Result<BatchStream> {
        let inputs = run.task_inputs(&self.workers).into_iter();
        let queues: Vec<_> =
            inputs.map(|input| Queue { input, current: None, next_row: 0 }).collect();
        let picks = stream::try_unfold(
            (self.schedule.batches(Share::ALL), queues),
            |(mut batches, mut queues)| async {
                let Some(rows) = batches.next() else {
                    // Tasks report their metrics only once they have been read to the end.
                    for queue in &mut queues {
                        while queue.input.try_next().await?.is_some() {}
                    }
                    return Ok(None);
                };
                let (mut picks, tasks) = (Picks::default(), queues.len() as u32);
                for row in rows {
                    queues[Share::owner(row, tasks) as usize].deal(&mut picks).await?;
                }
                Ok(Some((picks, (batches, queues))))
            },
        );
        Ok(assemble(picks, self.layout.clone(), self.prefetch_bytes, run))
    }
}

impl fmt::Display for Gather {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.schedule)
    }
}
