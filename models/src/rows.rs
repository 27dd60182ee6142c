//! What generating models read from a row, and how they end one.

use std::sync::Mutex;

use pipeline_stage::protocol::{Chunk, Row};
use serde_json::Value;
use tch::{Device, Kind, Tensor};

pub(crate) const OVERFLOW: &str =
    "its values overflowed; less guidance, or --dtype bf16 or f32, may help";

/// Whatever its name's case, spaces and underscores. Empty if the row has no such column.
pub(crate) fn column(row: &Row, name: &str) -> String {
    let letters = |name: &str| name.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase();
    let alike = || row.columns.iter().find(|(own, _)| letters(own) == letters(name)).map(|it| it.1);
    match row.columns.get(name).or_else(alike) {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    }
}

/// pandas writes whole numbers as floats in a column that has gaps.
pub(crate) fn without_decimals(written: &str) -> &str {
    written.trim().strip_suffix(".0").unwrap_or(written.trim())
}

/// The row's own `seed` if it has one, and otherwise the engine's.
pub(crate) fn seed(row: &Row) -> Result<i64, String> {
    let written = column(row, "seed");
    match without_decimals(&written) {
        "" => Ok(row.seed.into()),
        digits => (digits.parse().or_else(|_| digits.parse::<u64>().map(u64::cast_signed)))
            .map_err(|_| format!("the seed {:?} is no whole number of 64 bits", written.trim())),
    }
}

/// What PyTorch's generator draws on the CPU, so that a seed means the same on every device.
pub(crate) fn noise(seed: i64, shape: &[i64]) -> Tensor {
    static GENERATOR: Mutex<()> = Mutex::new(());
    let _turn = GENERATOR.lock();
    tch::manual_seed(seed);
    Tensor::randn(shape, (Kind::Float, Device::Cpu))
}

pub(crate) fn voices(row: &Row) -> impl Iterator<Item = &[f32]> {
    let mut rest = &row.audio[..];
    let lengths = row.voice_lengths.iter().copied().chain([usize::MAX]);
    lengths
        .map_while(move |len| rest.split_off(..len.min(rest.len())))
        .filter(|voice| !voice.is_empty())
}

pub(crate) fn check_voice(samples: &[f32]) -> Result<(), String> {
    are_finite(samples).then_some(()).ok_or("the voice has samples that are not finite".into())
}

/// Folding has no early exit, and so is done with vectors.
pub(crate) fn are_finite(samples: &[f32]) -> bool {
    samples.iter().fold(true, |all, sample| all & sample.is_finite())
}

/// The most frames for a row that has `room` for so many. A forced length is never shortened.
pub(crate) fn fit(frames: i64, is_forced: bool, room: i64) -> Result<i64, String> {
    match is_forced && frames > room {
        true => Err(format!("the prompt leaves room for {room} frames, and {frames} are forced")),
        false => Ok(frames.min(room)),
    }
}

pub(crate) fn failure(key: u64, cause: String) -> Chunk {
    Chunk { key, is_last: true, error: Some(cause), ..Chunk::default() }
}

/// `wave` is f32, on the host.
pub(crate) fn with_audio(chunk: Chunk, wave: &Tensor) -> Chunk {
    let audio = crate::cpu::floats(wave);
    match are_finite(audio) {
        true => Chunk { audio: audio.into(), ..chunk },
        false => failure(chunk.key, OVERFLOW.into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_seed_is_read_however_a_table_holds_it() {
        let read = |value| {
            seed(&Row {
                seed: 9,
                columns: [("seed".into(), value)].into_iter().collect(),
                ..Row::default()
            })
        };
        let cases = [json!(7), json!(7.0), json!(" 7"), json!("7.0"), json!(null), json!("")];
        assert_eq!(cases.map(|it| read(it).unwrap()), [7, 7, 7, 7, 9, 9]);
        assert_eq!(read(json!(u64::MAX)), read(json!("-1")));
        assert!(
            [json!(7.5), json!("seven"), json!([7]), json!(1e30)]
                .map(read)
                .iter()
                .all(Result::is_err)
        );
    }
}
