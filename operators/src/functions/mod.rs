//! The SQL functions that need nothing but their arguments. Queries, conditions and steps all have them.

mod hashes;
mod json;
mod json_path;
mod scalar;
mod wer;

use datafusion::logical_expr::ScalarUDF;

/// Every one of them. Each gives the same value in every process and every release.
pub(crate) fn all() -> Vec<ScalarUDF> {
    let scalars = hashes::all().into_iter().chain(json::all());
    scalars.map(ScalarUDF::from).chain([wer::udf()]).collect()
}
