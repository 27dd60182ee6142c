//! A seventh benchmark in one file, which gets its table, its report and `compare` from the runner.

use std::collections::VecDeque;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Command};
use pipeline_flow::{Flow, Input, Placement, Sink, Source, StepSpec, Workers};
use pipeline_operators::Features;
use pipeline_record::{Column, Description, Quantity, Rate, Record, Trial};
use pipeline_report::compare::{Options, compare};
use pipeline_report::{Destination, records};
use pipeline_settings::{Keys, Threads};
use serde::Deserialize;
use serde_json::json;

use crate::flags::TrialFlags;
use crate::runner::{Benchmark, Case, Entry, Method, Plan};

/// Measure decoding on so many threads
#[derive(Args, Deserialize)]
struct Flags {
    input: PathBuf,
    #[arg(long, value_delimiter = ',')]
    threads: Vec<Threads>,
    #[command(flatten)]
    effort: TrialFlags,
}

struct Toy {
    trials: usize,
}

impl Benchmark for Toy {
    const NAME: &'static str = "toy";
    type Flags = Flags;

    async fn plan(flags: Flags) -> Result<(Self, Plan)> {
        let source = Source::new(Input::Path(flags.input));
        let flow = Flow::new(source, [StepSpec::Decode(Features::kaldi())], Sink::Rows);
        let mut cases = VecDeque::new();
        for threads in flags.effort.sweep(&flags.threads, &[1, 2, 4], &[1]) {
            let placement = Placement::new(Workers::Threads(Some(threads)));
            let mut case = Case::new("decode", flow.clone(), placement)?;
            case.row.add(&json!({"name": format!("on {threads}"), "threads": threads}))?;
            cases.push_back(case);
        }
        let mut description = Description::new("bench toy", Rate::of_samples("clips/s"));
        description.settings = vec!["threads".into()];
        let slowest = Column::new("slowest", "latency_s.p99", Quantity::Seconds);
        description.columns = vec![Column::name("threads"), description.rate.column(), slowest];
        let plan = Plan { record: Record::new(Self::NAME, description), cases, device: None };
        Ok((Self { trials: flags.effort.count() }, plan))
    }
}

impl Method for Toy {
    fn wants_trial(&self, trials: &[Trial]) -> bool {
        trials.len() < self.trials
    }
}

/// The line that it would have in the list of benchmarks.
const ENTRY: Entry = Entry::of::<Toy>();

#[tokio::test(flavor = "multi_thread")]
async fn a_new_benchmark_has_a_table_a_report_and_a_comparison() -> Result<()> {
    let clips = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/inputs/manifests/folder");
    let command = (ENTRY.add_flags)(Command::new(ENTRY.name));
    let matches = command.clone().try_get_matches_from(["toy", clips, "--threads=1,2"])?;
    let record = (ENTRY.read)(&Keys::of_flags(&command, &matches)?)?.await?;

    assert!(record.succeeded() && record.tied.contains(&record.advised.unwrap()));
    assert!(record.results.iter().all(|row| row.rows == 5 && row.trials.len() == 3));
    assert_eq!(record.results[1].extra["same"], "5/5");
    let table = record.text(None);
    assert!(["clips/s", "slowest", "\non 1 ", "\non 2 "].iter().all(|part| table.contains(part)));

    let folder = tempfile::tempdir()?;
    let page = folder.path().join("toy.html");
    let source = pipeline_report::Source::of_json(json!(record))?;
    Destination::new(page.clone())?.write(&[source])?;
    let report = std::fs::read_to_string(&page)?;
    assert!(["bench toy", "slowest", "<svg"].iter().all(|part| report.contains(part)));

    let mut slower = record.clone();
    let trials = slower.results[1].trials.iter().map(|trial| Trial::timed(1000.0 * trial.wall_s));
    let trials = trials.collect();
    slower.results[1].set_trials(trials);
    let saved = |record: &Record| records::parse("toy.json", json!(record).to_string().as_bytes());
    let options = Options { fail_below: None, noise: 0.05 };
    let comparison = compare(&saved(&record)?, &saved(&slower)?, options)?;
    let ratios = comparison
        .results
        .iter()
        .map(|row| (row.old.rate.unwrap() / row.new.rate.unwrap()).round());
    assert_eq!(Vec::from_iter(ratios), [1.0, 1000.0]);
    Ok(())
}
