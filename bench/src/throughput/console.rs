//! SGLang's table, and sentences on what that has no rows for.

use pipeline_record::units::{count, counted, number, printable, seconds};

use super::results::Line;

const RULE_WIDTH: usize = 110;
const DIVIDER_WIDTH: usize = 75;

fn row(label: &str, value: &str, scale: &str) -> String {
    format!("{:<45} {:<30}{scale}", format!("{label}:"), printable(value))
}

fn float(label: &str, value: f64) -> String {
    row(label, &format!("{value:.2}"), "")
}

fn whole(label: &str, value: u64) -> String {
    match value {
        ..1000 => row(label, &value.to_string(), ""),
        1000..1_000_000 => row(label, &format!("{:.2}", value as f64 / 1e3), "K"),
        _ => row(label, &format!("{:.2}", value as f64 / 1e6), "M"),
    }
}

pub(super) fn table(Line { metadata, configuration, results }: &Line, dataset: &str) -> String {
    let divider = || "-".repeat(DIVIDER_WIDTH);
    let rows = [
        format!("\n{:=^RULE_WIDTH$}", " Offline Throughput Benchmark Result "),
        row("Model", &metadata.model_path, ""),
        row("Dataset", dataset, ""),
        row("Resolution", &configuration.resolution, ""),
        whole("Num Inference Steps", configuration.num_inference_steps.as_u64().unwrap_or(0)),
        divider(),
        whole("Total Requests", results.num_requests),
        whole("Successful Requests", results.successful_requests),
        whole("Failed Requests", results.failed_requests),
        float("Total Duration (seconds)", results.total_duration_seconds),
        divider(),
        whole("Frames Generated", results.total_frames_generated),
        float("Megapixels Generated", results.total_pixels_generated as f64 / 1e6),
        divider(),
        float("Frame Throughput (frames/sec)", results.frames_per_second),
        float("MP Throughput (MP/sec)", results.megapixels_per_second),
        float("Requests Per Second", results.requests_per_second),
        float("Latency Per Request (sec)", results.latency_per_request_seconds),
        float("Request Latency Mean (sec)", results.request_latency_mean_seconds),
        float("Request Latency Median (sec)", results.request_latency_median_seconds),
        float("Peak Memory (MB)", results.peak_memory_mb),
        "=".repeat(RULE_WIDTH),
    ];
    rows.join("\n")
}

/// `place` is such as `on cpu in f32`.
pub(super) fn findings(Line { results, .. }: &Line, batches: usize, place: &str) -> Vec<String> {
    let at_a_time =
        results.mean_batch_rows.map(|rows| format!("; the model ran {} at a time", number(rows)));
    let mut lines = vec![format!(
        "{} in {} {} {place}{}.",
        counted(results.num_requests, "request"),
        count(batches as u64),
        if batches == 1 { "batch" } else { "batches" },
        at_a_time.unwrap_or_default(),
    )];
    if results.successful_requests > 0 {
        let times = &results.stage_mean_seconds;
        let stages = [
            ("text", times.text),
            ("denoising", times.denoise),
            ("decoding", times.decode),
            ("encoding", times.encode),
            ("writing", times.write),
        ];
        let stages = stages
            .into_iter()
            .filter_map(|(name, time)| Some(format!("{name} {}", seconds(time?))));
        lines.push(format!(
            "A request's mean time in each stage: {}.",
            stages.collect::<Vec<_>>().join(", ")
        ));
        lines.push(format!(
            "From arrival to file written: {} at the median, and {} at the 99th percentile.",
            seconds(results.request_latency_median_seconds),
            seconds(results.request_latency_p99_seconds),
        ));
    }
    if results.total_pixels_produced != results.total_pixels_generated {
        lines.push(format!(
            "The table counts what was asked for. The model made {} and {:.2} megapixels.",
            counted(results.total_frames_produced, "frame"),
            results.total_pixels_produced as f64 / 1e6,
        ));
    }
    if results.total_audio_seconds > 0.0 {
        lines.push(format!("The model made {} of audio.", seconds(results.total_audio_seconds)));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_comes_after_the_padding_as_in_sglang() {
        let cells = [999, 1500, 2_000_000].map(|value| whole("N", value)[46..].replace(' ', "."));
        assert_eq!(cells[0], format!("{:.<30}", "999"));
        assert_eq!(cells[1..], [format!("{:.<30}K", "1.50"), format!("{:.<30}M", "2.00")]);
    }
}
