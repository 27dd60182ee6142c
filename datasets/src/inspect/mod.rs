//! What an input is and what its audio holds, with no job run.

mod deep;
mod report;

use std::path::Path;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{UInt32Type, UInt64Type};
use pipeline_audio::Info;

use self::report::Totals;
pub use self::report::{Bin, Report, Row, Share, Spread};
use crate::error::{Error, Result};
use crate::input::column::{CHANNEL, STORED, WARNING};
use crate::input::probe::{Prober, span_of};
use crate::input::{Input, NO_AUDIO_COLUMN};
use crate::storage::Storage;
use crate::{Columns, column};

const PIECE_ROWS: usize = 2048;

/// The flags of `pipeline inspect`.
#[derive(Debug, Clone, Default)]
pub struct Options {
    pub columns: Columns,
    pub first_rows: usize,
    pub is_deep: bool,
    pub threads: Option<usize>,
}

/// `on_progress` is told how many rows are done, and about how many there are.
pub fn inspect(path: &Path, options: &Options, on_progress: impl Fn(u64, u64)) -> Result<Report> {
    let (storage, mut columns) = (Storage::default(), options.columns.clone());
    // Any line of a list of prompts might pass for a header.
    let is_list = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("txt"));
    let input = match Input::open(&storage, path, &columns) {
        Err(error)
            if columns.audio.is_none()
                && (is_list || error.to_string().contains(NO_AUDIO_COLUMN)) =>
        {
            columns.are_prompts = true;
            Input::open_or_as_table(&storage, path, &columns).map_err(|_| error)?
        }
        input => input?,
    };
    let prober = Prober::new(&storage, options.is_deep, options.threads);
    let mut totals = Totals::new(&input, columns.are_prompts, options);
    for piece in input.pieces(PIECE_ROWS) {
        let rows = piece?.rows();
        let found = examine(&rows, &prober, columns.are_prompts, options.is_deep);
        found
            .map_err(|cause| Error::new(path.display(), cause))?
            .into_iter()
            .for_each(|row| totals.add(row));
        on_progress(totals.rows(), input.estimated_rows());
    }
    Ok(totals.finish())
}

fn examine(
    rows: &RecordBatch,
    prober: &Prober,
    are_prompts: bool,
    is_deep: bool,
) -> std::result::Result<Vec<Row>, String> {
    let mut found: Vec<Row> = (0..rows.num_rows()).map(|row| as_listed(rows, row)).collect();
    if let Some(stored) = rows.column_by_name(STORED) {
        let count =
            |name: &str, row| stored.as_struct()[name].as_primitive::<UInt64Type>().value(row);
        for (index, row) in found.iter_mut().enumerate().filter(|(_, row)| row.error.is_none()) {
            row.sample_rate = Some(count("sample_rate", index) as u32);
            row.duration =
                Some(count("num_samples", index) as f64 / count("sample_rate", index) as f64);
        }
    } else if !are_prompts {
        let mut infos = prober.probe(rows)?;
        if is_deep {
            deep::decode(rows, prober, &mut infos, &mut found)?;
        }
        found.iter_mut().zip(infos).for_each(|(row, info)| describe(row, info));
    }
    Ok(found)
}

fn as_listed(rows: &RecordBatch, row: usize) -> Row {
    let present = |name: &str| rows.column_by_name(name).filter(|values| values.is_valid(row));
    let text = |name| present(name).map(|texts| texts.as_string::<i64>().value(row).to_string());
    Row {
        id: text(column::ID).unwrap_or_default(),
        line: present(column::LINE).map(|lines| lines.as_primitive::<UInt64Type>().value(row)),
        path: text(column::PATH),
        text: text(column::TEXT),
        offset: present(column::OFFSET).map(|_| span_of(rows, row).offset),
        channel: present(CHANNEL).map(|channels| channels.as_primitive::<UInt32Type>().value(row)),
        error: text(column::ERROR),
        warning: text(WARNING),
        ..Row::default()
    }
}

fn describe(row: &mut Row, info: std::result::Result<Info, String>) {
    match (info, row.channel) {
        (Err(cause), _) => row.error = Some(cause),
        (Ok(info), Some(channel)) if channel as usize >= info.channels => {
            row.error =
                Some(format!("it is of channel {channel}, and its file has {}", info.channels));
        }
        (Ok(info), _) => {
            row.duration = Some(info.num_samples as f64 / f64::from(info.sample_rate));
            (row.codec, row.is_estimate) = (Some(info.codec), !info.is_exact);
            (row.sample_rate, row.channels) = (Some(info.sample_rate), Some(info.channels));
        }
    }
}
