//! SQL's `audio` value, as `COPY` writes it: an object with a path, a span and a channel.

use serde::Deserialize;

use super::rows::Row;

/// A row's part of its file. The path is read as that of any other object.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Clip {
    offset: Option<f64>,
    duration: Option<f64>,
    channel: Option<u32>,
    /// It must be there, to tell a clip from other objects.
    #[serde(rename = "path")]
    _path: serde::de::IgnoredAny,
}

impl Clip {
    /// The clip in an audio cell's JSON, if it chooses a part of the file.
    ///
    /// Other tools state a whole file's `duration` beside its path, so that alone makes no span.
    pub(super) fn parse(cell: &str) -> Option<Self> {
        let clip: Self = cell.starts_with('{').then(|| serde_json::from_str(cell).ok())??;
        (clip.offset.is_some() || clip.channel.is_some()).then_some(clip)
    }

    /// Gives the row this span and channel. An offset in a column of the row's own comes first.
    pub(super) fn apply(self, row: &mut Row<'_>) {
        if row.offset.is_none() && self.offset.is_some() {
            row.offset = self.offset;
            row.duration = self.duration;
        }
        row.channel = row.channel.or(self.channel);
    }
}
