//! Decodes one part's frames into the sink: layer III by our own code, and I and II by symphonia.

use fearless_simd::Level;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP1, CODEC_ID_MP2};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder};
use symphonia::core::packet::Packet;
use symphonia::core::units::{Duration, Timestamp};

use super::header::Header;
use super::layer3::{Fault, Layer3};
use super::timeline::{Cursor, Step};
use crate::error::{Error, Result};
use crate::formats::sink::Sink;
use crate::spec::Channel;

enum Codec {
    Layer3(Box<Layer3>),
    /// With the channel count that it is set up for.
    General(Option<(Box<dyn AudioDecoder>, usize)>),
}

pub(super) struct Part {
    codec: Codec,
    channel: Channel,
    output: Output,
}

/// Drops a part's delay and padding from the samples that are emitted.
struct Output {
    /// The recording's, which a part or a frame may have fewer of.
    channels: usize,
    position: Option<i64>,
    kept: (i64, i64),
    outcome: Result<()>,
}

impl Output {
    fn emit(&mut self, samples: &[f32], sink: &mut Sink<'_>) {
        let start = self.position.unwrap_or_default();
        self.position = Some(start + samples.len() as i64);
        let index = |at: i64| at.saturating_sub(start).clamp(0, samples.len() as i64) as usize;
        let kept = samples.get(index(self.kept.0)..index(self.kept.1)).unwrap_or_default();
        if self.outcome.is_ok() && !kept.is_empty() {
            sink.seek(start.max(self.kept.0));
            self.outcome = sink.push_floats((kept.len(), self.channels), |wanted, _, out| {
                out.extend_from_slice(&kept[wanted]);
            });
        }
    }
}

impl Part {
    pub(super) fn new(header: Header, channel: Channel, channels: usize) -> Self {
        let codec = match header.layer() {
            3 => Codec::Layer3(Box::new(Layer3::new(Level::new(), channel))),
            _ => Codec::General(None),
        };
        let output = Output { channels, position: None, kept: (0, 0), outcome: Ok(()) };
        Self { codec, channel, output }
    }

    /// For a frame whose sound isn't needed, but whose data may be.
    pub(super) fn pass(&mut self, header: Header, frame: &[u8]) {
        if let Codec::Layer3(decoder) = &mut self.codec {
            decoder.store(header, frame);
        }
    }

    /// `cursor` is just past the frame.
    pub(super) fn decode(
        &mut self,
        (step, cursor): (&Step, &Cursor),
        frame: &[u8],
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let (header, output) = (step.frame.header, &mut self.output);
        output.position.get_or_insert(step.position);
        output.kept = (cursor.part_start, cursor.part_end.unwrap_or(i64::MAX));
        let emit = &mut |samples: &[f32]| output.emit(samples, sink);
        let is_damaged = match &mut self.codec {
            // A stream that was cut from a longer one starts with frames that lack their data.
            Codec::Layer3(decoder) => decoder.decode(header, frame, emit) == Err(Fault::Damaged),
            Codec::General(decoder) => {
                let samples = decode_general(decoder, header, frame, self.channel)?;
                emit(samples.as_deref().unwrap_or(&[0.0; 1152][..header.samples()]));
                samples.is_none()
            }
        };
        if is_damaged {
            let seconds = step.position.max(0) as f64 / f64::from(header.rate());
            sink.warn(format!("a damaged MP3 frame at {seconds:.2} s became silence"));
        }
        output.outcome.clone()
    }

    pub(super) fn finish(mut self, sink: &mut Sink<'_>) -> Result<()> {
        if let Codec::Layer3(decoder) = self.codec {
            decoder.finish(&mut |samples| self.output.emit(samples, sink));
        }
        self.output.outcome
    }
}

/// `None` for a damaged frame.
fn decode_general(
    slot: &mut Option<(Box<dyn AudioDecoder>, usize)>,
    header: Header,
    frame: &[u8],
    channel: Channel,
) -> Result<Option<Vec<f32>>> {
    let (decoder, channels) = match slot.take().filter(|made| made.1 == header.channels()) {
        Some(made) => slot.insert(made),
        None => {
            let mut parameters = AudioCodecParameters::new();
            parameters.for_codec(if header.layer() == 1 { CODEC_ID_MP1 } else { CODEC_ID_MP2 });
            let made = symphonia::default::get_codecs()
                .make_audio_decoder(&parameters, &Default::default())
                .map_err(|_| Error::Unsupported("MPEG layer I or II".into()))?;
            slot.insert((made, header.channels()))
        }
    };
    let packet = Packet::new(0, Timestamp::ZERO, Duration::new(header.samples() as u64), frame);
    let (Ok(buffer), mut samples) = (decoder.decode(&packet), Vec::<f32>::new()) else {
        return Ok(None);
    };
    buffer.copy_to_vec_interleaved(&mut samples);
    let mixed = samples.chunks_exact(*channels).map(|frame| match channel {
        Channel::Mean => (frame[0] + frame[frame.len() - 1]) / 2.0,
        Channel::Index(index) => frame[index.min(frame.len() - 1)],
    });
    Ok(Some(mixed.collect()))
}
