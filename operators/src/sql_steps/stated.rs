//! Choosing rows by the durations that their input states, without losing those that it misstates.
//!
//! Each row that they keep is tested again on its real length, and a sample of the others is measured.

use arrow::array::{Array, BooleanArray, Float64Array, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use pipeline_datasets::epoch_order;
use pipeline_datasets::input::Prober;
use pipeline_datasets::input::column::MORE_VOICES;
use pipeline_datasets::output::table::SAMPLE_RATE;
use pipeline_datasets::storage::Storage;

use super::filter::Filter;
use super::view::{DURATION, decoded_seconds, undecoded, with_lengths};
use crate::columns::named;
use crate::shard::lengths::{PLANNING_SLACK_S, as_seconds, measure};

/// Of the rows of a shard that their stated durations drop, so many are measured.
pub(super) const CHECKED_ROWS: usize = 16;

/// What measuring a dropped row showed.
struct Retest {
    is_readable: bool,
    /// How far its stated duration is from its real length.
    error_s: f64,
    passes: bool,
}

impl Filter {
    /// Which rows are worth decoding, after measuring `sample_size` of those that their stated
    /// durations drop. `None` is all.
    pub(crate) fn keeps_after_checking(
        &self,
        rows: &RecordBatch,
        sample_size: usize,
    ) -> Result<Option<BooleanArray>> {
        if !self.has_early_parts() {
            return Ok(None);
        }
        let (mut keeps, dropped) = self.keeps_as_stated(rows)?;
        for row in self.worth_decoding(rows, &dropped, sample_size)? {
            keeps[row as usize] = true;
        }
        Ok(Some(keeps.into()))
    }

    /// The rows that their stated durations drop, and that are worth decoding all the same.
    pub(crate) fn wrongly_dropped(&self, rows: &RecordBatch) -> Result<Vec<u32>> {
        let (_, dropped) = self.keeps_as_stated(rows)?;
        self.worth_decoding(rows, &dropped, CHECKED_ROWS)
    }

    /// Whether a shard's `table` has a row whose real length fails where its stated one passed.
    pub(crate) fn has_wrongly_kept(&self, table: &RecordBatch) -> Result<bool> {
        let Some(condition) = &self.stated else { return Ok(false) };
        let real = decoded_seconds(&named(table))?;
        let is_known = |name: &str| !self.outputs.iter().any(|output| output == name);
        let known = named(table).into_iter().take_while(|(name, _)| name != SAMPLE_RATE);
        let shown = with_lengths(known.filter(|(name, _)| is_known(name)).collect(), Some(&real))?;
        let passes = condition.values(&shown)?;
        let mut verdicts = passes.iter().zip(&real);
        Ok(verdicts.any(|(passes, real)| real.is_some() && passes == Some(false)))
    }

    /// Which rows pass if stated durations are believed, and those that only their duration drops.
    fn keeps_as_stated(&self, rows: &RecordBatch) -> Result<(Vec<bool>, Vec<u32>)> {
        let shown = undecoded(rows, &self.outputs, None)?;
        let mut keeps = match &self.early {
            Some(condition) => self.keeps(condition, &shown, rows)?.values().iter().collect(),
            None => vec![true; rows.num_rows()],
        };
        let Some(condition) = &self.stated else { return Ok((keeps, Vec::new())) };
        let passes = self.keeps(condition, &shown, rows)?;
        let fails = |&row: &usize| keeps[row] && !passes.value(row);
        // Where no duration is stated, only decoding can tell.
        let dropped = (0..keeps.len()).filter(fails).filter(|&row| shown[DURATION].is_valid(row));
        let dropped: Vec<u32> = dropped.map(|row| row as u32).collect();
        dropped.iter().for_each(|&row| keeps[row as usize] = false);
        Ok((keeps, dropped))
    }

    /// Measures a sample of the `dropped` rows, which depends only on their number. If it shows a
    /// wrong duration, they are all measured. Those that then pass, or can't be read, are returned.
    fn worth_decoding(
        &self,
        rows: &RecordBatch,
        dropped: &[u32],
        sample_size: usize,
    ) -> Result<Vec<u32>> {
        // A prompt's file is a voice, whose length its `duration` need not be.
        let are_prompts = rows.column_by_name(MORE_VOICES).is_some();
        let Some(condition) = self.stated.as_ref().filter(|_| !dropped.is_empty() && !are_prompts)
        else {
            return Ok(Vec::new());
        };
        let retest = |chosen: Vec<u32>, is_exact: bool| -> Result<Vec<Retest>> {
            let rows = take_record_batch(rows, &UInt32Array::from(chosen))?;
            let prober = Prober::new(&Storage::default(), is_exact, None);
            let real =
                measure(&prober, &rows).map_err(|outage| exec_datafusion_err!("{outage}"))?;
            let real = Float64Array::from(real);
            let stated = as_seconds(&undecoded(&rows, &self.outputs, None)?[DURATION])?;
            let shown = undecoded(&rows, &self.outputs, Some(&real))?;
            let passes = self.keeps(condition, &shown, &rows)?;
            let of_row = |((real, stated), passes): ((Option<f64>, Option<f64>), bool)| Retest {
                is_readable: real.is_some(),
                error_s: real.zip(stated).map_or(0.0, |(real, stated)| (real - stated).abs()),
                passes,
            };
            Ok(real.iter().zip(&stated).zip(passes.values()).map(of_row).collect())
        };
        let places = epoch_order(dropped.len() as u32, Some(0), 0).into_iter().take(sample_size);
        let sample = retest(places.map(|place| dropped[place as usize]).collect(), false)?;
        if !sample.iter().any(|row| row.passes || row.error_s > PLANNING_SLACK_S) {
            return Ok(Vec::new());
        }
        let all = dropped.iter().zip(retest(dropped.into(), true)?);
        Ok(all.filter(|(_, row)| row.passes || !row.is_readable).map(|(&row, _)| row).collect())
    }
}
