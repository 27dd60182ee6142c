//! Features against the outputs of Ludwig, torchaudio, kaldi-native-fbank, lhotse and transformers.

use std::fs;
use std::path::Path;

use pipeline_audio::{Channel, Decoder, Error, FeatureKind, Features, Request};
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
    let mut features = match (case["library"].as_str().unwrap(), parameters["type"].as_str()) {
        ("ludwig", Some("raw")) => Features::waveform(),
        ("ludwig", _) => Features::ludwig(),
        ("lhotse", _) => Features::lhotse(),
        ("transformers", _) => {
            return Features::whisper().with_dim(number("n_mels").unwrap() as usize).unwrap();
        }
        _ => Features::kaldi(),
    };
    features.sample_rate = None;
    features.channel = Channel::Index(0);
    features.max_length = number("max_length").map(|length| length as usize);
    match &mut features.kind {
        FeatureKind::LudwigFbank(fbank) => {
            fbank.bands = number("num_filter_bands").unwrap() as usize;
            fbank.window_s = number("window_length_in_s").unwrap();
            fbank.shift_s = number("window_shift_in_s").unwrap();
            fbank.window = serde_json::from_value(parameters["window_type"].clone()).unwrap();
            fbank.fft_points = number("num_fft_points").map(|points| points as usize);
            fbank.normalize = parameters["norm"] == "per_file";
            fbank.padding_value = number("padding_value").unwrap() as f32;
        }
        // lhotse's cases run on the preset alone.
        FeatureKind::KaldiFbank(fbank) if case["library"] != "lhotse" => {
            fbank.bands = number("num_mel_bins").unwrap() as usize;
            fbank.input_scale = number("input_scale").unwrap() as f32;
            fbank.snip_edges = parameters["snip_edges"] == true;
        }
        _ => {}
    }
    features
}

#[test]
fn every_case_matches_its_library() {
    let cases: Vec<Value> = serde_json::from_slice(&fixture("cases.json")).unwrap();
    assert_eq!(cases.len(), 27);
    let mut decoder = Decoder::new();
    for case in &cases {
        let (name, features) = (&case["name"], features_of(case));
        let bytes = fixture(case["input"].as_str().unwrap());
        let request = Request::new(&features);
        let result = decoder.load(&bytes, &request).map(|mut clip| clip.to_vec());
        let mut expected =
            case["output"].as_str().map_or_else(Vec::new, |file| read_npy(&fixture(file)));
        if let Some(rest) = case["rest_value"].as_f64() {
            // Stored bands first, and only until the silence begins.
            let (bands, frames) = (features.dim(), expected.len() / features.dim());
            expected =
                (0..expected.len()).map(|at| expected[at % bands * frames + at / bands]).collect();
            expected.resize(3000 * bands, rest as f32);
        }
        if expected.is_empty() {
            assert!(
                matches!(&result, Err(Error::OutOfRange(cause)) if cause.contains("too short")),
                "{name}"
            );
            assert_eq!(request.known_frames(&bytes[..64], bytes.len()), None, "{name}");
            continue;
        }

        let mut actual = result.unwrap();
        assert_eq!(
            request.known_frames(&bytes[..64], bytes.len()),
            Some(actual.len() / features.dim()),
            "{name}"
        );
        if let Some(length) = features.fixed_length() {
            actual.resize(length * features.dim(), features.padding_value());
        }
        assert_eq!(actual.len(), expected.len(), "{name}");
        let errors: Vec<f64> =
            actual.iter().zip(&expected).map(|(a, b)| f64::from(a - b).abs()).collect();
        let tolerance = case["atol"].as_f64().unwrap();
        assert_eq!(
            errors.iter().find(|error| error.is_nan() || **error > tolerance),
            None,
            "{name}"
        );
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        assert!(
            mean <= case["mean_atol"].as_f64().unwrap_or(tolerance),
            "{name}: mean error {mean}"
        );
    }
}
