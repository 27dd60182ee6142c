//! The corpus of a benchmark that was given no input.

use std::f32::consts::TAU;
use std::fs;
use std::path::Path;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use crate::error::Error;

const RATE: u32 = 16_000;
const SAMPLES: u32 = RATE / 2;

/// Writes half-second, 16 kHz WAV files into `folder`, one for each index.
///
/// Each holds its own three tones over noise, because silence would hide wrong features.
/// A clip depends only on `seed` and its index.
///
/// # Errors
/// Names the file that could not be written.
pub fn write_tone_clips(
    folder: &Path,
    indices: impl Iterator<Item = u64>,
    seed: u64,
) -> Result<(), Error> {
    for index in indices {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(index);
        let mut uniform = || random.next_u32() as f32 / u32::MAX as f32;
        let tones = [(); 3]
            .map(|()| (TAU * (80.0 + 7000.0 * uniform()) / RATE as f32, 0.05 + 0.2 * uniform()));
        let mut bytes = wav_header();
        for n in 0..SAMPLES {
            let tone: f32 = tones.iter().map(|(step, level)| level * (step * n as f32).sin()).sum();
            let sample = tone + 0.02 * (uniform() - 0.5);
            bytes.extend(((sample * 32767.0) as i16).to_le_bytes());
        }
        let path = folder.join(format!("clip_{index:07}.wav"));
        fs::write(&path, bytes).map_err(|error| Error::new(path.display(), error))?;
    }
    Ok(())
}

fn wav_header() -> Vec<u8> {
    let (pcm, channels, frame_bytes, bits) = (1u16, 1u16, 2u16, 16u16);
    let data_bytes = SAMPLES * u32::from(frame_bytes);
    [
        &b"RIFF"[..],
        &(36 + data_bytes).to_le_bytes(),
        b"WAVEfmt ",
        &16u32.to_le_bytes(),
        &pcm.to_le_bytes(),
        &channels.to_le_bytes(),
        &RATE.to_le_bytes(),
        &(RATE * u32::from(frame_bytes)).to_le_bytes(),
        &frame_bytes.to_le_bytes(),
        &bits.to_le_bytes(),
        b"data",
        &data_bytes.to_le_bytes(),
    ]
    .concat()
}
