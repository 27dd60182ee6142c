//! Prints the plan that a flow's pieces would have, without running any.

use std::any::Any;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use pipeline_flow::{Decoding, Flow, Sink};
use pipeline_runtime::scheduler::Site;

use super::Engine;
use super::planner::{Allowance, Blueprint, Ending, Piece};
use crate::chain::Chain;
use crate::error::{Error, Result};
use crate::shard::tabulate::Tabulate;
use crate::step::Step;
use crate::steps::scan::Scan;

impl Engine {
    /// The nodes that a flow's rows go through on their way to a table, from the first, under the
    /// processes that run them. It is for people to read, and the format may change.
    ///
    /// # Errors
    /// As for [`Engine::load`].
    pub async fn explain(&self, flow: &Flow) -> Result<String> {
        let mut chain = Chain::clone(&self.load(flow).await?.chain);
        if let Sink::Table(table) = &flow.sink
            && let Some(features) = &table.features
        {
            chain.add_sink_decoding(features.clone());
        }
        let placement = self.placement();
        let mut allowance = Allowance::default();
        if placement.mode.decoding == Decoding::Eager {
            let room = self.room_for_each(&chain.sites[0]).await?;
            allowance.ahead_bytes = Some(placement.cache_limit.unwrap_or(room) as usize);
        }
        let no_rows = RecordBatch::new_empty(Schema::empty().into());
        let batch_size = self.batch_size(&chain);
        let piece = Piece::new(&chain.into(), no_rows, batch_size, Ending::Table(Tabulate::Table));
        let blueprint = Blueprint::of(&piece, &allowance).map_err(Error::from_engine)?;
        let mut lines = vec![format!("Plan, as {}", placement.mode)];
        for nodes in blueprint.steps.chunk_by(|(site, _), (next_site, _)| site == next_site) {
            lines.push(format!("  {}", self.describe(&piece.chain.sites[nodes[0].0])));
            lines.extend(nodes.iter().map(
                |(_, step)| match (&**step as &dyn Any).downcast_ref() {
                    // Its own line counts the rows of one piece, and this piece has none.
                    Some(Scan(rows)) => {
                        format!("    {}: batch_size={}", Scan::NAME, rows.batch_size)
                    }
                    None => format!("    {}: {step}", step.name()),
                },
            ));
        }
        Ok(lines.join("\n"))
    }

    fn describe(&self, site: &Site) -> String {
        let numbers = Vec::from_iter(site.workers.iter().map(usize::to_string));
        match &numbers[..] {
            _ if *site == self.client_site() => "In this process".into(),
            [one] => format!("On worker {one}"),
            _ => format!("On workers {}", numbers.join(", ")),
        }
    }
}
