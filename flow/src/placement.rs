//! Where a flow runs.

use std::time::Duration;

use pipeline_stage::{Device, ModelSpec};
use serde::{Deserialize, Serialize};

use crate::flow::Model;
use crate::mode::{Decoding, Layout, Mode};
use crate::workers::Workers;

/// Where and how a flow's work is done. It decides the speed, and never the result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placement {
    /// The workers that there are.
    pub workers: Workers,
    /// Which processes decode, and which run the models that have no [`Site`] of their own.
    pub mode: Mode,
    /// One for each of the flow's models, in order. A model that has none gets the defaults.
    pub models: Vec<ModelPlacement>,
    /// The client's threads where there are workers too; one for each core if `None`.
    pub client_threads: Option<usize>,
    /// The rows that are decoded together, where the sink does not say.
    pub batch_size: usize,
    /// The memory that lazy decoding may spend ahead of its consumer. `None` goes by the threads.
    pub prefetch_bytes: Option<usize>,
    /// The memory that eager decoding may take, over all workers; 80% of what is free if `None`.
    pub cache_limit: Option<u64>,
    /// How long an outage of storage, or a model's lack of disk or memory, is waited out.
    pub outage_wait: Duration,
    /// Ends the run when a worker fails, instead of giving its work to another. A measurement that
    /// went on without a worker would be of another placement.
    pub fails_fast: bool,
}

impl Placement {
    /// Lazy decoding beside the models, on `workers` if there are any.
    pub fn new(workers: Workers) -> Self {
        let layout =
            if matches!(workers, Workers::Threads(_)) { Layout::Local } else { Layout::Cluster };
        Self {
            workers,
            mode: Mode { decoding: Decoding::Lazy, layout },
            models: Vec::new(),
            client_threads: None,
            batch_size: 32,
            prefetch_bytes: None,
            cache_limit: None,
            outage_wait: Duration::from_secs(15),
            fails_fast: false,
        }
    }

    /// The flow's model number `index`, as this places it.
    pub fn spec(&self, index: usize, model: &Model) -> ModelSpec {
        let placed = self.models.get(index).cloned().unwrap_or_default();
        let mut spec = ModelSpec::new(&model.name);
        spec.code = model.code.clone();
        spec.random_weights = model.random_weights;
        spec.options = model.options.clone();
        spec.default_options = model.default_options.clone();
        spec.precision = model.precision;
        spec.device = placed.device;
        spec.features_on_device = placed.features_on_device;
        spec.batch_size = placed.batch_size;
        spec.batch_seconds = placed.batch_seconds;
        spec.batch_tokens = placed.batch_tokens;
        spec.max_wait = placed.max_wait;
        spec.replicas = placed.replicas;
        spec.streams = placed.streams;
        spec.timeout = placed.timeout;
        spec.halves_batch = placed.halves_batch;
        spec.outage_wait_s = self.outage_wait.as_secs_f64();
        spec
    }
}

impl Default for Placement {
    fn default() -> Self {
        Self::new(Workers::default())
    }
}

/// The processes that run one model.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Site {
    /// Those that the placement's [`Layout`] gives to models.
    #[default]
    Auto,
    /// The client.
    Client,
    /// These workers. Each is named by its address, or by its number among the workers, from 0.
    Workers(Vec<String>),
}

/// Where and how one model runs. The other fields are those of a [`ModelSpec`], which explains them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "ModelSpec has the same fields")]
pub struct ModelPlacement {
    /// The processes that run it.
    pub site: Site,
    pub device: Device,
    pub features_on_device: bool,
    pub batch_size: Option<usize>,
    pub batch_seconds: Option<f64>,
    pub batch_tokens: Option<usize>,
    pub max_wait: Duration,
    pub replicas: Option<usize>,
    pub streams: Option<usize>,
    pub timeout: Duration,
    pub halves_batch: bool,
}

impl From<&ModelSpec> for ModelPlacement {
    fn from(spec: &ModelSpec) -> Self {
        Self {
            site: Site::Auto,
            device: spec.device,
            features_on_device: spec.features_on_device,
            batch_size: spec.batch_size,
            batch_seconds: spec.batch_seconds,
            batch_tokens: spec.batch_tokens,
            max_wait: spec.max_wait,
            replicas: spec.replicas,
            streams: spec.streams,
            timeout: spec.timeout,
            halves_batch: spec.halves_batch,
        }
    }
}

impl Default for ModelPlacement {
    fn default() -> Self {
        Self::from(&ModelSpec::new(""))
    }
}

#[cfg(test)]
mod tests {
    use pipeline_stage::Precision;

    use super::*;

    #[test]
    fn a_spec_survives_being_split_into_a_model_and_its_placement() {
        let mut spec = ModelSpec::new("whisper");
        spec.random_weights = true;
        spec.options.insert("language".into(), "de".into());
        spec.default_options.insert("max_new_tokens".into(), "9".into());
        spec.precision = Some(Precision::Bf16);
        spec.device = Device::Cuda(Some(1));
        spec.features_on_device = true;
        spec.batch_size = Some(2);
        spec.batch_seconds = Some(3.0);
        spec.batch_tokens = Some(4);
        spec.max_wait = Duration::from_secs(5);
        spec.replicas = Some(6);
        spec.streams = Some(7);
        spec.timeout = Duration::from_secs(8);
        spec.halves_batch = false;
        let models = vec![ModelPlacement::default(), ModelPlacement::from(&spec)];
        let placement = Placement { models, ..Placement::default() };
        assert_eq!(placement.spec(1, &Model::from(&spec)), spec);
        assert_eq!(placement.spec(0, &Model::from(&spec)).device, Device::Auto);
    }
}
