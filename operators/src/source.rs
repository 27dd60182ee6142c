//! Opens a flow's input, for one pass over its rows or to hold them all.

use pipeline_datasets::input::Input;
use pipeline_datasets::storage::Storage;
use pipeline_datasets::{Columns, Manifest};
use pipeline_flow::{Arrivals, Input as Rows, Order, Source};

use crate::error::{Error, Result};

fn open(storage: &Storage, rows: &Rows, columns: &Columns) -> Result<Input> {
    Ok(match rows {
        Rows::Path(path) => Input::open(storage, path, columns)?,
        Rows::Paths(paths) => Input::open_all(storage, paths, columns)?,
        Rows::Table(table) => Input::of_table(storage, table, columns)?,
        Rows::Rows(rows) => Input::from_manifest(rows)?,
        Rows::Prompts(_) => {
            return Err(Error::Settings(
                "prompts that are given one by one must be requests".into(),
            ));
        }
    })
}

/// The source's columns must be as the flow's steps need them read.
pub(crate) fn open_once(storage: &Storage, source: &Source) -> Result<Input> {
    if source.order != Order::default() || source.arrivals != Arrivals::AsNeeded {
        return Err(Error::Settings(
            "a job or a table reads each row once and in order, and takes no requests".into(),
        ));
    }
    let input = match &source.input {
        Rows::Rows(rows) if source.steps_done > 0 => Input::of_held_rows(rows)?,
        rows => open(storage, rows, &source.columns)?,
    };
    Ok(match source.limit {
        Some(rows) => input.first(rows),
        None => input,
    })
}

/// Reads an input's first `most` rows into memory, with their own columns. It blocks.
///
/// # Errors
/// If the input can't be read, or has no rows.
pub fn read_rows(rows: &Rows, columns: &Columns, most: usize) -> Result<Manifest> {
    Ok(match rows {
        Rows::Rows(rows) => rows.head(most),
        Rows::Path(path) => Manifest::open_for_models(path, columns, most)?,
        _ => Manifest::of_input(&open(&Storage::default(), rows, columns)?, most)?,
    })
}
