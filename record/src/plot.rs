//! The plots that a record asks for. A report draws each from the results' fields, and leaves out
//! one whose facts are missing.

use serde::{Deserialize, Serialize};

use crate::quantity::Quantity;

/// A named series of values, one from each result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Curve {
    /// Its name in the legend. One label has one colour all through a report.
    pub label: String,
    /// The dotted path of its field in a row.
    pub path: String,
}

impl Curve {
    /// One for each label and path.
    pub fn list(pairs: &[(&str, &str)]) -> Vec<Self> {
        pairs.iter().map(|&(label, path)| Self { label: label.into(), path: path.into() }).collect()
    }
}

/// What a result's seconds are divided by.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Divisor {
    /// Nothing.
    One,
    /// The samples of all its trials.
    Samples,
    /// The field at this path.
    Field(String),
}

/// A plot. In each, `title` heads it, `axis` names its measured axis, and `note` is set below it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Plot {
    /// A bar for each result's rate, and two for one that has a fill.
    Rates { title: String, note: String },
    /// A panel of bars for each value of `setting`, with results that are `is_ours` set off.
    Rivals { title: String, setting: String },
    /// Each result's rate against the first of `curves` that the results have.
    RateAgainst { title: String, curves: Vec<Curve>, quantity: Quantity },
    /// The total time as the epochs add up, for results with a fill and without.
    Epochs,
    /// A bar for each result, made of the seconds of its `stages`.
    Stages { axis: String, note: String, stages: Vec<Curve>, per: Divisor },
    /// A panel for each share of the time. Those that are `idle` are shown as their complement.
    Shares { note: String, busy: Vec<Curve>, idle: Vec<Curve> },
    /// Each result's time for a sample, beside that of the bound with its settings.
    AboveBound { note: String, includes_eager: bool },
    /// The time at the path `time`, of which the share at the path `share` is the floor.
    AboveShare { axis: String, note: String, time: String, share: String },
    /// Waits by batch size, for results of `modes`, or of all modes if that is empty. Results whose
    /// `alarm` field is above zero are marked.
    Waits {
        title: String,
        note: String,
        waits: Vec<Curve>,
        modes: Vec<String>,
        alarm: Option<Curve>,
    },
    /// The latency of each request in the first trial, for a record with one result.
    Requests,
    /// A bar for each label and count. Bars that `are_failures`, or are labelled `failed`, are red.
    Counts {
        title: String,
        axis: String,
        note: String,
        bars: Vec<(String, u64)>,
        are_failures: bool,
    },
    /// Progress over time. Each moment has its seconds, the rows dealt with, and those that failed.
    Progress { note: String, moments: Vec<(f64, u64, u64)> },
    /// One that only a later release knows.
    #[serde(other)]
    Unknown,
}

const FIRST_AUDIO: &str = "Time to first audio by batch size";
const FIRST_AUDIO_NOTE: &str =
    "From a request's arrival until its first audio reached the consumer.";

impl Plot {
    /// Each result's rate.
    pub fn rates(title: &str) -> Self {
        Self::Rates { title: title.into(), note: String::new() }
    }

    /// Each result's rate, where that is its best run's.
    pub fn best_rates(title: &str) -> Self {
        Self::Rates { title: title.into(), note: "A bar is the best run.".into() }
    }

    /// The rate against the wait at `path`, such as `latency_s.p99`.
    pub fn latency(axis: &str, path: &str) -> Self {
        let title = "Throughput against latency".into();
        Self::RateAgainst {
            title,
            curves: Curve::list(&[(axis, path)]),
            quantity: Quantity::Seconds,
        }
    }

    /// The rate against GPU memory if there is any, and otherwise against the hosts'.
    pub fn memory() -> Self {
        let curves = Curve::list(&[
            ("peak GPU memory", "peak_gpu_memory_bytes"),
            ("peak memory of all processes", "peak_memory_bytes"),
        ]);
        Self::RateAgainst {
            title: "Throughput against memory".into(),
            curves,
            quantity: Quantity::Bytes,
        }
    }

