//! The line that `--output-file` gets. In each object SGLang's keys come first, in its order and with
//! its meanings, and ours after them.

use std::path::PathBuf;

use pipeline_flow::Prompt;
use pipeline_operators::{Device, Precision};
use pipeline_record::statistics::{self, Percentiles};
use pipeline_stage::protocol::Values;
use serde::Serialize;
use serde_json::Value;

use super::files::{Answer, Stages};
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
    pub(super) request_results: Vec<RequestResult>,
    pub(super) peak_memory_mb: f64,

    pub(super) total_frames_produced: u64,
    pub(super) total_pixels_produced: u64,
    pub(super) total_audio_seconds: f64,
    pub(super) request_latency_p90_seconds: f64,
    pub(super) request_latency_p99_seconds: f64,
    pub(super) stage_mean_seconds: Stages,
    pub(super) mean_batch_rows: Option<f64>,
}

#[derive(Debug, Serialize)]
pub(super) struct RequestResult {
    request_id: String,
    prompt: String,
    sampling_params: Values,
    success: bool,
    latency_seconds: f64,
    /// Empty if there is none.
    pub(super) error: String,
    output_file_paths: Vec<String>,
    output_sha256: Vec<String>,

    arrival_seconds: f64,
    resolution_produced: Option<String>,
    batch_rows: Option<u64>,
    stage_seconds: Stages,
    pub(super) warning: Option<String>,
}

impl RequestResult {
    fn new(request: Prompt, answer: Answer) -> Self {
        let shown = |path: PathBuf| path.display().to_string();
        Self {
            request_id: request.id,
            prompt: request.text,
            sampling_params: request.columns,
            success: answer.error.is_none(),
            latency_seconds: answer.latency_s,
            error: answer.error.unwrap_or_default(),
            output_file_paths: answer.path.map(shown).into_iter().collect(),
            output_sha256: answer.sha256.into_iter().collect(),
            arrival_seconds: answer.arrival_s,
            resolution_produced: answer
                .size
                .map(|[width, height, frames]| format!("{width}x{height}x{frames}")),
            batch_rows: answer.batch_rows,
            stage_seconds: answer.stages,
            warning: answer.warning,
        }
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
    pub(super) fn new(requests: Vec<Prompt>, answers: Vec<Answer>, peak_bytes: u64) -> Self {
        let wall_s =
            answers.iter().map(|answer| answer.arrival_s + answer.latency_s).fold(0.0, f64::max);
        let pairs = || requests.iter().zip(&answers).filter(|(_, answer)| answer.error.is_none());
        let good = || pairs().map(|(_, answer)| answer);
        let asked = |(request, answer): (&Prompt, &Answer)| {
            answer.size.map(|made| settings::size(request).unwrap_or(made))
        };
        let (frames, pixels) = totals(pairs().filter_map(asked));
        let (frames_made, pixels_made) = totals(good().filter_map(|answer| answer.size));
        let latencies: Vec<f64> = good().map(|answer| answer.latency_s).collect();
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
                text: mean(|answer| answer.stages.text),
                denoise: mean(|answer| answer.stages.denoise),
                decode: mean(|answer| answer.stages.decode),
                encode: mean(|answer| answer.stages.encode),
                write: mean(|answer| answer.stages.write),
            },
            mean_batch_rows: mean(|answer| answer.batch_rows.map(|rows| rows as f64)),
            request_results: (requests.into_iter().zip(answers))
                .map(|(request, answer)| RequestResult::new(request, answer))
                .collect(),
        }
    }
}
