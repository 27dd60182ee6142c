//! One clip's samples or features, computed on the calling thread.

use std::cell::RefCell;
use std::path::PathBuf;

use arrow::buffer::Buffer;
use pipeline_audio::{Decoder, Features, Outcome as Streaming, Request, Shape, Source, Span};
use pipeline_datasets::storage::{Recording, Storage, locate};
use pipeline_settings::FeatureFlags;
use pyo3::prelude::*;

use crate::errors::of_flags;
use crate::keywords;
use crate::rows::Array;

/// A clip with more bytes of samples than this is streamed.
const SHORT_CLIP_BYTES: usize = 8 << 20;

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
    fn new(keywords: &str) -> PyResult<Self> {
        let flags: FeatureFlags = keywords::read(keywords)?;
        let features = flags.for_benchmark(true).map_err(of_flags)?;
        features.validate().map_err(|error| of_flags(error.into()))?;
        Ok(Self(features))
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
        let failed = |error: pipeline_audio::Error| error.to_string();
        let dim = self.0.dim();
        DECODER.with_borrow_mut(|decoder| {
            if let Some(mut clip) =
                decoder.load_short(source, &request, SHORT_CLIP_BYTES).map_err(failed)?
            {
                let mut values = self.padded_buffer(clip.frames())?;
                clip.write(&mut values[..clip.frames() * dim]);
                return Ok((
                    self.array(values),
                    clip.sample_rate(),
                    clip.warning().map(String::from),
                ));
            }
            let mut shape = Shape::of(source, &request).map_err(failed)?;
            // The first try may show that the file's header is wrong.
            for _ in 0..2 {
                let mut values = self.padded_buffer(shape.frames)?;
                match decoder
                    .stream(source, &request, shape, &mut values[..shape.frames * dim])
                    .map_err(failed)?
                {
                    Streaming::Done(done) => {
                        return Ok((self.array(values), shape.sample_rate, done.warning));
                    }
                    Streaming::Reshaped(found) => shape = found,
                }
            }
            Err("the file changed while it was being read".into())
        })
    }

    /// Room for `frames`, and after them the padding that the features ask for.
    fn padded_buffer(&self, frames: usize) -> Result<Vec<f32>, String> {
        let len = self.0.fixed_length().unwrap_or(frames) * self.0.dim();
        let mut values = Vec::new();
        values.try_reserve_exact(len).map_err(|_| {
            format!(
                "out of memory: its output needs {} MB",
                (len * size_of::<f32>()).div_ceil(1_000_000)
            )
        })?;
        values.resize(len, self.0.padding_value());
        Ok(values)
    }

    fn array(&self, values: Vec<f32>) -> Array {
        let shape = vec![values.len() / self.0.dim(), self.0.dim()];
        Array::of_floats(Buffer::from_vec(values), shape)
    }
}

fn outcome(result: Result<Extracted, String>) -> Outcome {
    result.map_or_else(|cause| (None, Some(cause)), |extracted| (Some(extracted), None))
}
