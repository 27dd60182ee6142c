//! Loads models in one process, and prints the tracebacks that they send from there.

use std::sync::Arc;

use datafusion::common::exec_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result as PlanResult};
use futures::StreamExt;
use parking_lot::Mutex;
use pipeline_runtime::models::{Causes, CodeBundle};
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::ModelInfo;

use super::link::Link;
use crate::steps::control::{Command, parse_reply};
use crate::steps::infer::{LoadReply, Loaded};

pub(super) const SAME_CODE_ADVICE: &str = "give every worker the same code, and run the command again; \
    if that is not the code that the job began with, add --accept-changes";

/// Names the first model whose code differs between two processes, and the files that differ.
pub(super) fn code_difference(
    specs: &[ModelSpec],
    a: &[ModelInfo],
    b: &[ModelInfo],
) -> Option<String> {
    specs.iter().zip(a.iter().zip(b)).find_map(|(spec, (a, b))| {
        let files = a.changed_code(&b.code);
        (!files.is_empty()).then(|| format!("{}, in {}", spec.name, files.join(", ")))
    })
}

/// Loads models, and until it is dropped prints their tracebacks, once for each cause.
#[derive(Default)]
pub(super) struct Loader {
    printed: Arc<Mutex<Causes>>,
    listening: Mutex<Vec<SpawnedTask<()>>>,
}

impl Loader {
    pub(super) fn stop_listening(&self) {
        self.listening.lock().clear();
    }

    pub(super) async fn load(&self, link: &Link, specs: &[ModelSpec]) -> PlanResult<Loaded> {
        if specs.is_empty() {
            return Ok(Loaded::default());
        }
        let command = Command::Load(specs.into(), CodeBundle::of(specs));
        let (reply, mut running) = link.start(command, None).await?;
        let loaded = match reply {
            LoadReply::Loaded(loaded) => loaded,
            LoadReply::Raised { cause, is_out_of_memory, tracebacks } => {
                tracebacks.iter().for_each(|traceback| self.printed.lock().print_once(traceback));
                return Err(match is_out_of_memory {
                    true => DataFusionError::ResourcesExhausted(cause),
                    false => DataFusionError::Execution(cause),
                });
            }
            LoadReply::Traceback(_) => return exec_err!("a worker did not say how loading went"),
        };
        if specs.iter().any(ModelSpec::is_python) {
            let printed = Arc::clone(&self.printed);
            self.listening.lock().push(SpawnedTask::spawn(async move {
                while let Some(Ok(reply)) = running.stream.next().await
                    && let Ok(LoadReply::Traceback(traceback)) = parse_reply(&reply)
                {
                    printed.lock().print_once(&traceback);
                }
            }));
        }
        Ok(loaded)
    }
}
