//! `select`: which of the input's columns and the steps' outputs go on. The table's own always do.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, StructArray};
use datafusion::common::plan_err;
use datafusion::error::Result;
use pipeline_datasets::input::column::INPUT_COLUMNS;
use pipeline_datasets::output::{Media, table};

use super::view::{
    DURATION, as_decoded, is_duration, own_columns, position, put_text_first, unknown_column,
};
use crate::columns::{batch, named, set};
use crate::row_columns::OUTPUT_PREFIX;
use crate::shard::table::output_names;
use crate::steps::infer::{GENERATED, MEDIA};

/// Checks the names, and returns those whose values it may need. It only passes the others on.
pub(super) fn check(names: &[String]) -> Result<BTreeSet<String>> {
    if names.is_empty() {
        return plan_err!("it names no column");
    }
    Ok(names.iter().filter(|name| is_duration(name)).map(|_| DURATION.into()).collect())
}

#[derive(Default)]
pub(super) struct Selection {
    /// The index of each of the input's columns that stays, and the name that the table has for it.
    own: Vec<(usize, String)>,
    outputs: Vec<String>,
    /// Whether the audio's length, which is no column yet, becomes one.
    adds_duration: bool,
}

impl Selection {
    pub(super) fn plan(names: &[String], no_rows: &RecordBatch) -> Result<Self> {
        let shown = as_decoded(no_rows)?;
        let own = Vec::from_iter(own_columns(no_rows)?.into_iter().map(|(name, _)| name));
        let outputs = output_names(no_rows);
        let has_media =
            [GENERATED, MEDIA].iter().any(|name| no_rows.column_by_name(name).is_some());
        let always_stays = |name: &str| {
            shown.column_by_name(name).is_some()
                || table::NAMES.contains(&name)
                || has_media && Media::ALL.map(Media::column).contains(&name)
        };
        let mut selection = Self::default();
        for name in names {
            if let Some(index) = position(&outputs, name) {
                selection.keep_output(&outputs[index]);
            } else if let Some(index) = position(&own, name) {
                if selection.own.iter().all(|(kept, _)| *kept != index) {
                    selection.own.push((index, own[index].clone()));
                }
            } else if is_duration(name) {
                selection.adds_duration = true;
            } else if !always_stays(name) {
                return Err(unknown_column(name, &shown));
            }
        }
        // The sink needs these outputs.
        let is_needed = |name: &str| name == table::TEXT || table::FRAME_COLUMNS.contains(&name);
        outputs.iter().filter(|name| is_needed(name)).for_each(|name| selection.keep_output(name));
        Ok(selection)
    }

    fn keep_output(&mut self, name: &str) {
        let name = format!("{OUTPUT_PREFIX}{name}");
        if !self.outputs.contains(&name) {
            self.outputs.push(name);
        }
    }

    pub(super) fn apply(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let mut columns = named(rows);
        columns.retain(|(name, _)| !name.starts_with(OUTPUT_PREFIX));
        columns.extend(self.outputs.iter().map(|name| (name.clone(), Arc::clone(&rows[name]))));
        if self.adds_duration {
            let seconds = Arc::clone(&as_decoded(rows)?[DURATION]);
            columns.push((format!("{OUTPUT_PREFIX}{DURATION}"), seconds));
        }
        put_text_first(&mut columns);
        let all = rows[INPUT_COLUMNS].as_struct();
        // A column keeps the name that it was chosen by, even if its rival for another has gone.
        let kept = self.own.iter().map(|(index, name)| {
            let field = all.fields()[*index].as_ref().clone().with_name(name);
            (field, Arc::clone(all.column(*index)))
        });
        let (fields, arrays): (Vec<_>, Vec<_>) = kept.unzip();
        let own = StructArray::try_new_with_length(fields.into(), arrays, None, rows.num_rows())?;
        set(&mut columns, INPUT_COLUMNS, Arc::new(own));
        batch(columns)
    }
}
