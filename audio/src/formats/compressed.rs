//! Everything that needs a codec, through symphonia, with the trimming and checks that it leaves out.

use std::io::{Cursor, ErrorKind};

use symphonia::core::codecs::audio::well_known as codec;
use symphonia::core::codecs::audio::{AudioCodecId, AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error as CodecError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::{FORMAT_ID_FLAC, FORMAT_ID_MP3, FORMAT_ID_OGG};
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadOnlySource};

use super::mp3::frames::Mp3Decoder;
use super::sink::Sink;
use super::{check_rate, cut_short, mp4, sniff};
use crate::decoder::Request;
use crate::error::{Error, Result};
use crate::info::Info;
use crate::source::Source;
use crate::spec::Features;

/// Encoders disagree on whether an MP3 header counts the frame that holds it.
const MP3_FRAME: u64 = 1152;

pub(super) fn decode(source: Source<'_>, sink: &mut Sink<'_>) -> Result<()> {
    decode_streams(source, sink).map(drop)
}

pub(super) fn info(source: Source<'_>) -> Result<Info> {
    let (features, mut nothing) = (Features::waveform(), Vec::new());
    let mut request = Request::new(&features);
    request.span.offset = 1e12;
    decode_streams(source, &mut Sink::new(&request, &mut nothing))
}

fn decode_streams(source: Source<'_>, sink: &mut Sink<'_>) -> Result<Info> {
    let bytes = source.read(0..source.len())?;
    let bytes = sniff::without_tags(&bytes);
    let mut reader = open(bytes)?;
    let mut stream = Stream::open(reader.as_ref(), bytes)?;
    // Ogg files joined end to end hold one stream after another.
    while stream.decode(reader.as_mut(), sink)? == Next::AnotherStream {
        stream = Stream::open(reader.as_ref(), bytes)?;
    }
    let codec = match &stream.decoder {
        PacketDecoder::Mp3(_) => "mp3",
        PacketDecoder::General(decoder) => decoder.codec_info().short_name,
    };
    let names = (reader.format_info().short_name, codec);
    Ok(Info::new(names, stream.rate, stream.channels, sink.position().max(0) as u64))
}

pub(super) fn open(bytes: &[u8]) -> Result<Box<dyn FormatReader + '_>> {
    if mp4::is_mp4(bytes) && !mp4::is_whole(bytes) {
        return Err(Error::Truncated(
            "the MP4 file lacks its moov box, or some of its samples".into(),
        ));
    }
    // Given a seekable MP3 with no header, symphonia guesses a length and reports it as a fact.
    let source: Box<dyn MediaSource> = if sniff::is_mpeg_audio(bytes) {
        Box::new(ReadOnlySource::new(bytes))
    } else {
        Box::new(Cursor::new(bytes))
    };
    let stream = MediaSourceStream::new(source, Default::default());
    let probe = symphonia::default::get_probe();
    probe.probe(&Hint::new(), stream, Default::default(), Default::default()).map_err(|error| {
        match error {
            CodecError::Unsupported(cause) if cause.contains("probe") => Error::NotAudio(
                "not audio in a known format (WAV, FLAC, MP3, Ogg Vorbis, AAC)".into(),
            ),
            other => explain(other),
        }
    })
}

#[derive(PartialEq)]
enum Next {
    AnotherStream,
    Nothing,
}

enum PacketDecoder<'a> {
    Mp3(Box<Mp3Decoder<'a>>),
    General(Box<dyn AudioDecoder>),
}

/// One audio track, and what its container says about its ends.
struct Stream<'a> {
    bytes: &'a [u8],
    decoder: PacketDecoder<'a>,
    track_id: u32,
    codec: AudioCodecId,
    rate: u32,
    channels: usize,
    /// Leading samples that the encoder added.
    delay: u64,
    /// Trailing samples that the encoder added.
    padding: u64,
    /// The length without those, where the container's word can be trusted.
    declared: Option<u64>,
    /// Whether timestamps count samples, so that a jump reveals a packet the reader skipped.
    counts_samples: bool,
}

