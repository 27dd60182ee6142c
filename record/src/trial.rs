//! One timed pass, and the requests in it.

use serde::{Deserialize, Serialize};

use crate::fields::Fields;

/// One request. Its times are from the trial's start.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    /// When it was due.
    pub arrival_s: f64,
    /// When the first part of its result reached the consumer.
    pub first_chunk_s: Option<f64>,
    /// When all of its result had reached the consumer.
    pub last_chunk_s: f64,
    /// How long the model worked on it. This is a duration, and leaves out its wait in the queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_s: Option<f64>,
    /// The seconds of audio that it made or heard.
    pub audio_s: f64,
    /// A failed request counts in no rate and has no latency.
    pub failed: bool,
    /// When each chunk of audio came, and its seconds. Only a listener knows.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub chunks: Vec<(f64, f64)>,
}

impl Request {
    /// The time from its arrival to its last byte.
    pub fn latency_s(&self) -> f64 {
        self.last_chunk_s - self.arrival_s
    }
}

/// What a rate counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Amount {
    /// The rows or requests that did not fail.
    Samples,
    /// Their seconds of audio.
    Audio,
}

/// One timed pass. A trial with neither requests nor counts did what its result's counts say.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Trial {
    /// How long it took.
    pub wall_s: f64,
    /// Its requests, in the order of their arrival.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<Request>,
    /// Its rows, failed ones included, where trials differ in that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<u64>,
    /// How many of those failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub errors: Option<u64>,
    /// Its seconds of audio, where trials differ in that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio_s: Option<f64>,
    /// The benchmark's own fields.
    #[serde(flatten)]
    pub extra: Fields,
}

impl Trial {
    /// A trial of which only the time is known.
    pub fn timed(wall_s: f64) -> Self {
        Self { wall_s, ..Self::default() }
    }

    /// A trial that ends with the last of these requests.
    pub fn of(requests: Vec<Request>) -> Self {
        let wall_s = requests.iter().map(|request| request.last_chunk_s).fold(0.0, f64::max);
        Self { wall_s, requests, ..Self::default() }
    }

    /// The requests that did not fail.
    pub fn answered(&self) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(|request| !request.failed)
    }

    /// How much it did, if it has requests or counts of its own.
    pub(crate) fn amount(&self, amount: Amount) -> Option<f64> {
        match amount {
            Amount::Samples if self.requests.is_empty() => {
                Some(self.rows?.saturating_sub(self.errors.unwrap_or(0)) as f64)
            }
            Amount::Audio if self.requests.is_empty() => self.audio_s,
            Amount::Samples => Some(self.answered().count() as f64),
            Amount::Audio => Some(self.answered().fold(0.0, |sum, request| sum + request.audio_s)),
        }
    }
}
