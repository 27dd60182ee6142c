//! MP3 frames to samples. nanomp3 does this a tenth faster than symphonia, which still finds the
//! frames, and which the tests hold it to.

use nanomp3_core::{DecodeError, Decoder, MAX_SAMPLES_PER_FRAME};
use symphonia::core::packet::Packet;

use crate::error::{Error, Result};

pub(crate) struct Interleaved<'a> {
    pub(crate) samples: &'a [f32],
    pub(crate) channels: usize,
}

pub(crate) struct Mp3Decoder<'a> {
    /// The file after the last frame, or all of it at first.
    rest: &'a [u8],
    has_started: bool,
    decoder: Decoder,
    samples: [f32; MAX_SAMPLES_PER_FRAME],
}

impl<'a> Mp3Decoder<'a> {
    pub(crate) fn new(file: &'a [u8]) -> Self {
        Self {
            rest: file,
            has_started: false,
            decoder: Decoder::new(),
            samples: [0.0; MAX_SAMPLES_PER_FRAME],
        }
    }

    /// symphonia passes over anything between frames, which would splice the audio around a hole.
    /// Only tags and header frames, where files were joined, belong there.
    fn check_gap(&mut self, frame: &[u8]) -> Result<()> {
        let gap = self.rest.windows(frame.len()).position(|bytes| bytes == frame).unwrap_or(0);
        let is_join = [&b"ID3"[..], b"TAG", b"APETAGEX", b"LYRICS", b"\xff"]
            .iter()
            .any(|start| self.rest.starts_with(start));
        if self.has_started && gap > 0 && !is_join {
            return Err(Error::Corrupt(format!("{gap} bytes between MP3 frames are not audio")));
        }
        (self.rest, self.has_started) =
            (self.rest.get(gap + frame.len()..).unwrap_or_default(), true);
        Ok(())
    }

    /// All of a frame's samples, untrimmed, and their rate.
    pub(crate) fn decode(&mut self, packet: &Packet) -> Result<(Interleaved<'_>, u32)> {
        self.check_gap(&packet.data)?;
        let (info, frames) = match self.decoder.decode(&packet.data, &mut self.samples).1 {
            Ok(info) => (info, info.samples_produced),
            // A file that was cut from a longer one starts with frames that refer to lost data.
            // They keep their time, as silence.
            Err(DecodeError::ReservoirUnavailable(info)) => {
                self.samples.fill(0.0);
                (info, if info.sample_rate >= 32_000 { 1152 } else { 576 })
            }
            Err(DecodeError::UnsupportedLayer(_)) => {
                return Err(Error::Unsupported("MPEG layer I or II".into()));
            }
            Err(_) => return Err(Error::Corrupt("an MP3 frame is damaged".into())),
        };
        let channels = usize::from(info.channels.num());
        Ok((
            Interleaved { samples: &self.samples[..frames * channels], channels },
            info.sample_rate,
        ))
    }
}

#[cfg(test)]
mod tests {
    use symphonia::core::codecs::audio::AudioDecoderOptions;

    use super::*;
    use crate::formats::compressed::open;

    #[test]
    fn every_frame_matches_symphonia() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/inputs/audio");
        for name in ["lame_gapless", "ffmpeg_48k", "mpeg2_16k", "vbr_no_xing", "crc_vbr", "joined"]
        {
            let whole = std::fs::read(format!("{folder}/mp3_{name}.mp3")).unwrap();
            for bytes in [&whole[..], &whole[whole.len() / 3..]] {
                let mut reader = open(bytes).unwrap();
                let params = reader.tracks()[0].codec_params.as_ref().unwrap().audio().unwrap();
                let options = AudioDecoderOptions::default().gapless(false);
                let mut oracle =
                    symphonia::default::get_codecs().make_audio_decoder(params, &options).unwrap();
                let (mut decoder, mut expected, mut frames) =
                    (Mp3Decoder::new(bytes), Vec::<f32>::new(), 0);
                while let Some(packet) = reader.next_packet().unwrap() {
                    oracle.decode(&packet).unwrap().copy_to_vec_interleaved(&mut expected);
                    let actual = decoder.decode(&packet).unwrap().0.samples;
                    assert_eq!(actual.len(), expected.len(), "{name}");
                    // After a cut, decoders salvage different parts of the first frames.
                    let is_settled = bytes.len() == whole.len() || frames > 4;
                    let is_close = actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5);
                    assert!(is_close || !is_settled, "{name}, frame {frames}");
                    frames += 1;
                }
                assert!(frames > 6, "{name}");
            }
        }
    }
}
