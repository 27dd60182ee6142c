//! What the winner's trials say of the whole job.

use anyhow::Result;
use pipeline_record::units::{bytes, counted, number, seconds};
use pipeline_record::{Column, Quantity, Record, Table};
use serde::Serialize;

use super::Options;
use super::decoding::Decoding;
use super::projection::{Costs, Projection, project};
use super::sample::Survey;
use super::search::{Search, Tried};

/// Cores or a model that work for this share of the time are what the job waits for.
const SATURATED: f64 = 0.7;

#[derive(Debug, Serialize)]
pub(super) struct Forecast {
    pub(super) prediction: Prediction,
    pub(super) stages: Stages,
    /// Null without a model.
    pub(super) feeding: Option<Feeding>,
    /// Null without `--step-time`.
    pub(super) training: Option<Training>,
    pub(super) projection: Projection,
}

#[derive(Debug, Serialize)]
pub(super) struct Prediction {
    pub(super) wall_s: f64,
    pub(super) setup_s: f64,
    pub(super) output_bytes: u64,
    pub(super) cost: Option<f64>,
}

/// For a row of the mean length.
#[derive(Debug, Serialize)]
pub(super) struct Stages {
    /// Lazy decode alone. Null if it was not measured.
    pub(super) decoding: Option<Decoding>,
    /// All but the models' CPU time in the job: decoding, sending and writing.
    pub(super) engine_cpu_s_per_row: f64,
    pub(super) model_s_per_row: Option<f64>,
    pub(super) read_bytes_per_row: f64,
    pub(super) written_bytes_per_row: f64,
}

/// The cores that decode, send and write as fast as the model works.
#[derive(Debug, Serialize)]
pub(super) struct Feeding {
    pub(super) decode_cores: f64,
    /// Null if the model is on the CPU.
    pub(super) decode_cores_per_gpu: Option<f64>,
}

#[derive(Debug, Serialize)]
pub(super) struct Training {
    pub(super) step_s: f64,
    pub(super) step_rows: usize,
    pub(super) needed_rows_per_s: f64,
    pub(super) starves: bool,
    /// The share of its time that the loop would wait.
    pub(super) waiting: f64,
    pub(super) decode_cores: f64,
}

fn training(step_s: f64, step_rows: usize, decoding: &Decoding) -> Training {
    let needed_rows_per_s = step_rows as f64 / step_s;
    Training {
        step_s,
        step_rows,
        needed_rows_per_s,
        starves: decoding.rows_per_s < needed_rows_per_s,
        waiting: (1.0 - decoding.rows_per_s / needed_rows_per_s).max(0.0),
        decode_cores: needed_rows_per_s * decoding.cpu_s_per_row,
    }
}

