//! The plans that the engine makes, as they are printed.

use std::sync::Arc;

use arrow::array::RecordBatch;
use pipeline_audio::{Channel, Features};
use pipeline_datasets::output::Receipt;
use pipeline_datasets::storage::Witnesses;
use pipeline_datasets::write_tone_clips;
use pipeline_flow::{Credentials, Decoding, Output, Source, StepSpec};
use pipeline_runtime::scheduler::Site;
use pipeline_stage::ModelSpec;
use serde_json::json;
use tempfile::TempDir;

use super::planner::{Allowance, Blueprint};
use super::*;
use crate::chain::{Chain, Stage};
use crate::shard::order::ShardOrder;
use crate::shard::settings::Settings;
use crate::steps::infer::Infer;
use crate::voice::Voices;
use crate::{Worker, WorkerOptions};

fn tones(clips: u64) -> TempDir {
    let folder = TempDir::new().unwrap();
    write_tone_clips(folder.path(), 0..clips, 1).unwrap();
    folder
}

fn fbank(input: &TempDir, sink: Sink) -> Flow {
    let source = Source::new(Input::Path(input.path().into()));
    Flow::new(source, [StepSpec::Decode(Features::kaldi())], sink)
}

async fn on_workers(count: usize) -> Placement {
    let mut urls = Vec::new();
    for _ in 0..count {
        let options = WorkerOptions { threads: Some(1), ..WorkerOptions::default() };
        let worker = Worker::bind(([127, 0, 0, 1], 0).into(), options).await.unwrap();
        urls.push(worker.url());
        tokio::spawn(worker.serve());
    }
    Placement::new(Workers::Running { urls, credentials: Credentials::default() })
}

