//! The lines that `bench throughput --output-file` appends, which are in SGLang's format.

use serde_json::{Value, json};

pub(super) fn is_line(json: &Value) -> bool {
    json["metadata"].is_object()
        && json["configuration"].is_object()
        && json["results"]["requests_per_second"].is_number()
}

/// What `--json` would have printed, as far as a line tells.
pub(super) fn as_record(line: Value) -> Value {
    let (metadata, results) = (&line["metadata"], &line["results"]);
    let is_batched = line["configuration"]["batch_size"].as_u64() > Some(1);
    let all_failed = results["successful_requests"] == 0;
    json!({
        "schema": 1,
        "benchmark": "throughput",
        "version": metadata["engine"].as_str().map(|it| it.trim_start_matches("pipeline ")),
        "workload": {
            "models": [metadata["model_path"]],
            "weights": if metadata["random_weights"] == true { "random" } else { "real" },
            "seed": line["configuration"]["seed"],
        },
        "results": [{
            "mode": if is_batched { "batched" } else { "serial" },
            "status": if all_failed { "error" } else { "ok" },
            "message": all_failed.then_some("every request failed"),
            "rows": results["num_requests"].as_u64().unwrap_or(0),
            "errors": results["failed_requests"].as_u64().unwrap_or(0),
            "samples_per_s": results["requests_per_second"],
            "report": line,
        }],
    })
}
