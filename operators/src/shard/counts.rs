//! Puts in a shard's footer what the steps did with its rows, whichever run made each of them.

use pipeline_datasets::output::{Counts, Inventory, Receipt, StepTimes, StepTotals};

use crate::step::StepLog;

/// What a shard has kept of an earlier one.
pub(super) struct Kept<'a> {
    /// The counts of the input row at a position, unless this plan has made its rows.
    pub(super) counts: &'a dyn Fn(usize) -> Option<Vec<Counts>>,
    pub(super) times: StepTimes,
}

/// `log` is this plan's, and `rows` is the length of the shard's piece of the input.
pub(super) fn record(
    log: &StepLog,
    rows: usize,
    kept: Option<Kept<'_>>,
    receipt: &mut Receipt,
    inventory: &mut Inventory,
) {
    let of_row = |position| {
        let earlier = kept.as_ref().and_then(|kept| (kept.counts)(position));
        earlier.unwrap_or_else(|| log.of_row(position))
    };
    inventory.counts = (0..rows).map(of_row).collect();
    let mut totals = StepTotals { counts: inventory.counts.totals(rows), times: log.times.clone() };
    totals.counts.resize(log.steps(), Counts::default());
    kept.iter().for_each(|kept| totals.times += &kept.times);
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
