//! What `_sources.source_of` gives, as a flow's input.

use std::path::PathBuf;

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ffi_stream::{ArrowArrayStreamReader, FFI_ArrowArrayStream};
use pipeline_operators::flow::{Input, Table};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyList};

use crate::errors::Error;

const STREAM_METHOD: &str = "__arrow_c_stream__";

/// A stream is read to its end here, so that the input can be used any number of times.
pub(crate) fn input_of(source: &Bound<'_, PyAny>) -> PyResult<Input> {
    if source.hasattr(STREAM_METHOD)? {
        let (schema, batches) = batches_of(source)?;
        let table = Table::new(schema, batches);
        Ok(Input::Table(table.map_err(|error| Error::new_err(error.to_string()))?))
    } else if source.is_instance_of::<PyList>() {
        Ok(Input::Paths(source.extract::<Vec<PathBuf>>()?))
    } else {
        Ok(Input::Path(source.extract()?))
    }
}

/// The batches of an object that offers an Arrow stream. Their buffers are shared, not copied.
pub(crate) fn batches_of(table: &Bound<'_, PyAny>) -> PyResult<(SchemaRef, Vec<RecordBatch>)> {
    let stream = take_stream(table.call_method0(STREAM_METHOD)?.cast::<PyCapsule>()?)?;
    // The producer may have threads of its own that need the interpreter.
    let read = table.py().detach(|| -> Result<_, ArrowError> {
        let reader = ArrowArrayStreamReader::try_new(stream)?;
        Ok((reader.schema(), reader.collect::<Result<Vec<_>, _>>()?))
    });
    read.map_err(|error| Error::new_err(format!("the table can't be read: {error}")))
}

#[expect(unsafe_code, reason = "Arrow's C interface hands a stream over by its address")]
fn take_stream(capsule: &Bound<'_, PyCapsule>) -> PyResult<FFI_ArrowArrayStream> {
    let stream = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
    // SAFETY: By Arrow's protocol, a capsule of this name holds such a stream. It is moved out, and
    // what is left is marked as released, so the capsule's destructor does not free it again.
    Ok(unsafe { FFI_ArrowArrayStream::from_raw(stream.as_ptr().cast()) })
}
