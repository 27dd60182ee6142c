//! The outputs that the `timing` option adds to each row, for `pipeline bench rtf`.

use std::time::Duration;

use pipeline_stage::protocol::{ValueKind, Values};
use serde_json::json;

use crate::backend::Backend;

#[derive(Default)]
pub(crate) struct Timing {
    pub(crate) frames: i64,
    pub(crate) prompt_tokens: i64,
    /// The prefill and all the frames.
    pub(crate) generate: Duration,
    pub(crate) codec: Duration,
    /// Compiling, tuning and capturing, which are done once.
    pub(crate) prepare: Duration,
    /// What must be read for a frame.
    pub(crate) frame_bytes: usize,
}

impl Timing {
    pub(crate) fn outputs(is_on: bool, backend: Backend) -> Vec<(String, ValueKind)> {
        let kind = |(name, value): (String, serde_json::Value)| {
            (name, if value.is_i64() { ValueKind::Integer } else { ValueKind::Float })
        };
        Self::default().values(backend).into_iter().filter(|_| is_on).map(kind).collect()
    }

    pub(crate) fn values(&self, backend: Backend) -> Values {
        let own = [
            ("frames", json!(self.frames)),
            ("prompt_tokens", json!(self.prompt_tokens)),
            ("generate_s", json!(self.generate.as_secs_f64())),
            ("codec_s", json!(self.codec.as_secs_f64())),
            ("prepare_s", json!(self.prepare.as_secs_f64())),
            ("frame_bytes", json!(self.frame_bytes as f64)),
        ];
        let bandwidth = backend.gpu.map(|gpu| ("device_bytes_per_s", json!(gpu.bytes_per_s())));
        own.into_iter().chain(bandwidth).map(|(name, value)| (name.into(), value)).collect()
    }
}
