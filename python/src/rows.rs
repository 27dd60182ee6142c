//! Arrow data, lent to NumPy and to Arrow's other libraries without a copy.

use std::ffi::CStr;

use arrow::array::{Array as _, AsArray, RecordBatch, StructArray};
use arrow::buffer::Buffer;
use arrow::datatypes::{Float32Type, UInt64Type};
use arrow::ffi::to_ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::errors::Error;

/// Values that NumPy may keep and change: nothing else reads them once they are handed over.
#[pyclass(frozen, module = "pipeline._native")]
pub(crate) struct Array {
    values: Buffer,
    shape: Vec<usize>,
    /// NumPy's name for the type, without the byte order.
    kind: &'static str,
}

impl Array {
    pub(crate) fn of_floats(values: Buffer, shape: Vec<usize>) -> Self {
        Self { values, shape, kind: "f4" }
    }
}

#[pymethods]
impl Array {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let order = if cfg!(target_endian = "little") { '<' } else { '>' };
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", pyo3::types::PyTuple::new(py, &self.shape)?)?;
        interface.set_item("typestr", format!("{order}{}", self.kind))?;
        interface.set_item("data", (self.values.as_ptr() as usize, false))?;
        Ok(interface)
    }
}

/// A record batch. Only a loader's has `features` and `lengths`.
#[pyclass(frozen, module = "pipeline._native")]
pub(crate) struct Rows(pub(crate) RecordBatch);

type Capsule<'py> = Bound<'py, PyCapsule>;

#[pymethods]
impl Rows {
    fn features(&self) -> Array {
        let frames = self.0["features"].as_list::<i32>().values().as_fixed_size_list();
        let values = frames.values().as_primitive::<Float32Type>().values().inner().clone();
        let rows = self.0.num_rows();
        Array::of_floats(values, vec![rows, frames.len() / rows, frames.value_length() as usize])
    }

    fn lengths(&self) -> Array {
        let values = self.0["length"].as_primitive::<UInt64Type>().values().inner().clone();
        Array { values, shape: vec![self.0.num_rows()], kind: "i8" }
    }

    fn strings(&self, name: &str) -> Vec<Option<&str>> {
        self.0[name].as_string::<i64>().iter().collect()
    }

    /// The protocol lets a producer ignore the schema that is asked for.
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_array__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<(Capsule<'py>, Capsule<'py>)> {
        const NAMES: [&CStr; 2] = [c"arrow_schema", c"arrow_array"];
        drop(requested_schema);
        let (array, schema) = to_ffi(&StructArray::from(self.0.clone()).into_data())
            .map_err(|error| Error::new_err(error.to_string()))?;
        let schema = PyCapsule::new_with_value(py, schema, NAMES[0])?;
        Ok((schema, PyCapsule::new_with_value(py, array, NAMES[1])?))
    }
}
