//! What a finished plan's metrics say, from this process and from workers.

use std::time::Duration;

use datafusion::physical_plan::metrics::Metric;
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::error::{Error, Result};
use crate::nodes::{NODE_LABEL, PROCESS_LABEL, Plan};

/// The names of the metrics behind [`StageTimes`].
pub(crate) mod metric {
    pub(crate) const READ: &str = "read_cpu";
    pub(crate) const READ_WALL: &str = "read_wall";
    pub(crate) const DECODE: &str = "decode_cpu";
    pub(crate) const RESAMPLE: &str = "resample_cpu";
    pub(crate) const FEATURES: &str = "features_cpu";
    pub(crate) const BATCH: &str = "batch_cpu";
}

/// What one run of a plan did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Report {
    /// The plan with its metrics, for people to read. The format may change.
    pub plan: String,
    /// Each node in each process that ran it, from the source up.
    pub stages: Vec<Stage>,
    /// Time by kind of work, over all threads and processes.
    pub times: StageTimes,
}

/// One plan node in one process, as that process reported it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stage {
    /// The node's name, such as `DecodeExec`.
    pub node: String,
    /// `host/pid`.
    pub process: String,
    /// The rows that it emitted there.
    pub rows: u64,
}

/// CPU time by kind of work.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct StageTimes {
    /// Opening and reading files.
    pub read: Duration,
    /// Turning bytes into samples.
    pub decode: Duration,
    /// Changing the sample rate.
    pub resample: Duration,
    /// Computing features.
    pub features: Duration,
    /// Copying rows into batches, and padding them.
    pub batch: Duration,
    /// Not CPU time: how long reads took by the clock, waiting for storage or a core included.
    pub read_wall: Duration,
}

impl Report {
    pub(crate) async fn of(plan: &Plan) -> Result<Self> {
        let (plan, text) = Cluster::with_remote_metrics(plan).await.map_err(Error::from_engine)?;
        let mut report = Self { plan: text, ..Self::default() };
        report.visit(&plan);
        Ok(report)
    }

    /// Adds the nodes of `plan` that lie above `reported`, and ran in this process.
    pub(crate) fn add_above(&mut self, plan: &Plan, reported: &Plan) {
        if !std::sync::Arc::ptr_eq(plan, reported) {
            plan.children().into_iter().for_each(|child| self.add_above(child, reported));
            plan.metrics().unwrap_or_default().iter().for_each(|metric| self.add(metric));
        }
    }

    fn visit(&mut self, plan: &Plan) {
        plan.children().into_iter().for_each(|child| self.visit(child));
        plan.metrics().unwrap_or_default().iter().for_each(|metric| self.add(metric));
    }

    fn add(&mut self, metric: &Metric) {
        let amount = metric.value().as_usize() as u64;
        let label = |name: &str| {
            metric.labels().iter().find(|label| label.name() == name).map(|label| label.value())
        };
        if let (Some(node), Some(process)) = (label(NODE_LABEL), label(PROCESS_LABEL)) {
            match self
                .stages
                .iter_mut()
                .find(|stage| stage.node == node && stage.process == process)
            {
                Some(stage) => stage.rows += amount,
                None => self.stages.push(Stage {
                    node: node.into(),
                    process: process.into(),
                    rows: amount,
                }),
            }
        }
        let total = match metric.value().name() {
            metric::READ => &mut self.times.read,
            metric::READ_WALL => &mut self.times.read_wall,
            metric::DECODE => &mut self.times.decode,
            metric::RESAMPLE => &mut self.times.resample,
            metric::FEATURES => &mut self.times.features,
            metric::BATCH => &mut self.times.batch,
            _ => return,
        };
        *total += Duration::from_nanos(amount);
    }
}
