//! What a report says of one record, whatever its format.

mod facts;
mod finding;
mod table;

pub(crate) use self::table::{COLUMNS, Table};
use crate::chart::Plot;
use crate::quantity::items;
use crate::records::{Kind, Record, Row};
use crate::samples::{self, Sample};
use crate::source::Source;
use crate::{plots, records};

const MOST_PROBLEMS: usize = 20;

pub(crate) struct Section {
    pub(crate) record: Record,
    pub(crate) title: String,
    pub(crate) finding: String,
    pub(crate) remarks: Vec<String>,
    pub(crate) plots: Vec<Plot>,
    pub(crate) table: Table,
    /// A job's failed rows, by cause.
    pub(crate) causes: Vec<(String, u64)>,
    pub(crate) problems: Vec<String>,
    pub(crate) samples: Vec<Sample>,
    /// The machine, the command, the version and the workload.
    pub(crate) facts: Vec<(String, String)>,
}

/// One for each record, but runs of `bench throughput` on one workload and machine share theirs.
pub(crate) fn all(sources: &[Source], wants_samples: bool) -> Vec<Section> {
    let mut joined: Vec<(Record, &Source)> = Vec::new();
    for source @ Source { record, .. } in sources {
        match joined.iter_mut().find(|(earlier, _)| is_same_sweep(earlier, record)) {
            Some((earlier, _)) => join(earlier, record),
            None => joined.push((record.clone(), source)),
        }
    }
    let section = |(record, source): (Record, &Source)| {
        let mut section = Section::of(record);
        match &source.folder {
            _ if !wants_samples || section.record.kind != Kind::Job => {}
            None => section.remarks.push("For samples of its rows, name the job's folder.".into()),
            Some(folder) => match samples::of(folder, &section.record) {
                Ok(samples) => section.samples = samples,
                Err(error) => section.problems.push(format!("There are no samples: {error:#}")),
            },
        }
        section
    };
    joined.into_iter().map(section).collect()
}

fn is_same_sweep(one: &Record, other: &Record) -> bool {
    [one.kind, other.kind] == [Kind::Throughput; 2]
        && (&one.workload, &one.machine, &one.gpus, &one.version)
            == (&other.workload, &other.machine, &other.gpus, &other.version)
}

fn join(sweep: &mut Record, run: &Record) {
    sweep.rows.extend(run.rows.iter().cloned());
    records::name_rows(sweep.kind, &mut sweep.rows);
    sweep.source = format!("{}; {}", sweep.source, run.source);
    if !run.command.is_empty() {
        sweep.command.push(facts::THEN.into());
        sweep.command.extend(run.command.iter().cloned());
    }
}

impl Section {
    fn of(record: Record) -> Self {
        let (finding, remarks) = finding::of(&record);
        Self {
            title: facts::title(&record),
            finding,
            remarks,
            plots: plots::all(&record),
            table: Table::of(&record),
            causes: if record.kind == Kind::Job { plots::causes(&record) } else { Vec::new() },
            problems: problems(&record),
            samples: Vec::new(),
            facts: facts::all(&record),
            record,
        }
    }

    /// What ran and where, in a line.
    pub(crate) fn origin(&self) -> String {
        facts::origin(&self.record)
    }
}

/// Why rows have no figures, and some of the errors that samples had.
fn problems(record: &Record) -> Vec<String> {
    let verdict =
        |row: &Row| Some(format!("{}: {}: {}", row.name, row.status.name(), row.message.as_ref()?));
    let holders = record.rows.iter().map(|row| &row.json).chain([&record.json]);
    let mut failures: Vec<&str> = Vec::new();
    for failure in holders.flat_map(|json| items(json, "/failures")).filter_map(|it| it.as_str()) {
        if failures.len() < MOST_PROBLEMS && !failures.contains(&failure) {
            failures.push(failure);
        }
    }
    record.rows.iter().filter_map(verdict).chain(failures.into_iter().map(String::from)).collect()
}
