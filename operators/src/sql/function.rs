//! The names of the SQL functions that open files or run models.

use pipeline_flow::preset::{self, Preset};

use self::Function::{AudioInfo, Decode, DecodeError, Fbank, Infer, Transcribe, Vad};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Function {
    AudioInfo,
    Decode,
    Fbank,
    DecodeError,
    Infer,
    Transcribe,
    Vad,
}

impl Function {
    pub(super) const ALL: [Self; 7] =
        [AudioInfo, Decode, Fbank, DecodeError, Vad, Infer, Transcribe];
    pub(super) const MODELS: [Self; 2] = [Infer, Transcribe];

    pub(super) fn name(self) -> &'static str {
        match self {
            AudioInfo => "audio_info",
            Decode => "decode",
            Fbank => "fbank",
            DecodeError => "decode_error",
            Infer => "infer",
            Transcribe => "transcribe",
            Vad => "vad",
        }
    }

    /// The presets that `fbank` takes. A waveform is `decode`'s to give.
    pub(super) fn presets() -> impl Iterator<Item = &'static str> {
        preset::names().filter(|&name| name != preset::name(Preset::Waveform))
    }

    pub(super) fn usage(self) -> String {
        let presets = Vec::from_iter(Self::presets()).join("' | '");
        let arguments = match self {
            AudioInfo => "audio",
            Decode => "audio [, 16000 | 'native' [, 'mean' | 0]]",
            Fbank => &format!("audio | decode(…) [, '{presets}' [, 80]]"),
            DecodeError => "audio | decode(…) | fbank(…)",
            Infer => "audio | text [, 'model']",
            Transcribe => "audio [, 'model']",
            Vad => "audio [, min_seconds [, max_seconds]] [, 'setting=number' …]",
        };
        format!("{}({arguments})", self.name())
    }
}
