//! Decodes every row, to find the faults that headers don't show.

use arrow::array::RecordBatch;
use pipeline_audio::{Features, Info, Request, Span};

use super::Row;
use crate::input::probe::{Prober, span_of};
use crate::storage::Recording;
use crate::threads::map_on_threads;

/// A longer row is decoded in parts, which are within the limit on a clip's length.
const PART_SAMPLES: u64 = 1 << 29;

/// Fails the `infos` of rows that can't be decoded, and adds decoders' warnings to `found`.
pub(super) fn decode(
    rows: &RecordBatch,
    prober: &Prober,
    infos: &mut [Result<Info, String>],
    found: &mut [Row],
) -> Result<(), String> {
    let sound: Vec<(usize, Info)> = infos
        .iter()
        .enumerate()
        .filter_map(|(row, info)| Some((row, info.clone().ok()?)))
        .collect();
    let outcomes = map_on_threads(&sound, prober.threads, |(row, info)| {
        prober.read_row(rows, *row, |recording| decode_row(recording, span_of(rows, *row), info))
    })?;
    for ((row, _), outcome) in sound.into_iter().zip(outcomes) {
        match outcome {
            Ok(None) => {}
            Ok(Some(new)) => {
                let warning = &mut found[row].warning;
                *warning = Some(warning.take().map_or(String::new(), |old| old + "; ") + &new);
            }
            Err(cause) => infos[row] = Err(cause),
        }
    }
    Ok(())
}

/// Returns the first warning.
fn decode_row(
    recording: &Recording,
    span: Span,
    info: &Info,
) -> Result<Option<String>, pipeline_audio::Error> {
    let (mut features, rate, mut warning) =
        (Features::waveform(), f64::from(info.sample_rate), None);
    features.sample_rate = None;
    for start in (0..info.num_samples.max(1)).step_by(PART_SAMPLES as usize) {
        let (mut request, passed) = (Request::new(&features), start as f64 / rate);
        let duration = match start + PART_SAMPLES < info.num_samples {
            true => Some(PART_SAMPLES as f64 / rate),
            false => span.duration.map(|whole| whole - passed),
        };
        request.span = Span { offset: span.offset + passed, duration };
        warning = warning.or(request.verify(recording.source())?);
    }
    Ok(warning)
}