    /// The CPU time of loading, from `stage_cpu_s`.
    pub fn loading_stages() -> Self {
        Self::Stages {
            axis: "CPU time for a sample".into(),
            note: "Summed over all threads and processes. An eager mode's fill is left out.".into(),
            stages: Curve::list(&[
                ("read", "stage_cpu_s.read"),
                ("decode", "stage_cpu_s.decode"),
                ("resample", "stage_cpu_s.resample"),
                ("features", "stage_cpu_s.features"),
                ("batch", "stage_cpu_s.batch"),
                ("consume", "stage_cpu_s.consume"),
                ("transfer and the rest", "stage_cpu_s.transfer"),
            ]),
            per: Divisor::Samples,
        }
    }

    /// The time of generating speech and of its codec, from `seconds` and `codec_s`.
    pub fn speech_stages() -> Self {
        Self::Stages {
            axis: "time for a second of audio".into(),
            note: "In each mode's best run. The real-time factor leaves out the codec.".into(),
            stages: Curve::list(&[("generating", "seconds"), ("codec", "codec_s")]),
            per: Divisor::Field("audio_s".into()),
        }
    }

    /// The stages of a request to a diffusion model, from `report`.
    pub fn request_stages() -> Self {
        Self::Stages {
            axis: "a request's mean time".into(),
            note: "Only the stages that were timed. Waiting between them is left out.".into(),
            stages: Curve::list(&[
                ("text", "report.results.stage_mean_seconds.text"),
                ("denoising", "report.results.stage_mean_seconds.denoise"),
                ("decoding", "report.results.stage_mean_seconds.decode"),
                ("encoding", "report.results.stage_mean_seconds.encode"),
                ("writing", "report.results.stage_mean_seconds.write"),
            ]),
            per: Divisor::One,
        }
    }

    /// How busy the models and the decoders were, from `model_waiting` and `decode_busy`.
    pub fn busy_shares() -> Self {
        Self::Shares {
            note: "The two run side by side. One that is near 100% is the limit.".into(),
            busy: Curve::list(&[("The decode threads worked", "decode_busy")]),
            idle: Curve::list(&[("The busiest model had rows", "model_waiting")]),
        }
    }

    /// Lazy results beside the bound `bare_loop`.
    pub fn above_bare_loop() -> Self {
        let note = "The floor is bare_loop, measured in this run: the same decoder on as many \
            threads, with no order, batches or padding.";
        Self::AboveBound { note: note.into(), includes_eager: false }
    }

    /// All results beside the bound `model_only`.
    pub fn above_model_only() -> Self {
        let note = "The floor is model_only, measured in this run: the model with its rows at hand. \
            Eager rows include their fill.";
        Self::AboveBound { note: note.into(), includes_eager: true }
    }

    /// A frame's time beside what memory allows, from `frame_s` and `bandwidth_share`.
    pub fn above_bandwidth() -> Self {
        let note = "The floor is the time to read what a frame needs at the card's nominal \
            bandwidth, which was not measured.";
        Self::AboveShare {
            axis: "time for a frame".into(),
            note: note.into(),
            time: "frame_s".into(),
            share: "bandwidth_share".into(),
        }
    }

    /// The wait for a first chunk in the mode `batch`.
    pub fn first_chunk() -> Self {
        Self::Waits {
            title: FIRST_AUDIO.into(),
            note: FIRST_AUDIO_NOTE.into(),
            waits: Curve::list(&[("median", "first_chunk_s.p50"), ("p99", "first_chunk_s.p99")]),
            modes: vec!["batch".into()],
            alarm: None,
        }
    }

    /// Listeners' waits, from `first_audio_s` and `dry_streams`.
    pub fn first_audio() -> Self {
        Self::Waits {
            title: FIRST_AUDIO.into(),
            note: FIRST_AUDIO_NOTE.into(),
            waits: Curve::list(&[("mean", "first_audio_s.mean"), ("longest", "first_audio_s.max")]),
            modes: Vec::new(),
            alarm: Curve::list(&[("a stream ran dry", "dry_streams")]).pop(),
        }
    }

    /// The paths of the numbers that it reads.
    pub(crate) fn paths(&self) -> Vec<&String> {
        let curves: Vec<&Curve> = match self {
            Self::AboveShare { time, share, .. } => return vec![time, share],
            Self::RateAgainst { curves, .. } => curves.iter().collect(),
            Self::Stages { stages, .. } => stages.iter().collect(),
            Self::Shares { busy, idle, .. } => busy.iter().chain(idle).collect(),
            Self::Waits { waits, alarm, .. } => waits.iter().chain(alarm).collect(),
            _ => Vec::new(),
        };
        curves.into_iter().map(|curve| &curve.path).collect()
    }
}
