//! Mono samples back to a file.

use std::io::Cursor;

use flac_codec::encode::{FlacSampleWriter, Options};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A kind of audio file that can be written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AudioFormat {
    /// 16-bit PCM WAV.
    Wav,
    /// 24-bit PCM WAV.
    Wav24,
    /// 16-bit FLAC.
    Flac,
    /// 24-bit FLAC.
    Flac24,
}

/// A file's bytes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Encoded {
    /// The whole file.
    pub bytes: Vec<u8>,
    /// How many samples were beyond full scale, and were clipped.
    pub clipped: usize,
}

impl AudioFormat {
    /// The file name's ending, without its dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Wav | Self::Wav24 => "wav",
            Self::Flac | Self::Flac24 => "flac",
        }
    }

    fn bits(self) -> u16 {
        match self {
            Self::Wav | Self::Flac => 16,
            Self::Wav24 | Self::Flac24 => 24,
        }
    }

    /// Rounds to the nearest level, with no dither, so samples decoded from as many bits or fewer
    /// come back exactly.
    ///
    /// # Errors
    /// If the format can't hold so many samples, or that rate.
    pub fn encode(self, samples: &[f32], sample_rate: u32) -> Result<Encoded> {
        let scale = (1 << (self.bits() - 1)) as f32;
        // Adding this leaves the nearest integer in the low bits. Unlike `round`, it vectorises.
        let rounder = 1.5 * 2f64.powi(52);
        let level = |sample: &f32| {
            (f64::from((sample * scale).clamp(-scale, scale - 1.0)) + rounder).to_bits() as i32
        };
        let levels: Vec<i32> = samples.iter().map(level).collect();
        let mut file = Cursor::new(Vec::new());
        let written = match self {
            Self::Wav | Self::Wav24 => {
                write_wav(&mut file, &levels, sample_rate, self.bits()).map_err(|it| it.to_string())
            }
            Self::Flac | Self::Flac24 => write_flac(&mut file, &levels, sample_rate, self.bits())
                .map_err(|it| it.to_string()),
        };
        written
            .map_err(|cause| Error::Limit(format!("can't write {}: {cause}", self.extension())))?;
        let clipped = samples.iter().filter(|sample| sample.abs() > 1.0).count();
        Ok(Encoded { bytes: file.into_inner(), clipped })
    }
}

fn write_wav(
    file: &mut Cursor<Vec<u8>>,
    levels: &[i32],
    sample_rate: u32,
    bits: u16,
) -> hound::Result<()> {
    let sample_format = hound::SampleFormat::Int;
    let spec = hound::WavSpec { channels: 1, sample_rate, bits_per_sample: bits, sample_format };
    let mut writer = hound::WavWriter::new(file, spec)?;
    if bits == 16 {
        let mut fast = writer.get_i16_writer(levels.len() as u32);
        levels.iter().for_each(|&level| fast.write_sample(level as i16));
        fast.flush()?;
    } else {
        levels.iter().try_for_each(|&level| writer.write_sample(level))?;
    }
    writer.finalize()
}

fn write_flac(
    file: &mut Cursor<Vec<u8>>,
    levels: &[i32],
    sample_rate: u32,
    bits: u16,
) -> std::result::Result<(), flac_codec::Error> {
    let (options, total) = (Options::default().no_padding(), Some(levels.len() as u64));
    let mut writer = FlacSampleWriter::new(file, options, sample_rate, bits.into(), 1, total)?;
    levels.chunks(1 << 16).try_for_each(|some| writer.write(some))?;
    writer.finalize()
}
