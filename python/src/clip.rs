//! One clip's samples or features, computed on the calling thread.

use std::cell::RefCell;
use std::ffi::OsString;
use std::path::PathBuf;

use arrow::buffer::Buffer;
use pipeline_audio::{Decoder, Features, Request, Source, Span};
use pipeline_datasets::storage::{Recording, Storage, locate};
use pyo3::prelude::*;

use crate::errors::of_flags;
use crate::rows::Array;

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

/// The frames × dim values, the sample rate and any warning.
type Extracted = (Array, u32, Option<String>);
/// Or else why the clip failed, for Python to raise under the file's name.
type Outcome = (Option<Extracted>, Option<String>);

#[pyclass(frozen, module = "pipeline._native")]
pub(crate) struct Extractor(Features);

#[pymethods]
impl Extractor {
    #[new]
    fn new(words: Vec<OsString>) -> PyResult<Self> {
        pipeline::embed::features(words).map(Self).map_err(of_flags)
    }

    fn of_bytes(&self, py: Python<'_>, file: &[u8], offset: f64, duration: Option<f64>) -> Outcome {
        outcome(py.detach(|| self.extract(Source::of_bytes(file), Span { offset, duration })))
    }

    fn of_path(
        &self,
        py: Python<'_>,
        path: PathBuf,
        offset: f64,
        duration: Option<f64>,
    ) -> Outcome {
        outcome(py.detach(|| {
            let file = Storage::default().open(&locate(&path)?);
            let recording = Recording::new(file.map_err(|error| error.to_string())?);
            let extracted = self.extract(recording.source(), Span { offset, duration });
            recording.take_fault().map_or(extracted, |fault| Err(fault.to_string()))
        }))
    }
}

impl Extractor {
    fn extract(&self, source: Source<'_>, span: Span) -> Result<Extracted, String> {
        let mut request = Request::new(&self.0);
        request.span = span;
        DECODER.with_borrow_mut(|decoder| {
            let mut clip = decoder.load_from(source, &request).map_err(|it| it.to_string())?;
            let (mut values, dim) = (clip.to_vec(), self.0.dim());
            let frames = self.0.fixed_length().unwrap_or(clip.frames());
            values.resize(frames * dim, self.0.padding_value());
            let values = Array::of_floats(Buffer::from_vec(values), vec![frames, dim]);
            Ok((values, clip.sample_rate(), clip.warning().map(String::from)))
        })
    }
}

fn outcome(result: Result<Extracted, String>) -> Outcome {
    result.map_or_else(|cause| (None, Some(cause)), |extracted| (Some(extracted), None))
}
