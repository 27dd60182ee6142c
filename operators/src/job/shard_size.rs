//! Chooses how many rows a shard has, so that each is a short stretch of work.
//!
//! A job that is stopped loses the shards under way, and each shard costs a file and a plan.

use std::time::Duration;

use pipeline_flow::{Flow, Sink, Source};
use pipeline_runtime::scheduler::Demand;
use pipeline_stage::Device;
use tokio::runtime::Handle;

use super::prepare::Prepared;
use crate::engine::{MOST_PIECES, default_piece_rows, rows_by_length, rows_of_long_recordings};

/// Models on a CPU gain little from a full batch of long recordings, and all of it would be lost.
const CPU_AUDIO_UNDER_WAY_S: f64 = 2.0 * 3600.0;
/// Rows without audio are tried for so long, or until so many are done.
const TRIAL_TIME: Duration = Duration::from_millis(500);
const TRIAL_ROWS: u64 = 4096;
/// If the trial gets that far, a shard of this many rows takes some seconds at most.
const QUICK_ROWS: usize = 1 << 15;
/// A job has about this many shards at least, to share among workers.
const FEWEST_SHARDS: u64 = 32;

impl Prepared {
    /// The input rows in each shard of a new job.
    pub(super) fn shard_rows(&self) -> usize {
        if let Some(rows) = self.output.shard_rows {
            return rows;
        }
        let rows = self.input.estimated_rows();
        let usual = default_piece_rows(rows, self.settings.writes_frames);
        if let Some(few) = self.rows_of_recordings() {
            return few.min(usual);
        }
        let large = QUICK_ROWS.min((rows / FEWEST_SHARDS) as usize);
        let chosen = if large > usual && self.has_quick_rows() { large } else { usual };
        chosen.next_multiple_of(self.chain.function_batch())
    }

    /// The rows in a shard, if they are long recordings or segments of them.
    fn rows_of_recordings(&self) -> Option<usize> {
        let of_segments = self.input.description().segment.map(|_| {
            let fewest = (self.input.estimated_rows() / MOST_PIECES) as usize;
            rows_by_length(&self.chain, self.row_seconds).max(fewest)
        });
        rows_of_long_recordings(&self.chain, self.row_seconds).or(of_segments)
    }

    /// How many shards of so many `rows` are under way at once.
    pub(super) fn demand(&self, rows: usize) -> Demand {
        let usual = Demand::of(rows);
        let is_on_cpu = self.chain.models().all(|model| model.info.device == Device::Cpu);
        if !is_on_cpu || self.rows_of_recordings().is_none() {
            return usual;
        }
        let shards = (CPU_AUDIO_UNDER_WAY_S / (rows as f64 * self.row_seconds)) as usize;
        let streams =
            self.chain.models().map(|model| model.spec.replicas.unwrap_or(1) * model.info.streams);
        let busy = streams.max().unwrap_or(1).div_ceil(rows);
        Demand { most_for_models: shards.max(busy).min(usual.most_for_models), ..usual }
    }

    /// Nothing but a trial tells a trivial function from a call to a server.
    fn has_quick_rows(&self) -> bool {
        let has_audio = self.chain.stages.iter().any(|stage| stage.features.is_some());
        if has_audio || !self.settings.is_table_only {
            return false;
        }
        let flow = Flow {
            source: Source { limit: Some(TRIAL_ROWS), ..self.flow.source.clone() },
            sink: Sink::Table(Box::default()),
            ..self.flow.clone()
        };
        let trial = async {
            let mut run = self.engine.run(&flow).await.ok()?;
            let all = async {
                while run.next_batch().await.ok()?.is_some() {}
                Some(())
            };
            tokio::time::timeout(TRIAL_TIME, all).await.ok()?
        };
        Handle::current().block_on(trial).is_some()
    }
}
