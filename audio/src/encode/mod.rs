//! Mono samples back to a file.

mod wav;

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
        let mut writer = self.writer(file, len, sample_rate)?;
        for block in blocks {
            writer.push(block?.as_ref())?;
        }
        writer.finish()
    }

    /// Starts a file of exactly `len` samples. A WAV that is too large for RIFF's sizes is RF64.
    ///
    /// # Errors
    /// If the format can't hold so many samples or that rate, or if `file` fails.
    pub fn writer<W: Write + Seek>(
        self,
        mut file: W,
        len: usize,
        sample_rate: u32,
    ) -> io::Result<AudioWriter<W>> {
        let bits = self.bits();
        let container = match self {
            Self::Wav | Self::Wav24 => {
                file.write_all(&wav::header(len as u64, sample_rate, bits))?;
                Container::Wav(file)
            }
            Self::Flac | Self::Flac24 => {
                let options = Options::default().no_padding();
                let writer = FlacSampleWriter::new(
                    file,
                    options,
                    sample_rate,
                    bits.into(),
                    1,
                    Some(len as u64),
                );
                Container::Flac(writer.map_err(io::Error::other)?.into())
            }
        };
        Ok(AudioWriter { container, bits, samples_left: len, clipped: 0 })
    }

    /// About the most that a file of `len` samples takes.
    pub fn most_bytes(self, len: usize) -> usize {
        len * usize::from(self.bits() / 8)
    }
}

/// A file whose samples come a block at a time.
pub struct AudioWriter<W: Write + Seek> {
    container: Container<W>,
    bits: u16,
    samples_left: usize,
    clipped: usize,
}

enum Container<W: Write + Seek> {
    Wav(W),
    Flac(Box<FlacSampleWriter<W>>),
}

impl<W: Write + Seek> AudioWriter<W> {
    /// Appends samples. Any past the file's stated length are left out.
    ///
    /// # Errors
    /// If the file can't be written.
    pub fn push(&mut self, samples: &[f32]) -> io::Result<()> {
        let samples = &samples[..samples.len().min(self.samples_left)];
        self.samples_left -= samples.len();
        self.clipped += samples.iter().filter(|sample| sample.abs() > 1.0).count();
        let scale = (1 << (self.bits - 1)) as f32;
        // Adding this leaves the nearest integer in the low bits. Unlike `round`, it vectorises.
        let rounder = 1.5 * 2f64.powi(52);
        let levels = samples.iter().map(|sample| {
            (f64::from((sample * scale).clamp(-scale, scale - 1.0)) + rounder).to_bits() as i32
        });
        match &mut self.container {
            Container::Wav(file) if self.bits == 16 => {
                let bytes: Vec<[u8; 2]> =
                    levels.map(|level| (level as i16).to_le_bytes()).collect();
                file.write_all(bytes.as_flattened())
            }
            Container::Wav(file) => {
                let low_bytes = |[low, middle, high, _]: [u8; 4]| [low, middle, high];
                let bytes: Vec<[u8; 3]> = levels.map(i32::to_le_bytes).map(low_bytes).collect();
                file.write_all(bytes.as_flattened())
            }
            Container::Flac(writer) => {
                writer.write(&levels.collect::<Vec<_>>()).map_err(io::Error::other)
            }
        }
    }

    /// Completes the file. Returns how many samples were beyond full scale, and were clipped.
    ///
    /// # Errors
    /// If it has fewer samples than were stated, or can't be written.
    pub fn finish(self) -> io::Result<usize> {
        if self.samples_left > 0 {
            return Err(io::Error::other(format!("{} samples are missing", self.samples_left)));
        }
        match self.container {
            Container::Wav(mut file) => file.flush()?,
            Container::Flac(writer) => writer.finalize().map_err(io::Error::other)?,
        }
        Ok(self.clipped)
    }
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
