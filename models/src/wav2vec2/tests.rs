//! What needs no outside oracle. `tests/test_wav2vec2.py` holds the results to transformers'.

use std::path::PathBuf;

use serde_json::{Value, json};
use tch::{Kind, Tensor};

use super::config::Framing;
use super::greedy::{self, Choice};
use super::vocabulary::Vocabulary;
use super::*;
use crate::testing::{largest_error, on_gpu, options, relative_error, row, run};

const RATE: u32 = 16_000;

/// A folder with random weights, which is deleted afterwards.
struct Saved(PathBuf);

impl Saved {
    fn new(name: &str, config: &Value) -> Self {
        let folder = std::env::temp_dir().join(format!("wav2vec2-{}-{name}", std::process::id()));
        std::fs::create_dir_all(&folder).unwrap();
        let tokens: serde_json::Map<String, Value> = ["<pad>", "|", "A", "B", "C"]
            .into_iter()
            .zip(0..)
            .map(|(it, id)| (it.into(), id.into()))
            .collect();
        let files =
            [("config", config), ("preprocessor_config", &json!({})), ("vocab", &tokens.into())];
        for (name, json) in files {
            std::fs::write(folder.join(format!("{name}.json")), json.to_string()).unwrap();
        }
        let config = Config::parse(config.clone()).unwrap();
        weights::save_random(&folder, |weights| Network::new(weights, &config));
        Self(folder)
    }

    fn load(&self, backend: Backend) -> Recognizer {
        let files = Files::Folder(self.0.clone());
        Checked::new(&files).unwrap().load(backend, &weights::no_heartbeat()).unwrap().model
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        _ = std::fs::remove_dir_all(&self.0);
    }
}

/// The base model's kind and the large one's. Our CPU kernels take only multiples of 64 channels.
fn variants(channels: i64, width: i64) -> [Value; 2] {
    [("group", false), ("layer", true)].map(|(norm, is_stable)| {
        json!({
            "conv_dim": vec![channels; 7], "hidden_size": width, "intermediate_size": 4 * width,
            "num_attention_heads": width / 64, "num_hidden_layers": 2, "vocab_size": 5,
            "feat_extract_norm": norm, "do_stable_layer_norm": is_stable, "conv_bias": is_stable,
        })
    })
}

/// Noise of these lengths, each with a level and an offset of its own.
fn clips(lengths: &[usize]) -> Vec<Vec<f32>> {
    let mut random = fastrand::Rng::with_seed(0);
    let clip = |&length: &usize| {
        let (level, offset) = (random.f32(), random.f32() - 0.7);
        (0..length).map(|at| level * (random.f32() * (at as f32 / 900.0).sin() + offset)).collect()
    };
    lengths.iter().map(clip).collect()
}

fn hear(model: &Recognizer, clips: &[Vec<f32>]) -> Tensor {
    model.log_probabilities(&clips.iter().map(Vec::as_slice).collect::<Vec<_>>())
}

fn stream(model: Recognizer, batch_size: usize, pass_hops: i64) -> Stream {
    let short = options(&[("chunk_length_s", "1")]);
    let windowing = Windowing::new(&short, model.config.framing(), RATE).unwrap();
    Stream::new(Arc::new(model), Settings { windowing, times_words: false, batch_size, pass_hops })
}

#[test]
fn a_clip_is_heard_the_same_alone_and_among_others() {
    let clips = clips(&[9000, 400, 719, 720, 640, 30_001, 3200, 1680]);
    for config in variants(64, 64).into_iter().chain(variants(24, 64)) {
        let model = Recognizer::random(Backend::CPU, Config::parse(config).unwrap());
        let alone: Vec<Tensor> = clips.chunks(1).map(|clip| hear(&model, clip)).collect();
        assert!(largest_error(&hear(&model, &clips), &Tensor::cat(&alone, 0)) < 1e-4);
    }
}

