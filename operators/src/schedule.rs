//! Which rows make each batch, and which task handles each row.
//!
//! Both are pure functions, so a client and its workers agree on them without talking.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use pipeline_datasets::epoch_order;
use serde::{Deserialize, Serialize};

/// One task's rows: row `r` belongs to task `r % tasks`, in every epoch.
///
/// So a worker needs only its part of the manifest, and its page cache or eager cache serves it
/// however the rows are shuffled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Share {
    pub(crate) task: u32,
    pub(crate) tasks: u32,
}

impl Share {
    pub(crate) const ALL: Self = Self { task: 0, tasks: 1 };

    pub(crate) fn owner(row: u32, tasks: u32) -> u32 {
        row % tasks
    }

    pub(crate) fn rows(self, total: u32) -> impl ExactSizeIterator<Item = u32> {
        (self.task..total).step_by(self.tasks as usize)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Schedule {
    pub(crate) rows: u32,
    pub(crate) batch_size: usize,
    pub(crate) shuffle_seed: Option<u64>,
    pub(crate) epochs: Range<u64>,
    /// One epoch's batches, in place of those that the other fields describe.
    pub(crate) listed: Option<Arc<[Vec<u32>]>>,
}

impl Schedule {
    /// Whether each batch is a run of rows.
    pub(crate) fn is_in_order(&self) -> bool {
        self.shuffle_seed.is_none() && self.listed.is_none()
    }

    /// The batches of a share, as positions among its own rows. None spans two epochs.
    pub(crate) fn batches(&self, share: Share) -> Box<dyn Iterator<Item = Vec<u32>> + Send> {
        let Self { rows, batch_size, shuffle_seed, .. } = *self;
        let cut = move |order: Vec<u32>| {
            let mut own = (order.into_iter())
                .filter(move |&row| Share::owner(row, share.tasks) == share.task)
                .map(move |row| row / share.tasks);
            std::iter::repeat_with(move || own.by_ref().take(batch_size).collect::<Vec<_>>())
                .take_while(|batch| !batch.is_empty())
        };
        // With no rows, endless epochs would be searched for a batch forever.
        let epochs = if share.task < rows { self.epochs.clone() } else { 0..0 };
        match self.listed.clone() {
            None => Box::new(epochs.flat_map(move |it| cut(epoch_order(rows, shuffle_seed, it)))),
            Some(listed) if share != Share::ALL => Box::new(cut(listed.concat())),
            Some(listed) => Box::new((0..listed.len()).map(move |index| listed[index].clone())),
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "batch_size={}, epochs={:?}", self.batch_size, self.epochs)?;
        self.shuffle_seed.map_or(Ok(()), |seed| write!(f, ", shuffle_seed={seed}"))
    }
}
