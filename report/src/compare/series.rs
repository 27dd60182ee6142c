//! Gathers the runs of each row, and pairs the old rows with the new.

use std::slice;

use serde_json::json;

use super::differences::{self, Facts};
use super::interval::Run;
use crate::records::{Kind, Record, Row, Status};

/// One row of one workload, over all of a side's records.
pub(super) struct Series {
    pub(super) kind: Kind,
    pub(super) workload: Facts,
    pub(super) rows: Vec<Row>,
}

/// A job is a table of one row, whose rate is that of the run which finished it.
fn rows_of(record: &Record) -> Vec<Row> {
    if record.kind != Kind::Job {
        return record.rows.clone();
    }
    let (summary, run) = (&record.json, &record.json["run"]);
    let rate = run["rows"].as_f64().zip(run["wall_s"].as_f64()).map(|(rows, wall_s)| rows / wall_s);
    let rate = rate.filter(|rate| rate.is_finite() && *rate > 0.0);
    vec![Row {
        identity: vec![("mode", "job".into())],
        name: "job".into(),
        status: if rate.is_some() { Status::Ok } else { Status::Error },
        message: rate.is_none().then(|| "it was finished already, so nothing was timed".into()),
        rate,
        trial_rates: Vec::new(),
        json: json!({"rows": run["rows"], "errors": summary["errors"]}),
    }]
}

impl Series {
    pub(super) fn all_in(records: &[&Record]) -> Vec<Self> {
        let mut all: Vec<Self> = Vec::new();
        for record in records {
            let (kind, workload) = (record.kind, differences::workload(record));
            for row in rows_of(record) {
                let is_own = |it: &Self| {
                    it.kind == kind && it.row().identity == row.identity && it.workload == workload
                };
                match all.iter().position(is_own) {
                    Some(index) => all[index].rows.push(row),
                    None => all.push(Self { kind, workload: workload.clone(), rows: vec![row] }),
                }
            }
        }
        all
    }

    pub(super) fn row(&self) -> &Row {
        &self.rows[0]
    }

    /// Those that gave a rate.
    pub(super) fn runs(&self) -> Vec<Run> {
        self.rows.iter().filter_map(|row| Some(Run::new(row.rate?, &row.trial_rates))).collect()
    }

    /// The gravest run that gave no rate.
    pub(super) fn failure(&self) -> Option<&Row> {
        let unmeasured = self.rows.iter().filter(|row| row.rate.is_none());
        unmeasured.max_by_key(|row| row.status == Status::Error)
    }

    /// The most samples or requests that failed in a run.
    pub(super) fn errors(&self) -> u64 {
        self.rows.iter().filter_map(|row| row.json["errors"].as_u64()).max().unwrap_or(0)
    }

    pub(super) fn setups(&self) -> Vec<Facts> {
        let measured = self.rows.iter().filter(|row| row.rate.is_some());
        measured.map(|row| differences::setup(self.kind, row)).collect()
    }

    pub(super) fn workload_change(&self, new: &Self) -> Option<String> {
        differences::between(slice::from_ref(&self.workload), slice::from_ref(&new.workload))
    }
}

/// From the strictest. A looser one serves only where it leaves no choice on either side.
const LIKENESSES: [fn(&Series, &Series) -> bool; 4] = [
    |a, b| a.row().identity == b.row().identity && a.workload == b.workload,
    |a, b| a.row().identity == b.row().identity,
    |a, b| a.row().mode() == b.row().mode() && a.workload == b.workload,
    |a, b| a.row().mode() == b.row().mode(),
];

/// Every old row with its partner, and then the new rows that have none.
pub(super) fn pairs<'a>(old: &'a [Series], new: &'a [Series]) -> Vec<[Option<&'a Series>; 2]> {
    let partner = |own: &Series| {
        LIKENESSES.iter().find_map(|are_alike| {
            let only_one = |side: &[Series]| {
                let is_alike =
                    |&index: &usize| side[index].kind == own.kind && are_alike(own, &side[index]);
                let mut alike = (0..side.len()).filter(is_alike);
                alike.next().filter(|_| alike.next().is_none())
            };
            only_one(old).and(only_one(new))
        })
    };
    let mut partners: Vec<Option<usize>> = Vec::new();
    for own in old {
        partners.push(partner(own).filter(|&index| !partners.contains(&Some(index))));
    }
    let kept = old.iter().zip(&partners).map(|(own, index)| [Some(own), index.map(|it| &new[it])]);
    let added = (0..new.len()).filter(|index| !partners.contains(&Some(*index)));
    kept.chain(added.map(|index| [None, Some(&new[index])])).collect()
}
