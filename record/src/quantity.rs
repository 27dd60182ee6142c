//! The kinds of value that a column or an axis holds, and how each is written.

use serde::{Deserialize, Serialize};

use crate::units::{bytes, count, number, seconds};

/// A kind of value. Values are stored in base units: seconds, bytes, and shares from 0 to 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quantity {
    /// `1,024`.
    Count,
    /// Any other number, with three digits or more: `0.0312`, `15.9`, `1,024`.
    Number,
    /// `250 ms`, `3.10 s`, `12.5 min`.
    Seconds,
    /// `64 MB`.
    Bytes,
    /// `42%`.
    Share,
    /// `±1.2%`.
    Spread,
    /// `+12.0%`.
    Change,
    /// `1.25×`.
    Times,
    /// Words. A quantity that only a later release knows is shown as it is stored.
    #[serde(other)]
    Text,
}

impl Quantity {
    /// The value as people read it.
    pub fn show(self, value: f64) -> String {
        let percent = 100.0 * value;
        match self {
            Self::Count => count(value.round() as u64),
            Self::Number if (1e-9..10.0).contains(&value) => {
                format!("{value:.*}", (2.0 - value.log10().floor()) as usize)
            }
            Self::Number => number(value),
            Self::Seconds if value >= 7200.0 => format!("{} h", number(value / 3600.0)),
            Self::Seconds if value >= 600.0 => format!("{} min", number(value / 60.0)),
            Self::Seconds if (1.0..10.0).contains(&value) => format!("{value:.2} s"),
            Self::Seconds => seconds(value),
            Self::Bytes => bytes(value as u64),
            Self::Share if value < 0.0995 => format!("{percent:.1}%"),
            Self::Share => format!("{percent:.0}%"),
            Self::Spread => format!("±{percent:.1}%"),
            Self::Change if value >= 0.0 => format!("+{}%", number(percent)),
            Self::Change => format!("{}%", number(percent)),
            Self::Times => format!("{value:.2}×"),
            Self::Text => value.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_of_any_size_keeps_three_digits() {
        for step in 0..400 {
            let rate = 1e-6 * 1.07f64.powi(step);
            let read: f64 = Quantity::Number.show(rate).replace(',', "").parse().unwrap();
            assert!((read / rate - 1.0).abs() <= 0.005, "{rate} as {read}");
        }
    }
}
