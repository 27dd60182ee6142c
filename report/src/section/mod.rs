//! What a report says of one record, whatever its format.

mod facts;

use pipeline_record::units::counted;
use pipeline_record::{Column, Grid, Quantity, Record, Row};

use crate::chart::{Chart, Palette, RANDOM_WEIGHTS, share_axes};
use crate::plots;
use crate::records::{JOB, Saved};
use crate::samples::{self, Sample};
use crate::shared_columns::{SHARED_COLUMNS, SharedColumn};
use crate::source::Source;

const MOST_FAILURES: usize = 20;

pub(crate) struct Section {
    pub(crate) saved: Saved,
    pub(crate) title: String,
    /// What the record comes to. Its indented lines are commands.
    pub(crate) finding: String,
    pub(crate) remarks: Vec<String>,
    pub(crate) charts: Vec<Chart>,
    pub(crate) tables: Vec<Grid>,
    pub(crate) problems: Vec<String>,
    pub(crate) samples: Vec<Sample>,
    /// The machine, the command, the version and the workload.
    pub(crate) facts: Vec<(String, String)>,
}

/// One for each record, but the runs of one sweep share theirs.
pub(crate) fn all(sources: &[Source]) -> Vec<Section> {
    let mut joined: Vec<Saved> = Vec::new();
    for Source { saved, .. } in sources {
        match joined.iter_mut().find(|earlier| is_same_sweep(&earlier.record, &saved.record)) {
            Some(earlier) => join(earlier, saved),
            None => joined.push(saved.clone()),
        }
    }
    let mut palette = Palette::default();
    let mut sections =
        Vec::from_iter(joined.into_iter().map(|saved| Section::of(saved, &mut palette)));
    // The runs of one benchmark are there to be compared, which two jobs seldom are.
    let of_benchmarks = sections.iter_mut().filter(|section| section.saved.record.benchmark != JOB);
    share_axes(
        of_benchmarks.map(|section| (&*section.saved.record.benchmark, &mut section.charts)),
    );
    sections
}

/// Gives each job's section some of its rows.
pub(crate) fn add_samples(sections: &mut [Section], sources: &[Source]) {
    let jobs = sources.iter().filter(|source| source.saved.record.benchmark == JOB);
    let of_jobs = sections.iter_mut().filter(|section| section.saved.record.benchmark == JOB);
    for (section, source) in of_jobs.zip(jobs) {
        match source.folder.as_ref().map(|folder| samples::of(folder, &source.saved)) {
            None => section.remarks.push("For samples of its rows, name the job's folder.".into()),
            Some(Ok(samples)) => section.samples = samples,
            Some(Err(error)) => section.problems.push(format!("There are no samples: {error:#}")),
        }
    }
}

fn is_same_sweep(one: &Record, other: &Record) -> bool {
    one.description.joins_runs
        && one.benchmark == other.benchmark
        && one.benchmark != JOB
        && one.workload == other.workload
        && one.hardware() == other.hardware()
        && one.version == other.version
}

fn join(sweep: &mut Saved, run: &Saved) {
    sweep.source = format!("{}; {}", sweep.source, run.source);
    let record = &mut sweep.record;
    record.results.extend(run.record.results.iter().cloned());
    record.warnings.extend(run.record.warnings.iter().cloned());
    record.description.problems.extend(run.record.description.problems.iter().cloned());
    record.other_load = record.other_load.into_iter().chain(run.record.other_load).reduce(f64::max);
    // These spoke of the first run alone.
    record.recommendation = None;
    record.description.findings.clear();
    if !run.record.command.is_empty() {
        record.command.push(facts::THEN.into());
        record.command.extend(run.record.command.iter().cloned());
    }
}

impl Section {
    fn of(mut saved: Saved, palette: &mut Palette) -> Self {
        let record = &mut saved.record;
        let finding = (record.recommendation.clone())
            .or_else(|| record.judge(|_| true).map(|verdict| record.advice(&verdict)));
        Self {
            title: facts::title(record),
            finding: finding.unwrap_or("No placement gave a figure.".into()),
            remarks: remarks(record),
            charts: plots::all(record, palette),
            tables: [figures(record)].into_iter().chain(record.further_grids()).collect(),
            problems: problems(record),
            samples: Vec::new(),
            facts: facts::all(&saved),
            saved,
        }
    }

    /// Why its figures may mislead.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let random_weights = self.saved.has_random_weights().then(|| format!("{RANDOM_WEIGHTS}."));
        random_weights.into_iter().chain(self.saved.record.warnings.iter().cloned()).collect()
    }

    /// What ran and where, in a line.
    pub(crate) fn origin(&self) -> String {
        let record = &self.saved.record;
        let version = record.version.as_ref().map(|version| format!("version {version}"));
        let parts = [Some(self.title.clone()), record.hardware(), version];
        Vec::from_iter(parts.into_iter().flatten().chain(record.warnings.iter().cloned()))
            .join(" · ")
    }
}

fn remarks(record: &Record) -> Vec<String> {
    let timed = record.results.iter().filter(|row| !row.trials.is_empty());
    let most_errors = timed.map(|row| row.errors).max().filter(|&errors| errors > 0);
    let failed = most_errors.map(|most| {
        format!("Up to {} failed in a pass. They count in no rate.", counted(most, "row"))
    });
    let stated = record.description.findings.iter().chain(&record.notes).cloned();
    stated.chain(plots::break_even(record)).chain(failed).collect()
}

/// The name and the rate lead, since a narrow page shows only the first columns.
fn figures(record: &Record) -> Grid {
    let described = &record.description.columns;
    let mut columns = vec![Column::name("name"), record.description.rate.column()];
    if described.is_empty() {
        columns.extend(SHARED_COLUMNS.iter().map(SharedColumn::column));
    }
    let leads_with_name = described.first().is_some_and(|first| first.quantity == Quantity::Text);
    for column in described.iter().skip(usize::from(leads_with_name)).chain([&Column::rank()]) {
        if columns.iter().all(|shown| shown.path != column.path) {
            columns.push(column.clone());
        }
    }
    record.grid(&columns)
}

/// Why results have no figures, and some of the errors that rows had.
fn problems(record: &Record) -> Vec<String> {
    let rows = Vec::from_iter(record.views().into_iter().map(|view| view.row));
    let mut failures: Vec<&String> = Vec::new();
    for failure in rows.iter().flat_map(|row| &row.failures) {
        if failures.len() < MOST_FAILURES && !failures.contains(&failure) {
            failures.push(failure);
        }
    }
    let others = record.description.problems.iter().chain(failures).cloned();
    rows.into_iter().filter_map(Row::problem).chain(others).collect()
}
