//! A streamed clip gives the same bits, warnings and errors as one that is held whole.

use pipeline_audio::{
    AudioFormat, Decoder, Error, FeatureKind, Features, LudwigType, Outcome, Request, Shape,
    Source, Span,
};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use super::{entries, fixture};

#[derive(PartialEq)]
struct Extracted {
    bits: Vec<u32>,
    num_samples: usize,
    warning: Option<String>,
}

fn bits(values: Vec<f32>) -> Vec<u32> {
    values.into_iter().map(f32::to_bits).collect()
}

fn held(decoder: &mut Decoder, bytes: &[u8], request: &Request<'_>) -> Result<Extracted, Error> {
    let mut clip = decoder.load(bytes, request)?;
    let warning = clip.warning().map(String::from);
    Ok(Extracted { bits: bits(clip.to_vec()), num_samples: clip.num_samples(), warning })
}

fn streamed(
    decoder: &mut Decoder,
    bytes: &[u8],
    request: &Request<'_>,
) -> Result<Extracted, Error> {
    let source = Source::of_bytes(bytes);
    let mut shape = Shape::of(source, request)?;
    for _ in 0..2 {
        let mut values = vec![f32::NAN; shape.frames * request.features.dim()];
        match decoder.stream(source, request, shape, &mut values)? {
            Outcome::Reshaped(found) => shape = found,
            Outcome::Done(done) => {
                return Ok(Extracted {
                    bits: bits(values),
                    num_samples: shape.num_samples,
                    warning: done.warning,
                });
            }
        }
    }
    panic!("the shape changed twice")
}

fn random_features(below: &mut impl FnMut(usize) -> usize) -> Features {
    let presets = [
        Features::waveform(),
        Features::kaldi(),
        Features::lhotse(),
        Features::mfcc(),
        Features::librosa(),
        Features::whisper(),
        Features::ludwig(),
        Features::ludwig_type(
            [LudwigType::Raw, LudwigType::StftPhase, LudwigType::GroupDelay][below(3)],
        ),
    ];
    let mut features = presets[below(presets.len())].clone();
    features.sample_rate = Some(16_000);
    let longest = if features.dim() == 1 { 200_000 } else { 1000 };
    features.max_length = (below(3) == 0).then(|| 1 + below(longest));
    features.is_padded = features.fixed_length().is_some() && below(2) == 0;
    match &mut features.kind {
        FeatureKind::KaldiFbank(fbank) => fbank.frames.dither = [0.0, 0.01][below(2)],
        FeatureKind::KaldiMfcc(mfcc) => {
            mfcc.use_energy = below(2) == 0;
            mfcc.fbank.snip_edges = below(2) == 0;
            mfcc.fbank.frames.dither = [0.0, 0.01][below(2)];
        }
        FeatureKind::LibrosaMel(mel) => {
            mel.decibels = below(2) == 0;
            mel.fft_points = [2048, 441, 64][below(3)];
            mel.hop_length = 50 + below(600);
        }
        FeatureKind::WhisperMel(mel) => mel.is_one_window = below(2) == 0,
        FeatureKind::LudwigFbank(fbank) | FeatureKind::Ludwig(_, fbank) => {
            fbank.normalize = below(2) == 0;
            fbank.padding_value = -3.0;
        }
        _ => {}
    }
    features
}

#[test]
fn any_features_at_any_rate_have_the_same_bits() {
    let mut random = ChaCha8Rng::seed_from_u64(4);
    let mut below = |limit: usize| random.next_u32() as usize % limit;
    let noise: Vec<f32> = (0..600_000).map(|_| below(2000) as f32 / 1000.0 - 1.0).collect();
    let mut decoder = Decoder::new();
    let mut compared = 0;
    for case in 0..400 {
        let features = random_features(&mut below);
        let rate = [16_000, 16_000, 8000, 22_050, 44_100, 48_000, 17_000, 44_110][below(8)];
        let longest = [2000, 100_000, noise.len()][below(3)];
        let file = AudioFormat::Wav.encode(&noise[..1 + below(longest)], rate).unwrap().bytes;
        let mut request = Request::new(&features);
        request.speed = (below(5) == 0).then_some(1.1);
        let expected = held(&mut decoder, &file, &request);
        compared += usize::from(expected.is_ok());
        assert!(
            streamed(&mut decoder, &file, &request) == expected,
            "case {case}: {features:?} of {} bytes at {rate} Hz",
            file.len()
        );
    }
    assert!(compared > 300);
}

#[test]
fn every_format_and_fault_has_the_same_result() {
    let mut files: Vec<(String, Vec<u8>)> = (entries().iter())
        .map(|entry| entry["file"].as_str().unwrap())
        .map(|name| (name.into(), fixture(name)))
        .collect();
    // Joined end to end, they span several blocks, and the headers of some state a wrong length.
    let joined = files.iter().map(|(name, bytes)| (format!("{name} × 12"), bytes.repeat(12)));
    files.extend(joined.collect::<Vec<_>>());
    let features = Features::waveform();
    let mut decoder = Decoder::new();
    for (name, bytes) in files {
        for span in [Span::default(), Span { offset: 0.1, duration: Some(5.0) }] {
            let mut request = Request::new(&features);
            request.span = span;
            let expected = held(&mut decoder, &bytes, &request);
            let actual = streamed(&mut decoder, &bytes, &request);
            assert_eq!(actual.as_ref().err(), expected.as_ref().err(), "{name}, {span:?}");
            assert!(actual == expected, "{name}, {span:?}");
        }
    }
}

#[test]
fn a_long_clip_is_not_held() {
    let features = Features::kaldi();
    let request = Request::new(&features);
    let flac = AudioFormat::Flac.encode(&[0.0; 400_000], 16_000).unwrap().bytes;
    let mut decoder = Decoder::new();
    for file in [flac, fixture("audio/aac_adts.aac").repeat(100)] {
        let source = Source::of_bytes(&file);
        assert!(decoder.load_short(source, &request, 1 << 20).unwrap().is_none());
        assert!(decoder.load_short(source, &request, 1 << 30).unwrap().is_some());
    }
}

#[test]
fn whisper_crops_a_clip_only_on_request() {
    let frames = |samples: usize, max_length| {
        let file = AudioFormat::Wav.encode(&vec![0.1; samples], 16_000).unwrap().bytes;
        let mut features = Features::whisper();
        features.max_length = max_length;
        Decoder::new().load(&file, &Request::new(&features)).map(|clip| clip.frames())
    };
    assert_eq!(frames(480_000, None), Ok(3000));
    assert_eq!(frames(900_000, Some(3000)), Ok(3000));
    for max_length in [None, Some(3001)] {
        let refusal = frames(480_001, max_length).unwrap_err().to_string();
        assert!(refusal.contains("--segment") && refusal.contains("--max-length"), "{refusal}");
    }
}
