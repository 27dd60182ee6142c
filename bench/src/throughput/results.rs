//! The line that `--output-file` gets. In each object SGLang's keys come first, in its order and with
//! its meanings, and ours after them.

use pipeline_datasets::output::table::{OUTPUT_FRAMES, OUTPUT_HEIGHT, OUTPUT_WIDTH};
use pipeline_flow::Prompt;
use pipeline_operators::{Device, Precision, RowResult};
use pipeline_record::statistics::{self, Percentiles};
use pipeline_stage::protocol::Values;
use serde::Serialize;
use serde_json::Value;

use super::settings;

#[derive(Debug, Serialize)]
pub(super) struct Line {
    pub(super) metadata: Metadata,
    pub(super) configuration: Configuration,
    pub(super) results: Results,
}

#[derive(Debug, Serialize)]
pub(super) struct Metadata {
    pub(super) timestamp: String,
    pub(super) model_path: String,
    pub(super) task_type: String,
    pub(super) backend: &'static str,
    pub(super) request_manifest: Option<String>,
    pub(super) request_manifest_sha256: Option<String>,

    pub(super) engine: &'static str,
    pub(super) random_weights: bool,
    pub(super) device: Device,
    pub(super) dtype: Option<Precision>,
}

#[derive(Debug, Serialize)]
pub(super) struct Configuration {
    pub(super) num_inference_steps: Value,
    pub(super) guidance_scale: Value,
    pub(super) seed: u64,
    pub(super) batch_size: usize,
    pub(super) num_prompts: usize,
    pub(super) resolution: String,
    pub(super) dataset: &'static str,
    pub(super) save_output_dir: Option<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Results {
    pub(super) num_requests: u64,
    pub(super) successful_requests: u64,
    pub(super) failed_requests: u64,
    pub(super) total_duration_seconds: f64,
    /// As asked for, though a model may round the size.
    pub(super) total_frames_generated: u64,
    pub(super) total_pixels_generated: u64,
    images_per_second: f64,
    pub(super) frames_per_second: f64,
    pub(super) megapixels_per_second: f64,
    pub(super) requests_per_second: f64,
    pub(super) latency_per_request_seconds: f64,
    pub(super) request_latency_mean_seconds: f64,
    pub(super) request_latency_median_seconds: f64,
    request_latency_min_seconds: f64,
    request_latency_max_seconds: f64,
    pub(super) request_results: Vec<Answer>,
    pub(super) peak_memory_mb: f64,

    pub(super) total_frames_produced: u64,
    pub(super) total_pixels_produced: u64,
    pub(super) total_audio_seconds: f64,
    pub(super) request_latency_p90_seconds: f64,
    pub(super) request_latency_p99_seconds: f64,
    pub(super) stage_mean_seconds: Stages,
    pub(super) mean_batch_rows: Option<f64>,
}

/// The time that a request spent in each. In the first three, which a model may report, that is its
/// whole batch's time.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub(super) struct Stages {
    pub(super) text: Option<f64>,
    pub(super) denoise: Option<f64>,
    pub(super) decode: Option<f64>,
    pub(super) encode: Option<f64>,
    pub(super) write: Option<f64>,
}

/// What became of a request.
#[derive(Debug, Default, Serialize)]
pub(super) struct Answer {
    request_id: String,
    prompt: String,
    pub(super) sampling_params: Values,
    pub(super) success: bool,
    pub(super) latency_seconds: f64,
    /// It is empty if there is none.
    pub(super) error: String,
    pub(super) output_file_paths: Vec<String>,
    pub(super) output_sha256: Vec<String>,

    pub(super) arrival_seconds: f64,
    resolution_produced: Option<String>,
    /// How many the model says that it worked on together.
    batch_rows: Option<u64>,
    pub(super) stage_seconds: Stages,
    pub(super) warning: Option<String>,
    /// The width, height and frames that were made.
    #[serde(skip)]
    pub(super) size: Option<[u64; 3]>,
    #[serde(skip)]
    pub(super) audio_s: f64,
}

impl Answer {
    /// The answer to a request that is yet to fail or to be made.
    pub(super) fn to(request: &Prompt) -> Self {
        let Prompt { id, text, columns } = request.clone();
        Self {
            request_id: id,
            prompt: text,
            sampling_params: columns,
            success: true,
            ..Self::default()
        }
    }

