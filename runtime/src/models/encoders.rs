//! Makes files of rows' frames, on threads of its own, while the model goes on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use pipeline_datasets::output::table::{FRAME_COLUMNS, OUTPUT_FPS};
use pipeline_stage::protocol::{Frames, ModelInfo, ValueKind};
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde_json::json;

use super::sink::Outcome;
use crate::backlog::Place;

pub(super) struct Encoders(ThreadPool);

/// The encoders, with the place that one reply's pixels hold until they are files.
pub(super) type Turn<'a> = (&'a Encoders, &'a Arc<Place>);

impl Encoders {
    pub(super) fn new(threads: usize) -> Result<Self, String> {
        let builder = ThreadPoolBuilder::new().num_threads(threads);
        let pool = builder.thread_name(|index| format!("encode-{index}")).build();
        pool.map(Self).map_err(|error| format!("can't start {threads} threads: {error}"))
    }

    /// What describes a row's frames counts among the model's outputs.
    pub(super) fn add_outputs(info: &mut ModelInfo) {
        info.outputs.retain(|(name, _)| !FRAME_COLUMNS.contains(&name.as_str()));
        let kind = |name| if name == OUTPUT_FPS { ValueKind::Float } else { ValueKind::Integer };
        info.outputs.extend(FRAME_COLUMNS.map(|name| (name.into(), kind(name))));
    }

    pub(super) fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        self.0.spawn_fifo(work);
    }
}

/// Frames that can't be a file fail their row.
pub(super) fn add_file(outcome: &mut Outcome, frames: Frames) {
    let (start, _span) = (Instant::now(), crate::trace::span("encode"));
    let file = catch_unwind(AssertUnwindSafe(|| pipeline_video::encode(&frames)));
    match file.unwrap_or(Err("the encoder failed on its frames".into())) {
        Ok(file) => {
            let Frames { count, width, height, fps, .. } = frames;
            let values =
                [json!(width), json!(height), json!(count), json!((count > 1).then_some(fps))];
            outcome.values.extend(FRAME_COLUMNS.map(String::from).into_iter().zip(values));
            outcome.warnings.extend(file.warning);
            (outcome.file, outcome.encode_s) = (Some(file.bytes), start.elapsed().as_secs_f64());
        }
        Err(cause) => outcome.error = Some(cause),
    }
}
