//! Puts a streamed clip's frames in their place, and then scales and pads them.

use super::scaling::{Deviations, Means, Scaling, peak, to_decibels};
use super::{scaling, whisper};
use crate::spec::{FeatureKind, Features};

/// What is gathered from all of the clip's frames, even those that are cropped away.
enum Statistics {
    None,
    Decibels { peak: f32 },
    Whisper { peak: f32 },
    Means(Means),
    Deviations(Deviations),
}

pub(crate) struct Collector<'a> {
    out: &'a mut [f32],
    /// How many values have been pushed in this pass. Those past `out` are dropped.
    seen: usize,
    statistics: Statistics,
    padding_value: f32,
}

impl<'a> Collector<'a> {
    pub(crate) fn new(features: &Features, out: &'a mut [f32]) -> Self {
        let statistics = match (&features.kind, scaling(&features.kind)) {
            (FeatureKind::WhisperMel(_), _) => Statistics::Whisper { peak: f32::MIN },
            (_, Some(Scaling::Decibels)) => Statistics::Decibels { peak: f32::MIN },
            (_, Some(Scaling::Standard)) => Statistics::Means(Means::new(features.dim())),
            (_, None) => Statistics::None,
        };
        Self { out, seen: 0, statistics, padding_value: features.padding_value() }
    }

    pub(crate) fn push(&mut self, values: &[f32]) {
        let room = self.out.get_mut(self.seen..).unwrap_or_default();
        let kept = room.len().min(values.len());
        room[..kept].copy_from_slice(&values[..kept]);
        self.seen += values.len();
        match &mut self.statistics {
            Statistics::None => {}
            Statistics::Decibels { peak: highest } | Statistics::Whisper { peak: highest } => {
                *highest = highest.max(peak(values));
            }
            Statistics::Means(means) => means.add(values),
            Statistics::Deviations(deviations) => deviations.add(values),
        }
    }

    /// Completes the output. It returns itself if every frame must be pushed once more: deviations
    /// need the means first, and frames that were cropped away are not kept.
    #[must_use]
    pub(crate) fn finish(self) -> Option<Self> {
        let is_cropped = self.seen > self.out.len();
        let filled = self.seen.min(self.out.len());
        let (frames, rest) = self.out.split_at_mut(filled);
        let mut padding_value = self.padding_value;
        match self.statistics {
            Statistics::None => {}
            Statistics::Decibels { peak } => to_decibels(frames, peak),
            Statistics::Whisper { peak } => {
                whisper::rescale(frames, peak);
                // The last frame is of silence, like all that follow it.
                padding_value = frames.last().copied().unwrap_or_default();
            }
            Statistics::Means(means) if is_cropped => {
                let statistics = Statistics::Deviations(means.into_deviations());
                return Some(Self { seen: 0, statistics, ..self });
            }
            Statistics::Means(means) => {
                let mut deviations = means.into_deviations();
                deviations.add(frames);
                deviations.standardise(frames);
            }
            Statistics::Deviations(deviations) => deviations.standardise(frames),
        }
        rest.fill(padding_value);
        None
    }
}
