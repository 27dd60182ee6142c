//! Measured values, and how each kind is written.

use serde_json::Value;

use crate::units::{bytes, count, number, seconds};

/// No measurement is outside this, and within it no sum, ratio or logarithm overflows.
const PLAUSIBLE: std::ops::RangeInclusive<f64> = 1e-12..=1e15;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quantity {
    Count,
    Rate,
    Seconds,
    Bytes,
    /// From 0 to 1.
    Share,
}

impl Quantity {
    pub(crate) fn show(self, value: f64) -> String {
        match self {
            Self::Count => count(value.round() as u64),
            Self::Rate if (1e-9..10.0).contains(&value) => {
                format!("{value:.*}", (2.0 - value.log10().floor()) as usize)
            }
            Self::Rate => number(value),
            Self::Seconds if value >= 7200.0 => format!("{} h", number(value / 3600.0)),
            Self::Seconds if (1.0..10.0).contains(&value) => format!("{value:.2} s"),
            Self::Seconds => seconds(value),
            Self::Bytes => bytes(value as u64),
            Self::Share if value < 0.0995 => format!("{:.1}%", 100.0 * value),
            Self::Share => format!("{:.0}%", 100.0 * value),
        }
    }

    /// The size and the suffix of the unit for an axis that reaches `most`.
    pub(crate) fn unit(self, most: f64) -> (f64, &'static str) {
        match (self, most) {
            (Self::Seconds, ..1e-3) => (1e-6, " µs"),
            (Self::Seconds, ..1.0) => (1e-3, " ms"),
            (Self::Seconds, ..600.0) => (1.0, " s"),
            (Self::Seconds, ..7200.0) => (60.0, " min"),
            (Self::Seconds, _) => (3600.0, " h"),
            (Self::Bytes, ..1e9) => (1e6, " MB"),
            (Self::Bytes, _) => (1e9, " GB"),
            (Self::Share, _) => (0.01, "%"),
            (_, 1e7..) => (1e6, "M"),
            (_, 1e4..) => (1e3, "k"),
            _ => (1.0, ""),
        }
    }
}

pub(crate) fn plausible(value: f64) -> Option<f64> {
    PLAUSIBLE.contains(&value).then_some(value)
}

/// The number at a JSON pointer, if it is above zero.
pub(crate) fn measured(json: &Value, pointer: &str) -> Option<f64> {
    plausible(json.pointer(pointer)?.as_f64()?)
}

/// The items of the list at a JSON pointer.
pub(crate) fn items<'a>(json: &'a Value, pointer: &str) -> &'a [Value] {
    json.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// The value `fraction` of the way through the sorted values; `None` if there are none.
pub fn quantile(values: &[f64], fraction: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = fraction * sorted.len().checked_sub(1)? as f64;
    let (low, high) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
    Some(low + (high - low) * position.fract())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_of_any_size_keeps_three_digits() {
        for step in 0..400 {
            let rate = 1e-6 * 1.07f64.powi(step);
            let read: f64 = Quantity::Rate.show(rate).replace(',', "").parse().unwrap();
            assert!((read / rate - 1.0).abs() <= 0.005, "{rate} as {read}");
        }
    }
}
