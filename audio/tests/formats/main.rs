//! Files as real tools write and damage them: each is decoded right or refused by name.

mod headers;
mod packets;
mod spans;
mod streaming;

use std::fs;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use pipeline_audio::{AudioFormat, Channel, Decoder, Error, Features, Info, Request, Source, Span};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde_json::Value;

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/inputs").join(name)).unwrap()
}

fn entries() -> Vec<Value> {
    let expected: Value = serde_json::from_slice(&fixture("expected.json")).unwrap();
    expected["audio"].as_array().unwrap().clone()
}

fn samples(bytes: &[u8], channel: Channel, span: Span) -> Result<(Vec<f32>, u32), Error> {
    let mut features = Features::waveform();
    (features.sample_rate, features.channel) = (None, channel);
    let mut request = Request::new(&features);
    request.span = span;
    let result =
        Decoder::new().load(bytes, &request).map(|mut clip| (clip.to_vec(), clip.sample_rate()));
    for frames in [40, 44, 48, 512, bytes.len()]
        .into_iter()
        .filter_map(|head| request.known_frames(bytes.get(..head)?, bytes.len()))
    {
        assert_eq!(result.as_ref().map(|(samples, _)| samples.len()), Ok(frames));
    }
    result
}

fn whole(bytes: &[u8]) -> Result<(Vec<f32>, u32), Error> {
    samples(bytes, Channel::Mean, Span::default())
}

fn warning(bytes: &[u8]) -> Option<String> {
    let features = Features::waveform();
    Decoder::new().load(bytes, &Request::new(&features)).ok()?.warning().map(String::from)
}

fn refusal(bytes: &[u8]) -> String {
    whole(bytes).map(|(samples, _)| samples.len()).unwrap_err().to_string()
}

fn position(bytes: &[u8], mark: &[u8]) -> usize {
    bytes.windows(mark.len()).position(|found| found == mark).unwrap()
}

fn span(start: usize, length: usize, rate: u32) -> Span {
    let seconds = |samples: usize| samples as f64 / f64::from(rate);
    Span { offset: seconds(start), duration: Some(seconds(length)) }
}

fn loudest(samples: &[f32]) -> usize {
    (0..samples.len()).max_by(|&a, &b| samples[a].abs().total_cmp(&samples[b].abs())).unwrap()
}

fn check_samples(expect: &Value, mut samples: Vec<f32>, rate: u32) -> Result<(), String> {
    let number = |name: &str| expect[name].as_u64().map(|value| value as usize);
    let lengths = number("frames_min").unwrap()..=number("frames_max").unwrap();
    if number("sample_rate") != Some(rate as usize) || !lengths.contains(&samples.len()) {
        return Err(format!("{} samples at {rate} Hz, not {lengths:?}", samples.len()));
    }
    if let Some(marker) = number("marker")
        && loudest(&samples).abs_diff(marker) > number("marker_tol").unwrap()
    {
        return Err(format!("the marker is at {}, not {marker}", loudest(&samples)));
    }
    let frames = number("frames").unwrap();
    samples.resize(frames, 0.0);
    for (tenth, expected) in expect["rms"].as_array().into_iter().flatten().enumerate() {
        let slice = &samples[tenth * frames / 10..(tenth + 1) * frames / 10];
        let rms =
            (slice.iter().map(|&x| f64::from(x * x)).sum::<f64>() / slice.len() as f64).sqrt();
        if expected
            .as_f64()
            .is_some_and(|level| (rms - level).abs() > expect["rms_tol"].as_f64().unwrap())
        {
            return Err(format!("tenth {tenth} has an RMS of {rms}, not {expected}"));
        }
    }
    Ok(())
}

fn check(entry: &Value) -> Result<(), String> {
    let bytes = fixture(entry["file"].as_str().unwrap());
    let names_cause = |message: String| {
        let mut causes = entry["error"]["any_of"].as_array().into_iter().flatten();
        let is_named = causes.any(|cause| message.to_lowercase().contains(cause.as_str().unwrap()));
        is_named.then_some(()).ok_or(message)
    };
    match whole(&bytes) {
        Ok(_) if entry["outcome"] == "error" => Err("decodes".into()),
        Ok((samples, rate)) => {
            if entry["warn"] == true {
                names_cause(warning(&bytes).unwrap_or("decodes in silence".into()))?;
            }
            check_samples(&entry["expect"], samples, rate)
        }
        Err(error) => names_cause(error.to_string()),
    }
}

#[test]
fn every_file_is_right_or_refused_by_name() {
    let entries = entries();
    assert_eq!(entries.len(), 67);
    let faults: Vec<String> = entries
        .iter()
        .filter_map(|entry| Some(format!("{}: {}", entry["file"], check(entry).err()?)))
        .collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_span_is_a_slice_of_the_whole_recording() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    for entry in entries() {
        let bytes = fixture(entry["file"].as_str().unwrap());
        let Ok((all, rate)) = whole(&bytes) else { continue };
        for _ in 0..4 {
            let start = random.next_u32() as usize % all.len();
            let length = 1 + random.next_u32() as usize % all.len();
            let span = span(start, length, rate);
            let (part, _) = samples(&bytes, Channel::Mean, span).unwrap();
            assert!(
                part == all[start..all.len().min(start + length)],
                "{} {span:?}",
                entry["file"]
            );
        }
        let late = samples(&bytes, Channel::Mean, Span { offset: 60.0, duration: None });
        assert!(late.unwrap_err().to_string().contains("past the end"));
    }
}

