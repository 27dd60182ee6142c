//! What the winner's trials say of the whole job.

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
        let (shape, census, price) = (&search.shape, &survey.census, options.price_per_hour);
        let (rows, machines) = (census.kept_rows, shape.machines() as f64);
        let (setup_s, steady_s) = (search.setup_s(winner), winner.for_job(|it| it.wall_s));
        let written = winner.for_job(|it| it.job_bytes * it.job_share);
        let cpu_s = winner.for_job(|it| it.engine_cpu_s);
        let model_s =
            Some(winner.for_job(|it| it.model_busy_s.unwrap_or(0.0))).filter(|&it| it > 0.0);
        let placement = search.space.placement(&winner.point);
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
            training: step.map(|(step_s, it)| training(step_s, options.step_rows, it)),
            projection: project(&costs, options.capacities, price),
            stages: Stages {
                decoding,
                engine_cpu_s_per_row: cpu_s / rows,
                model_s_per_row: model_s.map(|it| it / rows),
                read_bytes_per_row: census.bytes_per_row,
                written_bytes_per_row: written / rows,
            },
        }
    }
}
