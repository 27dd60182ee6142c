mod golden;

use pipeline_stage::protocol::{Chunk, Row};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde_json::{Value, json};
use tch::Tensor;

use super::*;
use crate::probe::record;
use crate::rows::noise;
use crate::testing::*;

const SMALL: [(&str, &str); 4] =
    [("width", "32"), ("height", "32"), ("num_frames", "1"), ("steps", "3")];

fn tiny(backend: Backend, pairs: &[(&str, &str)]) -> Wan {
    let Stored { model, warnings, .. } =
        Wan::stored(&fixture("wan"), backend, &options(pairs), &weights::no_heartbeat()).unwrap();
    assert_eq!(warnings, [""; 0]);
    model
}

fn row_with(key: u64, columns: &Value) -> Row {
    let mut row = row(key, "a cat on a bench", Vec::new());
    row.columns.extend(columns.as_object().unwrap().clone());
    row
}

fn colours(chunk: &Chunk) -> Tensor {
    Tensor::from_slice(&chunk.frames.as_ref().unwrap().pixels) / 127.5 - 1
}

#[test]
fn prompts_are_cleaned_and_tokenized_as_upstream_does() {
    let model = tiny(Backend::CPU, &[]);
    for case in json_fixture("wan/golden.json")["tokenizer_cases"].as_array().unwrap() {
        let text = case["text"].as_str().unwrap();
        assert_eq!(prompt::clean(text), case["cleaned"]);
        assert_eq!(
            json!(model.vocabulary.encode(text, "prompt").unwrap()),
            json!([case["ids"], null])
        );
    }
    let mut random = ChaCha8Rng::seed_from_u64(8);
    let pieces = ["&", "amp;", "#", "x", "9", ";", " ", "\n", "猫", "🦙", "</s>", "\0", "cat"];
    for len in (0..300).chain([40_000]) {
        let text: String =
            (0..len * 4).map(|_| pieces[random.next_u32() as usize % pieces.len()]).collect();
        let (ids, warning) = model.vocabulary.encode(&text, "prompt").unwrap();
        assert!(
            ids.len() <= 512
                && ids.last() == Some(&1)
                && ids.iter().all(|id| (0..512).contains(id))
        );
        assert!(warning.is_none() || ids.len() == 512);
    }
}

#[test]
fn distances_fall_in_the_published_buckets() {
    let bucket = |distance: i64| {
        let far =
            8 + [12, 16, 23, 32, 46, 64, 91].iter().filter(|&&from| from <= distance.abs()).count();
        distance.abs().min(far as i64) + if distance > 0 { 16 } else { 0 }
    };
    let ours: Vec<i64> = text_encoder::buckets(&Default::default()).try_into().unwrap();
    assert_eq!(ours, (-511..512).map(bucket).collect::<Vec<_>>());
}

#[test]
fn the_built_in_sizes_are_the_published_ones() {
    let files = Files::open(&fixture("wan-full"), weights::no_heartbeat()).unwrap();
    assert_eq!(Config::read(&files).unwrap(), (Config::default(), None));
    let mut spec = ModelSpec::new("wan");
    spec.options.extend(
        [("width", "512"), ("height", "512"), ("num_frames", "13"), ("steps", "20")]
            .map(|(name, value)| (name.into(), value.into())),
    );
    let MemoryEstimate { weight_bytes, row_flops, .. } = estimate_memory(&spec).unwrap();
    assert_eq!(weight_bytes, 4 * (5_680_910_336 + 1_418_996_800) + 73_295_603 * 16 / 3);
    assert!((550e12..570e12).contains(&row_flops.unwrap()));
}

#[test]
fn sizes_are_rounded_as_each_convention_does() {
    let made = |conventions, size: [i64; 3]| {
        let (config, [width, height, frames]) = (Config::default(), size);
        let settings = Settings::new(&options(&[("conventions", conventions)]), &config).unwrap();
        let request = settings.request(&row_with(
            0,
            &json!({"width": width, "Height": height as f64, "num frames": frames}),
        ))?;
        let (shape, warning) = settings.shape(&request, &config)?;
        let [frames, height, width] = shape.pixels;
        assert_eq!(warning.is_some(), [width, height, frames] != size);
        anyhow::Ok([width, height, frames])
    };
    assert_eq!(made("sglang", [512, 512, 16]).unwrap(), [512, 512, 13]);
    assert_eq!(made("diffusers", [512, 512, 16]).unwrap(), [512, 512, 17]);
    for conventions in ["sglang", "diffusers"] {
        assert_eq!(made(conventions, [832, 480, 81]).unwrap(), [832, 480, 81]);
        assert_eq!(made(conventions, [47, 17, 3]).unwrap(), [32, 16, 1]);
        let refused = [
            [15, 32, 1],
            [32, 32, 0],
            [-32, 32, 1],
            [3840, 2160, 81],
            [3856, 16, 5],
            [i64::MAX, 32, 1],
        ];
        assert!(refused.iter().all(|&size| made(conventions, size).is_err()));
    }
}

