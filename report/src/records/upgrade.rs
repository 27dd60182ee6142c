//! Gives a description to a record that has none, and moves its facts to where a `Row` has them.
//!
//! Such records come from release 0.1.0, from the lines of `bench throughput --output-file`, and
//! from `benchmarks/run --record`. This is the only module that knows benchmarks by name, and a new
//! benchmark needs nothing here. Their tables have the columns that all records share.

use pipeline_record::statistics::{Percentiles, plausible};
use pipeline_record::{Description, Plot, Quantity, Rate, lookup};
use serde_json::{Value, json};

const BY_PLACEMENT: &str = "Throughput by placement";
const BY_BATCH_SIZE: &str = "Throughput by batch size";

/// The record has a name, and a list of results that are objects.
pub(super) fn describe(record: &mut Value) {
    let name = record["benchmark"].as_str().unwrap_or_default().to_string();
    let mut description = Description::new(&format!("bench {name}"), Rate::default());
    let settings: &[&str] = match name.as_str() {
        "lazy" => lazy(record, &mut description),
        "placement" => placement(record, &mut description),
        "concurrency" => concurrency(record, &mut description),
        "rtf" => rtf(record, &mut description),
        "streaming" => streaming(record, &mut description),
        "throughput" => throughput(record, &mut description),
        "tune" => tune(record, &mut description),
        "peers" => peers(record, &mut description),
        _ => &[],
    };
    if rows(record).any(|row| row.get("dtype").is_some()) {
        description.conditions.push("dtype".into());
    }
    description.settings = settings.iter().map(ToString::to_string).collect();
    record["description"] = json!(description);
}

/// The paths of a benchmark's settings.
type Settings = &'static [&'static str];

