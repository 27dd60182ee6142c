//! Loads a chain's models in this process, for a command that may be in another.

use std::sync::Arc;

use datafusion::error::Result;
use futures::future::try_join_all;
use futures::{Stream, StreamExt, stream};
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::{ModelInfo, Traceback};
use serde::{Deserialize, Serialize};

use super::rows_wanted;
use crate::error::is_out_of_memory;
use crate::resources::Resources;

/// What one process says once it has loaded a chain's models.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Loaded {
    pub(crate) infos: Vec<ModelInfo>,
    /// How many rows it takes to keep them busy.
    pub(crate) rows_wanted: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum LoadReply {
    Loaded(Loaded),
    /// A Python stage raised an exception as it loaded. A plan's error would not keep the lines.
    Raised {
        cause: String,
        is_out_of_memory: bool,
        tracebacks: Vec<Traceback>,
    },
    /// These follow `Loaded`, for as long as the command listens.
    Traceback(Traceback),
}

async fn load(resources: &Resources, specs: &[ModelSpec]) -> Result<Loaded> {
    resources.models.forget_stale(specs);
    // Loading one of them must not unload another that has been idle.
    let _held = Vec::from_iter(specs.iter().filter_map(|spec| resources.models.if_loaded(spec)));
    let all = specs.iter().map(|spec| resources.models.get(spec, resources.threads()));
    let all = all.collect::<std::io::Result<Vec<_>>>()?;
    let ready = try_join_all(all.iter().map(|served| served.ready())).await?;
    // Their time unused starts now.
    specs.iter().try_for_each(|spec| resources.models.get(spec, resources.threads()).map(drop))?;
    Ok(Loaded {
        rows_wanted: ready.iter().map(|(info, replicas)| rows_wanted(info, *replicas)).sum(),
        infos: ready.iter().map(|(info, _)| ModelInfo::clone(info)).collect(),
    })
}

/// Says how loading went, and then passes on the models' tracebacks. It never ends.
pub(crate) fn load_here(
    resources: Arc<Resources>,
    specs: Vec<ModelSpec>,
) -> impl Stream<Item = Result<LoadReply>> {
    let replies = async move {
        let mut tracebacks = resources.models.listeners.listen(&specs);
        let first = match load(&resources, &specs).await {
            Ok(loaded) => Ok(LoadReply::Loaded(loaded)),
            Err(error) if tracebacks.is_empty() => Err(error),
            Err(error) => Ok(LoadReply::Raised {
                cause: error.message().into(),
                is_out_of_memory: is_out_of_memory(&error),
                tracebacks: std::iter::from_fn(|| tracebacks.try_recv().ok()).collect(),
            }),
        };
        let later = stream::poll_fn(move |context| tracebacks.poll_recv(context));
        stream::iter([first]).chain(later.map(|traceback| Ok(LoadReply::Traceback(traceback))))
    };
    stream::once(replies).flatten()
}
