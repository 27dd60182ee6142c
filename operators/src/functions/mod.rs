//! The SQL functions that need nothing but their arguments. Queries, conditions and steps all have them.

mod corpus_errors;
mod hashes;
mod json;
mod json_path;
mod scalar;
mod scoring;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF};

/// Those of one row. Each gives the same value in every process and every release.
pub(crate) fn all() -> Vec<ScalarUDF> {
    let scalars = hashes::all().into_iter().chain(json::all()).chain(scoring::all());
    scalars.map(ScalarUDF::from).collect()
}

/// Those of many rows, which only a query can call.
pub(crate) fn aggregates() -> Vec<AggregateUDF> {
    corpus_errors::all()
}
