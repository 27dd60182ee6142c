//! Features against the outputs of Ludwig, torchaudio, kaldi-native-fbank, lhotse, transformers
//! and librosa.

use std::f64::consts::TAU;
use std::fs;
use std::path::Path;

use pipeline_audio::{
    Channel, Decoder, Error, FeatureKind, Features, KaldiMfcc, LudwigType, Request, Window,
};
use serde::Deserialize;
use serde_json::Value;

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/features").join(name)).unwrap()
}

fn read_npy(bytes: &[u8]) -> Vec<f32> {
    let start = 10 + usize::from(u16::from_le_bytes([bytes[8], bytes[9]]));
    bytes[start..].as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
}

fn features_of(case: &Value) -> Features {
    let parameters = &case["parameters"];
    let number = |name: &str| parameters[name].as_f64();
    let count = |name: &str| number(name).map(|number| number as usize);
    let mut features = match case["feature"].as_str().unwrap() {
        "ludwig" if parameters["type"] == "fbank" => Features::ludwig(),
        "ludwig" => Features::ludwig_type(LudwigType::deserialize(&parameters["type"]).unwrap()),
        // lhotse's cases run on the preset alone.
        "kaldi_fbank" if case["library"] == "lhotse" => return Features::lhotse(),
        "kaldi_fbank" => Features::kaldi(),
        "kaldi_mfcc" => Features::mfcc().with_dim(count("num_ceps").unwrap()).unwrap(),
        "whisper" => return Features::whisper().with_dim(count("n_mels").unwrap()).unwrap(),
        _ => Features::librosa().with_dim(count("n_mels").unwrap()).unwrap(),
    };
    features.sample_rate = None;
    features.max_length = count("max_length");
    features.is_padded = features.fixed_length().is_some();
    match &mut features.kind {
        FeatureKind::LudwigFbank(it) | FeatureKind::Ludwig(_, it) => {
            it.bands = count("num_filter_bands").unwrap_or(it.bands);
            it.window_s = number("window_length_in_s").unwrap_or(it.window_s);
            it.shift_s = number("window_shift_in_s").unwrap_or(it.shift_s);
            it.window = Window::deserialize(&parameters["window_type"]).unwrap_or(it.window);
            it.fft_points = count("num_fft_points");
            it.normalize = parameters["norm"] == "per_file";
            it.padding_value = number("padding_value").unwrap() as f32;
        }
        FeatureKind::KaldiFbank(fbank) | FeatureKind::KaldiMfcc(KaldiMfcc { fbank, .. }) => {
            features.channel = Channel::Index(0);
            fbank.bands = count("num_mel_bins").unwrap();
            fbank.input_scale = number("input_scale").unwrap() as f32;
            fbank.snip_edges = parameters["snip_edges"] == true;
            fbank.high_hz = number("high_freq").unwrap();
        }
        FeatureKind::LibrosaMel(mel) => {
            mel.fft_points = count("n_fft").unwrap();
            mel.hop_length = count("hop_length").unwrap();
            mel.decibels = parameters["db"] == true;
        }
        _ => {}
    }
    features
}

/// Frames first, and empty where the library refuses the input.
fn golden(case: &Value, dim: usize) -> Vec<f32> {
    let mut values = case["output"].as_str().map_or_else(Vec::new, |file| read_npy(&fixture(file)));
    if case["feature"] == "whisper" || case["feature"] == "librosa_mel" {
        let frames = values.len() / dim;
        values = (0..values.len()).map(|at| values[at % dim * frames + at / dim]).collect();
    }
    if let Some(rest) = case["rest_value"].as_f64() {
        values.resize(3000 * dim, rest as f32);
    }
    values
}

#[test]
fn every_case_matches_its_library() {
    let cases: Vec<Value> = serde_json::from_slice(&fixture("cases.json")).unwrap();
    assert_eq!(cases.len(), 37);
    let mut decoder = Decoder::new();
    for case in &cases {
        let (name, features) = (&case["name"], features_of(case));
        let bytes = fixture(case["input"].as_str().unwrap());
        let (request, dim) = (Request::new(&features), features.dim());
        let result = decoder.load(&bytes, &request).map(|mut clip| clip.to_vec());
        let known_frames = request.known_frames(&bytes[..64], bytes.len());
        let expected = golden(case, dim);
        if expected.is_empty() {
            assert!(
                matches!(&result, Err(Error::OutOfRange(cause)) if cause.contains("too short")),
                "{name}"
            );
            assert_eq!(known_frames, None, "{name}");
            continue;
        }

        let actual = result.unwrap();
        assert_eq!(actual.len(), expected.len(), "{name}");
        assert_eq!(known_frames, Some(actual.len() / dim), "{name}");
        let [atol, rtol] = ["atol", "rtol"].map(|name| case[name].as_f64().unwrap());
        let mut total = 0.0;
        for (at, (&got, &want)) in actual.iter().zip(&expected).enumerate() {
            let mut error = f64::from(got - want).abs();
            if case["compare"] == "phase" && at % dim < dim / 2 {
                // A phase counts for as much as its bin's magnitude.
                error = error.min(TAU - error) * f64::from(expected[at + dim / 2]);
            }
            let allowed = atol + rtol * f64::from(want.abs());
            assert!(error <= allowed, "{name}: value {at} is {got}, not {want}");
            total += error;
        }
        let mean = total / actual.len() as f64;
        assert!(case["mean_atol"].as_f64().is_none_or(|most| mean <= most), "{name}: mean {mean}");
    }
}
