//! Hashes that never change, for splits and for finding repeats.
//!
//! Text is hashed as UTF-8 and a whole number as its digits, so an id has one hash however a
//! manifest typed it.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, LargeBinaryArray, StringArray, UInt64Array};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Float64Type, UInt64Type};
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use ring::digest::{SHA256, digest};
use twox_hash::XxHash64;

use super::scalar::{Parameters, Scalar, holds_integers};

const VALUE: Parameters = Parameters {
    usage: "(value), where the value is text, bytes or a whole number",
    accepts: |kinds| matches!(kinds, [value] if is_hashable(value)),
};
const VALUE_AND_SEED: Parameters = Parameters {
    usage: "(value [, seed]), where the value is text, bytes or a whole number, and the seed a whole number",
    accepts: |kinds| match kinds {
        [value] => is_hashable(value),
        [value, seed] => is_hashable(value) && seed.is_integer(),
        _ => false,
    },
};

pub(super) fn all() -> Vec<Scalar> {
    vec![
        Scalar::new("xxhash64", VALUE_AND_SEED, DataType::UInt64, xxhash64).also_named(&["hash"]),
        Scalar::new("hash_fraction", VALUE_AND_SEED, DataType::Float64, fractions),
        Scalar::new("sha256", VALUE, DataType::Utf8, sha256),
    ]
}

/// Floats and times are left out, since the text that stands for them could change.
fn is_hashable(kind: &DataType) -> bool {
    kind.is_string() || kind.is_binary() || kind.is_integer() || kind.is_null()
}

fn bytes_of(values: &ArrayRef) -> Result<LargeBinaryArray> {
    let values = match holds_integers(values.data_type()) {
        true => &cast(values, &DataType::LargeUtf8)?,
        false => values,
    };
    Ok(cast(values, &DataType::LargeBinary)?.as_binary().clone())
}

fn xxhash64(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let values = bytes_of(&arguments[0])?;
    let strictly = CastOptions { safe: false, ..CastOptions::default() };
    let seeds = match arguments.get(1) {
        Some(seeds) => cast_with_options(seeds, &DataType::UInt64, &strictly)
            .map_err(|_| exec_datafusion_err!("a hash's seed can't be negative"))?,
        None => Arc::new(UInt64Array::from_value(0, arguments[0].len())),
    };
    let pairs = values.iter().zip(seeds.as_primitive::<UInt64Type>());
    let hashes = pairs.map(|(bytes, seed)| Some(XxHash64::oneshot(seed?, bytes?)));
    Ok(Arc::new(UInt64Array::from_iter(hashes)))
}

fn fractions(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let hashes = xxhash64(arguments)?;
    Ok(Arc::new(hashes.as_primitive::<UInt64Type>().unary::<_, Float64Type>(fraction)))
}

/// It takes only as many bits as a float holds, since more could round up to 1.
fn fraction(hash: u64) -> f64 {
    (hash >> (u64::BITS - f64::MANTISSA_DIGITS)) as f64 / (1u64 << f64::MANTISSA_DIGITS) as f64
}

fn sha256(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let hexadecimal = |bytes: &[u8]| -> String {
        let sum = digest(&SHA256, bytes);
        let digits = sum.as_ref().iter().flat_map(|byte| [byte >> 4, byte & 15]);
        digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
    };
    let values = bytes_of(&arguments[0])?;
    Ok(Arc::new(StringArray::from_iter(values.iter().map(|bytes| bytes.map(hexadecimal)))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_starts_at_zero_and_stays_below_one() {
        assert_eq!(fraction(0), 0.0);
        assert_eq!(fraction(1 << 63), 0.5);
        assert!(fraction(u64::MAX) < 1.0);
    }
}