/// With a constant velocity the flow is a straight line, which a solver of any order follows.
#[test]
fn any_schedule_follows_a_straight_flow() {
    let mut random = ChaCha8Rng::seed_from_u64(9);
    for case in 0..200 {
        let (steps, shift) = (
            1 + random.next_u32() as usize % 1000,
            0.01 * 1e4f64.powf(f64::from(random.next_u32()) / 2f64.powi(32)),
        );
        let conventions =
            [settings::Conventions::Sglang, settings::Conventions::Diffusers][case % 2];
        let (schedule, velocity) = (unipc::Schedule::new(conventions, shift, steps), 0.7);
        let mut state = [0.2 + schedule.sigmas[0] * velocity, 0.0, 0.0, 0.0];
        for step in 0..steps {
            let parts = state.into_iter().chain([velocity]);
            state = schedule
                .matrix(step)
                .map(|mix| parts.clone().zip(mix).map(|(part, times)| part * times).sum());
            assert!(
                (state[0] - 0.2 - schedule.sigmas[step + 1] * velocity).abs() < 1e-6,
                "{steps} steps, shift {shift}"
            );
        }
    }
}

fn mixed_rows() -> Vec<Row> {
    let cases = [
        json!({}),
        json!({"steps": 5, "negative_prompt": "a dog"}),
        json!({"width": 64, "height": 16}),
        json!({"guidance_scale": 1, "text": "a cat ".repeat(400)}),
        json!({"width": "wide"}),
        json!({"num_frames": 9, "fps": 8}),
        json!({"num_inference_steps": 1, "negative_prompt": " "}),
        json!({"text": " "}),
        json!({"negative_prompt": "a dog", "guidance_scale": 6}),
    ];
    (0..).zip(&cases).map(|(key, columns)| row_with(key, columns)).collect()
}

fn check_batching(backend: Backend, limit: f64) {
    let model = Arc::new(tiny(backend, &[&SMALL[..], &[("timing", "true")]].concat()));
    let [alone, together] =
        [1, 9].map(|size| run(&mut Stream::new(Arc::clone(&model), size, i64::MAX), mixed_rows()));
    let batches: Vec<_> = together
        .iter()
        .map(|chunk| chunk.values.get("batch_rows").map_or(0, |it| it.as_i64().unwrap()))
        .collect();
    assert_eq!(batches, [5, 5, 1, 5, 0, 1, 5, 0, 5]);
    assert!(
        together[3].warning.as_ref().unwrap().contains("cut off")
            && together[4].error.as_ref().unwrap().contains("width")
    );
    for (one, other) in alone.iter().zip(&together).filter(|(one, _)| one.error.is_none()) {
        assert!(relative_error(&colours(other), &colours(one)) < limit, "row {}", one.key);
    }
    assert!(relative_error(&colours(&together[8]), &colours(&together[0])) > 0.3);
}

#[test]
fn a_row_is_the_same_in_any_batch() {
    check_batching(Backend::CPU, 2e-3);
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_is_the_same_in_any_batch_on_a_gpu() {
    check_batching(on_gpu(Kind::BFloat16), 0.08);
}

#[test]
fn cancelling_a_row_at_any_time_leaves_the_others_as_they_were() {
    let model = Arc::new(tiny(Backend::CPU, &[&SMALL[..], &[("num_frames", "5")]].concat()));
    let rows = || (0..3).map(|key| row_with(key, &json!({}))).collect();
    let whole = run(&mut Stream::new(Arc::clone(&model), 3, i64::MAX), rows());
    for steps in 0..7 {
        let mut stream = Stream::new(Arc::clone(&model), 3, i64::MAX);
        assert!(stream.admit(rows()).is_empty() && (0..steps).all(|_| stream.step().is_empty()));
        stream.cancel(0);
        let rest: Vec<Chunk> = (0..20).flat_map(|_| stream.step()).collect();
        assert_eq!(
            (rest.iter().map(|chunk| chunk.key).collect::<Vec<_>>(), stream.room()),
            (vec![1, 2], 3)
        );
        assert!(
            rest.iter()
                .zip(&whole[1..])
                .all(|(one, other)| relative_error(&colours(one), &colours(other)) < 2e-3)
        );
    }
}

/// The published widths with two layers each, and so the very kernels that the real model runs.
#[test]
#[ignore = "needs a GPU"]
fn at_full_width_half_precision_agrees_with_f32() {
    let mut config = Config::default();
    (config.text.num_layers, config.text.vocab_size, config.dit.num_layers) = (2, 1000, 2);
    let made = |backend: Backend| {
        let model =
            Wan::random(config.clone(), backend, &options(&SMALL), &weights::no_heartbeat())
                .unwrap();
        let sizes = [[32, 32, 1], [96, 32, 5], [272, 256, 5]];
        let row = |(key, [width, height, frames]): (u64, [i64; 3])| {
            row_with(
                key,
                &json!({"width": width, "height": height, "num_frames": frames, "guidance_scale": 1.1}),
            )
        };
        let mut stream = Stream::new(model.into(), 1, i64::MAX);
        let (chunks, mut notes) = record(|| run(&mut stream, (0..).zip(sizes).map(row).collect()));
        [notes.remove("velocity").unwrap(), chunks.iter().map(colours).collect()]
    };
    let [exact, fast] = [on_gpu(Kind::Float).plain(), on_gpu(Kind::BFloat16)].map(made);
    for ((exact, fast), limit) in exact.iter().zip(&fast).zip([0.012, 0.015]) {
        let errors: Vec<f64> =
            exact.iter().zip(fast).map(|(exact, fast)| relative_error(fast, exact)).collect();
        println!("{errors:.4?}");
        assert!(errors.len() >= 3 && errors.iter().all(|&error| error < limit));
    }
}
