//! What `pipeline bench` reports.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{fixture, pipeline, record, results, succeed, text};

fn field(record: &Value, name: &str) -> Value {
    results(record).iter().map(|row| row[name].clone()).collect()
}

#[test]
fn the_default_is_ludwigs_workload_in_four_placements() {
    let record = record(&mut pipeline("bench --lazy"));
    assert_eq!((&record["schema"], &record["agreement"]), (&json!(1), &json!("bit_for_bit")));
    assert_eq!(
        field(&record, "mode"),
        json!(["eager_local", "lazy_local", "eager_cluster", "lazy_cluster"])
    );
    assert_eq!(record["workload"]["features"]["kind"]["ludwig_fbank"]["bands"], 8);
    for row in results(&record) {
        let facts =
            ["status", "rows", "errors", "frames", "audio_s", "batch_size"].map(|name| &row[name]);
        assert_eq!(json!(facts), json!(["ok", 200, 0, 200 * 23, 100.0, 32]));
        assert!(row["feature_mean"].as_f64().unwrap() > -10.0, "silence gives -23");

        let mut walls: Vec<f64> = row["trials"]
            .as_array()
            .unwrap()
            .iter()
            .map(|trial| trial["wall_s"].as_f64().unwrap())
            .collect();
        walls.sort_by(f64::total_cmp);
        let median = (walls[walls.len() / 2] + walls[(walls.len() - 1) / 2]) / 2.0;
        let rate = row["samples_per_s"].as_f64().unwrap();
        assert!(walls.len() >= 3 && (rate * median / 600.0 - 1.0).abs() < 1e-9);
        let is_eager = row["mode"].as_str().unwrap().starts_with("eager");
        assert_eq!(
            row["samples_per_s_with_fill"].as_f64().map(|with_fill| with_fill < rate),
            is_eager.then_some(true)
        );
    }
}

#[test]
fn cluster_rows_decode_in_other_processes() {
    for workers in [1, 3] {
        let record = record(&mut pipeline(&format!("bench --lazy --trials 1 --workers {workers}")));
        for row in results(&record) {
            let stages = row["stages"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|stage| stage["node"] == "DecodeExec");
            assert_eq!(
                stages.clone().map(|stage| stage["rows"].as_u64().unwrap()).sum::<u64>(),
                200
            );
            let decoders: BTreeSet<_> = stages.map(|stage| stage["process"].as_str()).collect();
            let processes: Vec<_> = row["processes"]
                .as_array()
                .unwrap()
                .iter()
                .map(|process| process["name"].as_str())
                .collect();
            let expected = if row["mode"].as_str().unwrap().ends_with("cluster") {
                1..workers + 1
            } else {
                0..1
            };
            assert_eq!(processes.len(), expected.end);
            assert_eq!(decoders, processes[expected].iter().copied().collect());
        }
    }
}

#[test]
fn the_text_has_the_table_the_findings_and_the_plans() {
    let output = succeed(&mut pipeline("bench --lazy --trials 2 --explain"));
    let wanted = [
        "samples/s",
        "lazy's overhead",
        "transfer",
        "Decode on 2 workers",
        "files_read=200",
        "bit for bit",
        "Choose ",
    ];
    for part in wanted {
        assert!(text(&output.stdout).contains(part), "no {part:?} in:\n{}", text(&output.stdout));
    }
}

#[test]
fn bad_rows_are_counted_and_named_and_the_rest_go_on() {
    let modes = "--modes eager_local,lazy_local,eager_cluster,lazy_cluster,bare_loop";
    let mut command = pipeline(&format!("bench {modes} --trials 1 --shuffle"));
    let shown = succeed(command.arg(fixture("manifests/some_bad_rows.csv"))).stdout;
    assert!(
        text(&shown).contains("4 of 6 rows failed")
            && text(&shown).contains("empty.mp3: the file is empty")
    );
    let record = record(&mut command);
    assert_eq!(
        (field(&record, "rows"), field(&record, "errors")),
        (json!([6, 6, 6, 6, 6]), json!([4, 4, 4, 4, 4]))
    );
    assert!(results(&record)[3]["failures"].to_string().contains("line 3: "));
}

#[test]
fn an_input_with_no_good_row_fails() {
    let output =
        pipeline("bench --modes lazy_local").arg(fixture("audio/error_page.mp3")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stdout).contains("an HTML page"));
}

#[test]
fn feature_flags_change_what_is_computed() {
    let frames = |flags: &str| {
        let mut command = pipeline(&format!("bench --modes lazy_local --trials 1 {flags}"));
        results(&record(command.arg(fixture("audio/plain_44k_stereo.wav"))))[0]["frames"].clone()
    };
    // The file has 15,435 samples at 44.1 kHz, which are 5,600 at 16 kHz.
    assert_eq!(frames(""), 33);
    assert_eq!(frames("--features lhotse --feature-dim 40"), 35);
    assert_eq!(frames("--features ludwig"), 17);
    assert_eq!(frames("--max-length 7"), 7);
    assert_eq!(frames("--features waveform"), 5600);
    assert_eq!(frames("--features waveform --sample-rate 8000"), 2800);
    assert_eq!(frames("--features waveform --sample-rate native --channel 1"), 15435);
}

