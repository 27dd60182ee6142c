//! How a job's filters differ from those under which some earlier shards were made.

use arrow::datatypes::SchemaRef;
use pipeline_datasets::output::{JobFile, table};
use pipeline_flow::StepSpec;

use crate::chain::{Chain, Sql, Stage};
use crate::engine::{Point, shard_points};
use crate::error::{Error, Result};
use crate::job::prepare::Prepared;
use crate::sql_steps;

/// One `where` step that has other SQL, or a last one that was added or taken away.
pub(super) struct FilterChange {
    /// Its index among the flow's steps.
    pub(super) step: usize,
    pub(super) was: Option<Sql>,
    pub(super) is: Option<Sql>,
    /// The index of the point whose stored rows can show where the two disagree, if any can.
    pub(super) point: Option<usize>,
}

pub(super) struct FilterChanges {
    /// In the order of their steps.
    pub(super) list: Vec<FilterChange>,
    /// Those of the job's plan as it is now, with the columns that rows have there.
    pub(super) points: Vec<(Point, SchemaRef)>,
    /// The name of the earlier plan's last point, whose rows are those of the table.
    pub(super) earlier_end: String,
}

impl FilterChanges {
    pub(super) fn since(prepared: &Prepared, job: &JobFile) -> Result<Self> {
        let Prepared { chain, settings, .. } = prepared;
        let conditions = prepared.settings_of(job)?.conditions_since(settings, chain.stages.len());
        let mut earlier = Chain::clone(chain);
        let mut list = Vec::new();
        let mut are_known = true;
        for changed in conditions.unwrap_or_default() {
            let step = changed.step;
            let is = chain.stages.get(step).and_then(Stage::sql).cloned();
            let label = is.as_ref().map_or("where".into(), |sql| sql.label.clone());
            let was = changed
                .was
                .map(|sql| sql_steps::build(&StepSpec::Where(sql), label))
                .transpose()?;
            let stage = was.clone().map(|sql| Stage::of_sql(sql, chain.writer_site));
            earlier.stages.splice(step..earlier.stages.len().min(step + 1), stage);
            are_known &= !changed.has_secret;
            list.push(FilterChange { step, was, is, point: None });
        }
        let no_rows = prepared.no_rows()?;
        let points = shard_points(no_rows.clone(), chain, settings).map_err(Error::from_engine)?;
        // The earlier SQL may name a column that the input has lost.
        let earlier_points = shard_points(no_rows, &earlier, settings).unwrap_or_default();
        if are_known && reads_alike(&points, &earlier_points) {
            let has_files = settings.audio_format.is_some();
            for change in list.iter_mut().filter(|change| change.can_be_tested(has_files)) {
                let own = if change.is.is_some() { &points } else { &earlier_points };
                let name = own.iter().find_map(|(point, _)| {
                    (point.is_before_filter && point.steps_before == change.step)
                        .then_some(&point.name)
                });
                change.point = points.iter().position(|(point, _)| Some(&point.name) == name);
            }
        }
        let earlier_end =
            earlier_points.last().map(|(point, _)| point.name.clone()).unwrap_or_default();
        Ok(Self { list, points, earlier_end })
    }
}

impl FilterChange {
    /// Features are not stored, and a table's warnings tell of clipping in its audio files too.
    fn can_be_tested(&self, has_audio_files: bool) -> bool {
        let reads =
            |name: &str| self.was.iter().chain(&self.is).any(|sql| sql.reads.contains(name));
        !(reads(table::FEATURES) || has_audio_files && reads(table::WARNING))
    }
}

/// Whether two plans read audio at the same places, but for a last filter that only one has. If
/// they don't, even a row that both keep may differ.
fn reads_alike(first: &[(Point, SchemaRef)], second: &[(Point, SchemaRef)]) -> bool {
    let (Some((first, _)), Some((second, _))) = (first.last(), second.last()) else { return false };
    let steps = first.steps_before.min(second.steps_before);
    first.nodes_without_steps_from(steps) == second.nodes_without_steps_from(steps)
}
