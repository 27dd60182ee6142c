//! A job's summary, as a record with one result. Its rate is that of the run which finished it.

use pipeline_datasets::output::Causes;
use pipeline_record::statistics::plausible;
use pipeline_record::units::{bytes, count, counted};
use pipeline_record::{Column, Description, Plot, Quantity, Rate, Table};
use serde::Deserialize;
use serde_json::{Value, json};

/// What stands in a job's record in place of a benchmark's name.
pub(crate) const JOB: &str = "job";
const UNKNOWN_CAUSE: &str = "not recorded; see the table's error column";
const MOST_CAUSES: usize = 12;

pub(super) fn is_summary(json: &Value) -> bool {
    json["input_rows"].is_u64() && json["tables"].is_string()
}

pub(super) fn as_record(summary: &Value) -> Value {
    let run = &summary["run"];
    let causes = causes(summary);
    let mut workload = summary["settings"].as_object().cloned().unwrap_or_default();
    workload.insert("input".into(), summary["input"].clone());
    let columns = vec![
        Column::new("cause", "cause", Quantity::Text),
        Column::new("failed rows", "rows", Quantity::Count),
    ];
    let description = Description {
        conditions: vec!["run_rows".into()],
        tables: vec![Table { rows: Some("causes".into()), columns, ..Table::default() }],
        plots: vec![progress(summary), errors(causes.clone()), workers(run)],
        findings: findings(summary),
        ..Description::new("run", Rate::of_samples("rows/s"))
    };
    let mut record = json!({
        "schema": summary["schema"],
        "benchmark": JOB,
        "version": summary["version"],
        "workload": workload,
        "results": [{
            "mode": JOB,
            "name": summary["input"].as_str().unwrap_or(JOB),
            "status": if run.is_null() { "skipped" } else { "ok" },
            "message": run.is_null().then_some("it was finished already, so nothing was timed"),
            "rows": total(summary, "rows"),
            "errors": total(summary, "errors"),
            "failures": Vec::<String>::deserialize(&summary["failures"]).unwrap_or_default(),
            "samples_per_s": rate(run),
            "wall_s": run["wall_s"],
            "first_batch_s": run["first_batch_s"],
            "run_rows": run["rows"],
        }],
        "causes": Vec::from_iter(causes.iter().map(|(cause, rows)| json!({"cause": cause, "rows": rows}))),
        "recommendation": outcome(summary, &causes),
        "description": description,
    });
    for key in ["command", "started_unix_s", "machine", "gpus"] {
        if !run[key].is_null() {
            record[key] = run[key].clone();
        }
    }
    record
}

fn total(json: &Value, key: &str) -> u64 {
    json[key].as_u64().unwrap_or(0)
}

fn written(summary: &Value) -> u64 {
    total(summary, "rows").saturating_sub(total(summary, "errors"))
}

fn rate(run: &Value) -> Option<f64> {
    plausible(run["rows"].as_f64()? / run["wall_s"].as_f64()?)
}

/// The commonest first. A job from before causes were counted has only its listed failures.
fn causes(summary: &Value) -> Vec<(String, u64)> {
    let mut causes = Causes::deserialize(&summary["causes"]).unwrap_or_default();
    if causes.is_empty() {
        let failures = summary["failures"].as_array().into_iter().flatten();
        failures.filter_map(Value::as_str).for_each(|failure| causes.count(failure));
    }
    let mut ranked = causes.ranked();
    let errors = total(summary, "errors");
    let unknown = ranked.iter().fold(errors, |left, (_, rows)| left.saturating_sub(*rows));
    ranked.extend((unknown > 0).then(|| (UNKNOWN_CAUSE.into(), unknown)));
    ranked
}

fn outcome(summary: &Value, causes: &[(String, u64)]) -> String {
    let errors = total(summary, "errors");
    let failed = match causes.first() {
        None => "None failed.".into(),
        Some((cause, rows)) if *rows == errors => format!("{} failed: {cause}.", count(errors)),
        Some((cause, rows)) => format!("{} failed, {} with: {cause}.", count(errors), count(*rows)),
    };
    let input_rows = counted(total(summary, "input_rows"), "row");
    format!("The job wrote {} of {input_rows}. {failed}", count(written(summary)))
}

fn findings(summary: &Value) -> Vec<String> {
    let run = &summary["run"];
    let time = |seconds: &Value| Some(Quantity::Seconds.show(plausible(seconds.as_f64()?)?));
    let rows = |json, key| {
        Some(total(json, key)).filter(|&rows| rows > 0).map(|rows| counted(rows, "row"))
    };
    let last_run = || {
        let rate = Quantity::Number.show(rate(run)?);
        Some(format!(
            "Its last run took {} for {}, at {rate} rows/s.",
            time(&run["wall_s"])?,
            rows(run, "rows")?
        ))
    };
    let audio =
        time(&summary["audio_s"]).map(|time| format!("{time} of audio in ")).unwrap_or_default();
    let shards = counted(total(summary, "shards"), "shard");
    let findings = [
        last_run(),
        Some(format!("The output has {audio}{shards}, {}.", bytes(total(summary, "bytes")))),
        rows(summary, "filtered").map(|rows| format!("--where dropped {rows}.")),
        rows(summary, "warnings").map(|rows| format!("{rows} had a warning.")),
    ];
    findings.into_iter().flatten().collect()
}

fn progress(summary: &Value) -> Plot {
    let moments =
        Vec::<(f64, u64, u64)>::deserialize(&summary["run"]["progress"]).unwrap_or_default();
    if let [(_, resumed, _), _, ..] = moments[..] {
        let note = format!("This is the last run. Earlier ones had done {} rows.", count(resumed));
        return Plot::Progress { note: if resumed > 0 { note } else { String::new() }, moments };
    }
    Plot::Counts {
        title: "What became of the rows".into(),
        axis: "input rows".into(),
        note: "This record has no progress over time.".into(),
        bars: vec![
            ("written".into(), written(summary)),
            ("failed".into(), total(summary, "errors")),
            ("dropped by --where".into(), total(summary, "filtered")),
        ],
        are_failures: false,
    }
}

fn errors(mut causes: Vec<(String, u64)>) -> Plot {
    if causes.len() > MOST_CAUSES {
        let rest =
            causes.drain(MOST_CAUSES - 1..).fold(0, |sum, (_, rows)| rows.saturating_add(sum));
        causes.push(("all the rest".into(), rest));
    }
    Plot::Counts {
        title: "Errors by cause".into(),
        axis: "failed rows".into(),
        note: "Errors that differ only in a path, a number or a quoted value are one cause.".into(),
        bars: causes,
        are_failures: true,
    }
}

fn workers(run: &Value) -> Plot {
    let workers = run["workers"].as_object().into_iter().flatten();
    Plot::Counts {
        title: "Shards by worker".into(),
        axis: "shards in the last run".into(),
        note: String::new(),
        bars: workers.filter_map(|(name, shards)| Some((name.clone(), shards.as_u64()?))).collect(),
        are_failures: false,
    }
}
