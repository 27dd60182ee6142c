//! symphonia's codecs, fed one packet at a time.

use symphonia::core::audio::GenericAudioBufferRef;
use symphonia::core::codecs::audio::{AudioCodecId, AudioCodecParameters, AudioDecoder};
use symphonia::core::errors::Error as CodecError;
use symphonia::core::packet::PacketRef;
use symphonia::core::units::{Duration, Timestamp};

use crate::error::{Error, Result};

pub(crate) struct General(Box<dyn AudioDecoder>);

impl General {
    pub(crate) fn new(settings: &AudioCodecParameters) -> Result<Self> {
        let codecs = symphonia::default::get_codecs();
        codecs.make_audio_decoder(settings, &Default::default()).map(Self).map_err(explain)
    }

    /// For a codec whose own `setup` says everything.
    pub(super) fn from_setup(codec: AudioCodecId, setup: &[u8]) -> Result<Self> {
        Self::new(AudioCodecParameters::new().for_codec(codec).with_extra_data(setup.into()))
    }

    /// Only ADPCM needs to be told the `frames`.
    pub(crate) fn decode(&mut self, data: &[u8], frames: u64) -> Result<GenericAudioBufferRef<'_>> {
        let packet = PacketRef::new(0, Timestamp::new(0), Duration::new(frames), data);
        self.0.decode_ref(&packet).map_err(explain)
    }
}

fn explain(error: CodecError) -> Error {
    match error {
        CodecError::IoError(_) => Error::Corrupt("a packet ends before its contents do".into()),
        CodecError::DecodeError(cause) if cause.contains("buffer signal spec") => {
            Error::Unsupported("the channel count or sample rate changes within the file".into())
        }
        CodecError::Unsupported(cause) => Error::Unsupported(cause.into()),
        CodecError::DecodeError(cause) => Error::Corrupt(cause.into()),
        CodecError::LimitError(cause) => Error::Limit(cause.into()),
        other => Error::Corrupt(other.to_string()),
    }
}
