//! Rows that start together, and whose audio reaches one consumer as it is made.
//!
//! ```text
//! PieceScan ─ Decode ─ LiveInfer ═ Collect        on each worker, or with no ═, here
//! ```

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, UInt32Array};
use arrow::buffer::Buffer;
use arrow::compute::concat_batches;
use arrow::datatypes::UInt32Type;
use datafusion::error::Result as PlanResult;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use pipeline_datasets::{Manifest, column};

use super::Inference;
use super::requests::request;
use crate::columns::{batch, named, set};
use crate::error::{Error, Result};
use crate::layout::{Destination, Layout};
use crate::nodes::Node;
use crate::nodes::decode::Decode;
use crate::nodes::infer::{IS_LAST, LiveInfer, PLACE, SAMPLES, file_of};
use crate::nodes::piece::PieceScan;

/// A chunk of a row's audio, or the row's end.
#[derive(Debug)]
pub struct Heard {
    /// The row's number.
    pub place: usize,
    /// Little-endian floats. There are none at the end.
    pub samples: Buffer,
    pub is_last: bool,
    pub error: Option<String>,
}

fn heard(chunks: RecordBatch) -> Vec<Heard> {
    let errors = chunks[column::ERROR].as_string::<i64>();
    let chunk = |row| Heard {
        place: chunks[PLACE].as_primitive::<UInt32Type>().value(row) as usize,
        samples: file_of(chunks[SAMPLES].as_binary(), row),
        is_last: chunks[IS_LAST].as_boolean().value(row),
        error: errors.is_valid(row).then(|| errors.value(row).into()),
    };
    (0..chunks.num_rows()).map(chunk).collect()
}

impl Inference {
    /// How many copies of a batch [`Self::listen`] starts.
    pub fn workers(&self) -> usize {
        self.site.placement.workers()
    }

    /// Starts so many rows on each of the first model's workers. Dropping the stream cancels them.
    pub async fn listen(
        &self,
        prompts: &Manifest,
        rows_each: usize,
    ) -> Result<BoxStream<'static, Result<Vec<Heard>>>> {
        let (placement, (features, infer)) = (&self.site.placement, &self.chain.0[0]);
        let scan = |task: usize| {
            let count = if task < placement.workers() { rows_each } else { 0 };
            let numbers = task * rows_each..task * rows_each + count;
            let rows = numbers.clone().map(|number| request(prompts, number));
            let rows = rows.collect::<PlanResult<Vec<_>>>()?;
            let mut columns = named(&concat_batches(prompts.rows().schema_ref(), &rows)?);
            let places = UInt32Array::from_iter_values(numbers.map(|number| number as u32));
            set(&mut columns, PLACE, Arc::new(places));
            Node::<PieceScan>::plan(
                PieceScan { rows: batch(columns)?, batch_size: rows_each },
                None,
            )
        };
        let start = async {
            let scans = (0..placement.tasks()).map(scan).collect::<PlanResult<_>>()?;
            let mut plan = placement.leaf(scans)?;
            if let Some(features) = features.clone() {
                // A table's batch may come in parts, and these rows must start together.
                let layout = Layout { features, destination: Destination::Consumer };
                let decode = Decode {
                    layout,
                    prefetch_bytes: None,
                    is_voice: infer.takes_voice(),
                    writer: None,
                };
                plan = Node::<Decode>::plan(decode, Some(plan))?;
            }
            plan = Node::<LiveInfer>::plan(LiveInfer(Arc::clone(infer)), Some(plan))?;
            placement.execute(&placement.collect(plan).await?)
        };
        let chunks = start.await.map_err(Error::from_engine)?;
        Ok(chunks.map_ok(heard).map_err(Error::from_engine).boxed())
    }
}
