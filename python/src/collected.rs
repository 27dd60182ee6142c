//! The rows that a flow's steps gave, which a loader keeps.

use arrow::array::AsArray;
use arrow::compute::concat_batches;
use pipeline_datasets::input::column::INPUT_COLUMNS;
use pipeline_operators::Manifest;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::rows::Rows;
use crate::source::batches_of;

/// It can be pickled, so that a loader's copy need not run the steps again.
#[pyclass(frozen, module = "pipeline._native")]
pub(crate) struct Collected(pub(crate) Manifest);

#[pymethods]
impl Collected {
    /// It takes what `__getnewargs__` gives.
    #[new]
    fn new(rows: &Bound<'_, PyAny>, stored_features: &str) -> PyResult<Self> {
        let (schema, batches) = batches_of(rows)?;
        let rows = concat_batches(&schema, &batches).map_err(invalid)?;
        let stored_features = serde_json::from_str(stored_features).map_err(invalid)?;
        Ok(Self(Manifest::of_pieces(rows, stored_features)))
    }

    fn __getnewargs__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, String)> {
        let rows = py.import("pyarrow")?.call_method1("record_batch", (self.rows(),))?;
        Ok((rows, serde_json::json!(self.0.stored_features()).to_string()))
    }

    fn num_rows(&self) -> usize {
        self.0.rows().num_rows()
    }

    /// With a manifest's columns, and the input's own in a struct.
    fn rows(&self) -> Rows {
        Rows(self.0.rows().clone())
    }

    /// Those of the input's own and the steps' that are left.
    fn columns(&self) -> Vec<&str> {
        self.0.rows()[INPUT_COLUMNS].as_struct().column_names()
    }
}

fn invalid(error: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(error.to_string())
}
