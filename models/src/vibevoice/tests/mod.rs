mod golden;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde_json::json;
use tch::{Kind, Tensor};

use super::script::Script;
use super::*;
use crate::testing::*;

/// Upstream's results are for timesteps that were not rounded.
fn tiny(backend: Backend, pairs: &[(&str, &str)]) -> Arc<VibeVoice> {
    let settings = |config: &Config| {
        Ok(Settings { rounds_timesteps: false, ..Settings::new(&options(pairs), config, backend)? })
    };
    let stored =
        VibeVoice::stored(&fixture("vibevoice"), backend, settings, &weights::no_heartbeat())
            .unwrap();
    assert_eq!(stored.warnings, [""; 0]);
    stored.model.into()
}

fn with_voices(key: u64, script: &str, voices: &[Vec<f32>]) -> Row {
    Row {
        voice_lengths: voices.iter().map(Vec::len).collect(),
        ..row(key, script, voices.concat())
    }
}

#[test]
fn the_built_in_sizes_are_the_published_ones() {
    let mut json = json_fixture("vibevoice-full/config.json");
    assert_eq!(Config::read(&json).unwrap(), Config::published());
    json["semantic_tokenizer_config"]["causal"] = json!(false);
    assert!(Config::read(&json).unwrap_err().to_string().contains("causal must be true"));
}

#[test]
fn prompts_are_upstream_s() {
    let (model, cases) = (tiny(Backend::CPU, &[]), json_fixture("vibevoice/cases.json"));
    for case in cases["prompts"].as_array().unwrap().iter().filter(|case| case["error"].is_null()) {
        // Upstream drops this line, which we would read aloud.
        let text = case["script"].as_str().unwrap().replace("not a line", "");
        let (script, warning) = Script::parse(&text).unwrap();
        let lines = Vec::from_iter(
            script.lines.iter().map(|(speaker, text)| json!([speaker, format!(" {text}")])),
        );
        assert_eq!((json!(lines), warning), (case["lines"].clone(), None));
        let lengths = case["voice_lengths"].as_array().unwrap().iter().take(script.speakers());
        let frames =
            Vec::from_iter(lengths.map(|it| (it.as_u64().unwrap() as usize).div_ceil(3200)));
        let prompt = model.prompter.prompt(&script, &frames).unwrap();
        assert_eq!(json!(prompt.ids), case["input_ids"]);
        let places = prompt
            .voice_starts
            .iter()
            .zip(frames)
            .flat_map(|(&start, len)| start..start + len as i64);
        assert_eq!(json!(Vec::from_iter(places)), case["speech_positions"]);
    }
}

#[test]
fn a_line_with_no_label_is_spoken() {
    let (script, warning) = Script::parse("one\r\ntwo: three").unwrap();
    assert_eq!((&script.lines[..], warning), (&[(0, "one"), (0, "two: three")][..], None));
    assert_eq!([0, 1, 2].map(|it| script.unmatched(it).is_some()), [false, false, true]);
    let (script, warning) = Script::parse("one\nSpeaker 2: two\n\nthree").unwrap();
    assert_eq!(script.lines, [(0, "one"), (1, "two"), (1, "three")]);
    assert!(warning.unwrap().starts_with("line 1 has no \"Speaker N:\" (nor do 1 more)"));
    for slip in ["Speaker1: a", "**Speaker 1:** a", "Speaker 1: a Speaker 2: b"] {
        assert!(Script::parse(slip).unwrap().1.unwrap().contains("read aloud"));
    }
    let five = (1..=5).map(|it| format!("Speaker {it}: a\n")).collect::<String>();
    assert!([&five, "", " \n", "Speaker 1:"].map(Script::parse).iter().all(Result::is_err));
}

