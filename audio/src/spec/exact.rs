//! Floats that come back from JSON unchanged.
//!
//! The JSON parser can be a bit off past 15 digits, which moves a window of `512 / 22050` seconds
//! by a sample. So such numbers are written as text.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

const SAFE_DIGITS: usize = 15;

pub(super) fn serialize<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    let text = value.to_string();
    match text.bytes().filter(u8::is_ascii_digit).count() {
        ..=SAFE_DIGITS => serializer.serialize_f64(*value),
        _ => serializer.serialize_str(&text),
    }
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        Number(f64),
        Text(String),
    }
    match Stored::deserialize(deserializer)? {
        Stored::Number(value) => Ok(value),
        Stored::Text(text) => text.parse().map_err(D::Error::custom),
    }
}

#[cfg(test)]
mod tests {
    use crate::spec::LudwigFbank;

    #[test]
    fn every_window_in_samples_survives_json() {
        for samples in 45..3000 {
            let fbank =
                LudwigFbank { window_s: f64::from(samples) / 22050.0, ..LudwigFbank::default() };
            let text = serde_json::to_string(&fbank).unwrap();
            assert_eq!(serde_json::from_str::<LudwigFbank>(&text).unwrap(), fbank);
        }
    }
}
