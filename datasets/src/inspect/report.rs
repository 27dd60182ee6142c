//! An inspection's findings, added up a row at a time.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use twox_hash::XxHash3_128;

use super::Options;
use crate::input::{Description, Input, NO_AUDIO_COLUMN};

/// Past so many, bad rows and those with warnings are only counted.
const MAX_LISTED: usize = 100_000;
/// Where each bin starts, in seconds,
const DURATION_BINS: [f64; 14] =
    [0.0, 0.5, 1.0, 2.0, 5.0, 10.0, 15.0, 20.0, 30.0, 60.0, 300.0, 1200.0, 3600.0, 14400.0];
/// and in characters.
const LENGTH_BINS: [f64; 9] = [0.0, 10.0, 25.0, 50.0, 100.0, 200.0, 500.0, 1000.0, 5000.0];

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub schema: u32,
    pub input: String,
    #[serde(flatten)]
    pub description: Description,
    pub are_prompts: bool,
    pub is_deep: bool,
    pub rows: u64,
    pub errors: u64,
    pub warnings: u64,
    /// Of the rows that are not bad, as is all below.
    pub hours: f64,
    /// How many rows' lengths are estimates.
    pub estimated_rows: u64,
    /// In seconds.
    pub durations: Option<Spread>,
    /// In characters.
    pub text_lengths: Option<Spread>,
    pub codecs: BTreeMap<&'static str, Share>,
    pub sample_rates: BTreeMap<u32, Share>,
    pub channels: BTreeMap<usize, Share>,
    pub first_rows: Vec<Row>,
    pub bad_rows: Vec<Row>,
    pub warned_rows: Vec<Row>,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Row {
    pub id: String,
    pub line: Option<u64>,
    pub path: Option<String>,
    pub text: Option<String>,
    pub offset: Option<f64>,
    pub duration: Option<f64>,
    pub is_estimate: bool,
    /// The one that the row chooses.
    pub channel: Option<u32>,
    pub codec: Option<&'static str>,
    pub sample_rate: Option<u32>,
    pub channels: Option<usize>,
    pub error: Option<String>,
    pub warning: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Share {
    pub rows: u64,
    pub hours: f64,
}

#[derive(Debug, Serialize)]
pub struct Spread {
    pub min: f64,
    pub median: f64,
    pub mean: f64,
    pub max: f64,
    pub histogram: Vec<Bin>,
}

#[derive(Debug, Serialize)]
pub struct Bin {
    pub from: f64,
    /// Not included. The last bin has no end.
    pub to: Option<f64>,
    pub rows: u64,
}

impl Spread {
    fn of(mut values: Vec<f64>, starts: &[f64]) -> Option<Self> {
        values.sort_unstable_by(f64::total_cmp);
        let (min, max, len) = (*values.first()?, *values.last()?, values.len());
        let below = |limit: f64| values.partition_point(|value| *value < limit);
        let bins = starts.iter().enumerate().map(|(index, &from)| {
            let to = starts.get(index + 1).copied();
            Bin { from, to, rows: (to.map_or(len, below) - below(from)) as u64 }
        });
        Some(Self {
            min,
            median: values[(len - 1) / 2].midpoint(values[len / 2]),
            mean: values.iter().sum::<f64>() / len as f64,
            max,
            histogram: bins
                .filter(|bin| bin.from <= max && bin.to.is_none_or(|to| to > min))
                .collect(),
        })
    }
}

#[derive(Default)]
pub(super) struct Totals {
    report: Report,
    first_rows: usize,
    durations: Vec<f64>,
    text_lengths: Vec<f64>,
    ids: HashSet<u64>,
    /// How many ids came before, and the first of them.
    repeats: Option<(u64, String)>,
    missing_files: u64,
}

impl Totals {
    pub(super) fn new(input: &Input, are_prompts: bool, options: &Options) -> Self {
        let mut report = Report {
            schema: 1,
            input: input.location().into(),
            description: input.description().clone(),
            are_prompts,
            is_deep: options.is_deep,
            ..Report::default()
        };
        if are_prompts && !options.columns.are_prompts && report.description.columns.all.len() > 1 {
            let note = format!("{NO_AUDIO_COLUMN}; if there is one, name it with --audio-column");
            report.description.notes.push(note);
        }
        Self { report, first_rows: options.first_rows, ..Self::default() }
    }

    pub(super) fn rows(&self) -> u64 {
        self.report.rows
    }

    pub(super) fn add(&mut self, row: Row) {
        let report = &mut self.report;
        report.rows += 1;
        if report.first_rows.len() < self.first_rows {
            report.first_rows.push(row.clone());
        }
        if let Some(error) = &row.error {
            report.errors += 1;
            self.missing_files += u64::from(error.to_lowercase().starts_with("no such"));
            return report.bad_rows.extend((report.bad_rows.len() < MAX_LISTED).then_some(row));
        }
        let has_own_ids = report.description.columns.id.is_some();
        if has_own_ids && !self.ids.insert(XxHash3_128::oneshot(row.id.as_bytes()) as u64) {
            self.repeats.get_or_insert_with(|| (0, row.id.clone())).0 += 1;
        }
        self.text_lengths.extend(row.text.as_ref().map(|text| text.chars().count() as f64));
        self.durations.extend(row.duration);
        let hours = row.duration.unwrap_or(0.0) / 3600.0;
        let shares = [
            row.codec.map(|codec| report.codecs.entry(codec).or_default()),
            row.sample_rate.map(|rate| report.sample_rates.entry(rate).or_default()),
            row.channels.map(|channels| report.channels.entry(channels).or_default()),
        ];
        for share in shares.into_iter().flatten() {
            (share.rows, share.hours) = (share.rows + 1, share.hours + hours);
        }
        report.hours += hours;
        report.estimated_rows += u64::from(row.is_estimate);
        if row.warning.is_some() {
            report.warnings += 1;
            report.warned_rows.extend((report.warned_rows.len() < MAX_LISTED).then_some(row));
        }
    }

    pub(super) fn finish(self) -> Report {
        let Self { mut report, durations, text_lengths, repeats, missing_files, .. } = self;
        report.durations = Spread::of(durations, &DURATION_BINS);
        report.text_lengths = Spread::of(text_lengths, &LENGTH_BINS);
        let Description { notes, audio_root, .. } = &mut report.description;
        notes.extend(
            repeats
                .map(|(count, id)| format!("rows whose id came before: {count}, such as {id:?}")),
        );
        if 2 * missing_files > report.rows && audio_root.is_some() {
            notes.push(
                "most files are missing; if paths start from another folder, give --audio-root"
                    .into(),
            );
        }
        let is_list = report.input.to_lowercase().ends_with(".txt") && !report.are_prompts;
        if is_list && 2 * report.errors > report.rows {
            notes.push("if its lines are prompts and not paths, give --prompts".into());
        }
        report
    }
}
