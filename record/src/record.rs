//! One run of a benchmark. `docs/benchmark.md` describes its JSON.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::{Context, Result};
use pipeline_runtime::machine::Machine;
use pipeline_runtime::models::host::Gpu;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::column::{Column, check_path};
use crate::description::{Description, Table};
use crate::fields::{Fields, fields_of, lookup, merged};
use crate::grid::Grid;
use crate::quantity::Quantity;
use crate::row::{Row, Status};
use crate::statistics::plausible;
use crate::verdict::{Score, Verdict};
use crate::view::RowView;

/// Fields may be added within a version, but none is removed or changes its meaning.
pub const SCHEMA: u32 = 1;
/// A machine is busy when other processes take more than this share of its CPUs.
const BUSY_LOAD: f64 = 0.15;
const WIDE_SPREAD: f64 = 0.1;
/// A sentence names at most so many results.
const MOST_NAMES: usize = 5;

/// What any benchmark measured. It serialises as the `--json` output.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The version of this format.
    pub schema: u32,
    /// The benchmark's name, such as `rtf`.
    pub benchmark: String,
    /// The version of the program that wrote it.
    pub version: Option<String>,
    /// The command's words, without secrets.
    pub command: Vec<String>,
    /// When the run began.
    pub started_unix_s: Option<u64>,
    /// The client's machine.
    pub machine: Option<Machine>,
    /// The GPUs of each host.
    pub gpus: BTreeMap<String, Vec<Gpu>>,
    /// The work that all results did. Runs are compared like with like by this.
    pub workload: Fields,
    /// The rows of its table, from the simplest placement on.
    pub results: Vec<Row>,
    /// The index of the result with the highest rate. It has won only if it is alone in `tied`.
    pub best: Option<usize>,
    /// The indices of the results that can't be told from the best, the best included.
    pub tied: Vec<usize>,
    /// The index of the result to choose.
    pub advised: Option<usize>,
    /// The closing lines.
    pub recommendation: Option<String>,
    /// What the figures should be read with.
    pub notes: Vec<String>,
    /// The share of the client's CPUs that other processes took; see [`crate::LoadMeter`].
    pub other_load: Option<f64>,
    /// Why the figures may not be trusted.
    pub warnings: Vec<String>,
    /// Something went wrong that is no result's. The description's problems should say what.
    #[serde(skip)]
    pub has_failed: bool,
    /// How to show and compare it.
    pub description: Description,
    /// The benchmark's own fields.
    #[serde(flatten)]
    pub extra: Fields,
}

impl Record {
    /// The record of a run that starts now, on this machine.
    pub fn new(benchmark: &str, description: Description) -> Self {
        Self {
            schema: SCHEMA,
            benchmark: benchmark.into(),
            version: Some(env!("CARGO_PKG_VERSION").into()),
            command: pipeline_runtime::launch::recorded_arguments(),
            started_unix_s: SystemTime::UNIX_EPOCH.elapsed().ok().map(|time| time.as_secs()),
            machine: Some(Machine::this()),
            description,
            ..Self::default()
        }
    }

    /// Adds the fields of a struct or a JSON object, in place of any that have the same names.
    ///
    /// # Errors
    /// If one has the name of a field above, and another type.
    pub fn add(&mut self, fields: &impl Serialize) -> Result<()> {
        let mut record = merged(self, fields)?;
        record.description.details = std::mem::take(&mut self.description.details);
        record.description.opening = std::mem::take(&mut self.description.opening);
        record.has_failed = self.has_failed;
        *self = record;
        Ok(())
    }

    /// Adds the fields of a struct or a JSON object to the workload.
    ///
    /// # Errors
    /// If it has no named fields.
    pub fn add_workload(&mut self, fields: &impl Serialize) -> Result<()> {
        self.workload.extend(fields_of(fields)?);
        Ok(())
    }

    /// Whether something was measured and nothing went wrong. Running out of memory is a finding.
    pub fn succeeded(&self) -> bool {
        !self.has_failed
            && self.results.iter().any(Row::is_ok)
            && self.results.iter().all(|row| row.status != Status::Error)
    }

