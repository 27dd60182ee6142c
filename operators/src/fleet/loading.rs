//! Loads models on a fleet's workers. Those that can't run them are left out from then on.

use datafusion::error::Result as PlanResult;
use futures::future::join_all;
use pipeline_stage::protocol::Card;
use pipeline_stage::{Device, ModelSpec};

use crate::nodes::Node;
use crate::nodes::control::Command;
use crate::nodes::infer::Loaded;
use crate::placement::Placement;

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
pub(super) fn code_difference(specs: &[ModelSpec], a: &[Card], b: &[Card]) -> Option<String> {
    specs.iter().zip(a.iter().zip(b)).find_map(|(spec, (a, b))| {
        let files = a.changed_code(&b.code);
        (!files.is_empty()).then(|| format!("{}, in {}", spec.name, files.join(", ")))
    })
}

pub(crate) async fn load(placement: &Placement, specs: &[ModelSpec]) -> PlanResult<Loaded> {
    let command = Node::<Command>::plan(Command::Load(specs.into()), None)?;
    let loaded = placement.ask::<Loaded>(command).await?.values.into_iter().next();
    loaded.ok_or_else(|| datafusion::common::exec_datafusion_err!("a worker did not answer"))
}
