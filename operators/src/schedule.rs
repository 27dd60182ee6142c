//! Which rows make each batch, and which share holds each row.
//!
//! Both are pure functions, so a client and its workers agree on them without talking.

use std::fmt;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use datafusion::error::Result;
use pipeline_datasets::epoch_order;
use pipeline_flow::Order;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A message to the client holds at least this many rows, since each has a fixed cost.
const MIN_MESSAGE_ROWS: usize = 8;

/// One worker's rows in an epoch: row `r` belongs to share `r % count`, in every epoch.
///
/// So a worker needs only its part of the manifest, and its page cache or eager cache serves it
/// however the rows are shuffled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Share {
    pub(crate) index: u32,
    pub(crate) count: u32,
}

impl Share {
    pub(crate) const ALL: Self = Self { index: 0, count: 1 };

    pub(crate) fn owner(row: u32, count: u32) -> u32 {
        row % count
    }

    /// Its rows among `all`.
    pub(crate) fn of(self, all: &RecordBatch) -> Result<RecordBatch> {
        if self == Self::ALL {
            return Ok(all.clone());
        }
        let own = (self.index..all.num_rows() as u32).step_by(self.count as usize);
        Ok(take_record_batch(all, &UInt32Array::from_iter_values(own))?)
    }
}

/// Fails if `order` lists a row that an input of so many `rows` lacks.
pub(crate) fn check_order(order: &Order, rows: usize) -> crate::error::Result<()> {
    let Order::Listed(batches) = order else { return Ok(()) };
    match batches.iter().flatten().find(|&&row| row as usize >= rows) {
        Some(row) => Err(Error::Settings(format!(
            "the order lists row {row}, and the input has {rows} rows"
        ))),
        None => Ok(()),
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Schedule {
    /// The rows of all shares.
    pub(crate) rows: u32,
    pub(crate) batch_size: usize,
    pub(crate) order: Order,
    pub(crate) share: Share,
    /// So many of the share's rows have been delivered already, by a worker that was then lost.
    pub(crate) skipped: usize,
}

impl Schedule {
    pub(crate) fn new(rows: usize, batch_size: usize, order: Order) -> Self {
        Self { rows: rows as u32, batch_size, order, share: Share::ALL, skipped: 0 }
    }

    /// Every row once, as listed.
    pub(crate) fn one_pass(rows: usize, batch_size: usize) -> Self {
        Self::new(rows, batch_size, Order::default())
    }

    /// How one share should cut its rows, so that all the shares work on the first batch.
    pub(crate) fn for_share(&self, share: Share) -> Self {
        let least = self.batch_size.min(MIN_MESSAGE_ROWS);
        let batch_size = self.batch_size.div_ceil(share.count as usize).max(least);
        Self { batch_size, share, ..self.clone() }
    }

    /// Whether each batch is a run of rows.
    pub(crate) fn is_in_order(&self) -> bool {
        matches!(self.order, Order::Epochs { shuffle_seed: None, .. })
    }

    /// The batch at `positions` among the share's `rows`.
    pub(crate) fn take(&self, rows: &RecordBatch, positions: Vec<u32>) -> Result<RecordBatch> {
        match self.is_in_order() {
            true => Ok(rows.slice(positions[0] as usize, positions.len())),
            false => Ok(take_record_batch(rows, &UInt32Array::from(positions))?),
        }
    }

    /// The share's batches, as positions among its own rows. None spans two epochs.
    pub(crate) fn batches(&self) -> impl Iterator<Item = Vec<u32>> + Send + use<> {
        let mut skipped = self.skipped;
        self.all_batches().filter_map(move |mut batch| {
            let count = skipped.min(batch.len());
            skipped -= count;
            batch.drain(..count);
            (!batch.is_empty()).then_some(batch)
        })
    }

    fn all_batches(&self) -> Box<dyn Iterator<Item = Vec<u32>> + Send> {
        let Self { rows, batch_size, share, .. } = *self;
        let cut = move |order: Vec<u32>| {
            let mut own = (order.into_iter())
                .filter(move |&row| Share::owner(row, share.count) == share.index)
                .map(move |row| row / share.count);
            std::iter::repeat_with(move || own.by_ref().take(batch_size).collect::<Vec<_>>())
                .take_while(|batch| !batch.is_empty())
        };
        match self.order.clone() {
            // With no rows, endless epochs would be searched for a batch forever.
            _ if share.index >= rows => Box::new(std::iter::empty()),
            Order::Epochs { epochs, shuffle_seed } => {
                Box::new(epochs.flat_map(move |epoch| cut(epoch_order(rows, shuffle_seed, epoch))))
            }
            Order::Listed(listed) if share != Share::ALL => Box::new(cut(listed.concat())),
            Order::Listed(listed) => {
                Box::new((0..listed.len()).map(move |index| listed[index].clone()))
            }
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows={}, batch_size={}", self.rows, self.batch_size)?;
        if self.share != Share::ALL {
            write!(f, ", share={}/{}", self.share.index, self.share.count)?;
        }
        match &self.order {
            Order::Listed(batches) => write!(f, ", listed_batches={}", batches.len()),
            Order::Epochs { epochs, shuffle_seed } => {
                write!(f, ", epochs={epochs:?}")?;
                shuffle_seed.map_or(Ok(()), |seed| write!(f, ", shuffle_seed={seed}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_goes_on_from_any_row() {
        let order = Order::Epochs { epochs: 2..5, shuffle_seed: Some(7) };
        let schedule = Schedule::new(53, 20, order).for_share(Share { index: 1, count: 2 });
        let whole = Vec::from_iter(schedule.batches().flatten());
        assert_eq!(whole.len(), 3 * 26);
        for skipped in 0..=whole.len() {
            let rest = Schedule { skipped, ..schedule.clone() }.batches().flatten();
            assert_eq!(Vec::from_iter(rest), whole[skipped..]);
        }
    }
}