    pub(super) fn fail(&mut self, cause: &str) {
        self.success = false;
        self.error = format!("{}: {cause}", self.request_id);
    }

    /// Takes what the model made of the request.
    pub(super) fn add(&mut self, row: &RowResult) {
        let seconds = |name| row.values.get(name).and_then(Value::as_f64);
        let count = |name| row.values.get(name).and_then(Value::as_u64);
        let size = || Some([count(OUTPUT_WIDTH)?, count(OUTPUT_HEIGHT)?, count(OUTPUT_FRAMES)?]);
        row.error.iter().for_each(|error| self.fail(error));
        self.warning = row.warning.clone();
        self.arrival_seconds = row.arrival_s;
        self.latency_seconds = row.latency_s;
        self.stage_seconds.text = seconds("text_s");
        self.stage_seconds.denoise = seconds("denoise_s");
        self.stage_seconds.decode = seconds("decode_s");
        self.batch_rows = count("batch_rows");
        self.size = size().filter(|_| row.media.is_some());
        self.resolution_produced =
            self.size.map(|[width, height, frames]| format!("{width}x{height}x{frames}"));
        self.audio_s = row.samples.as_ref().map_or(0.0, |_| row.audio_s);
    }
}

fn ratio(amount: f64, divisor: f64) -> f64 {
    if divisor > 0.0 { amount / divisor } else { 0.0 }
}

/// The frames and the pixels of all these.
fn totals(sizes: impl Iterator<Item = [u64; 3]>) -> (u64, u64) {
    sizes.fold((0, 0), |(frames, pixels): (u64, u64), size| {
        (frames + size[2], pixels.saturating_add(size.iter().product()))
    })
}

impl Results {
    pub(super) fn new(answers: Vec<Answer>, wall_s: f64, peak_bytes: u64) -> Self {
        let good = || answers.iter().filter(|answer| answer.success);
        let asked = |answer: &Answer| {
            answer.size.map(|made| settings::size(&answer.sampling_params).unwrap_or(made))
        };
        let (frames, pixels) = totals(good().filter_map(asked));
        let (frames_made, pixels_made) = totals(good().filter_map(|answer| answer.size));
        let latencies: Vec<f64> = good().map(|answer| answer.latency_seconds).collect();
        let count = latencies.len();
        let latency = Percentiles::of(&latencies);
        let latency = |part: fn(Percentiles) -> f64| latency.map_or(0.0, part);
        let mean = |figure: fn(&Answer) -> Option<f64>| {
            statistics::mean(&Vec::from_iter(good().filter_map(figure)))
        };
        Self {
            num_requests: answers.len() as u64,
            successful_requests: count as u64,
            failed_requests: (answers.len() - count) as u64,
            total_duration_seconds: wall_s,
            total_frames_generated: frames,
            total_pixels_generated: pixels,
            images_per_second: ratio(count as f64, wall_s),
            frames_per_second: ratio(frames as f64, wall_s),
            megapixels_per_second: ratio(pixels as f64 / 1e6, wall_s),
            requests_per_second: ratio(count as f64, wall_s),
            latency_per_request_seconds: ratio(wall_s, count as f64),
            request_latency_mean_seconds: latency(|all| all.mean),
            request_latency_median_seconds: latency(|all| all.p50),
            request_latency_min_seconds: latencies.iter().copied().reduce(f64::min).unwrap_or(0.0),
            request_latency_max_seconds: latencies.iter().copied().fold(0.0, f64::max),
            peak_memory_mb: peak_bytes as f64 / f64::from(1 << 20),
            total_frames_produced: frames_made,
            total_pixels_produced: pixels_made,
            total_audio_seconds: good().fold(0.0, |sum, answer| sum + answer.audio_s),
            request_latency_p90_seconds: latency(|all| all.p90),
            request_latency_p99_seconds: latency(|all| all.p99),
            stage_mean_seconds: Stages {
                text: mean(|answer| answer.stage_seconds.text),
                denoise: mean(|answer| answer.stage_seconds.denoise),
                decode: mean(|answer| answer.stage_seconds.decode),
                encode: mean(|answer| answer.stage_seconds.encode),
                write: mean(|answer| answer.stage_seconds.write),
            },
            mean_batch_rows: mean(|answer| answer.batch_rows.map(|rows| rows as f64)),
            request_results: answers,
        }
    }
}
