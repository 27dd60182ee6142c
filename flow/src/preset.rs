//! The named kinds of features, which flags, SQL and models all choose from.

use pipeline_audio::Features;
pub use pipeline_stage::protocol::Preset;

type Make = fn() -> Features;

const PRESETS: [(&str, Preset, Make); 7] = [
    ("waveform", Preset::Waveform, Features::waveform),
    ("ludwig", Preset::Ludwig, Features::ludwig),
    ("kaldi", Preset::Kaldi, Features::kaldi),
    ("lhotse", Preset::Lhotse, Features::lhotse),
    ("mfcc", Preset::Mfcc, Features::mfcc),
    ("librosa", Preset::Librosa, Features::librosa),
    ("whisper", Preset::Whisper, Features::whisper),
];

/// Every name that a user may give.
pub fn names() -> impl Iterator<Item = &'static str> {
    PRESETS.iter().map(|(name, ..)| *name)
}

/// The preset of this name.
///
/// # Errors
/// If there is none. The message lists the names.
pub fn named(name: &str) -> Result<Preset, String> {
    let found = PRESETS.iter().find(|(known, ..)| *known == name).map(|(_, preset, _)| *preset);
    found.ok_or_else(|| format!("expected one of {}", Vec::from_iter(names()).join(", ")))
}

/// The name that a user knows it by.
pub fn name(preset: Preset) -> &'static str {
    entry(preset).0
}

/// Its features, with every default.
pub fn features(preset: Preset) -> Features {
    entry(preset).2()
}

/// The one preset with no entry is Whisper's unpadded form, which only a model asks for.
fn entry(preset: Preset) -> (&'static str, Preset, Make) {
    let [.., whisper] = PRESETS;
    PRESETS.into_iter().find(|(_, known, _)| *known == preset).unwrap_or(whisper)
}