impl Forecast {
    pub(super) fn new(
        search: &Search,
        winner: &Tried,
        survey: &Survey,
        decoding: Option<Decoding>,
        options: &Options,
    ) -> Self {
        let shape = &search.shape;
        let census = &survey.census;
        let price = options.price_per_hour;
        let rows = census.kept_rows;
        let machines = shape.machines() as f64;
        let setup_s = search.setup_s(winner);
        let steady_s = winner.for_job(|trial| trial.wall_s);
        let written = winner.for_job(|trial| trial.job_bytes * trial.job_share);
        let cpu_s = winner.for_job(|trial| trial.engine_cpu_s);
        let model_s = Some(winner.for_job(|trial| trial.model_busy_s.unwrap_or(0.0)))
            .filter(|&busy_s| busy_s > 0.0);
        let placement = search.space.overrides(&winner.point);
        let feeding = model_s.zip(shape.model.as_ref()).map(|(model_s, model)| {
            let gpus = model.gpus.min(placement.replicas.unwrap_or(model.replicas));
            let decode_cores = cpu_s / model_s;
            let per_gpu = (gpus > 0).then(|| decode_cores / (gpus as f64 * machines));
            Feeding { decode_cores, decode_cores_per_gpu: per_gpu }
        });
        let threads = placement.threads.unwrap_or(shape.threads) as f64;
        let work = match model_s {
            Some(model_s) if model_s > SATURATED * steady_s => "model",
            _ if cpu_s > SATURATED * threads * steady_s => "cores",
            _ => "waiting",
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
        let step = options.step_s.zip(decoding.as_ref());
        Self {
            prediction: Prediction {
                wall_s: setup_s + steady_s,
                setup_s,
                output_bytes: written as u64,
                cost: price.map(|price| price * machines * (setup_s + steady_s) / 3600.0),
            },
            feeding,
            training: step.map(|(step_s, decoding)| training(step_s, options.step_rows, decoding)),
            projection: project(&costs, options.capacities, price),
            stages: Stages {
                decoding,
                engine_cpu_s_per_row: cpu_s / rows,
                model_s_per_row: model_s.map(|busy_s| busy_s / rows),
                read_bytes_per_row: census.bytes_per_row,
                written_bytes_per_row: written / rows,
            },
        }
    }

    /// Adds its fields to the record, with its sentences and its table of projections.
    pub(super) fn describe(&self, record: &mut Record) -> Result<()> {
        record.add(self)?;
        record.description.findings = self.findings();
        record.description.tables.push(Table {
            caption:
                "Projections, not measurements. Each worker is a machine like the one measured."
                    .into(),
            rows: Some("projection.rows".into()),
            columns: vec![
                Column::new("workers", "workers", Quantity::Count).essential(),
                Column::new("rows/s", "rows_per_s", Quantity::Number),
                Column::new("whole job", "wall_s", Quantity::Seconds).essential(),
                Column::new("limit", "limited_by", Quantity::Text),
                Column::new("cost", "cost", Quantity::Number),
            ],
        });
        record.notes.insert(0, self.projection.summary());
        Ok(())
    }

    fn findings(&self) -> Vec<String> {
        let Self { prediction, stages, feeding, training, .. } = self;
        let cores = |count: f64| if count < 0.1 { "under 0.1".into() } else { number(count) };
        let cost =
            prediction.cost.map(|cost| format!(" It costs {}.", Quantity::Number.show(cost)));
        let mut lines = vec![format!(
            "The whole job is predicted to take {}, of which {} is set-up, and to write {}.{}",
            Quantity::Seconds.show(prediction.wall_s),
            Quantity::Seconds.show(prediction.setup_s),
            bytes(prediction.output_bytes),
            cost.unwrap_or_default()
        )];
        let parts = stages.decoding.as_ref().map(|decoding| {
            format!(
                " (reading {}, decoding {}, features {})",
                seconds(decoding.read_s_per_row),
                seconds(decoding.decode_s_per_row),
                seconds(decoding.features_s_per_row)
            )
        });
        let model =
            stages.model_s_per_row.map(|row_s| format!(", and {} of the model", seconds(row_s)));
        lines.push(format!(
            "A mean row takes {} of a core{}{}.",
            seconds(stages.engine_cpu_s_per_row),
            parts.unwrap_or_default(),
            model.unwrap_or_default()
        ));
        lines.extend(feeding.as_ref().map(|feeding| match feeding.decode_cores_per_gpu {
            Some(each) => format!("Keeping one GPU busy takes {} decode cores.", cores(each)),
            None => format!(
                "Keeping the model busy takes {} decode cores.",
                cores(feeding.decode_cores)
            ),
        }));
        if let Some((training, decoding)) = training.as_ref().zip(stages.decoding.as_ref()) {
            let verdict = match training.starves {
                true => format!(
                    "will starve the loop, for {:.0}% of its time",
                    100.0 * training.waiting
                ),
                false => "will not starve the loop".into(),
            };
            lines.push(format!(
                "Lazy decode {verdict}: it gives {} rows/s on {}, and {} every {} is {} rows/s, which takes {} cores.",
                number(decoding.rows_per_s),
                counted(decoding.threads as u64, "thread"),
                counted(training.step_rows as u64, "row"),
                seconds(training.step_s),
                number(training.needed_rows_per_s),
                cores(training.decode_cores)
            ));
        }
        lines
    }
}