#[test]
fn the_windows_keep_each_frame_once() {
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..2000 {
        let framing = Framing { hop: random.i64(80..700), field: random.i64(1..2000) };
        let context = (random.f64() * 0.4).to_string();
        let given = options(&[("chunk_length_s", "1"), ("stride_length_s", &context)]);
        let windowing = Windowing::new(&given, framing, RATE).unwrap();
        let samples = random.usize(..100_000);
        let mut next_frame = 0;
        for index in 0.. {
            let window = windowing.window(samples, index);
            let first = window.samples.start / framing.hop as usize;
            assert_eq!(first + window.kept.start, next_frame);
            assert!(window.kept.start <= window.kept.end);
            assert!(window.kept.end as i64 <= framing.frames(window.samples.len() as i64));
            next_frame = first + window.kept.end;
            if window.is_last {
                break;
            }
        }
        assert_eq!(next_frame as i64, framing.frames(samples as i64));
    }
}

#[test]
fn repeats_merge_unless_a_blank_parts_them() {
    // The tokens are the blank, the delimiter, A and B.
    let path = [1, 0, 2, 2, 0, 2, 3, 1, 1, 0, 3, 0]
        .map(|token| Choice { token, probability: if token == 3 { 0.5 } else { 1.0 } });
    let vocabulary = Vocabulary::alphabet(4);
    assert_eq!(greedy::transcript(&vocabulary, &path), "AAB B");
    let expected = json!([
        {"word": "AAB", "start": 0.04, "end": 0.14, "score": 0.875},
        {"word": "B", "start": 0.2, "end": 0.22, "score": 0.5},
    ]);
    assert_eq!(json!(greedy::words(&vocabulary, &path, 50.0)), expected);
}

/// Rows of many windows, of none and with a fault, in passes of any size. One more is cancelled.
fn check_streams(name: &str, backend: Backend) {
    let saved = Saved::new(name, &variants(64, 64)[0]);
    let mut clips = clips(&[50_000, 0, 399, 400, 8000, 16_001, 8000]);
    clips[4][77] = f32::NAN;
    let transcribe = |batch_size, pass_hops| {
        let mut stream = stream(saved.load(backend), batch_size, pass_hops);
        assert!(stream.admit(vec![row(0, "", vec![0.5; 3_000_000])]).is_empty());
        assert!(stream.step().is_empty());
        stream.cancel(0);
        let rows = (0..).zip(&clips).map(|(key, clip)| row(key, "", clip.clone()));
        let chunks = run(&mut stream, rows.collect()).into_iter();
        Vec::from_iter(
            chunks
                .map(|chunk| chunk.error.map_or_else(|| Ok(chunk.values[TRANSCRIPT].clone()), Err)),
        )
    };
    let alone = transcribe(1, 1);
    assert!(alone[0].as_ref().unwrap().as_str().unwrap().len() > 20);
    assert_eq!(alone[1..3], [Ok(json!("")), Ok(json!(""))]);
    assert!(alone[4].as_ref().unwrap_err().contains("not finite"));
    assert_eq!(transcribe(3, 120), alone);
    assert_eq!(transcribe(16, 10_000), alone);
}

#[test]
fn rows_end_the_same_in_passes_of_any_size() {
    check_streams("cpu", Backend::CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn rows_end_the_same_in_passes_of_any_size_on_a_gpu() {
    check_streams("gpu", on_gpu(Kind::Float));
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_gives_the_log_probabilities_of_the_cpu() {
    // The clips are more than one of the extractor's stretches.
    let clips = clips(&[[9000, 400, 719, 3200].as_slice(), &[450_000; 6]].concat());
    for config in variants(512, 768) {
        let saved = Saved::new("full", &config);
        let expected = hear(&saved.load(Backend::CPU), &clips);
        for (kind, limit) in [(Kind::Float, 1e-4), (Kind::Half, 5e-3), (Kind::BFloat16, 4e-2)] {
            for backend in [on_gpu(kind), on_gpu(kind).plain()] {
                let model = saved.load(backend);
                let error = relative_error(&hear(&model, &clips), &expected);
                println!("{kind:?}, with our kernels {}: {error:.1e}", backend.fused().is_some());
                assert!(error < limit);
                // A lone frame goes through the kernels for few rows.
                let first = model.config.framing().frames(clips[0].len() as i64);
                let lone = hear(&model, &clips[1..2]);
                assert!(relative_error(&lone, &expected.narrow(0, first, 1)) < 3.0 * limit);
            }
        }
    }
}