#[test]
fn a_channel_is_picked_or_missed_by_name() {
    let bytes = fixture("audio/two_speakers_8k.wav");
    let channel = |index| samples(&bytes, Channel::Index(index), Span::default());
    assert_eq!(loudest(&channel(0).unwrap().0), 2400);
    assert_eq!(loudest(&channel(1).unwrap().0), 5600);
    assert!(channel(2).unwrap_err().to_string().contains("no channel 2"));
}

#[test]
fn damage_inside_a_checksummed_file_is_an_error() {
    for name in ["audio/plain_22k.flac", "audio/flac_unknown_length.flac", "audio/vorbis_short.ogg"]
    {
        let mut bytes = fixture(name);
        let late = bytes.len() * 7 / 8;
        bytes[late] ^= 0x55;
        assert!(whole(&bytes).is_err(), "{name}");
    }
}

#[test]
fn a_hole_in_an_mp3_or_a_cut_in_an_mp4_is_an_error() {
    let mut mp3 = fixture("audio/mp3_vbr_no_xing.mp3");
    mp3[6000..9000].fill(0);
    assert!(matches!(whole(&mp3), Err(Error::Corrupt(_))));
    for name in ["audio/aac_fragmented.m4a", "audio/aac_16k_faststart.m4a"] {
        let mp4 = fixture(name);
        assert!(matches!(whole(&mp4[..mp4.len() * 3 / 4]), Err(Error::Truncated(_))), "{name}");
    }
}

#[test]
fn mutated_files_never_panic_or_give_non_finite_samples() {
    let mut random = ChaCha8Rng::seed_from_u64(3);
    for entry in entries() {
        let original = fixture(entry["file"].as_str().unwrap());
        for _ in 0..if original.is_empty() { 0 } else { 30 } {
            let mut bytes = original.clone();
            let mut below = |limit: usize| random.next_u32() as usize % limit;
            for reach in [64, 64, bytes.len()] {
                let at = below(reach.min(bytes.len()));
                bytes[at] = below(256) as u8;
            }
            if below(4) == 0 {
                bytes.truncate(below(bytes.len()));
            }
            let probe = Info::probe(Source::of_bytes(&bytes));
            if let Ok((samples, _)) = whole(&bytes) {
                assert!(probe.is_ok(), "{}", entry["file"]);
                assert!(!samples.is_empty() && samples.iter().all(|sample| sample.is_finite()));
            }
        }
    }
}

#[test]
fn a_cancelled_request_stops() {
    let (features, flag) = (Features::kaldi(), AtomicBool::new(true));
    let mut request = Request::new(&features);
    request.cancelled = Some(&flag);
    let result =
        Decoder::new().load(&fixture("audio/plain_22k.flac"), &request).map(|clip| clip.frames());
    assert_eq!(result, Err(Error::Cancelled));
}

#[test]
fn info_gives_the_length_that_decoding_does() {
    let (mut decoded, mut from_head) = (0, 0);
    for entry in entries() {
        let name = entry["file"].as_str().unwrap();
        let bytes = fixture(name);
        let Ok((samples, rate)) = whole(&bytes) else { continue };
        let info = Info::from_file(&bytes).unwrap();
        assert_eq!((info.num_samples, info.sample_rate), (samples.len() as u64, rate), "{name}");
        let probe = Info::probe(Source::of_bytes(&bytes)).unwrap();
        assert!(probe == info || !probe.is_exact, "{name}");
        let channel = |index| self::samples(&bytes, Channel::Index(index), Span::default());
        assert!(channel(info.channels - 1).is_ok() && channel(info.channels).is_err(), "{name}");
        if let Some(quick) = Info::from_head(&bytes[..bytes.len().min(4096)], bytes.len()) {
            assert_eq!(quick, info, "{name}");
            from_head += 1;
        }
        decoded += 1;
    }
    assert!(decoded > 50 && from_head > 15, "{decoded}, {from_head}");
}

#[test]
fn what_is_encoded_decodes_to_the_nearest_level() {
    use AudioFormat::{Flac, Flac24, Wav, Wav24};
    let mut random = ChaCha8Rng::seed_from_u64(8);
    for (format, scale) in
        [(Wav, 32768.0), (Flac, 32768.0), (Wav24, 8388608.0), (Flac24, 8388608.0)]
    {
        for (len, rate) in
            [(1, 8000), (15, 22_050), (4096, 16_000), (4097, 11_111), (70_001, 96_000)]
        {
            let written: Vec<f32> =
                (0..len).map(|_| random.next_u32() as i32 as f32 / 2e9).collect();
            let file = format.encode(&written, rate).unwrap();
            let nearest = |sample: &f32| {
                (sample * scale).round_ties_even().clamp(-scale, scale - 1.0) / scale
            };
            assert!(
                whole(&file.bytes) == Ok((written.iter().map(nearest).collect(), rate)),
                "{format:?}, {len}"
            );
            assert_eq!(file.clipped, written.iter().filter(|sample| sample.abs() > 1.0).count());
        }
    }
}
