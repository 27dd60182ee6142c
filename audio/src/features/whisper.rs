//! Whisper's log-mel: a filter bank over a padded clip, then a floor that depends on its peak.

use std::f32::consts::LOG10_E;

use fearless_simd::{Level, dispatch};

use super::fbank::Fbank;
use crate::framing::{Edges, Framing};
use crate::spec::WhisperMel;

const FFT: usize = 400;
const HOP: usize = 160;
pub(super) const FRAMING: Framing = Framing { length: FFT, hop: HOP, edges: Edges::Snip };
pub(super) const WINDOW_SAMPLES: usize = 480_000;
/// In decades below the peak.
const RANGE: f32 = 8.0;

/// The clip's length with the silence after it, up to a frame that holds nothing else.
fn padded_len(mel: &WhisperMel, samples: usize) -> usize {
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

pub(crate) struct Whisper {
    mel: WhisperMel,
    fbank: Fbank,
    centred: Vec<f32>,
}

impl Whisper {
    pub(super) fn new(mel: WhisperMel, fbank: Fbank) -> Self {
        Self { mel, fbank, centred: Vec::new() }
    }

    pub(super) fn extract(&mut self, samples: &[f32], out: &mut [f32]) {
        let (len, edge) = (padded_len(&self.mel, samples.len()), FFT / 2);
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
        centred.resize(edge, 0.0);
        centred.extend(&samples[..len.min(samples.len())]);
        centred.resize(len + FFT, 0.0);
        for gap in 1..=edge {
            centred[edge - gap] = centred[edge + gap];
            centred[edge + len - 1 + gap] = centred[edge + len - 1 - gap];
        }
        let (logs, silence) = out.split_at_mut(values);
        self.fbank.extract(centred, logs);
        dispatch!(Level::new(), _ => {
            let peak = logs.iter().copied().fold(f32::MIN, f32::max) * LOG10_E;
            logs.iter_mut().for_each(|log| *log = ((*log * LOG10_E).max(peak - RANGE) + 4.0) / 4.0);
        });
        silence.fill(logs[values - 1]);
    }
}
