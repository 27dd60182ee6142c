//! One stream's packets to samples.

use std::ops::Range;
use std::sync::Arc;

use symphonia::core::checksum::Crc16Ansi;
use symphonia::core::codecs::audio::{AudioCodecParameters, well_known as id};
use symphonia::core::io::Monitor;

use super::general::General;
use super::pcm::Encoding;
use super::{Codec, Stream, aac, opus, vorbis_channels};
use crate::error::{Error, Result};
use crate::formats::sink::Sink;

enum Engine {
    General(General),
    Opus(opus::Decoder),
    Pcm(Encoding),
    Vorbis(Box<vorbis_channels::Decoder>),
}

pub(crate) struct PacketDecoder {
    stream: Arc<Stream>,
    engine: Engine,
    /// The packet before one at which AAC's decoder restarts.
    overlap: Vec<u8>,
}

impl PacketDecoder {
    /// `first` is the packet that it will be given first.
    pub(crate) fn new(stream: &Arc<Stream>, first: &[u8]) -> Result<Self> {
        let general = |codec, setup| General::from_setup(codec, setup).map(Engine::General);
        let engine = match &stream.codec {
            Codec::Aac(config) => general(id::CODEC_ID_AAC, config)?,
            Codec::Alac(cookie) => general(id::CODEC_ID_ALAC, cookie)?,
            Codec::Flac(info) => general(id::CODEC_ID_FLAC, info)?,
            Codec::Vorbis(setup) if setup.is_usual => general(id::CODEC_ID_VORBIS, &setup.headers)?,
            Codec::Vorbis(setup) => {
                Engine::Vorbis(vorbis_channels::Decoder::new(&setup.headers)?.into())
            }
            Codec::Mpeg(_) => {
                let codec = match first.get(1).map(|bits| bits >> 1 & 3) {
                    Some(3) => id::CODEC_ID_MP1,
                    Some(2) => id::CODEC_ID_MP2,
                    _ => id::CODEC_ID_MP3,
                };
                Engine::General(General::new(AudioCodecParameters::new().for_codec(codec))?)
            }
            Codec::Opus(head) => Engine::Opus(opus::Decoder::new(head)?),
            Codec::Pcm(encoding) => Engine::Pcm(*encoding),
        };
        Ok(Self { stream: Arc::clone(stream), engine, overlap: Vec::new() })
    }

    pub(crate) fn is_for(&self, stream: &Arc<Stream>) -> bool {
        Arc::ptr_eq(&self.stream, stream)
    }

    /// Decodes the stream's packet of this `number` and so many `frames`, and pushes those `kept`.
    pub(crate) fn decode(
        &mut self,
        packet: &[u8],
        (number, frames): (u64, usize),
        kept: Range<usize>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let mut lead = None;
        match &self.stream.codec {
            Codec::Vorbis(setup) => lead = setup.lead(packet),
            Codec::Aac(_) => self.restart_if_due(packet, number)?,
            Codec::Flac(_) => check_flac_frame(packet)?,
            _ => {}
        }
        let channels = self.stream.channels;
        match &mut self.engine {
            Engine::Pcm(encoding) => {
                let width = channels * encoding.width();
                encoding.push(&packet[kept.start * width..kept.end * width], channels, sink)
            }
            Engine::Opus(decoder) => {
                let samples = decoder.decode(packet, frames)?;
                sink.push_interleaved(
                    &samples[kept.start * channels..kept.end * channels],
                    channels,
                )
            }
            Engine::Vorbis(decoder) => match decoder.decode(packet, lead.unwrap_or(0))? {
                _ if kept.is_empty() => Ok(()),
                samples if samples.len() != frames * channels => Err(wrong_length()),
                samples => sink.push_interleaved(
                    &samples[kept.start * channels..kept.end * channels],
                    channels,
                ),
            },
            Engine::General(decoder) => {
                let buffer = decoder.decode(packet, 0)?;
                if kept.is_empty() {
                    return Ok(());
                }
                if buffer.frames() != frames {
                    return Err(wrong_length());
                }
                sink.start(buffer.spec().rate())?;
                sink.push_part(&buffer, kept)
            }
        }
    }

    fn restart_if_due(&mut self, packet: &[u8], number: u64) -> Result<()> {
        if aac::restarts_at(number + 1) {
            self.overlap = packet.into();
        } else if aac::restarts_at(number) {
            let mut fresh = Self::new(&self.stream, packet)?;
            if let Engine::General(decoder) = &mut fresh.engine {
                decoder.decode(&self.overlap, 0)?;
            }
            *self = fresh;
        }
        Ok(())
    }
}

fn wrong_length() -> Error {
    Error::Corrupt("a packet is not as long as it says".into())
}

/// A frame ends with its checksum, which makes that of the whole 0.
fn check_flac_frame(frame: &[u8]) -> Result<()> {
    let mut checksum = Crc16Ansi::new(0);
    checksum.process_buf_bytes(frame);
    match checksum.crc() {
        0 => Ok(()),
        _ => Err(Error::Corrupt("a FLAC frame fails its checksum".into())),
    }
}