#[test]
fn sweeps_and_selections_choose_the_rows() {
    let sweep = record(&mut pipeline(
        "bench --lazy --modes lazy_local --threads 1,2 --batch-size 16,33 --trials 1",
    ));
    assert_eq!(
        (field(&sweep, "threads"), field(&sweep, "batch_size")),
        (json!([1, 1, 2, 2]), json!([16, 33, 16, 33]))
    );
    assert_eq!(sweep["agreement"], "bit_for_bit");
    let eager = record(&mut pipeline("bench --eager --workers 0 --trials 1 --n-samples 3"));
    assert_eq!(field(&eager, "mode"), json!(["eager_local", "eager_cluster"]));
    assert_eq!(
        (field(&eager, "status"), field(&eager, "rows")),
        (json!(["ok", "skipped"]), json!([3, 0]))
    );
}

#[test]
fn a_list_may_have_spaces_and_identical_modes_tie() {
    let mut command = pipeline("bench --quick --modes lazy_local lazy_local lazy_local");
    let quick = record(command.arg(fixture("audio/plain_44k_stereo.wav")));
    assert_eq!(field(&quick, "rows"), json!([1, 1, 1]));
    assert!(results(&quick).iter().all(|row| row["trials"].as_array().unwrap().len() == 1));
    let record = record(&mut pipeline("bench --modes lazy_local lazy_local lazy_local"));
    assert_eq!((&record["tied"], &record["advised"]), (&json!([0, 1, 2]), &json!(0)));
}

#[test]
fn help_shows_the_shared_flags_and_only_those_that_apply() {
    for (name, idle) in [
        ("", "--model "),
        ("placement", "--width"),
        ("concurrency", "--for "),
        ("rtf", "--language"),
        ("streaming", "--fps"),
        ("throughput", "--profile"),
    ] {
        let output = succeed(&mut pipeline(&format!("bench {name} --help")));
        let (flags, _) = text(&output.stdout).split_once("Examples:").unwrap();
        assert!(["--quick", "--json", "--report", "--threads"].iter().all(|it| flags.contains(it)));
        assert!(!flags.contains(idle), "{name} shows {idle}");
    }
}

#[test]
fn the_seed_decides_the_generated_clips() {
    let mean = |seed| {
        field(
            &record(&mut pipeline(&format!("bench --modes lazy_local --trials 1 --seed {seed}"))),
            "feature_mean",
        )
    };
    assert_eq!(mean(1), mean(1));
    assert_ne!(mean(1), mean(2));
}

#[test]
fn a_cache_that_would_not_fit_is_an_oom_row() {
    let record = record(&mut pipeline("bench --lazy --trials 1 --max-cache 50kB"));
    assert_eq!(field(&record, "status"), json!(["oom", "ok", "oom", "ok"]));
    assert!(
        results(&record)[2]["message"].as_str().unwrap().starts_with("the eager cache would take")
    );
    assert!(record["recommendation"].as_str().unwrap().ends_with("does not fit."));
}

#[test]
fn a_bad_flag_gets_a_clear_message() {
    let cases = [
        ("bench", "--lazy"),
        ("bench --lazy --batch-size 16,0", "--batch-size"),
        ("bench --lazy --epochs -1", "--epochs"),
        ("bench --lazy --modes lazy", "the modes are eager_local"),
        ("bench --eager --modes lazy_local", "--modes names none"),
        ("bench --lazy --features mel", "lhotse"),
        ("bench --lazy --feature-dim 0", "feature dim must be from 1"),
        ("bench --lazy --features waveform --feature-dim 8", "must be 1, not 8"),
        ("bench --lazy --sample-rate 16", "sample rate must be from 1000"),
        ("bench --lazy --max-length 0", "maximum length"),
        ("bench --lazy --n-samples 2000000", "at most 1000000"),
        ("bench --lazy --workers 2 --cluster 127.0.0.1:1", "cannot be used with"),
        ("bench --lazy --cluster nowhere", "HOST:PORT"),
        ("bench --lazy absent.csv", "absent.csv: No such file"),
        ("worker --listen 0.0.0.0:0", "PIPELINE_TOKEN"),
        ("worker --listen 127.0.0.1:0 --allow-path absent", "absent: No such file"),
    ];
    for (arguments, expected) in cases {
        let output = pipeline(arguments).output().unwrap();
        assert!(
            matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(),
            "{arguments}"
        );
        assert!(text(&output.stderr).contains(expected), "{arguments}: {}", text(&output.stderr));
    }
}
