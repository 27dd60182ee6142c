//! Error counts and normalized texts, computed on the calling thread.

use pipeline_transcript::{ErrorCounts, Normalizer, Unit};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Ctrl-C is looked for this often. Taking the GIL back after each pair would be slow beside other threads.
const PAIRS_BETWEEN_SIGNALS: usize = 64;

fn normalizer_named(name: &str) -> PyResult<Normalizer> {
    name.parse::<Normalizer>().map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pyfunction]
pub(crate) fn normalize_text(py: Python<'_>, text: &str, normalizer: &str) -> PyResult<String> {
    let normalizer = normalizer_named(normalizer)?;
    Ok(py.detach(|| normalizer.apply(text).into()))
}

/// The hits, substitutions, deletions and insertions of all the pairs.
#[pyfunction]
pub(crate) fn count_errors(
    py: Python<'_>,
    pairs: Vec<(String, String)>,
    of_characters: bool,
    normalizer: &str,
) -> PyResult<(u64, u64, u64, u64)> {
    let normalizer = normalizer_named(normalizer)?;
    let unit = if of_characters { Unit::Character } else { Unit::Word };
    let mut counts = ErrorCounts::default();
    for some in pairs.chunks(PAIRS_BETWEEN_SIGNALS) {
        py.detach(|| {
            for (reference, hypothesis) in some {
                counts += ErrorCounts::of(reference, hypothesis, unit, normalizer);
            }
        });
        py.check_signals()?;
    }
    Ok((counts.hits, counts.substitutions, counts.deletions, counts.insertions))
}