    /// The results that its tables show.
    pub fn views(&self) -> Vec<RowView<'_>> {
        let is_hidden = |row: &Row| self.description.hides_skipped && row.status == Status::Skipped;
        let shown = self.results.iter().enumerate().filter(|(_, row)| !is_hidden(row));
        shown.map(|(index, row)| self.view(index, row)).collect()
    }

    fn view<'a>(&'a self, index: usize, row: &'a Row) -> RowView<'a> {
        let mut view = RowView::new(index, row, &self.description);
        let rank = if self.tied.len() > 1 { "tied" } else { "best" };
        if view.json["rank"].is_null() {
            view.json["rank"] = json!(self.tied.contains(&index).then_some(rank));
        }
        view
    }

    /// The score of a result, with its fill if it has one. `None` if it has no rate.
    pub fn score(&self, index: usize) -> Option<Score> {
        let view = self.view(index, self.results.get(index)?);
        let rate = view.judged_rate()?;
        // Each trial pays for the fill too, so a short replay's scatter counts only for its part.
        let fill_s_per_sample = 1.0 / rate - 1.0 / view.rate()?;
        let with_fill = |trial_rate: f64| plausible(1.0 / (1.0 / trial_rate + fill_s_per_sample));
        let trial_rates = Vec::from_iter(view.trial_rates().into_iter().filter_map(with_fill));
        Some(Score::new(rate, &trial_rates, self.other_load))
    }

    /// Judges the results that are eligible, have a rate and are no bounds. Earlier results count
    /// as simpler. It sets `best`, `tied` and `advised`, so set `other_load` first.
    pub fn judge(&mut self, is_eligible: impl Fn(&Row) -> bool) -> Option<Verdict> {
        self.judge_by(|row| is_eligible(row).then_some(0))
    }

    /// As [`Self::judge`], where the results of a lower `rank` are the simpler, and those with none
    /// are not eligible.
    pub fn judge_by(&mut self, rank: impl Fn(&Row) -> Option<usize>) -> Option<Verdict> {
        let results = self.results.iter().enumerate().filter(|(_, row)| !row.is_bound);
        let mut ranked =
            Vec::from_iter(results.filter_map(|(index, row)| Some((rank(row)?, index))));
        ranked.sort_unstable();
        let scores = ranked.into_iter().filter_map(|(_, index)| Some((index, self.score(index)?)));
        let verdict = Verdict::of(&Vec::from_iter(scores));
        self.set_verdict(verdict.as_ref());
        verdict
    }

    /// Sets `best`, `tied` and `advised`.
    pub fn set_verdict(&mut self, verdict: Option<&Verdict>) {
        self.best = verdict.map(|verdict| verdict.best);
        self.advised = verdict.map(|verdict| verdict.advised);
        self.tied = verdict.map(|verdict| verdict.tied.clone()).unwrap_or_default();
        self.name_results();
    }

    /// The verdict in words, such as `The fastest is batch 4: 18.7 requests/s.`
    pub fn advice(&self, verdict: &Verdict) -> String {
        let advised = self.view(verdict.advised, &self.results[verdict.advised]);
        let name = &advised.row.name;
        let fill = advised.row.samples_per_s_with_fill.map_or("", |_| " with its fill");
        let rate = Quantity::Number.show(advised.judged_rate().unwrap_or_default());
        let rate = format!("{rate} {}{fill}", self.description.rate.unit);
        let measured = self.results.iter().filter(|row| row.is_ok() && !row.is_bound);
        match self.tie(verdict) {
            Some(tie) => format!("{tie} Choose {name}, the simplest: {rate}."),
            None if measured.count() > 1 => format!("The fastest is {name}: {rate}."),
            None => format!("The run was {name}: {rate}."),
        }
    }

    /// A sentence that names the results in a tie, if it is one.
    pub fn tie(&self, verdict: &Verdict) -> Option<String> {
        let tied = Vec::from_iter(verdict.tied.iter().map(|&index| &self.results[index]));
        let is_quick = tied.iter().any(|row| row.trials.len() < 2);
        let hint = if is_quick { " One trial tells only large gaps apart." } else { "" };
        let sentence =
            format!("It is a tie: {} are within the noise of the fastest.", names(&tied));
        (tied.len() > 1).then(|| sentence + hint)
    }

    /// Gives each result that has no name its mode, with the settings that vary between results.
    pub fn name_results(&mut self) {
        let views = self.results.iter().map(|row| RowView::new(0, row, &self.description));
        let settings: Vec<_> = views.map(|view| view.settings()).collect();
        let varies = |(path, value): &&(&str, String)| {
            settings.iter().flatten().any(|(other, its_value)| other == path && its_value != value)
        };
        let suffix = |own: &Vec<(&str, String)>| {
            String::from_iter(own.iter().filter(varies).map(|(path, value)| phrase(path, value)))
        };
        let suffixes: Vec<String> = settings.iter().map(suffix).collect();
        for (row, suffix) in self.results.iter_mut().zip(suffixes) {
            if row.name.is_empty() {
                row.name = format!("{}{suffix}", row.mode);
            }
        }
    }

    /// The share of the CPUs that other processes took, if that made the machine a busy one.
    pub fn busy_load(&self) -> Option<f64> {
        self.other_load.filter(|&load| load > BUSY_LOAD)
    }

    /// Names the results, adds the warnings, and checks the description. Call it once, at the end.
    ///
    /// # Errors
    /// If the description names a field that the results don't have, which is a bug in the benchmark.
    pub fn finish(&mut self) -> Result<()> {
        self.name_results();
        if let Some(load) = self.busy_load() {
            self.warnings.push(format!(
                "The machine was busy: other processes took {} of its CPUs.",
                Quantity::Share.show(load)
            ));
        }
        let is_wide = |row: &&Row| row.is_ok() && row.spread > Some(WIDE_SPREAD);
        let wide = Vec::from_iter(self.results.iter().filter(is_wide));
        if let Some(widest) = wide.iter().filter_map(|row| row.spread).reduce(f64::max) {
            let widest = Quantity::Spread.show(widest);
            self.warnings.push(format!("The spread is wide, up to {widest}, in {}.", names(&wide)));
        }
        self.check()
            .with_context(|| format!("the benchmark {} misdescribes itself", self.benchmark))
    }

    fn check(&self) -> Result<()> {
        let Description { rate, settings, conditions, columns, tables, plots, .. } =
            &self.description;
        let check_columns = |columns: &[Column], rows: &[&Value]| {
            columns.iter().try_for_each(|column| check_path(&column.path, column.quantity, rows))
        };
        let views = self.views();
        let measured =
            Vec::from_iter(views.iter().filter(|view| view.row.is_ok()).map(|view| &view.json));
        check_columns(columns, &measured)?;
        for path in settings.iter().chain(conditions) {
            check_path(path, Quantity::Text, &measured)?;
        }
        for path in plots.iter().flat_map(|plot| plot.paths()).chain([&rate.path]) {
            check_path(path, Quantity::Number, &measured)?;
        }
        for table in tables {
            let rows =
                self.rows_of(table).with_context(|| format!("it has no list {:?}", table.rows))?;
            check_columns(&table.columns, &Vec::from_iter(&rows))?;
        }
        Ok(())
    }

    /// Returns `None` if the table names a field that the record does not have.
    fn rows_of(&self, table: &Table) -> Option<Vec<Value>> {
        let Some(path) = &table.rows else {
            let measured = self.views().into_iter().filter(|view| view.row.is_ok());
            return Some(measured.map(|view| view.json).collect());
        };
        Some(lookup(&json!(self.extra), path)?.as_array().cloned().unwrap_or_default())
    }

    /// The results in these columns.
    pub fn grid(&self, columns: &[Column]) -> Grid {
        Grid::new(columns, &self.views(), |view, column| view.cell(column, columns))
    }

    /// The tables beside the main one, without those that are empty.
    pub fn further_grids(&self) -> Vec<Grid> {
        let grid = |table: &Table| {
            let mut rows = self.rows_of(table)?;
            rows.retain(|row| {
                table.columns.iter().skip(1).any(|column| !column.cell(row).is_empty())
            });
            let grid = Grid::new(&table.columns, &rows, |row, column| column.cell(row));
            (!rows.is_empty()).then(|| Grid { caption: table.caption.clone(), ..grid })
        };
        self.description.tables.iter().filter_map(grid).collect()
    }
}

/// A setting as it follows a mode in a name.
fn phrase(path: &str, value: &str) -> String {
    let words = path.replace('_', " ");
    match words.strip_suffix('s') {
        _ if path == "batch_size" => format!(", batch {value}"),
        Some(singular) if value == "1" => format!(", 1 {singular}"),
        Some(_) => format!(", {value} {words}"),
        None if matches!(path, "device" | "format") => format!(", {value}"),
        None => format!(", {words} {value}"),
    }
}

/// Such as `a, b and c`. Names that hold commas are parted by semicolons.
fn names(rows: &[&Row]) -> String {
    let mut names = Vec::from_iter(rows.iter().map(|row| row.name.clone()));
    if names.len() > MOST_NAMES {
        let more = names.drain(MOST_NAMES - 1..).count();
        names.push(format!("{more} more"));
    }
    let separator = if names.iter().any(|name| name.contains(',')) { "; " } else { ", " };
    match names.split_last() {
        Some((last, rest @ [_, ..])) => format!("{} and {last}", rest.join(separator)),
        _ => names.concat(),
    }
}
