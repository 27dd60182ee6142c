//! Gathers the runs of each row, and pairs the old rows with the new.

use std::slice;

use pipeline_record::{Record, Row, RowView, Status};

use super::differences::{self, Facts};
use super::interval::Run;

/// One row of one workload, over all of a side's records.
pub(super) struct Series<'a> {
    /// The first of those records.
    pub(super) record: &'a Record,
    pub(super) workload: Facts,
    pub(super) settings: Facts,
    views: Vec<RowView<'a>>,
}

impl<'a> Series<'a> {
    pub(super) fn all_in(records: &[&'a Record]) -> Vec<Self> {
        let mut all: Vec<Self> = Vec::new();
        for &record in records {
            let workload = differences::workload(record);
            for view in record.views() {
                let settings = differences::settings(&view);
                let own = Self { record, workload: workload.clone(), settings, views: vec![view] };
                match all.iter_mut().find(|other| LIKENESSES[0](other, &own)) {
                    Some(other) => other.views.extend(own.views),
                    None => all.push(own),
                }
            }
        }
        all
    }

    pub(super) fn row(&self) -> &'a Row {
        self.views[0].row
    }

    /// Its name in its own table. A lone result with no settings, such as a job, goes by its mode.
    pub(super) fn name(&self) -> &'a str {
        let is_alone = self.record.results.len() == 1 && self.settings.is_empty();
        if is_alone { &self.row().mode } else { &self.row().name }
    }

    fn has_mode_of(&self, other: &Series) -> bool {
        self.record.benchmark == other.record.benchmark && self.row().mode == other.row().mode
    }

    /// The runs that gave a rate.
    pub(super) fn runs(&self) -> Vec<Run> {
        self.views
            .iter()
            .filter_map(|view| Some(Run::new(view.rate()?, &view.trial_rates())))
            .collect()
    }

    /// The gravest run that gave no rate.
    pub(super) fn failure(&self) -> Option<&Row> {
        let unmeasured = self.views.iter().filter(|view| view.rate().is_none());
        unmeasured.map(|view| view.row).max_by_key(|row| row.status == Status::Error)
    }

    /// The most samples or requests that failed in a run.
    pub(super) fn errors(&self) -> u64 {
        self.views.iter().map(|view| view.row.errors).max().unwrap_or(0)
    }

    pub(super) fn setups(&self) -> Vec<Facts> {
        let measured = self.views.iter().filter(|view| view.rate().is_some());
        measured.map(|view| differences::setup(self.record, view)).collect()
    }

    pub(super) fn workload_change(&self, new: &Series) -> Option<String> {
        differences::between(slice::from_ref(&self.workload), slice::from_ref(&new.workload))
    }
}

/// From the strictest. A looser one serves only where it leaves no choice on either side.
const LIKENESSES: [fn(&Series, &Series) -> bool; 4] = [
    |a, b| a.has_mode_of(b) && a.settings == b.settings && a.workload == b.workload,
    |a, b| a.has_mode_of(b) && a.settings == b.settings,
    |a, b| a.has_mode_of(b) && a.workload == b.workload,
    |a, b| a.has_mode_of(b),
];

/// Every old row with its partner, and then the new rows that have none.
pub(super) fn pairs<'a>(
    old: &'a [Series<'a>],
    new: &'a [Series<'a>],
) -> Vec<[Option<&'a Series<'a>>; 2]> {
    let partner = |own: &Series| {
        LIKENESSES.iter().find_map(|are_alike| {
            let only_one = |side: &[Series]| {
                let mut alike = (0..side.len()).filter(|&index| are_alike(own, &side[index]));
                alike.next().filter(|_| alike.next().is_none())
            };
            only_one(old).and(only_one(new))
        })
    };
    let mut partners: Vec<Option<usize>> = Vec::new();
    for own in old {
        partners.push(partner(own).filter(|&index| !partners.contains(&Some(index))));
    }
    let kept =
        old.iter().zip(&partners).map(|(own, index)| [Some(own), index.map(|index| &new[index])]);
    let added = (0..new.len()).filter(|index| !partners.contains(&Some(*index)));
    kept.chain(added.map(|index| [None, Some(&new[index])])).collect()
}
