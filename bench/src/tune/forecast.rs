//! What the winner's trials say of the whole job: its figures in the record, and their sentences.

use anyhow::Result;
use pipeline_record::units::{bytes, counted, number, seconds};
use pipeline_record::{Quantity, Record};
use serde_json::json;

use super::Options;
use super::decoding::Decoding;
use super::projection::{Costs, project};
use super::search::{Search, Tried};
use super::trial::Findings;

/// Cores or a model that work for this share of the time are what the job waits for.
const SATURATED: f64 = 0.7;

pub(super) fn add_forecast(
    record: &mut Record,
    search: &Search,
    winner: &Tried,
    Findings { survey, shape, decoding, .. }: &Findings,
    options: &Options,
) -> Result<()> {
    let census = &survey.census;
    let rows = census.kept_rows;
    let machines = shape.machines() as f64;
    let overrides = search.space.overrides(&winner.point);
    let setup_s = search.setup_s(winner);
    let steady_s = winner.for_job(|trial| trial.wall_s);
    let written = winner.for_job(|trial| trial.job_bytes * trial.job_share);
    // This is all but the models' CPU time: decoding, sending and writing.
    let cpu_s = winner.for_job(|trial| trial.engine_cpu_s);
    let model_s = winner.for_job(|trial| trial.model_busy_s.unwrap_or(0.0));

    let wall_s = setup_s + steady_s;
    let cost = options.price_per_hour.map(|price| price * machines * wall_s / 3600.0);
    let model_row_s = (model_s > 0.0).then(|| model_s / rows);
    record.add(&json!({
        "prediction": {"wall_s": wall_s, "setup_s": setup_s, "output_bytes": written as u64, "cost": cost},
        "stages": {
            "decoding": decoding.as_ref().ok(),
            "engine_cpu_s_per_row": cpu_s / rows,
            "model_s_per_row": model_row_s,
            "read_bytes_per_row": census.bytes_per_row,
            "written_bytes_per_row": written / rows,
        },
        "feeding": null,
        "training": null,
    }))?;
    let parts = decoding.as_ref().map(|decoding| {
        let Decoding { read_s_per_row, decode_s_per_row, features_s_per_row, .. } = *decoding;
        let [read, decode, features] =
            [read_s_per_row, decode_s_per_row, features_s_per_row].map(seconds);
        format!(" (reading {read}, decoding {decode}, features {features})")
    });
    record.description.findings.extend([
        format!(
            "The whole job is predicted to take {}, of which {} is set-up, and to write {}.{}",
            Quantity::Seconds.show(wall_s),
            Quantity::Seconds.show(setup_s),
            bytes(written as u64),
            cost.map(|cost| format!(" It costs {}.", Quantity::Number.show(cost)))
                .unwrap_or_default()
        ),
        format!(
            "A mean row takes {} of a core{}{}.",
            seconds(cpu_s / rows),
            parts.unwrap_or_default(),
            model_row_s
                .map(|row_s| format!(", and {} of the model", seconds(row_s)))
                .unwrap_or_default()
        ),
    ]);
    if let Some(model) = shape.model.as_ref().filter(|_| model_s > 0.0) {
        let gpus = model.gpus.min(overrides.replicas.unwrap_or(model.replicas));
        add_feeding(record, cpu_s / model_s, gpus as f64 * machines)?;
    }
    if let (Some(step_s), Ok(decoding)) = (options.step_s, decoding) {
        add_training(record, step_s, options.step_rows, decoding)?;
    }

    let threads = overrides.threads.unwrap_or(shape.threads) as f64;
    let work = if model_s > SATURATED * steady_s {
        "model"
    } else if cpu_s > SATURATED * threads * steady_s {
        "cores"
    } else {
        "waiting"
    };
    let shards = (census.input_rows / survey.shard_rows as f64).ceil();
    let costs = Costs {
        rows: census.input_rows,
        shards,
        setup_s,
        work_s: steady_s * machines,
        work,
        parse_s: census.parse_s_per_row * census.input_rows,
        bytes: census.bytes_per_row * rows + written,
        requests: shards + if survey.are_prompts { 0.0 } else { rows },
    };
    project(&costs, options.capacities, options.price_per_hour).describe(record)
}

/// So many `decode_cores` decode, send and write as fast as the model works.
fn add_feeding(record: &mut Record, decode_cores: f64, gpus: f64) -> Result<()> {
    let per_gpu = (gpus > 0.0).then(|| decode_cores / gpus);
    record.description.findings.push(match per_gpu {
        Some(each) => format!("Keeping one GPU busy takes {} decode cores.", cores(each)),
        None => format!("Keeping the model busy takes {} decode cores.", cores(decode_cores)),
    });
    record.add(&json!({"feeding": {"decode_cores": decode_cores, "decode_cores_per_gpu": per_gpu}}))
}

/// Says whether lazy decode would starve a training loop.
fn add_training(
    record: &mut Record,
    step_s: f64,
    step_rows: usize,
    decoding: &Decoding,
) -> Result<()> {
    let needed_rows_per_s = step_rows as f64 / step_s;
    let waiting = (1.0 - decoding.rows_per_s / needed_rows_per_s).max(0.0);
    let decode_cores = needed_rows_per_s * decoding.cpu_s_per_row;
    let verdict = match waiting > 0.0 {
        true => format!("will starve the loop, for {:.0}% of its time", 100.0 * waiting),
        false => "will not starve the loop".into(),
    };
    record.description.findings.push(format!(
        "Lazy decode {verdict}: it gives {} rows/s on {}, and {} every {} is {} rows/s, which takes {} cores.",
        number(decoding.rows_per_s),
        counted(decoding.threads as u64, "thread"),
        counted(step_rows as u64, "row"),
        seconds(step_s),
        number(needed_rows_per_s),
        cores(decode_cores)
    ));
    record.add(&json!({"training": {
        "step_s": step_s,
        "step_rows": step_rows,
        "needed_rows_per_s": needed_rows_per_s,
        "starves": waiting > 0.0,
        "waiting": waiting,
        "decode_cores": decode_cores,
    }}))
}

fn cores(count: f64) -> String {
    if count < 0.1 { "under 0.1".into() } else { number(count) }
}
