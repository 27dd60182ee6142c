//! Checks that placements deliver the same features, without keeping the values.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

/// Other processors round differently, by far less than this. A lost frame moves a row by more.
const ROUNDING: f32 = 1e-3;

/// One row, in brief.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    /// A hash of the id and the length.
    identity: u64,
    /// A hash of the values.
    bits: u64,
    /// The values summed with pseudo-random signs, over their norm.
    projection: f32,
    /// The log of that norm.
    log_norm: f32,
}

impl Fingerprint {
    pub(crate) fn of(id: &str, values: &[f32]) -> Self {
        let mut identity = DefaultHasher::new();
        (id, values.len()).hash(&mut identity);
        let mut bits = 0u64;
        let mut signs = 1u64;
        let mut sum = 0.0;
        let mut squares = 0.0;
        for &value in values {
            bits = (bits.rotate_left(5) ^ u64::from(value.to_bits()))
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            signs = signs.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            sum += f64::from(f32::from_bits(value.to_bits() ^ ((signs >> 63) as u32) << 31));
            squares += f64::from(value).powi(2);
        }
        let norm = squares.sqrt().max(1e-30);
        Self {
            identity: identity.finish(),
            bits,
            projection: (sum / norm) as f32,
            log_norm: norm.ln() as f32,
        }
    }

    fn is_close_to(&self, other: &Self) -> bool {
        let distance =
            (self.projection - other.projection).abs() + (self.log_norm - other.log_norm).abs();
        self.identity == other.identity && distance <= ROUNDING
    }
}

/// How alike two placements' rows are, closest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Likeness {
    BitForBit,
    WithinRounding,
}

/// On disagreement, gives the position of the first row that differs.
pub(super) fn compare(first: &[Fingerprint], second: &[Fingerprint]) -> Result<Likeness, usize> {
    let alike = first.iter().zip(second).take_while(|(a, b)| a.is_close_to(b)).count();
    if alike < first.len().max(second.len()) {
        return Err(alike);
    }
    Ok(if first == second { Likeness::BitForBit } else { Likeness::WithinRounding })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_passes_and_every_real_difference_fails() {
        let values: Vec<f32> = (0..8000).map(|n| 3.0 * (n as f32 * 0.37).sin() - 8.0).collect();
        let other = Fingerprint::of("other", &[1.0]);
        let against = |id: &str, changed: &[f32]| {
            compare(&[other, Fingerprint::of("a", &values)], &[other, Fingerprint::of(id, changed)])
        };
        assert_eq!(against("a", &values), Ok(Likeness::BitForBit));
        let rounded: Vec<f32> = values.iter().map(|value| value + 2e-5 * value.sin()).collect();
        assert_eq!(against("a", &rounded), Ok(Likeness::WithinRounding));

        assert_eq!(against("b", &values), Err(1));
        assert_eq!(against("a", &values[..7920]), Err(1));
        let mut shifted = values.clone();
        shifted.rotate_left(80);
        assert_eq!(against("a", &shifted), Err(1));
        let mut blanked = values.clone();
        blanked[800..880].fill(0.0);
        assert_eq!(against("a", &blanked), Err(1));
        let doubled: Vec<f32> = values.iter().map(|value| 2.0 * value).collect();
        assert_eq!(against("a", &doubled), Err(1));
        assert_eq!(compare(&[other], &[other, other]), Err(1));
    }
}