impl<'a> Stream<'a> {
    fn open(reader: &dyn FormatReader, bytes: &'a [u8]) -> Result<Self> {
        let no_audio = || Error::NotAudio("the file has no audio track that can be decoded".into());
        let track = reader.default_track(TrackType::Audio).ok_or_else(no_audio)?;
        let params =
            track.codec_params.as_ref().and_then(|params| params.audio()).ok_or_else(no_audio)?;
        let channels = params.channels.as_ref().map_or(0, |channels| channels.count());
        let refused = match params.codec {
            codec::CODEC_ID_OPUS => Some("Opus".into()),
            codec::CODEC_ID_ALAC => Some("Apple Lossless".into()),
            codec::CODEC_ID_AAC if channels > 2 => Some(format!("AAC with {channels} channels")),
            _ => None,
        };
        if let Some(name) = refused {
            return Err(Error::Unsupported(name));
        }
        let format = reader.format_info().format;
        let is_mp3 = format == FORMAT_ID_MP3;
        let decoder = if is_mp3 {
            PacketDecoder::Mp3(Box::new(Mp3Decoder::new(bytes)))
        } else {
            let made = symphonia::default::get_codecs()
                .make_audio_decoder(params, &AudioDecoderOptions::default());
            PacketDecoder::General(made.map_err(explain)?)
        };
        let stated = match &decoder {
            // MP4 has no room for a rate above 65,535 Hz, but the codec's own set-up does.
            PacketDecoder::General(decoder) if params.sample_rate == Some(0) => {
                decoder.codec_params().sample_rate
            }
            _ => params.sample_rate,
        };
        let rate = stated.ok_or_else(|| Error::Corrupt("the track has no sample rate".into()))?;
        check_rate(rate)?;
        let (delay, padding) = match track.time_base {
            _ if is_mp3 => (track.delay.unwrap_or(0).into(), track.padding.unwrap_or(0).into()),
            Some(unit) if mp4::is_mp4(bytes) => {
                let ticks = mp4::edit_start(bytes, track.id)?;
                (ticks.saturating_mul(rate.into()) / u64::from(unit.denom.get()), 0)
            }
            _ => (0, 0),
        };
        let has_true_length = format == FORMAT_ID_FLAC
            || is_mp3 && (track.delay.is_some() || sniff::is_mpeg_audio(bytes));
        Ok(Self {
            bytes,
            decoder,
            track_id: track.id,
            codec: params.codec,
            rate,
            channels,
            delay,
            padding,
            declared: track.num_frames.filter(|&frames| has_true_length && frames > 0),
            counts_samples: format == FORMAT_ID_FLAC || format == FORMAT_ID_OGG,
        })
    }

    fn decode(&mut self, reader: &mut dyn FormatReader, sink: &mut Sink<'_>) -> Result<Next> {
        let (wanted, mut next_timestamp) = (sink.start(self.rate)?, None);
        sink.expect(self.declared.unwrap_or(0))?;
        sink.seek(sink.position().saturating_sub_unsigned(self.delay));
        let next = loop {
            sink.check_cancelled()?;
            if sink.is_full() && sink.position() as u64 - wanted.end >= self.padding {
                return Ok(Next::Nothing);
            }
            let packet = match reader.next_packet() {
                Ok(Some(packet)) if packet.track_id == self.track_id => packet,
                Ok(Some(_)) => continue,
                Ok(None) => break Next::Nothing,
                Err(CodecError::ResetRequired) => break Next::AnotherStream,
                Err(CodecError::IoError(_)) if sniff::is_open_ended_ogg(self.bytes) => {
                    break Next::Nothing;
                }
                Err(error) => return Err(explain(error)),
            };
            let timestamp = packet.pts.get();
            if self.counts_samples && next_timestamp.is_some_and(|expected| timestamp > expected) {
                let seconds = sink.position() as f64 / f64::from(self.rate);
                return Err(Error::Corrupt(format!(
                    "data is missing or damaged at {seconds:.2} s"
                )));
            }
            let length = packet.trim_start.get() + packet.dur.get() + packet.trim_end.get();
            next_timestamp = Some(timestamp.saturating_add_unsigned(length));

            match &mut self.decoder {
                PacketDecoder::Mp3(decoder) => {
                    let (block, rate) = decoder.decode(&packet)?;
                    sink.start(rate)?;
                    self.channels = block.channels;
                    sink.push_interleaved(block.samples, block.channels)?;
                }
                PacketDecoder::General(decoder) => {
                    let buffer = decoder.decode(&packet).map_err(explain)?;
                    // Only the half-rate core was decoded.
                    if self.codec == codec::CODEC_ID_AAC && buffer.spec().rate() != self.rate {
                        return Err(Error::Unsupported("HE-AAC".into()));
                    }
                    sink.start(buffer.spec().rate())?;
                    self.channels = buffer.num_planes();
                    sink.push_planar(&buffer)?;
                }
            }
        };
        self.settle_length(sink)?;
        Ok(next)
    }

    /// Drops the padding if the header's length fits, and fails if samples are missing.
    fn settle_length(&self, sink: &mut Sink<'_>) -> Result<()> {
        let Some(declared) = self.declared else { return Ok(()) };
        let decoded = sink.position().max(0) as u64;
        let slack = if self.codec == codec::CODEC_ID_MP3 { MP3_FRAME } else { 0 };
        if decoded + slack < declared {
            return Err(cut_short(decoded, declared));
        }
        // Any more than this, and the header describes only the first of several joined files.
        if decoded <= declared + self.padding + slack {
            sink.end_at(declared.min(decoded));
        }
        Ok(())
    }
}

fn explain(error: CodecError) -> Error {
    match error {
        CodecError::IoError(io) if io.kind() == ErrorKind::UnexpectedEof => {
            Error::Truncated("the file ends in the middle of its audio".into())
        }
        CodecError::DecodeError(cause) if cause.contains("buffer signal spec") => {
            Error::Unsupported("the channel count or sample rate changes within the file".into())
        }
        CodecError::Unsupported(cause) if cause.contains("aac too complex") => {
            Error::Unsupported("HE-AAC, or AAC with more than two channels".into())
        }
        CodecError::Unsupported(cause) => Error::Unsupported(cause.into()),
        CodecError::DecodeError(cause) => Error::Corrupt(cause.into()),
        CodecError::LimitError(cause) => Error::Limit(cause.into()),
        other => Error::Corrupt(other.to_string()),
    }
}
