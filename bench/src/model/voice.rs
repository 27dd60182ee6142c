//! The voice of a benchmark that was given none.

use std::f32::consts::TAU;
use std::io::Write;

use anyhow::Result;
use pipeline_operators::AudioFormat;
use tempfile::NamedTempFile;

const RATE: u32 = 24_000;
const SECONDS: u32 = 10;
const HARMONICS: u8 = 12;
/// The voice's words, for a model that needs them. They are as long as ten seconds of speech would give.
pub(crate) const TRANSCRIPT: &str = "We walked along the harbour wall after supper, counted the boats that were coming in, and were home again before the lamps were lit.";

/// A hum whose pitch glides, in four syllables a second.
pub(crate) fn generate() -> Result<NamedTempFile> {
    let mut phase = 0.0f32;
    let sample = |index: u32| {
        let time = index as f32 / RATE as f32;
        phase = (phase + TAU * (140.0 + 30.0 * (0.7 * TAU * time).sin()) / RATE as f32) % TAU;
        let hum: f32 = (1..=HARMONICS).map(f32::from).map(|n| (n * phase).sin() / n).sum();
        0.2 * hum * (2.0 * TAU * time).sin().abs()
    };
    let samples: Vec<f32> = (0..SECONDS * RATE).map(sample).collect();
    let mut file = tempfile::Builder::new().prefix("pipeline-voice-").suffix(".wav").tempfile()?;
    file.write_all(&AudioFormat::Wav.encode(&samples, RATE)?.bytes)?;
    Ok(file)
}
