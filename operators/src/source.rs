//! Opens a flow's source for one pass over its rows.

use pipeline_datasets::input::Input;
use pipeline_datasets::storage::Storage;
use pipeline_flow::{Arrivals, Input as Rows, Order, Source};

use crate::error::{Error, Result};

/// The source's columns must be as the flow's steps need them read.
pub(crate) fn open_once(storage: &Storage, source: &Source) -> Result<Input> {
    let reads_once = source.order == Order::default() && source.arrivals == Arrivals::AsNeeded;
    let input = match &source.input {
        Rows::Path(path) if reads_once => Input::open(storage, path, &source.columns)?,
        Rows::Rows(rows) if reads_once => Input::from_manifest(rows)?,
        _ => {
            return Err(Error::Settings(
                "a job or a table reads each row once and in order, and takes no requests".into(),
            ));
        }
    };
    Ok(match source.limit {
        Some(rows) => input.first(rows),
        None => input,
    })
}
