//! One clip's voice activity.

use std::path::PathBuf;

use arrow::buffer::Buffer;
use pipeline_audio::Span;
use pipeline_audio::forks::PerProcess;
use pipeline_datasets::storage::{Reader, Recording, Storage, is_s3, locate};
use pipeline_operators::{Bytes, Heard, Listener};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::errors::of_engine;
use crate::rows::Array;

/// A forked child would wait forever on rayon's global pool, whose threads it lacks.
static POOL: PerProcess<Result<ThreadPool, String>> =
    PerProcess::new(|| ThreadPoolBuilder::new().build().map_err(|error| error.to_string()));

/// The probabilities, each utterance's offset and duration, and any warning.
type Found = (Array, Vec<(f64, f64)>, Option<String>);

#[derive(FromPyObject)]
enum File {
    Held(PyBackedBytes),
    Named(PathBuf),
}

#[pyclass(frozen, module = "pipeline._native")]
pub(crate) struct Vad {
    settings: pipeline_operators::Vad,
    listener: Listener,
}

#[pymethods]
impl Vad {
    #[new]
    fn new(py: Python<'_>, settings: &str) -> PyResult<Self> {
        let settings = serde_json::from_str(settings);
        let settings = settings.map_err(|error| PyValueError::new_err(error.to_string()))?;
        let settings = pipeline_operators::Vad::with_settings(&settings).map_err(of_engine)?;
        let listener = py.detach(|| Listener::new(&settings)).map_err(of_engine)?;
        Ok(Self { settings, listener })
    }

    /// Gives what was found, or else why the clip failed, for Python to raise under the file's name.
    fn listen(
        &self,
        py: Python<'_>,
        file: File,
        offset: f64,
        duration: Option<f64>,
    ) -> (Option<Found>, Option<String>) {
        let found = py.detach(|| self.find(file, Span { offset, duration }));
        found.map_or_else(|cause| (None, Some(cause)), |found| (Some(found), None))
    }
}

impl Vad {
    fn find(&self, file: File, span: Span) -> Result<Found, String> {
        let (reader, is_remote) = match file {
            File::Held(bytes) => (Reader::of_bytes(Bytes::from_owner(bytes)), false),
            File::Named(path) => {
                let location = locate(&path)?;
                let reader = Storage::default().open(&location);
                (reader.map_err(|error| error.to_string())?, is_s3(&location))
            }
        };
        let recording = Recording::new(reader);
        let heard = POOL.as_ref()?.install(|| self.listener.listen(&recording, is_remote, span));
        let Heard { activity, warning } =
            recording.take_fault().map_or(heard, |fault| Err(fault.to_string()))?;
        let places = self.settings.places(&activity, span.offset);
        let shape = vec![activity.probabilities.len()];
        Ok((Array::of_floats(Buffer::from_vec(activity.probabilities), shape), places, warning))
    }
}
