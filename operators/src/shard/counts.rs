//! Puts in a shard's footer what the steps did with its rows, whichever run made each of them.

use pipeline_datasets::output::{Counts, Inventory, Receipt, StepTotals};

use super::merge::Merge;
use super::order::ShardOrder;
use crate::step::StepLog;

/// `log` is this plan's.
pub(super) fn record(
    log: &StepLog,
    order: &ShardOrder,
    merge: &Merge<'_>,
    receipt: &mut Receipt,
    inventory: &mut Inventory,
) {
    let (earlier, earlier_times) = match merge.retried_shard() {
        Some(shard) => {
            // There is no telling what became of the other rows of a shard that has no counts.
            let Some(totals) = &shard.receipt.steps else { return };
            (&shard.inventory().unwrap_or_default().counts, &totals.times)
        }
        None => (&order.kept.counts, &order.kept.times),
    };
    let retried = order.retried.as_deref().unwrap_or_default();
    let of_row = |position: usize| {
        let mut counts = log.of_row(position);
        let is_retried = retried.binary_search(&(position as u32)).is_ok();
        match (is_retried, merge.wants(position as u32)) {
            (true, true) => return counts,
            (true, false) => counts.fill(Counts::default()),
            (false, _) => {}
        }
        counts.iter_mut().zip(earlier.get(position)).for_each(|(counts, &kept)| *counts += kept);
        counts
    };
    let rows = order.empty_receipt.tally.filtered as usize;
    inventory.counts = (0..rows).map(of_row).collect();
    let mut totals = StepTotals { counts: inventory.counts.totals(rows), times: log.times.clone() };
    totals.counts.resize(log.steps(), Counts::default());
    totals.times += earlier_times;
    receipt.steps = Some(totals);
}

/// How many more rows and parts the steps dropped than there are input rows with nothing written.
pub(super) fn dropped_parts(inventory: &Inventory, input_rows: u64) -> u64 {
    let of_row = |position: u32| {
        let steps = inventory.counts.get(position as usize);
        let dropped: u64 = steps.iter().map(|counts| counts.dropped).sum();
        let is_unwritten = inventory.positions.binary_search(&position).is_err();
        dropped.saturating_sub(is_unwritten.into())
    };
    (0..input_rows as u32).map(of_row).sum()
}
