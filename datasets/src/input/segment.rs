//! `--segment`: each row that is longer becomes several, which tile it to the sample.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, LargeStringArray, RecordBatch, UInt32Array};
use arrow::compute::{nullif, take_record_batch};
use arrow::error::ArrowError;
use pipeline_audio::Span;

use super::column::INPUT_COLUMNS;
use super::parts::PartColumns;
use super::pieces::{Pieces, in_pieces};
use super::probe::{Prober, span_of};
use super::rows::with_columns;
use super::source::Source;
use crate::column::{DURATION, ERROR, ID, OFFSET, PATH, TEXT};
use crate::error::Cause;
use crate::storage::Storage;

/// So many rows' headers are read at once, and the first of them tell how many segments to expect.
const PROBED_ROWS: usize = 64;
const BATCH_ROWS: usize = 8192;

pub(super) struct Segments {
    whole: Source,
    prober: Prober,
    seconds: f64,
    columns: PartColumns,
}

/// One row of the output.
struct Cut {
    row: u32,
    /// `None` if the row is left whole.
    span: Option<Span>,
    /// The offset and the duration that the user sees.
    shown: (Option<f64>, Option<f64>),
    error: Option<String>,
}

impl Segments {
    pub(super) fn open(storage: &Storage, whole: Source, seconds: f64) -> Result<Source, Cause> {
        let mut source = whole.clone();
        let first = (whole.pieces)(PROBED_ROWS).next().transpose()?;
        let first =
            first.map_or(RecordBatch::new_empty(Arc::clone(&whole.schema)), |piece| piece.rows());
        let prober = Prober::new(storage, true, None);
        let columns = PartColumns::new(&whole.description, &first);
        source.description.segment = Some(seconds);
        source.description.has_revised_spans |= columns.names_other_audio;
        source.description.carried_audio.get_or_insert(PATH.into());
        let segments = Arc::new(Self { whole, prober, seconds, columns });
        let each = segments.cuts(&first)?.count() as f64 / first.num_rows().max(1) as f64;
        source.estimated_rows = (each * source.estimated_rows as f64).round() as u64;
        source.schema = segments.rows(&first, &[])?.schema();
        source.pieces = Arc::new(move |rows| Arc::clone(&segments).pieces(rows));
        Ok(source)
    }

    fn cuts(&self, rows: &RecordBatch) -> Result<impl Iterator<Item = Cut> + use<>, Cause> {
        let (probes, rows, seconds) = (self.prober.probe(rows)?, rows.clone(), self.seconds);
        Ok((0..).zip(probes).flat_map(move |(row, probe)| {
            let own = span_of(&rows, row as usize);
            let (rate, len, error) = match probe {
                Ok(info) => (f64::from(info.sample_rate), info.num_samples, None),
                Err(cause) => (1.0, 0, Some(cause)),
            };
            let (first, step) =
                ((own.offset * rate).round() as u64, (seconds * rate).round().max(1.0) as u64);
            let count = len.div_ceil(step).max(1);
            (0..count).map(move |index| {
                if error.is_some() {
                    return Cut {
                        row,
                        span: None,
                        shown: (Some(own.offset), own.duration),
                        error: error.clone(),
                    };
                }
                let offset = (first + index * step) as f64 / rate;
                let duration = step.min(len - index * step) as f64 / rate;
                // The last runs to the end of the file, in case there is more than its header says.
                let is_open = index + 1 == count && own.duration.is_none();
                let span = (count > 1)
                    .then_some(Span { offset, duration: (!is_open).then_some(duration) });
                Cut { row, span, shown: (Some(offset), Some(duration)), error: None }
            })
        }))
    }

    fn rows(&self, whole: &RecordBatch, cuts: &[Cut]) -> Result<RecordBatch, ArrowError> {
        let places = UInt32Array::from_iter_values(cuts.iter().map(|cut| cut.row));
        let rows = take_record_batch(whole, &places)?;
        let floats = |of: &dyn Fn(usize, &Cut) -> Option<f64>| -> ArrayRef {
            Arc::new(Float64Array::from_iter(
                cuts.iter().enumerate().map(|(row, cut)| of(row, cut)),
            ))
        };
        let span = |row, cut: &Cut| cut.span.unwrap_or_else(|| span_of(&rows, row));
        let ids =
            rows[ID].as_string::<i64>().iter().flatten().zip(cuts).map(|(id, cut)| {
                cut.span.map_or(id.into(), |span| format!("{id}@{:.3}", span.offset))
            });
        let is_cut: Vec<bool> = cuts.iter().map(|cut| cut.span.is_some()).collect();

        let offsets = floats(&|_, cut| cut.shown.0);
        let durations = floats(&|_, cut| cut.shown.1);
        Ok(with_columns(
            &rows,
            [
                (
                    ID,
                    Arc::new(LargeStringArray::from_iter_values(ids.collect::<Vec<_>>()))
                        as ArrayRef,
                ),
                // A recording's transcript is not that of any one part of it.
                (TEXT, nullif(&rows[TEXT], &is_cut.into())?),
                (OFFSET, floats(&|row, cut| Some(span(row, cut).offset))),
                (DURATION, floats(&|row, cut| span(row, cut).duration)),
                (
                    ERROR,
                    Arc::new(LargeStringArray::from_iter(cuts.iter().map(|it| it.error.as_ref()))),
                ),
                (INPUT_COLUMNS, Arc::new(self.columns.of_audio(&rows, offsets, durations))),
            ],
        ))
    }

    fn pieces(self: Arc<Self>, rows: usize) -> Pieces {
        let batches = (self.whole.pieces)(PROBED_ROWS).flat_map(move |piece| {
            let segments = Arc::clone(&self);
            let whole = piece.map(|piece| piece.rows());
            let mut state = Some(whole.and_then(|whole| Ok((segments.cuts(&whole)?, whole))));
            std::iter::from_fn(move || {
                let (mut cuts, whole) = match state.take()? {
                    Ok(state) => state,
                    Err(cause) => return Some(Err(cause)),
                };
                let some: Vec<Cut> = cuts.by_ref().take(BATCH_ROWS).collect();
                let rows = (!some.is_empty()).then(|| segments.rows(&whole, &some))?;
                state = Some(Ok((cuts, whole)));
                Some(rows.map_err(Cause::from))
            })
        });
        in_pieces(batches, rows)
    }
}
