//! Makes files of rows' frames, on threads of its own, while the model goes on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use pipeline_datasets::output::table::{FRAME_COLUMNS, OUTPUT_FPS};
use pipeline_stage::protocol::{Frames, ModelInfo, ValueKind};
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde_json::json;

use super::output::RowOutput;
use crate::backlog::Permit;

pub(super) struct Encoders(ThreadPool);

/// What it takes to make files of the frames in one reply.
#[derive(Clone, Copy)]
pub(super) struct Encoding<'a> {
    pub(super) encoders: &'a Encoders,
    /// The reply's pixels count in their process's backlog until they are files.
    pub(super) permit: &'a Arc<Permit>,
}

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

/// Encodes a row's frames, and describes them in its values. Frames that can't be a file fail it.
pub(super) fn add_file(output: &mut RowOutput, frames: Frames) {
    let start = Instant::now();
    let _span = crate::trace::span("encode");
    let file = catch_unwind(AssertUnwindSafe(|| pipeline_video::encode(&frames)));
    match file.unwrap_or(Err("the encoder failed on its frames".into())) {
        Ok(file) => {
            let Frames { count, width, height, fps, .. } = frames;
            let values =
                [json!(width), json!(height), json!(count), json!((count > 1).then_some(fps))];
            output.values.extend(FRAME_COLUMNS.map(String::from).into_iter().zip(values));
            output.warnings.extend(file.warning);
            output.file = Some(file.bytes);
            output.encode_s = start.elapsed().as_secs_f64();
        }
        Err(cause) => output.error = Some(cause),
    }
}
