//! A row's sound, and the part of it that Whisper hears at one time.

use std::sync::{Arc, OnceLock};

use pipeline_stage::protocol::Row;
use pipeline_vad::Detector;

use super::log_mel::{HOP, WINDOW_SAMPLES};
use super::speech::{self, Span};
use crate::backend::Frozen;

/// A row's audio, which its windows and the detector's threads share.
pub(super) struct Sound {
    /// Samples, or features as frames × bands, whichever the model asked for.
    pub(super) values: Vec<f32>,
    /// Its length in samples.
    pub(super) len: usize,
    /// The features of all its samples, once a window has needed those.
    pub(super) features: OnceLock<Frozen>,
    has_speech: OnceLock<bool>,
}

impl Sound {
    /// `bands` is the width of the row's features, unless it has samples.
    pub(super) fn new(row: Row, bands: Option<usize>) -> Arc<Self> {
        let len = match bands {
            None => row.audio.len(),
            // Only whole frames have features.
            Some(bands) => {
                row.num_samples.clamp(1, (row.audio.len() / bands + 1) * HOP as usize - 1)
            }
        };
        let (features, has_speech) = (OnceLock::new(), OnceLock::new());
        Arc::new(Self { values: row.audio, len, features, has_speech })
    }

    pub(super) fn is_long(&self) -> bool {
        self.len > WINDOW_SAMPLES as usize
    }

    /// The frames that hold audio.
    pub(super) fn frames(&self) -> i64 {
        (self.len as i64 / HOP).max(1)
    }

    /// The detector is asked once, unless two threads ask together: neither may wait for the other,
    /// since the detector itself may need the other's thread.
    pub(super) fn has_speech(&self, detector: &Detector) -> bool {
        let known = self.has_speech.get().copied();
        let found = known.unwrap_or_else(|| speech::has_speech(detector, &self.values));
        *self.has_speech.get_or_init(|| found)
    }
}

/// How a window's pieces were chosen.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// It is the next 30 s of the row, as they come.
    InOrder,
    /// It was cut at pauses, and the detector has heard a voice in it or not.
    Cut { has_voice: bool },
    /// The detector has heard no voice in it, and Whisper is only asked whether it does.
    Doubtful,
}

#[derive(Clone)]
pub(super) struct Window {
    pub(super) sound: Arc<Sound>,
    /// They are in order, at least one, and heard one straight after another.
    pub(super) pieces: Vec<Span>,
    pub(super) origin: Origin,
}

impl Window {
    pub(super) fn in_order(sound: &Arc<Sound>, first_frame: i64) -> Self {
        let start = (first_frame * HOP) as usize;
        let piece = start..sound.len.min(start + WINDOW_SAMPLES as usize);
        Self { sound: Arc::clone(sound), pieces: vec![piece], origin: Origin::InOrder }
    }

    pub(super) fn start(&self) -> usize {
        self.pieces[0].start
    }

    pub(super) fn first_frame(&self) -> i64 {
        self.start() as i64 / HOP
    }

    pub(super) fn len(&self) -> usize {
        self.pieces.iter().map(Span::len).sum()
    }

    pub(super) fn frames(&self) -> i64 {
        (self.len() as i64 / HOP).max(1)
    }

    /// Whether the detector hears speech in it, if there is a detector.
    pub(super) fn has_voice(&self, detector: Option<&Detector>) -> Option<bool> {
        match self.origin {
            Origin::InOrder => detector.map(|detector| self.sound.has_speech(detector)),
            Origin::Cut { has_voice } => Some(has_voice),
            Origin::Doubtful => Some(false),
        }
    }

    /// The pieces of the row that some of the window's frames hold.
    pub(super) fn part(&self, frames: std::ops::Range<i64>) -> Vec<Span> {
        let wanted = (frames.start * HOP) as usize..(frames.end * HOP) as usize;
        let mut passed = 0;
        let within = |piece: &Span| {
            let place =
                |offset: usize| piece.start + offset.saturating_sub(passed).min(piece.len());
            let part = place(wanted.start)..place(wanted.end);
            passed += piece.len();
            part
        };
        self.pieces.iter().map(within).filter(|part| !part.is_empty()).collect()
    }

    /// Where one of the window's frames starts in the row. Frames past its audio are at its end.
    pub(super) fn place(&self, frame: i64) -> usize {
        let frame = frame.min(self.frames());
        let end = self.pieces[self.pieces.len() - 1].end;
        self.part(frame..frame + 1).first().map_or(end, |piece| piece.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_found_in_the_row_across_joins() {
        let sound = Sound::new(Row { audio: vec![0.0; 9600], ..Row::default() }, None);
        let window = Window { sound, pieces: vec![160..480, 3200..4000], origin: Origin::Doubtful };
        assert_eq!(window.part(1..4), [320..480, 3200..3520]);
        assert!(window.part(7..3000).is_empty());
        assert_eq!(
            [0, 1, 2, 6, 7, 99].map(|it| window.place(it)),
            [160, 320, 3200, 3840, 4000, 4000]
        );
    }
}
