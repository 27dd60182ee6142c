//! Rows that stand for a whole input, and how much there is of the whole.

use std::path::Path;
use std::time::{Duration, Instant};

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, filter_record_batch, take_record_batch};
use arrow::datatypes::UInt64Type;
use arrow::error::ArrowError;
use pipeline_audio::{Info, Ranged};
use serde::{Deserialize, Serialize};

use super::column::STORED;
use super::header::is_audio_path;
use super::probe::{Prober, is_audio, span_of};
use super::{Input, container, held_file, neighbourhood};
use crate::column::{ERROR, PATH, TEXT};
use crate::epoch::epoch_order;
use crate::error::{Error, Result};
use crate::manifest::Manifest;
use crate::storage::{Recording, Storage};
use crate::threads::map_on_threads;

const SAMPLE_ROWS: usize = 2048;
/// Of a longer input, only some pieces are parsed.
const PARSED_ROWS: u64 = 1 << 16;
/// The rows of a table's audio are read about this many at a time.
const RUN_ROWS: usize = 128;
const FILES_AT_ONCE: usize = 32;
/// A row's usual length is judged by so many rows, from among so many of the first.
const GLANCED_ROWS: usize = 16;
const GLANCED_HEAD: usize = 256;

/// What drawing a sample found out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Census {
    /// In the whole input. Exact unless it is long.
    pub input_rows: f64,
    /// Those of them that a filter keeps before decoding.
    pub kept_rows: f64,
    /// The part of the input that the sample was drawn from. It is under 1 if time ran out.
    pub share_seen: f64,
    /// Of each sampled row: seconds of audio, or bytes of a prompt. It is 0 if that can't be read.
    pub lengths: Vec<f64>,
    /// What is read for a mean row.
    pub bytes_per_row: f64,
    /// What it takes one thread to parse and filter an input row.
    pub parse_s_per_row: f64,
}

impl Input {
    /// Draws rows from all over the input, in about `time`, in an order in which any stretch has
    /// about the mean length. `keeps` says which rows a job would decode, or `None` for all.
    pub fn sample(
        &self,
        are_prompts: bool,
        time: Duration,
        keeps: impl Fn(&RecordBatch) -> std::result::Result<Option<BooleanArray>, String>,
    ) -> Result<(Manifest, Census)> {
        let start = Instant::now();
        let fault = |cause: ArrowError| Error::new(&self.location, cause);
        let (kept, mut census) = self.skim(start + time / 2, keeps)?;
        let kept = concat_batches(&self.schema(), &kept).map_err(fault)?;
        if kept.num_rows() == 0 {
            return Err(Error::new(&self.location, "no row that was read is kept for the job"));
        }
        let mut paths = kept[PATH].as_string::<i64>().iter().flatten();
        let run = if paths.next().and_then(neighbourhood).is_some() { RUN_ROWS } else { 1 };
        let runs = epoch_order(kept.num_rows().div_ceil(run) as u32, Some(0), 0).into_iter();
        let chosen = runs.flat_map(|index| (index * run as u32..).take(run));
        let chosen = chosen.filter(|&row| (row as usize) < kept.num_rows()).take(SAMPLE_ROWS);
        let rows =
            take_record_batch(&kept, &UInt32Array::from_iter_values(chosen)).map_err(fault)?;

        let sizes = measure(&rows, are_prompts, start + time)
            .map_err(|cause| Error::new(&self.location, cause))?;
        let lengths: Vec<f64> = sizes.iter().map(|(length, _)| *length).collect();
        let order = if run == 1 { balanced(&lengths) } else { (0..sizes.len() as u32).collect() };
        census.lengths = order.iter().map(|&row| lengths[row as usize]).collect();
        census.bytes_per_row = sizes.iter().map(|it| it.1).sum::<f64>() / sizes.len() as f64;
        let rows = take_record_batch(&rows, &UInt32Array::from(order)).map_err(fault)?;
        Ok((Manifest::of_pieces(rows, self.stored_features().cloned()), census))
    }

    /// The mean seconds of audio in some of the first rows, by their files' headers. It is 0 if they
    /// can't be read, which is for the work on those rows to report.
    pub fn row_seconds(&self) -> f64 {
        let mean = || {
            let head = self.pieces(GLANCED_HEAD).next()?.ok()?.rows();
            let has_audio = |&row: &u32| {
                head[PATH].is_valid(row as usize) || held_file(&head, row as usize).is_some()
            };
            let order = epoch_order(head.num_rows() as u32, Some(0), 0).into_iter();
            let chosen = UInt32Array::from_iter_values(order.filter(has_audio).take(GLANCED_ROWS));
            let sizes =
                measure(&take_record_batch(&head, &chosen).ok()?, false, Instant::now()).ok()?;
            Some(sizes.iter().map(|(seconds, _)| seconds).sum::<f64>() / sizes.len().max(1) as f64)
        };
        mean().unwrap_or(0.0)
    }

    /// Whether its first rows all name files of another kind, as a `path` column of documents does.
    pub fn names_other_files(&self) -> bool {
        let Some(Ok(head)) = self.pieces(GLANCED_ROWS).next() else { return false };
        let head = head.rows();
        let is_other = |path: &str| {
            let has_extension = Path::new(path).extension().is_some();
            has_extension
                && container(path) == path
                && !is_audio_path(path)
                && !is_audio(&Storage::default(), path)
        };
        let mut paths = head[PATH].as_string::<i64>().iter().flatten().peekable();
        head.column_by_name(STORED).is_none() && paths.peek().is_some() && paths.all(is_other)
    }

