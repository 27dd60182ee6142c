//! A query, run to its end.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::TryStreamExt;
use parking_lot::Mutex;
use pipeline::embed::Query;
use pyo3::prelude::*;

use crate::errors::{of_any, of_engine};
use crate::keywords;
use crate::rows::Rows;
use crate::waiting::{Engine, cores};

/// The batches, of which the first has only the schema, and any warnings.
#[pyfunction]
pub(crate) fn sql(py: Python<'_>, keywords: &str) -> PyResult<(Vec<Rows>, Vec<String>)> {
    let query: Query = keywords::read(keywords)?;
    py.detach(|| {
        let warnings = Arc::new(Mutex::new(Vec::new()));
        let heard = Arc::clone(&warnings);
        Engine::new(cores())?.wait(async {
            let results = query.start(move |notice| heard.lock().push(notice));
            let mut results = results.await.map_err(of_any)?;
            let mut batches = vec![Rows(RecordBatch::new_empty(results.schema()))];
            while let Some(batch) = results.try_next().await.map_err(of_engine)? {
                batches.push(Rows(batch));
            }
            let failures = results.failures();
            let mut warnings = warnings.lock().clone();
            if failures.count > 0 {
                let first = failures.first.join("\n  ");
                warnings.push(format!(
                    "reads that failed and gave null: {}\n  {first}",
                    failures.count
                ));
            }
            Ok((batches, warnings))
        })
    })
}
