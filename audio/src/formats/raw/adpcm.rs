//! ADPCM, whose blocks are all of one size and decode on their own.

use std::ops::Range;

use symphonia::core::audio::Channels;
use symphonia::core::codecs::audio::{AudioCodecParameters, well_known};

use super::ima4;
use crate::error::{Error, Result};
use crate::formats::codec::general::General;
use crate::formats::sink::Sink;
use crate::source::Source;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Ima,
    Microsoft,
    QuickTime,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Adpcm {
    kind: Kind,
    channels: u64,
    block_bytes: u64,
}

impl Adpcm {
    pub(super) fn new(kind: Kind, channels: u64, block_bytes: u64) -> Result<Self> {
        if !(1..=2).contains(&channels) {
            return Err(Error::Unsupported(format!("ADPCM with {channels} channels")));
        }
        let adpcm = Self { kind, channels, block_bytes };
        if adpcm.block_frames() < 4 {
            return Err(Error::Corrupt(format!("the ADPCM block size is {block_bytes}")));
        }
        Ok(adpcm)
    }

    pub(super) fn quicktime(channels: u64) -> Result<Self> {
        Self::new(Kind::QuickTime, channels, ima4::BLOCK_BYTES as u64 * channels)
    }

    pub(super) fn name(self) -> &'static str {
        match self.kind {
            Kind::Ima => "adpcm_ima_wav",
            Kind::Microsoft => "adpcm_ms",
            Kind::QuickTime => "adpcm_ima_qt",
        }
    }

    pub(super) fn block_frames(self) -> u64 {
        self.frames_in_block(self.block_bytes)
    }

    pub(super) fn frames_in(self, bytes: u64) -> u64 {
        let whole = (bytes / self.block_bytes).saturating_mul(self.block_frames());
        whole.saturating_add(self.frames_in_block(bytes % self.block_bytes))
    }

    /// Each channel has a header, which holds a sample or two, and then 4 bits for each sample.
    fn frames_in_block(self, bytes: u64) -> u64 {
        match (self.kind, bytes / self.channels) {
            (Kind::Ima, bytes @ 4..) if self.channels == 1 => 1 + (bytes - 4) * 2,
            (Kind::Ima, bytes @ 4..) => 1 + (bytes - 4) / 4 * 8,
            (Kind::Microsoft, 7..) => 2 + (bytes - 7 * self.channels) * 2 / self.channels,
            (Kind::QuickTime, bytes) if bytes == ima4::BLOCK_BYTES as u64 => {
                ima4::BLOCK_FRAMES as u64
            }
            _ => 0,
        }
    }

    pub(super) fn decode(
        self,
        data: Source<'_>,
        rate: u32,
        span: Range<u64>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let (frames, block_bytes) = (self.block_frames(), self.block_bytes as usize);
        let (mut decoder, mut window) = (self.decoder(rate)?, data.window());
        let (mut block, channels) = (Vec::new(), self.channels as usize);
        for number in span.start / frames..span.end.div_ceil(frames) {
            sink.check_cancelled()?;
            window.get(number * self.block_bytes, block_bytes)?.clone_into(&mut block);
            // The last one may be short.
            block.resize(block_bytes, 0);
            sink.seek((number * frames) as i64);
            if let Some(decoder) = &mut decoder {
                sink.push_planar(&decoder.decode(&block, frames)?)?;
            } else {
                let samples = &mut [0.0; 2 * ima4::BLOCK_FRAMES][..channels * ima4::BLOCK_FRAMES];
                ima4::decode(&block, samples);
                sink.push_interleaved(samples, channels)?;
            }
        }
        Ok(())
    }

    fn decoder(self, rate: u32) -> Result<Option<General>> {
        let mut settings = AudioCodecParameters::new();
        settings
            .for_codec(match self.kind {
                Kind::Ima => well_known::CODEC_ID_ADPCM_IMA_WAV,
                Kind::Microsoft => well_known::CODEC_ID_ADPCM_MS,
                Kind::QuickTime => return Ok(None),
            })
            .with_sample_rate(rate)
            .with_channels(Channels::Discrete(self.channels as u16))
            .with_frames_per_block(self.block_frames())
            .with_max_frames_per_packet(self.block_frames());
        General::new(&settings).map(Some)
    }
}