    /// The kept rows of evenly spaced pieces. It goes on past the deadline until it has one.
    fn skim(
        &self,
        deadline: Instant,
        keeps: impl Fn(&RecordBatch) -> std::result::Result<Option<BooleanArray>, String>,
    ) -> Result<(Vec<RecordBatch>, Census)> {
        let estimate = self.estimated_rows();
        let stride = (estimate / PARSED_ROWS).max(1);
        let (mut kept, mut parse_s, mut is_whole) = (Vec::new(), 0.0, true);
        let (mut pieces, mut parsed_pieces, mut parsed_rows, mut kept_rows) = (0, 0, 0, 0);
        for piece in self.pieces(RUN_ROWS) {
            if kept_rows > 0 && Instant::now() > deadline {
                is_whole = false;
                break;
            }
            let piece = piece?;
            if pieces % stride == 0 || kept_rows == 0 {
                let start = Instant::now();
                let mut rows = piece.rows();
                (parsed_pieces, parsed_rows) = (parsed_pieces + 1, parsed_rows + rows.num_rows());
                if let Some(keeps) = keeps(&rows).map_err(|it| Error::new(&self.location, it))? {
                    rows = filter_record_batch(&rows, &keeps)
                        .map_err(|cause| Error::new(&self.location, cause))?;
                }
                kept_rows += rows.num_rows();
                kept.extend(Some(rows).filter(|rows| rows.num_rows() > 0));
                parse_s += start.elapsed().as_secs_f64();
            }
            pieces += 1;
        }
        let parsed_rows = parsed_rows.max(1) as f64;
        let seen = parsed_rows * pieces as f64 / f64::from(parsed_pieces.max(1));
        let input_rows = if is_whole { seen } else { seen.max(estimate as f64) }.round();
        let census = Census {
            input_rows,
            kept_rows: (input_rows * kept_rows as f64 / parsed_rows).round().max(1.0),
            share_seen: if is_whole { 1.0 } else { seen / input_rows },
            parse_s_per_row: parse_s / parsed_rows,
            ..Census::default()
        };
        Ok((kept, census))
    }
}

/// The length and bytes of the first rows: of all, unless the deadline passes.
fn measure(
    rows: &RecordBatch,
    are_prompts: bool,
    deadline: Instant,
) -> std::result::Result<Vec<(f64, f64)>, String> {
    let prober = Prober::new(&Storage::default(), false, None);
    let texts = rows[TEXT].as_string::<i64>();
    let of_row = |&row: &usize| -> std::result::Result<(f64, f64), String> {
        if rows[ERROR].is_valid(row) {
            return Ok((0.0, 0.0));
        }
        if are_prompts {
            return Ok((texts.value(row).len() as f64, 0.0));
        }
        if let Some(stored) = rows.column_by_name(STORED) {
            let count = |name: &str| {
                stored.as_struct()[name].as_primitive::<UInt64Type>().value(row) as f64
            };
            return Ok((count("num_samples") / count("sample_rate").max(1.0), 0.0));
        }
        let read = |file: &Recording| {
            let whole = Info::probe(file.source())?;
            let whole_samples = whole.num_samples.max(1) as f64;
            let part = whole.within(span_of(rows, row))?;
            let samples = part.num_samples as f64;
            let seconds = samples / f64::from(part.sample_rate.max(1));
            Ok((seconds, file.size() as f64 * samples / whole_samples))
        };
        Ok(prober.read_row(rows, row, read)?.unwrap_or_default())
    };
    let (all, mut sizes) = (Vec::from_iter(0..rows.num_rows()), Vec::new());
    for some in all.chunks(RUN_ROWS) {
        sizes.extend(map_on_threads(some, FILES_AT_ONCE, of_row)?);
        if Instant::now() > deadline {
            break;
        }
    }
    Ok(sizes)
}

/// An order that starts at the median, and steps through the quantiles by the golden ratio.
fn balanced(lengths: &[f64]) -> Vec<u32> {
    const GOLDEN: f64 = 0.618_033_988_749_895;
    let mut by_length: Vec<u32> = (0..lengths.len() as u32).collect();
    let mut places = by_length.clone();
    by_length.sort_by(|&a, &b| lengths[a as usize].total_cmp(&lengths[b as usize]));
    let quantile = |place: u32| (0.5 + f64::from(place) * GOLDEN).fract();
    places.sort_by(|&a, &b| quantile(a).total_cmp(&quantile(b)));
    let mut order = vec![0; lengths.len()];
    places.into_iter().zip(by_length).for_each(|(place, row)| order[place as usize] = row);
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_balanced_order_has_each_row_once_and_any_stretch_is_typical() {
        for seed in 0..20 {
            let rows = 200 + 91 * seed as u32;
            let shuffled = epoch_order(rows, Some(seed), 0).into_iter();
            let lengths: Vec<f64> = shuffled.map(|it| f64::from(it) / f64::from(rows)).collect();
            let mut order = balanced(&lengths);
            for stretch in order.windows(32) {
                let mean = stretch.iter().map(|&row| lengths[row as usize]).sum::<f64>() / 32.0;
                assert!((mean - 0.5).abs() < 0.05, "{mean} with seed {seed}");
            }
            order.sort_unstable();
            assert!(order.into_iter().eq(0..rows));
        }
    }
}