#[test]
fn no_word_of_any_script_is_lost() {
    let mut random = ChaCha8Rng::seed_from_u64(8);
    let pieces =
        ["Speaker", "speaker 1", " ", "0", "99999999999", ":", "\n", "\r", "é", "-", "w", "w"];
    for _ in 0..5000 {
        let text: String = (0..random.next_u32() % 14)
            .map(|_| pieces[random.next_u32() as usize % pieces.len()])
            .collect();
        let kept = Script::parse(&text)
            .map_or(0, |(script, _)| script.lines.iter().map(|it| it.1.matches('w').count()).sum());
        assert_eq!(kept, text.matches('w').count(), "{text:?}");
    }
}

fn rows_do_not_depend_on_their_neighbours(backend: Backend, pairs: &[(&str, &str)], limit: f64) {
    let model =
        tiny(backend, &[pairs, &[("ddpm_steps", "4"), ("length_factor", "0.125")]].concat());
    let tone = |samples: usize| {
        Vec::from_iter((0..samples).map(|at| (at as f32 * at as f32 * 1e-5).sin()))
    };
    let rows = vec![
        with_voices(0, "Speaker 1: a\nSpeaker 2: b", &[tone(5000), tone(100), tone(7)]),
        row(1, "short", Vec::new()),
        row(2, "", Vec::new()),
        with_voices(3, "again", &[tone(5000)]),
        // It doesn't fit in the cache as that starts out.
        row(4, &"Speaker 1: on and on\n".repeat(500), Vec::new()),
        row(5, "<|vision_end|>", vec![0.0; 4000]),
    ];
    let alone = run(&mut model.stream(1), rows.clone());
    assert!(
        alone[2].error.is_some()
            && alone.iter().all(|it| it.error.is_some() == it.audio.is_empty())
    );
    assert!(alone.iter().filter(|it| !it.audio.is_empty()).count() >= 4);
    let mut stream = model.stream(3);
    stream.admit(vec![row(20, "gone", Vec::new())]);
    stream.step();
    stream.cancel(20);
    for (one, other) in alone.iter().zip(run(&mut stream, rows)) {
        assert_eq!(
            (one.key, one.audio.len(), &one.warning),
            (other.key, other.audio.len(), &other.warning)
        );
        let [one, other] = [&one.audio, &other.audio].map(|it| Tensor::from_slice(it));
        assert!(one.numel() == 0 || relative_error(&other, &one) < limit);
    }
}

#[test]
fn rows_do_not_depend_on_their_neighbours_on_a_cpu() {
    rows_do_not_depend_on_their_neighbours(Backend::CPU, &[("max_new_tokens", "12")], 1e-3);
}

#[test]
#[ignore = "needs a GPU"]
fn rows_do_not_depend_on_their_neighbours_on_a_gpu() {
    rows_do_not_depend_on_their_neighbours(on_gpu(Kind::Half), &[("forced_length", "6")], 0.03);
}

#[test]
#[ignore = "needs a GPU"]
fn at_full_size_our_kernels_give_what_plain_operations_do() {
    let speak = |backend, slots| {
        let pairs = options(&[("forced_length", "3")]);
        let model =
            Arc::new(VibeVoice::random(NAME, backend, &pairs, &weights::no_heartbeat()).unwrap());
        let voice = Vec::from_iter((0..50_000).map(|at| (at as f32 / 9.0).sin()));
        let rows = || {
            Vec::from_iter(
                (0..5).map(|key| with_voices(key, "Hello.", std::slice::from_ref(&voice))),
            )
        };
        let audio = |slots| {
            Vec::from_iter(
                run(&mut model.stream(slots), rows()).into_iter().flat_map(|it| it.audio),
            )
        };
        Vec::from_iter(<[usize]>::iter(slots).map(|&slots| Tensor::from_slice(&audio(slots))))
    };
    let backend = on_gpu(Kind::Half);
    let plain = speak(backend.plain(), &[5]);
    for fused in speak(backend, &[1, 5]) {
        println!("{:.4}", relative_error(&fused, &plain[0]));
        assert!(relative_error(&fused, &plain[0]) < 0.03);
    }
}
