mod golden;

use pipeline_stage::protocol::Chunk;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde_json::json;
use tch::{Device, Kind, Tensor};

use super::tail::Moments;
use super::*;
use crate::rows::noise;
use crate::testing::*;

fn tiny(backend: Backend, pairs: &[(&str, &str)]) -> Irodori {
    let Stored { model, warnings, .. } =
        Irodori::stored(&fixture("irodori"), backend, &options(pairs), &weights::no_heartbeat())
            .unwrap();
    assert_eq!(warnings, [""; 0]);
    model
}

#[test]
fn text_is_normalized_and_tokenized_as_upstream_does() {
    let (cases, model) = (json_fixture("irodori/text_cases.json"), tiny(Backend::CPU, &[]));
    for case in cases["normalize"].as_array().unwrap() {
        let text = case["text"].as_str().unwrap();
        assert_eq!(text::normalize(text), case["normalized"]);
        assert_eq!(model.vocabulary.encode(text).is_err(), case["normalized"] == "");
    }
    for case in cases["tokenize"].as_array().unwrap() {
        let (ids, warning) = model.vocabulary.encode(case["text"].as_str().unwrap()).unwrap();
        assert_eq!((json!(ids), warning), (case["ids"].clone(), None));
    }
}

#[test]
fn any_text_gives_ids_in_range_or_an_error() {
    let (model, mut random) = (tiny(Backend::CPU, &[]), ChaCha8Rng::seed_from_u64(6));
    let pieces =
        ["「", "」", "(", ")", "。", "…", " ", "\n", "[n]", "ｶﾞ", "あ", "😊", "<s>", "\0", "Ａ"];
    for _ in 0..2000 {
        let len = random.next_u32() % 40;
        let text: String =
            (0..len).map(|_| pieces[random.next_u32() as usize % pieces.len()]).collect();
        assert!(!text::normalize(&text).contains("………"));
        for vocabulary in [&model.vocabulary, &Vocabulary::blank(&model.config).unwrap()] {
            let (ids, warning) = match vocabulary.encode(&text) {
                Ok(encoded) => encoded,
                Err(cause) => {
                    assert_eq!(text::normalize(&text).is_empty(), !cause.contains("32 tokens"));
                    continue;
                }
            };
            assert!((2..=32).contains(&ids.len()) && ids.iter().all(|id| (0..421).contains(id)));
            assert!(warning.is_none() || ids.len() == 32);
        }
    }
}

#[test]
fn the_built_in_sizes_are_the_published_ones() {
    let published = json_fixture("irodori-full/config.json");
    let model = Config::read(&json!({"config_json": published["model"].to_string()}));
    assert_eq!(model.unwrap(), Config::published());
    let codec = CodecConfig::read(&json!({"kwargs": published["codec"]}));
    assert_eq!(codec.unwrap(), CodecConfig::published());
}

#[test]
fn the_estimate_of_the_arithmetic_is_near_a_count_of_it() {
    let mut spec = ModelSpec::new(NAME);
    spec.options.insert("steps".into(), "30".into());
    // PyTorch's counter gives 22.96 TFLOP for 45 passes and the decoder.
    assert!((estimate_memory(&spec).unwrap().row_flops.unwrap() / 22.96e12 - 1.0).abs() < 0.01);
}

#[test]
fn windows_and_an_early_end_leave_the_codec_s_result_as_it_is() {
    let Irodori { codec, .. } = tiny(Backend::CPU, &[]);
    let latent = noise(1, &[300, 10]);
    let wave = codec.decode(&latent, 300 * 1920);
    // A short piece is one window, and its middle is out of its ends' reach.
    for start in [0, 90, 200] {
        let (middle, from) = ((10 * 1920, 80 * 1920), start * 1920);
        let piece = codec.decode(&latent.narrow(0, start, 100), 100 * 1920);
        let whole = wave.narrow(0, from + middle.0, middle.1);
        assert!(relative_error(&whole, &piece.narrow(0, middle.0, middle.1)) < 1e-5);

        let samples = Vec::<f32>::try_from(&wave).unwrap();
        let piece = codec.encode(&samples[from as usize..][..100 * 1920]).narrow(0, 10, 80);
        assert!(relative_error(&codec.encode(&samples).narrow(0, start + 10, 80), &piece) < 1e-5);
    }
    for samples in [1, 23 * 1920, 24 * 1920, 25 * 1920 - 7, 130 * 1920] {
        let error = codec.decode(&latent, samples) - wave.narrow(0, 0, samples);
        assert!(error.abs().max().double_value(&[]) < 1e-5);
    }
}

