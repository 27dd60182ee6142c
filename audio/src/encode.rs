//! Mono samples back to a file.

use std::io::{self, Cursor, Seek, Write};

use flac_codec::encode::{FlacSampleWriter, Options};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const BLOCK_SAMPLES: usize = 1 << 16;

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
        let (mut file, blocks) = (Cursor::new(Vec::new()), samples.chunks(BLOCK_SAMPLES).map(Ok));
        let clipped = self
            .encode_blocks(&mut file, blocks, samples.len(), sample_rate)
            .map_err(|cause| Error::Limit(format!("can't write {}: {cause}", self.extension())))?;
        Ok(Encoded { bytes: file.into_inner(), clipped })
    }

    /// The same file from `len` samples that come a block at a time. Returns how many were clipped.
    #[doc(hidden)]
    pub fn encode_blocks(
        self,
        file: impl Write + Seek,
        blocks: impl Iterator<Item = io::Result<impl AsRef<[f32]>>>,
        len: usize,
        sample_rate: u32,
    ) -> io::Result<usize> {
        let (scale, mut clipped) = ((1 << (self.bits() - 1)) as f32, 0);
        // Adding this leaves the nearest integer in the low bits. Unlike `round`, it vectorises.
        let rounder = 1.5 * 2f64.powi(52);
        let level = |sample: &f32| {
            (f64::from((sample * scale).clamp(-scale, scale - 1.0)) + rounder).to_bits() as i32
        };
        let levels = blocks.map(|block| {
            let block = block?;
            clipped += block.as_ref().iter().filter(|sample| sample.abs() > 1.0).count();
            Ok(block.as_ref().iter().map(level).collect())
        });
        match self {
            Self::Wav | Self::Wav24 => {
                write_wav(file, levels, sample_rate, self.bits()).map_err(io::Error::other)?;
            }
            Self::Flac | Self::Flac24 => {
                write_flac(file, levels, len, sample_rate, self.bits())
                    .map_err(io::Error::other)?;
            }
        }
        Ok(clipped)
    }
}

fn write_wav(
    file: impl Write + Seek,
    blocks: impl Iterator<Item = io::Result<Vec<i32>>>,
    sample_rate: u32,
    bits: u16,
) -> hound::Result<()> {
    let sample_format = hound::SampleFormat::Int;
    let spec = hound::WavSpec { channels: 1, sample_rate, bits_per_sample: bits, sample_format };
    let mut writer = hound::WavWriter::new(file, spec)?;
    for levels in blocks {
        let levels = levels?;
        if bits == 16 {
            let mut fast = writer.get_i16_writer(levels.len() as u32);
            levels.iter().for_each(|&level| fast.write_sample(level as i16));
            fast.flush()?;
        } else {
            levels.iter().try_for_each(|&level| writer.write_sample(level))?;
        }
    }
    writer.finalize()
}

fn write_flac(
    file: impl Write + Seek,
    blocks: impl Iterator<Item = io::Result<Vec<i32>>>,
    len: usize,
    sample_rate: u32,
    bits: u16,
) -> std::result::Result<(), flac_codec::Error> {
    let (options, total) = (Options::default().no_padding(), Some(len as u64));
    let mut writer = FlacSampleWriter::new(file, options, sample_rate, bits.into(), 1, total)?;
    for levels in blocks {
        writer.write(&levels?)?;
    }
    writer.finalize()
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn a_file_does_not_depend_on_how_its_samples_were_cut() {
        let mut random = ChaCha8Rng::seed_from_u64(3);
        let formats =
            [AudioFormat::Wav, AudioFormat::Wav24, AudioFormat::Flac, AudioFormat::Flac24];
        for format in formats.repeat(4) {
            let [len, block] = [90_000, 9000].map(|most| 1 + random.next_u32() as usize % most);
            let samples: Vec<f32> =
                (0..len).map(|_| random.next_u32() as i32 as f32 / 2e9).collect();
            let (whole, mut file) =
                (format.encode(&samples, 24_000).unwrap(), Cursor::new(Vec::new()));
            let clipped =
                format.encode_blocks(&mut file, samples.chunks(block).map(Ok), len, 24_000);
            assert_eq!(clipped.unwrap(), whole.clipped);
            assert!(file.into_inner() == whole.bytes, "{format:?}: {len} in blocks of {block}");
        }
    }
}