/// The lines of a finished run's plan, without their metrics and ports, in a steady order.
async fn printed(placement: Placement, flow: &Flow) -> Vec<String> {
    let run = Engine::new(placement).unwrap().run(flow).await.unwrap();
    let steady = |line: &str| line.split([',', '.']).next().unwrap().trim_end().to_string();
    let plan = run.report().await.unwrap().plan;
    plan.lines().map(steady).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn epochs_are_one_plan_here_and_a_share_for_each_worker() {
    let input = tones(9);
    let flow = fbank(&input, Sink::Batches { batch_size: 4 });
    let decode = format!(
        "DecodeExec: features=[{}",
        Features::kaldi().to_string().split(',').next().unwrap()
    );
    assert_eq!(
        printed(Placement::default(), &flow).await,
        [decode.clone(), "  ScanExec: rows=9".into()]
    );

    let mut eager = Placement::default();
    eager.mode.decoding = Decoding::Eager;
    assert_eq!(printed(eager, &flow).await, ["CacheScanExec: rows=9"]);

    let share = [
        "  CollectExec: from=http://127".into(),
        "    [Stage 1] => NetworkCoalesceExec: output_partitions=1".into(),
        format!("      {decode}"),
        "        ScanExec: rows=9".into(),
    ];
    let expected = [&["GatherExec: rows=9".into()][..], &share, &share].concat();
    assert_eq!(printed(on_workers(2).await, &flow).await, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_come_once_for_each_pass_and_a_filled_cache_is_replayed() {
    let input = tones(21);
    let mut flow = fbank(&input, Sink::Rows);
    flow.source.order = pipeline_flow::Order::passes(2);
    let engine = Engine::new(on_workers(2).await).unwrap();
    for first_step in ["ScanExec", "CacheScanExec"] {
        let mut run = engine.run(&flow).await.unwrap();
        let mut names = Vec::new();
        while let Some(rows) = run.next_results().await.unwrap() {
            names.extend(rows.into_iter().filter(|row| row.error.is_none()).map(|row| row.name));
        }
        names.sort();
        assert_eq!(Vec::from_iter(names.chunk_by(|a, b| a == b).map(<[_]>::len)), [2; 21]);
        assert_eq!(run.report().await.unwrap().stages[0].node, first_step);
        engine.fill(&flow).await.unwrap();
    }
}

/// A model that hears 16 kHz or takes text, and makes audio if it takes text.
fn model(name: &str, hears: bool, site: usize) -> Stage {
    let info = json!({
        "takes_audio": hears.then(|| json!({"features": "waveform", "sample_rate": 16000, "dim": 1})),
        "makes_audio": (!hears).then_some(24000),
        "outputs": [], "device": "cpu", "batch_size": 8, "streams": 1, "is_continuous": false,
        "can_make_features": false, "sources": [], "used_options": [], "warnings": [],
    });
    let infer = Infer::new(ModelSpec::new(name), serde_json::from_value(info).unwrap(), 0, None);
    Stage::of_model(infer, Channel::Mean, site).unwrap()
}

/// One line for each step of a shard: its site, and its printed form up to its first comma.
fn shard_steps(stages: Vec<Stage>, writer_site: usize, ahead_bytes: Option<usize>) -> Vec<String> {
    let chain =
        Arc::new(Chain { stages, sites: vec![Site::of([0]), Site::of([1])], writer_site, done: 0 });
    let source = Source::new(Input::Path("in".into()));
    let settings =
        Settings::of(&source, &Output::new("out"), &chain, Voices::default(), None).unwrap();
    let order = ShardOrder {
        dropped_early: Default::default(),
        lineage: pipeline_datasets::output::Lineage::new(&[], []),
        kept: Arc::default(),
        restored: Vec::new(),
        lease: serde_json::from_value(json!({"root": "out", "has_tars": false, "token": ""}))
            .unwrap(),
        settings: Arc::new(settings),
        empty_receipt: Receipt::default(),
        retried: None,
        probes: Vec::new(),
        witnesses: Witnesses::default(),
        may_fail: None,
        expected: Vec::new(),
        accepts_changes: false,
    };
    let rows = RecordBatch::new_empty(Arc::new(arrow::datatypes::Schema::empty()));
    let piece = Piece::new(&chain, rows, 32, Ending::Shard(order.into()));
    let blueprint =
        Blueprint::of(&piece, &Allowance { ahead_bytes, ..Allowance::default() }).unwrap();
    let line = |(site, step): &(usize, crate::step::AnyStep)| {
        format!("{site} {}: {}", step.name(), step.to_string().split([',', ' ']).next().unwrap())
    };
    blueprint.steps.iter().map(line).collect()
}

#[test]
fn a_split_job_judges_its_files_where_they_were_read() {
    let expected = [
        "0 ScanExec: rows=0",
        "0 DecodeExec: features=[waveform",
        "0 DecodeAheadExec: limit_bytes=999",
        "0 SourceCheckExec: shard=0",
        "1 InferExec: model=listener",
        "0 WriteExec: shard=0",
    ];
    assert_eq!(shard_steps(vec![model("listener", true, 1)], 0, Some(999)), expected);
}

#[test]
fn a_chain_decodes_what_a_model_made_beside_the_next_one() {
    let expected = [
        "0 ScanExec: rows=0",
        "0 InferExec: model=speaker",
        "1 DecodeExec: features=[waveform",
        "1 InferExec: model=listener",
        "1 CheckpointExec: copies=true",
        "1 DecodeExec: features=[waveform",
        "1 WriteExec: shard=0",
    ];
    assert_eq!(
        shard_steps(vec![model("speaker", false, 0), model("listener", true, 1)], 1, None),
        expected
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_eager_placement_shares_its_memory_among_the_pieces_under_way() {
    let mut placement = Placement::new(Workers::Threads(Some(1)));
    placement.cache_limit = Some(2 << 20);
    placement.mode.decoding = Decoding::Eager;
    let plan = printed(placement, &fbank(&tones(8), Sink::Rows)).await;
    assert_eq!(plan[0], "DecodeAheadExec: limit_bytes=1048576");
}
