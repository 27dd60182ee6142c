//! What `pipeline bench rtf` measured. `docs/rtf.md` describes the JSON.

use std::collections::BTreeMap;

use pipeline_operators::inference::Gpu;
use pipeline_operators::{Device, Precision};
use serde::Serialize;

use crate::inference::outputs::Agreement;
use crate::inference::record::{Memory, Verdict, Workload};
use crate::record::Head;
use crate::statistics::{median, spread};

#[derive(Debug, Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub(super) head: Head,
    /// By host.
    pub(super) gpus: BTreeMap<String, Vec<Gpu>>,
    pub(super) workload: Utterance,
    pub(super) results: Vec<Outcome>,
    /// The index of the fastest result.
    pub(super) best: Option<usize>,
    pub(super) first_audio: Option<FirstAudio>,
    pub(super) recommendation: Option<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Utterance {
    #[serde(flatten)]
    pub(super) model: Workload,
    pub(super) text: String,
    pub(super) warm_ups: usize,
    pub(super) runs: usize,
}

/// One row of the table.
#[derive(Debug, Serialize)]
pub(super) struct Outcome {
    pub(super) mode: String,
    #[serde(flatten)]
    pub(super) verdict: Verdict,
    pub(super) device: Device,
    #[serde(flatten)]
    pub(super) rates: Rates,
    #[serde(flatten)]
    pub(super) facts: Facts,
}

/// What was observed. What the model does not say of itself is null.
#[derive(Debug, Default, Serialize)]
pub(super) struct Facts {
    pub(super) dtype: Option<Precision>,
    pub(super) load_s: Option<f64>,
    /// A part of `load_s`.
    pub(super) prepare_s: Option<f64>,
    pub(super) prompt_tokens: Option<u64>,
    pub(super) frame_bytes: Option<f64>,
    pub(super) device_bytes_per_s: Option<f64>,
    #[serde(flatten)]
    pub(super) memory: Memory,
    pub(super) failures: Vec<String>,
    pub(super) agreement: Option<Agreement>,
    pub(super) runs: Vec<Run>,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Run {
    /// From the request to its whole result.
    pub(super) wall_s: f64,
    pub(super) generate_s: Option<f64>,
    pub(super) codec_s: Option<f64>,
    pub(super) frames: Option<u64>,
    pub(super) audio_s: f64,
    pub(super) failed: bool,
}

impl Run {
    fn seconds(&self) -> f64 {
        self.generate_s.unwrap_or(self.wall_s)
    }

    fn rtf(&self) -> f64 {
        self.seconds() / self.audio_s
    }
}

/// Derived from the runs that did not fail. Those from `seconds` to `codec_s` are the best run's.
#[derive(Debug, Default, Serialize)]
pub(super) struct Rates {
    rows: usize,
    errors: usize,
    samples_per_s: Option<f64>,
    /// Which time the RTF is of: `generate_s` or `wall_s`.
    pub(super) clock: Option<&'static str>,
    pub(super) seconds: Option<f64>,
    pub(super) frames: Option<u64>,
    pub(super) audio_s: Option<f64>,
    pub(super) rtf: Option<f64>,
    pub(super) times_real_time: Option<f64>,
    pub(super) frame_s: Option<f64>,
    pub(super) bytes_per_s: Option<f64>,
    pub(super) bandwidth_share: Option<f64>,
    pub(super) codec_s: Option<f64>,
    pub(super) median_rtf: Option<f64>,
    pub(super) spread: Option<f64>,
    pub(super) speed_up: Option<f64>,
}

impl Rates {
    pub(super) fn of(facts: &Facts) -> Self {
        let sound = || facts.runs.iter().filter(|run| !run.failed);
        let (rows, rtfs) = (facts.runs.len(), sound().map(Run::rtf).collect::<Vec<_>>());
        let counts = Self { rows, errors: rows - rtfs.len(), ..Self::default() };
        let Some(best) = sound().min_by(|a, b| a.rtf().total_cmp(&b.rtf())) else { return counts };
        let frame_s = best.frames.filter(|&it| it > 0).map(|it| best.seconds() / it as f64);
        let bytes_per_s = facts.frame_bytes.zip(frame_s).map(|(bytes, seconds)| bytes / seconds);
        Self {
            samples_per_s: median(&sound().map(|run| 1.0 / run.wall_s).collect::<Vec<_>>()),
            clock: Some(if best.generate_s.is_some() { "generate_s" } else { "wall_s" }),
            seconds: Some(best.seconds()),
            frames: best.frames,
            audio_s: Some(best.audio_s),
            rtf: Some(best.rtf()),
            times_real_time: Some(1.0 / best.rtf()),
            frame_s,
            bytes_per_s,
            bandwidth_share: bytes_per_s.zip(facts.device_bytes_per_s).map(|(own, all)| own / all),
            codec_s: best.codec_s,
            median_rtf: median(&rtfs),
            spread: spread(&rtfs),
            ..counts
        }
    }
}

/// From a request until its first audio reached the consumer.
#[derive(Debug, Serialize)]
pub(super) struct FirstAudio {
    pub(super) mode: String,
    #[serde(flatten)]
    pub(super) verdict: Verdict,
    pub(super) best_s: Option<f64>,
    pub(super) median_s: Option<f64>,
    runs_s: Vec<f64>,
}

impl FirstAudio {
    pub(super) fn new(mode: String, verdict: Verdict, runs_s: Vec<f64>) -> Self {
        let best_s = runs_s.iter().copied().reduce(f64::min);
        Self { mode, verdict, best_s, median_s: median(&runs_s), runs_s }
    }
}

impl Outcome {
    fn rtf(&self) -> Option<f64> {
        self.rates.rtf.filter(|_| self.verdict.is_ok())
    }
}

/// Over the first mode that ran.
pub(super) fn add_speed_ups(results: &mut [Outcome]) {
    let first = results.iter().find_map(Outcome::rtf);
    for outcome in results {
        outcome.rates.speed_up = first.zip(outcome.rtf()).map(|(first, own)| first / own);
    }
}

pub(super) fn best(results: &[Outcome]) -> Option<usize> {
    let all = results.iter().enumerate().filter_map(|(index, it)| Some((index, it.rtf()?)));
    all.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_run_has_the_lowest_rtf_and_the_codec_is_not_in_it() {
        let run = |generate_s, frames: u64| Run {
            wall_s: 8.0,
            generate_s: Some(generate_s),
            codec_s: Some(generate_s * 3.0),
            frames: Some(frames),
            audio_s: frames as f64 / 16.0,
            failed: frames == 0,
        };
        let rates = Rates::of(&Facts {
            runs: vec![run(1.0, 32), run(0.0, 0), run(2.0, 128), run(4.0, 64)],
            frame_bytes: Some(10.0),
            device_bytes_per_s: Some(2560.0),
            ..Facts::default()
        });
        assert_eq!((rates.rows, rates.errors, rates.samples_per_s), (4, 1, Some(0.125)));
        assert_eq!((rates.rtf, rates.median_rtf), (Some(0.25), Some(0.5)));
        assert_eq!((rates.frames, rates.codec_s), (Some(128), Some(6.0)));
        assert_eq!((rates.bytes_per_s, rates.bandwidth_share), (Some(640.0), Some(0.25)));
    }
}
