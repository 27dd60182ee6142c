//! The settings of where a model computes, and in how many copies.

use clap::Args;
use pipeline_stage::{Device, ModelSpec};
use serde::{Deserialize, Serialize};

use crate::values::{Copies, MAX_BATCH, Streams, Threads};

/// Where a model's features are computed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "clap would show the variants' docs as help")]
pub enum FeaturesOn {
    Cpu,
    #[serde(alias = "cuda")]
    #[value(alias = "cuda")]
    Gpu,
}

/// One device, and one number of replicas and streams.
#[derive(Args, Deserialize, Debug, Clone, Default, PartialEq)]
#[command(next_help_heading = "Model")]
#[group(skip)]
pub struct ModelPlacementFlags {
    /// auto, cpu, cuda for every GPU, or cuda:N [default: auto]
    #[arg(long, value_name = "NAME")]
    device: Option<Device>,
    /// cpu, or gpu to have the model compute its features on its own device [default: cpu]
    #[arg(long, value_name = "NAME", hide_possible_values = true)]
    features_on: Option<FeaturesOn>,
    /// Model processes, here or on each worker [default: 1, or one for each GPU]
    #[arg(long, value_name = "N")]
    replicas: Option<Copies>,
    /// Batches that each process works on at once, with one copy of the weights [default: the model's]
    #[arg(long, value_name = "N")]
    streams: Option<Streams>,
}

impl ModelPlacementFlags {
    /// Whether any of these flags is given.
    pub fn are_given(&self) -> bool {
        *self != Self::default()
    }

    /// Changes what these flags and `batch_size` give, and leaves the rest.
    pub fn apply(&self, spec: &mut ModelSpec, batch_size: Option<usize>) {
        spec.device = self.device.unwrap_or(spec.device);
        if let Some(place) = self.features_on {
            spec.features_on_device = place == FeaturesOn::Gpu;
        }
        spec.replicas = self.replicas.map(usize::from).or(spec.replicas);
        spec.streams = self.streams.map(usize::from).or(spec.streams);
        spec.batch_size = batch_size.map(|size| size.min(MAX_BATCH)).or(spec.batch_size);
    }
}

/// For a benchmark of one device.
#[derive(Args, Deserialize, Debug, Clone)]
#[command(next_help_heading = "Placement")]
#[group(skip)]
pub struct OneDeviceFlags {
    /// The one device to measure: auto, cpu, cuda or cuda:N
    #[arg(long, value_name = "NAME", default_value = "auto")]
    pub device: Device,
    /// Threads, which the model's processes divide among them [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<Threads>,
}
