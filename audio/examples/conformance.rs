//! Checks the decoders on the public conformance sets for FLAC and MP3.
//!
//! The sets are no part of this repository. docs/codecs.md says where they are.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use pipeline_audio::{Channel, Decoder, Features, Info, Request};
use symphonia::core::checksum::Md5;
use symphonia::core::io::Monitor;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [codec, folder] if codec == "flac" => flac_gives_the_samples_that_were_hashed(folder),
        [codec, folder] if codec == "mp3" => mp3_is_within_a_step_of_the_references(folder),
        _ => {
            eprintln!("usage: conformance flac|mp3 FOLDER");
            return ExitCode::FAILURE;
        }
    }
    println!("All of them conform.");
    ExitCode::SUCCESS
}

/// The wanted files in the folder, with their bytes.
fn files(folder: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<(PathBuf, Vec<u8>)> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    paths.retain(|path| is_wanted(&path.file_name().unwrap().to_string_lossy()));
    paths.sort();
    assert!(!paths.is_empty(), "{folder} holds no test files");
    println!("{} files", paths.len());
    paths.into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

/// Every channel's samples, interleaved.
fn decode(bytes: &[u8]) -> Vec<f32> {
    let channel = |index| {
        let mut features = Features::waveform();
        (features.sample_rate, features.channel) = (None, Channel::Index(index));
        Decoder::new().load(bytes, &Request::new(&features)).unwrap().to_vec()
    };
    let channels: Vec<_> = (0..Info::from_file(bytes).unwrap().channels).map(channel).collect();
    (0..channels[0].len()).flat_map(|at| channels.iter().map(move |row| row[at])).collect()
}

/// It takes the folder `subset` of ietf-wg-cellar/flac-test-files.
fn flac_gives_the_samples_that_were_hashed(folder: &str) {
    for (path, bytes) in files(folder, |name| name.ends_with(".flac")) {
        let bits = (usize::from(bytes[20] & 1) << 4 | usize::from(bytes[21] >> 4)) + 1;
        let mut hash = Md5::default();
        for sample in decode(&bytes) {
            let level = (sample * (1 << (bits - 1)) as f32) as i32;
            hash.process_buf_bytes(&level.to_le_bytes()[..bits.div_ceil(8)]);
        }
        assert_eq!(hash.md5(), bytes[26..42], "{}", path.display());
    }
}

/// The first channel of a 44.1 kHz stream that switches between one channel and two.
fn first_channel(mut stream: &[u8], mut samples: &[i16]) -> Vec<i16> {
    const KILOBITS: [usize; 15] =
        [0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320];
    let mut first = Vec::new();
    while let [_, _, rate, mode, ..] = *stream {
        let channels = if mode >> 6 == 3 { 1 } else { 2 };
        first.extend(samples.split_off(..1152 * channels).unwrap().iter().step_by(channels));
        let len = 144_000 * KILOBITS[usize::from(rate >> 4)] / 44_100 + usize::from(rate >> 1 & 1);
        stream = &stream[len..];
    }
    first
}

/// It takes the folder `vectors` of lieff/minimp3.
fn mp3_is_within_a_step_of_the_references(folder: &str) {
    let is_layer_3 = |name: &str| name.starts_with("l3-") || name.starts_with("M2L3");
    let is_vector = |name: &str| name.ends_with(".bit") && !name.contains("nonstandard");
    for (path, bytes) in files(folder, |name| is_layer_3(name) && is_vector(name)) {
        let reference = fs::read(path.with_extension("pcm")).unwrap();
        let mut reference: Vec<_> =
            reference.as_chunks().0.iter().map(|&pair| i16::from_le_bytes(pair)).collect();
        let mut samples = decode(&bytes);
        if path.ends_with("l3-he_mode.bit") {
            reference = first_channel(&bytes, &reference);
        } else if path.ends_with("l3-sin1k0db.bit") {
            // Its first two frames lack their data. We keep their time, and the reference doesn't.
            samples.drain(..2 * 2 * 1152);
        }
        // Some references stop a frame early.
        assert!((reference.len()..=reference.len() + 2 * 1152).contains(&samples.len()));
        let errors = samples.iter().zip(&reference).map(|(sample, &level)| {
            ((sample * 32_768.0).clamp(-32_768.0, 32_767.0) - f32::from(level)).abs()
        });
        let worst = errors.fold(0.0, f32::max);
        println!("{worst:.3} steps at most: {}", path.display());
        assert!(worst < 1.01, "{}", path.display());
    }
}
