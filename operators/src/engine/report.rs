//! What a finished plan's metrics say, from this process and from workers.

use std::time::Duration;

use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::metrics::Metric;
use pipeline_datasets::output::StepTotals;
use serde::{Deserialize, Serialize};

use crate::cluster::{Collect, SendCounts, with_remote_metrics};
use crate::error::{Error, Result};
use crate::step::Step;
use crate::step::node::{NODE_LABEL, Node, PROCESS_LABEL, Plan};
use crate::step_summary::StepSummary;
use crate::timing::metric;

const INDENT: &str = "  ";

/// What one run of a flow did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Report {
    /// The plan with its metrics, for people to read. Where the run was many pieces that are alike,
    /// it is the plan of one of them. The format may change.
    pub plan: String,
    /// Each node in each process that ran it, from the source up.
    pub stages: Vec<Stage>,
    /// Time by kind of work, over all threads and processes.
    pub times: StageTimes,
    /// What each of the flow's steps did. It is empty for requests and for batches, and it leaves out
    /// the work of an attempt whose worker was lost.
    pub steps: Vec<StepSummary>,
    totals: Option<StepTotals>,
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
    /// Adds the last of a run's `pieces`, and the plan on the client that joined them, if one did.
    /// `titles` are the names of the flow's steps.
    pub(super) async fn finish(
        mut self,
        head: Option<&Plan>,
        pieces: &[Plan],
        titles: &[String],
    ) -> Result<Self> {
        let mut printed = Vec::new();
        for piece in pieces {
            printed.push(self.add_plan(piece).await?);
        }
        self.plan = match head {
            Some(head) => self.add_plan(head).await? + &indented(&printed.concat()),
            None => printed.into_iter().next().unwrap_or_default(),
        };
        self.steps = self.totals.iter().flat_map(|all| StepSummary::all(titles, all)).collect();
        Ok(self)
    }

    /// Adds a finished plan's counts and metrics, and returns its printed form.
    pub(super) async fn add_plan(&mut self, plan: &Plan) -> Result<String> {
        let log = plan.downcast_ref::<Node>().map(|last| last.meters.read());
        if let Some(log) = log.filter(|log| log.steps() > 0) {
            *self.totals.get_or_insert_default() += &log.totals();
        }
        self.add_metrics(plan).await
    }

    /// It goes from the source up.
    async fn add_metrics(&mut self, plan: &Plan) -> Result<String> {
        let plan = with_remote_metrics(plan).await.map_err(Error::from_engine)?;
        let mut text = DisplayableExecutionPlan::with_metrics(plan.as_ref()).one_line().to_string();
        for child in plan.children() {
            text += &indented(&Box::pin(self.add_metrics(child)).await?);
        }
        plan.metrics().unwrap_or_default().iter().for_each(|metric| self.add(metric));
        Ok(text)
    }

    fn add(&mut self, metric: &Metric) {
        let amount = metric.value().as_usize() as u64;
        let label = |name: &str| {
            metric.labels().iter().find(|label| label.name() == name).map(|label| label.value())
        };
        if let (Some(node), Some(process)) = (label(NODE_LABEL), label(PROCESS_LABEL))
            && ![Collect::NAME, SendCounts::NAME].contains(&node)
        {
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

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("{INDENT}{line}\n")).collect()
}
