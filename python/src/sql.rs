//! A query, run to its end.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::TryStreamExt;
use parking_lot::Mutex;
use pipeline::embed::Query;
use pipeline_operators::{LocalTable, unknown_tables};
use pyo3::prelude::*;

use crate::errors::{of_any, of_engine};
use crate::keywords;
use crate::rows::Rows;
use crate::source::batches_of;
use crate::waiting::{Runtime, cores};
use crate::warm;

/// The names that the caller's own tables may answer to.
#[pyfunction]
pub(crate) fn tables_in(query: &str) -> Vec<String> {
    unknown_tables(query)
}

/// The batches, of which the first has only the schema, and any warnings. Each of `tables` is a
/// name, and an object that offers an Arrow stream.
#[pyfunction]
pub(crate) fn sql(
    py: Python<'_>,
    keywords: &str,
    tables: Vec<(String, Bound<'_, PyAny>)>,
) -> PyResult<(Vec<Rows>, Vec<String>)> {
    let query: Query = keywords::read(keywords)?;
    let read = |(name, table): (String, Bound<'_, PyAny>)| {
        batches_of(&table).map(|(schema, batches)| LocalTable { name, schema, batches })
    };
    let tables = tables.into_iter().map(read).collect::<PyResult<Vec<_>>>()?;
    py.detach(|| Runtime::new(cores())?.wait(run(query, tables)))
}

async fn run(query: Query, tables: Vec<LocalTable>) -> PyResult<(Vec<Rows>, Vec<String>)> {
    let warnings = Arc::new(Mutex::new(Vec::new()));
    let heard = Arc::clone(&warnings);
    let options = warm::options(move |notice| heard.lock().push(notice));
    let mut results = query.start(options, tables).await.map_err(of_any)?;
    let mut batches = vec![Rows(RecordBatch::new_empty(results.schema()))];
    while let Some(batch) = results.try_next().await.map_err(of_engine)? {
        batches.push(Rows(batch));
    }
    let failures = results.failures();
    let mut warnings = warnings.lock().clone();
    if failures.count > 0 {
        let first = failures.first.join("\n  ");
        warnings.push(format!("reads that failed and gave null: {}\n  {first}", failures.count));
    }
    Ok((batches, warnings))
}