#[test]
fn a_flat_tail_is_cut_unless_it_is_the_whole() {
    let kept = |model: &Irodori, flat_from| {
        let latent = noise(2, &[1, 50, 10]);
        _ = latent.slice(1, flat_from, None, 1).zero_();
        stream::samples_kept(model, &Moments::of(&latent)[0])
    };
    let model = tiny(Backend::CPU, &[("seconds", "1.99")]);
    assert_eq!([0, 7, 50].map(|it| kept(&model, it).unwrap()), [95520, 7 * 1920, 95520]);
    assert_eq!(kept(&tiny(Backend::CPU, &[("forced_length", "50")]), 7), Some(96000));
    let overflowed = Moments::of(&(noise(2, &[1, 50, 10]) / 0.0));
    assert_eq!(stream::samples_kept(&model, &overflowed[0]), None);
}

#[test]
fn a_row_ends_where_its_latent_goes_flat() {
    let model = Arc::new(tiny(Backend::CPU, &[("seconds", "2"), ("steps", "1")]));
    let mut stream = Stream::new(Arc::clone(&model), 2);
    stream.admit(vec![row(0, "あ", Vec::new()), row(1, "い", Vec::new())]);
    stream.step();
    let latents = stream.latents();
    _ = latents.get(1).slice(0, 7, None, 1).zero_();
    let waves =
        Vec::from_iter((0..2).flat_map(|_| stream.step()).map(|it| Tensor::from_slice(&it.audio)));
    assert_eq!([waves[0].numel(), waves[1].numel()], [96_000, 7 * 1920]);
    assert!(
        largest_error(
            &waves[1],
            &model.codec.decode(&latents.get(1), 96_000).narrow(0, 0, 7 * 1920)
        ) < 1e-5
    );
}

#[test]
fn by_default_a_row_fails_only_if_its_latent_never_goes_flat() {
    let model = Arc::new(tiny(Backend::CPU, &[("steps", "1")]));
    let mut stream = Stream::new(model, 2);
    stream.admit(vec![row(0, "あ", Vec::new()), row(1, "い", Vec::new())]);
    stream.step();
    _ = stream.latents().get(1).slice(0, 7, None, 1).zero_();
    let chunks = Vec::from_iter((0..2).flat_map(|_| stream.step()));
    assert!(chunks[0].error.as_ref().unwrap().contains("limit of 30 s; split the text"));
    let Chunk { error, warning, audio, .. } = &chunks[1];
    assert_eq!((error, warning, audio.len()), (&None, &None, 7 * 1920));
}

fn rows_do_not_depend_on_their_neighbours(backend: Backend, limit: f64) {
    let model = Arc::new(tiny(backend, &[("seconds", "0.5"), ("steps", "4")]));
    let voice = |len| Vec::try_from(noise(3, &[len]) / 8).unwrap();
    let rows = vec![
        row(0, "あ", Vec::new()),
        row(1, &"いう".repeat(4), voice(9000)),
        row(2, "。", Vec::new()),
        row(3, "えお", voice(200_000)),
        row(4, "か", voice(100)),
        row(5, "きく", Vec::new()),
        row(6, &"いう".repeat(40), Vec::new()),
    ];
    let mut stream = Stream::new(model, rows.len());
    let together = run(&mut stream, rows.clone());
    let keys = |has: fn(&Chunk) -> bool| {
        Vec::from_iter(together.iter().filter(|it| has(it)).map(|it| it.key))
    };
    assert_eq!(
        (keys(|it| it.error.is_some()), keys(|it| it.warning.is_some())),
        (vec![2, 4, 6], vec![0, 1, 3, 5])
    );
    for (row, batched) in rows.iter().zip(&together).filter(|(_, it)| it.error.is_none()) {
        let alone = &run(&mut stream, vec![row.clone()])[0].audio;
        assert!(
            relative_error(&Tensor::from_slice(alone), &Tensor::from_slice(&batched.audio)) < limit
        );
    }

    stream.admit(vec![rows[0].clone(), rows[5].clone()]);
    stream.cancel(0);
    let rest = (0..8).flat_map(|_| stream.step());
    assert_eq!(Vec::from_iter(rest.map(|it| it.key)), [5]);
}

#[test]
fn rows_do_not_depend_on_their_neighbours_on_a_cpu() {
    rows_do_not_depend_on_their_neighbours(Backend::CPU, 1e-4);
}

#[test]
#[ignore = "needs a GPU"]
fn rows_do_not_depend_on_their_neighbours_on_a_gpu() {
    rows_do_not_depend_on_their_neighbours(on_gpu(Kind::Half), 0.02);
}