fn rows(record: &mut Value) -> impl Iterator<Item = &mut Value> {
    record["results"].as_array_mut().into_iter().flatten()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn seconds(record: &Value, path: &str) -> Option<String> {
    Some(Quantity::Seconds.show(plausible(lookup(record, path)?.as_f64()?)?))
}

fn p99_latency() -> Plot {
    Plot::latency("p99 latency", "latency_s.p99")
}

fn name_by_batch(row: &mut Value) {
    if let Some((mode, size)) = row["mode"].as_str().zip(row["batch_size"].as_u64()) {
        row["name"] = json!(format!("{mode}, batch {size}"));
    }
}

fn lazy(record: &mut Value, description: &mut Description) -> Settings {
    let epochs = record["workload"]["epochs"].clone();
    for row in rows(record) {
        row["epochs"] = epochs.clone();
        row["is_bound"] = json!(row["mode"] == "bare_loop");
    }
    description.title = "bench --lazy".into();
    description.plots = vec![
        Plot::rates(BY_PLACEMENT),
        Plot::Epochs,
        Plot::loading_stages(),
        Plot::memory(),
        Plot::above_bare_loop(),
    ];
    &["threads", "batch_size"]
}

fn placement(record: &mut Value, description: &mut Description) -> Settings {
    for row in rows(record) {
        row["trials"] = items(&row["trials_s"]).map(|wall_s| json!({"wall_s": wall_s})).collect();
        row["is_bound"] = json!(row["mode"] == "model_only");
    }
    description.conditions.push("rows".into());
    description.plots = vec![
        Plot::rates(BY_PLACEMENT),
        p99_latency(),
        Plot::memory(),
        Plot::busy_shares(),
        Plot::above_model_only(),
    ];
    &["device", "features_on", "batch_size", "replicas", "streams"]
}

fn concurrency(record: &mut Value, description: &mut Description) -> Settings {
    for row in rows(record) {
        let count = |key| row[key].as_u64().unwrap_or(1);
        let name = match row["mode"].as_str().unwrap_or_default() {
            "batch" => format!("batch {}", count("batch_size")),
            "instances" => format!("instances {}", count("replicas")),
            "instances_batch" => {
                format!("instances_batch {}x{}", count("replicas"), count("batch_size"))
            }
            "streams" => format!("streams {}", count("streams")),
            mode => mode.into(),
        };
        row["name"] = json!(name);
        let percentiles = items(&row["too_few_for"]).filter_map(Value::as_str);
        row["starred"] = percentiles.map(|name| format!("latency_s.{name}")).collect();
    }
    if rows(record).any(|row| items(&row["starred"]).next().is_some()) {
        record["notes"] =
            json!(["* From too few requests: it is about the slowest one's latency."]);
    }
    description.rate = Rate::of_samples("requests/s");
    description.plots = vec![
        Plot::rates("Throughput by strategy"),
        p99_latency(),
        Plot::memory(),
        Plot::first_chunk(),
    ];
    &["device", "replicas", "streams", "batch_size"]
}

fn rtf(record: &mut Value, description: &mut Description) -> Settings {
    let trial = |run: &Value| {
        let clock = if run["generate_s"].is_null() { "wall_s" } else { "generate_s" };
        json!({"wall_s": run[clock], "audio_s": run["audio_s"]})
    };
    for row in rows(record) {
        row["trials"] =
            items(&row["runs"]).filter(|run| run["failed"] != true).map(trial).collect();
    }
    let first_audio = seconds(record, "first_audio.median_s");
    description.findings.extend(
        first_audio
            .map(|wait| format!("When streaming, the first audio came in {wait} at the median.")),
    );
    description.rate = Rate::of_audio("× real time", "times_real_time");
    description.plots = vec![
        Plot::best_rates("Speed by execution mode"),
        Plot::speech_stages(),
        Plot::above_bandwidth(),
        Plot::memory(),
    ];
    &["device"]
}

fn streaming(record: &mut Value, description: &mut Description) -> Settings {
    rows(record).for_each(name_by_batch);
    description.rate = Rate::of_audio("audio s/s", "audio_s_per_s");
    description.plots = vec![
        Plot::first_audio(),
        Plot::rates(BY_BATCH_SIZE),
        Plot::latency("longest wait for first audio", "first_audio_s.max"),
        Plot::memory(),
    ];
    &["device", "batch_size"]
}

fn throughput(record: &mut Value, description: &mut Description) -> Settings {
    let line = record["results"][0]["report"].clone();
    let asked = ["dataset", "num_prompts", "resolution", "num_inference_steps", "guidance_scale"];
    let asked = asked.map(|key| (key, &line["configuration"][key]));
    let manifest = ("request_manifest_sha256", &line["metadata"]["request_manifest_sha256"]);
    if let Some(workload) = record["workload"].as_object_mut() {
        workload.extend(
            asked.into_iter().chain([manifest]).map(|(key, value)| (key.into(), value.clone())),
        );
    }
    for row in rows(record) {
        let line = row["report"].clone();
        let requests = || items(&line["results"]["request_results"]);
        let latency_s = |request: &Value| request["latency_seconds"].as_f64().unwrap_or(0.0);
        let as_request = |request: &Value| {
            let arrival_s = request["arrival_seconds"].as_f64().unwrap_or(0.0);
            let end_s = plausible(arrival_s + latency_s(request)).unwrap_or(0.0);
            json!({"arrival_s": arrival_s, "last_chunk_s": end_s, "failed": request["success"] != true})
        };
        let answered = requests().filter(|request| request["success"] == true);
        let latencies = Vec::from_iter(answered.map(latency_s).filter_map(plausible));
        row["latency_s"] = json!(Percentiles::of(&latencies));
        row["device"] = line["metadata"]["device"].clone();
        row["dtype"] = line["metadata"]["dtype"].clone();
        row["batch_size"] = line["configuration"]["batch_size"].clone();
        if let Some(wall_s) = line["results"]["total_duration_seconds"].as_f64() {
            row["wall_s"] = json!(wall_s);
            row["trials"] =
                json!([{"wall_s": wall_s, "requests": Vec::from_iter(requests().map(as_request))}]);
        }
        name_by_batch(row);
    }
    description.rate = Rate::of_samples("requests/s");
    description.joins_runs = true;
    description.plots = vec![
        Plot::rates(BY_BATCH_SIZE),
        Plot::request_stages(),
        p99_latency(),
        Plot::memory(),
        Plot::Requests,
    ];
    &["device", "batch_size"]
}

fn tune(record: &mut Value, description: &mut Description) -> Settings {
    let predicted = seconds(record, "prediction.wall_s");
    description
        .findings
        .extend(predicted.map(|time| format!("The whole job is predicted to take {time}.")));
    description.title = "tune".into();
    description.hides_skipped = true;
    description.plots =
        vec![Plot::rates(BY_PLACEMENT), Plot::latency("p99 latency", "p99_s"), Plot::memory()];
    &["threads", "workers", "batch_size", "replicas", "streams", "features_on"]
}

fn peers(record: &mut Value, description: &mut Description) -> Settings {
    for row in rows(record) {
        let rates =
            items(&row["runs_samples_per_s"]).filter_map(Value::as_f64).filter_map(plausible);
        row["trials"] = rates.map(|rate| json!({"wall_s": 1.0 / rate, "rows": 1})).collect();
        // A median of whole numbers may be a fraction.
        row["peak_memory_bytes"] =
            json!(row["peak_memory_bytes"].as_f64().map(|bytes| bytes as u64));
    }
    record["recommendation"] = json!(beside_peers(&record["results"]));
    let title = "From audio files to batches of features".into();
    description.title = "beside other loaders".into();
    description.plots = vec![Plot::Rivals { title, setting: "format".into() }, Plot::memory()];
    &["format"]
}

fn beside_peers(results: &Value) -> Option<String> {
    let mut formats = Vec::from_iter(items(results).filter_map(|row| row["format"].as_str()));
    formats.dedup();
    let multiple = |format: &str| {
        let fastest = |is_ours: bool| {
            let side =
                items(results).filter(|row| row["format"] == format && row["is_ours"] == is_ours);
            side.filter_map(|row| plausible(row["samples_per_s"].as_f64()?)).reduce(f64::max)
        };
        Some(format!("{:.1}× on {format}", fastest(true)? / fastest(false)?))
    };
    let multiples =
        formats.into_iter().filter_map(multiple).reduce(|all, next| format!("{all}, {next}"))?;
    Some(format!("Against the fastest other loader, pipeline's rate is {multiples}."))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use pipeline_record::statistics::quantile;

    use crate::records::read;

    #[test]
    fn every_stored_rate_lies_among_its_trials_and_the_description_names_real_fields() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/records/schema-1");
        for name in ["lazy", "placement", "concurrency", "rtf", "streaming", "throughput", "tune"] {
            let mut record = read(&folder.join(format!("{name}.json"))).unwrap().remove(0).record;
            assert!(record.succeeded(), "{name}");
            for view in record.views().iter().filter(|view| view.row.is_ok()) {
                let [slowest, fastest] = [0.0, 1.0].map(|end| quantile(&view.trial_rates(), end));
                let range = slowest.unwrap() * 0.999_999..fastest.unwrap() * 1.000_001;
                assert!(range.contains(&view.rate().unwrap()), "{name}: {}", view.row.name);
            }
            record.finish().unwrap();
        }
    }
}
