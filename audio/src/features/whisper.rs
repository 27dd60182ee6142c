//! Whisper's log-mel: a filter bank over a padded clip, then a floor that depends on its peak.

use std::f32::consts::LOG10_E;

use fearless_simd::{Level, dispatch};

use super::fbank::Fbank;
use super::scaling::peak;
use crate::error::{Error, Result};
use crate::framing::{Edges, Framing, Position};
use crate::spec::WhisperMel;

const FFT: usize = 400;
const HOP: usize = 160;
pub(super) const FRAMING: Framing = Framing::new(FFT, HOP, Edges::Snip);
pub(super) const WINDOW_SAMPLES: usize = 480_000;
/// The clip is reflected by this much at each end, which centres the frames.
pub(super) const EDGE: usize = FFT / 2;
/// In decades below the peak.
const RANGE: f32 = 8.0;

/// The clip's length with the silence after it, up to a frame that holds nothing else.
pub(super) fn padded_len(mel: &WhisperMel, samples: usize) -> usize {
    match samples > WINDOW_SAMPLES && !mel.is_one_window {
        true => samples,
        false => WINDOW_SAMPLES.min(samples + 2 * FFT),
    }
}

pub(super) fn frame_count(mel: &WhisperMel, samples: usize) -> usize {
    match samples {
        0 => 0,
        _ if mel.is_one_window => WINDOW_SAMPLES / HOP,
        _ => padded_len(mel, samples) / HOP,
    }
}

/// Refuses a clip whose end would be lost, unless `max_length` asks for no more than is kept.
pub(super) fn check_fits(
    mel: &WhisperMel,
    samples: usize,
    max_length: Option<usize>,
) -> Result<()> {
    let is_cropped_by_request = max_length.is_some_and(|frames| frames <= WINDOW_SAMPLES / HOP);
    if !mel.is_one_window || samples <= WINDOW_SAMPLES || is_cropped_by_request {
        return Ok(());
    }
    let milliseconds = samples.div_ceil(16);
    Err(Error::OutOfRange(format!(
        "the clip lasts {} s, and Whisper's features hold 30 s; \
         cut it up with `pipeline run --segment 30`, or keep only its start, \
         with --max-length 3000 in a job, max_length=3000 in a loader or clip(path, 0, 30) in SQL",
        milliseconds as f64 / 1e3
    )))
}

/// Fills the first [`EDGE`] values with the reflection of those that follow.
pub(super) fn reflect_start(centred: &mut [f32]) {
    (1..=EDGE).for_each(|gap| centred[EDGE - gap] = centred[EDGE + gap]);
}

/// Fills the last [`EDGE`] values with the reflection of those before them.
pub(super) fn reflect_end(centred: &mut [f32]) {
    let last = centred.len() - EDGE - 1;
    (1..=EDGE).for_each(|gap| centred[last + gap] = centred[last - gap]);
}

/// From natural logs to Whisper's scale, with a floor below the whole clip's `peak`.
pub(super) fn rescale(logs: &mut [f32], peak: f32) {
    let floor = peak * LOG10_E - RANGE;
    dispatch!(Level::new(), _ => {
        logs.iter_mut().for_each(|log| *log = ((*log * LOG10_E).max(floor) + 4.0) / 4.0);
    });
}

pub(crate) struct Whisper {
    mel: WhisperMel,
    pub(super) fbank: Fbank,
    centred: Vec<f32>,
}

impl Whisper {
    pub(super) fn new(mel: WhisperMel, fbank: Fbank) -> Self {
        Self { mel, fbank, centred: Vec::new() }
    }

    pub(super) fn extract(&mut self, samples: &[f32], out: &mut [f32]) {
        let len = padded_len(&self.mel, samples.len());
        let values = len / HOP * self.mel.bands;
        if out.len() < values {
            // The peak may be among the frames that are cropped away.
            let mut all = vec![0.0; values];
            self.extract(samples, &mut all);
            return out.copy_from_slice(&all[..out.len()]);
        }
        let centred = &mut self.centred;
        centred.clear();
        centred.shrink_to(WINDOW_SAMPLES + FFT);
        centred.resize(EDGE, 0.0);
        centred.extend(&samples[..len.min(samples.len())]);
        centred.resize(len + FFT, 0.0);
        reflect_start(centred);
        reflect_end(centred);
        let (logs, silence) = out.split_at_mut(values);
        self.fbank.extract(centred, Position::default(), logs);
        rescale(logs, peak(logs));
        silence.fill(logs[values - 1]);
    }
}
