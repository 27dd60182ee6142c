//! Loads models on a fleet's workers. Those that can't run them are left out from then on.

use std::sync::Arc;

use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result as PlanResult};
use futures::StreamExt;
use futures::future::join_all;
use parking_lot::Mutex;
use pipeline_stage::protocol::ModelInfo;
use pipeline_stage::{Device, ModelSpec};

use crate::models::Causes;
use crate::nodes::Node;
use crate::nodes::control::{Command, parse_reply};
use crate::nodes::infer::{LoadReply, Loaded};
use crate::placement::{Placement, Replies};

/// The most GPUs that any of a placement's processes has.
async fn count_gpus(placement: &Placement) -> PlanResult<usize> {
    let counts = placement.ask::<usize>(Node::<Command>::plan(Command::CountGpus, None)?).await?;
    Ok(counts.values.into_iter().max().unwrap_or(0))
}

/// Settles `auto`, so that where some workers have a GPU, the others don't take the model.
pub(crate) async fn choose_devices(
    specs: &mut [ModelSpec],
    placements: impl Iterator<Item = &Placement>,
) {
    if specs.iter().any(|spec| spec.device == Device::Auto) {
        let counts = join_all(placements.map(count_gpus)).await;
        let has_gpu = counts.into_iter().any(|count| count.is_ok_and(|count| count > 0));
        for spec in specs.iter_mut().filter(|spec| spec.device == Device::Auto) {
            spec.device = if has_gpu { Device::Cuda(None) } else { Device::Cpu };
        }
    }
}

/// Names the first model whose code differs between two sets of cards, and the files that differ.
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
pub(crate) struct Loader {
    printed: Arc<Mutex<Causes>>,
    listening: Mutex<Vec<SpawnedTask<()>>>,
}

impl Loader {
    pub(crate) async fn load(
        &self,
        placement: &Placement,
        specs: &[ModelSpec],
    ) -> PlanResult<Loaded> {
        let command = Node::<Command>::plan(Command::Load(specs.into()), None)?;
        let Replies { values, mut rest, plan } = placement.ask::<LoadReply>(command).await?;
        // Every reply is heard before a failure is returned, so that no traceback is lost.
        let outcomes: Vec<_> =
            values.into_iter().filter_map(|reply| hear(reply, &self.printed)).collect();
        let loaded = outcomes.into_iter().collect::<PlanResult<Vec<_>>>()?.into_iter().next();
        if specs.iter().any(ModelSpec::is_python) {
            let printed = Arc::clone(&self.printed);
            self.listening.lock().push(SpawnedTask::spawn(async move {
                let _plan = plan;
                while let Some(Ok(batch)) = rest.next().await
                    && let Ok(reply) = parse_reply(&batch)
                {
                    hear(reply, &printed);
                }
            }));
        }
        loaded.ok_or_else(|| exec_datafusion_err!("a worker did not answer"))
    }
}

/// Prints the reply's tracebacks, and returns how loading went if it says that.
fn hear(reply: LoadReply, printed: &Mutex<Causes>) -> Option<PlanResult<Loaded>> {
    match reply {
        LoadReply::Loaded(loaded) => Some(Ok(loaded)),
        LoadReply::Raised { cause, is_out_of_memory, tracebacks } => {
            tracebacks.iter().for_each(|traceback| printed.lock().print_once(traceback));
            Some(Err(match is_out_of_memory {
                true => DataFusionError::ResourcesExhausted(cause),
                false => DataFusionError::Execution(cause),
            }))
        }
        LoadReply::Traceback(traceback) => {
            printed.lock().print_once(&traceback);
            None
        }
    }
}
