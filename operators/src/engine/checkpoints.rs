//! The points in a job's plan at which rows are kept for an update, or taken up by one.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;

use crate::chain::Chain;
use crate::checkpoint::{Checkpoint, Unchanged};
use crate::shard::source_check::SourceCheck;
use crate::shard::write::Write;
use crate::sql_steps::SqlStep;
use crate::step::{AnyStep, Rows, Step};
use crate::steps::ahead::DecodeAhead;
use crate::steps::decode::Decode;
use crate::steps::measure::Measure;
use crate::steps::scan::Scan;
use crate::steps::stamp::Stamp;

/// These nodes depend on the placement, and change no row.
const PASSIVE: [&str; 5] =
    [Scan::NAME, Stamp::NAME, DecodeAhead::NAME, SourceCheck::NAME, Write::NAME];

/// A place before a filter, before the reading of audio for SQL or for the writer, or at the end.
#[derive(Debug, Clone)]
pub(crate) struct Point {
    /// The nodes before it. In two plans that differ only in their filters' SQL, the points of one
    /// name see the same rows, as far as those filters agree. It is stored.
    pub(crate) name: String,
    /// How many of the flow's steps come before it.
    pub(crate) steps_before: usize,
    pub(crate) is_before_filter: bool,
    /// Whether nothing but SQL comes before it, so that its rows cost nothing to make again.
    pub(crate) is_leading: bool,
    /// Whether a job keeps the rows that pass it.
    pub(crate) is_stored: bool,
    /// The index of the node after it.
    node: usize,
}

impl Point {
    /// The nodes before it, without the flow's steps from that index on.
    pub(crate) fn nodes_without_steps_from(&self, step: usize) -> Vec<&str> {
        let mut steps = 0;
        let is_kept = |name: &&str| {
            let is_step = !is_reading(&format!("{name}Exec"));
            steps += usize::from(is_step);
            !is_step || steps <= step
        };
        self.name.split_whitespace().filter(is_kept).collect()
    }
}

/// Whether that node reads audio for another, and is none of the flow's steps.
fn is_reading(name: &str) -> bool {
    name == Decode::NAME || name == Measure::NAME
}

/// The points of a plan, in order.
fn points(nodes: &[(usize, AnyStep)]) -> Vec<Point> {
    let active = nodes.iter().enumerate().filter(|(_, (_, step))| !PASSIVE.contains(&step.name()));
    let active = Vec::from_iter(active.map(|(node, (_, step))| (node, step)));
    let names = Vec::from_iter(active.iter().map(|(_, step)| step.name()));
    let end = nodes.iter().position(|(_, step)| step.name() == Write::NAME).unwrap_or(nodes.len());
    let mut points = Vec::new();
    for index in 0..=active.len() {
        let (before, after) = names.split_at(index);
        let next = active.get(index);
        let is_before_filter = next.is_some_and(|(_, step)| {
            step.name() == SqlStep::NAME && step.output_rows() == Rows::Fewer
        });
        let is_before_reading =
            matches!(after, [name] | [name, SqlStep::NAME, ..] if is_reading(name));
        let is_leading = before.iter().all(|&name| name == SqlStep::NAME);
        let follows_work = before.iter().any(|&name| name != SqlStep::NAME && !is_reading(name));
        if is_before_filter || is_before_reading || next.is_none() {
            points.push(Point {
                name: Vec::from_iter(before.iter().map(|name| name.trim_end_matches("Exec")))
                    .join(" "),
                steps_before: before.iter().filter(|name| !is_reading(name)).count(),
                is_before_filter,
                is_leading,
                is_stored: is_before_filter && !is_leading || is_before_reading && follows_work,
                node: next.map_or(end, |(node, _)| *node),
            });
        }
    }
    points
}

/// Each point of a plan over such `input`, with the columns that rows have there.
pub(super) fn with_schemas(
    nodes: &[(usize, AnyStep)],
    input: SchemaRef,
) -> Result<Vec<(Point, SchemaRef)>> {
    let with_schema = |point: Point| {
        let mut before = nodes[..point.node].iter();
        let schema =
            before.try_fold(Arc::clone(&input), |schema, (_, step)| step.output_schema(schema));
        Ok((point, schema?))
    };
    points(nodes).into_iter().map(with_schema).collect()
}

/// Adds checkpoints to a shard's plan. `restored` has the rows that start at some points, by name.
pub(super) fn insert(
    nodes: &mut Vec<(usize, AnyStep)>,
    input: &RecordBatch,
    chain: &Chain,
    restored: &[(String, RecordBatch)],
) -> Result<()> {
    for Point { name, is_stored, node, .. } in points(nodes).into_iter().rev() {
        let rows = restored.iter().find(|(point, _)| *point == name).map(|(_, rows)| rows);
        if is_stored || rows.is_some() {
            let unchanged = is_stored.then(|| Unchanged::of(input.schema_ref(), chain));
            let site = nodes[node].0;
            nodes.insert(node, (site, Arc::new(Checkpoint::new(name, unchanged, rows)?)));
        }
    }
    Ok(())
}
