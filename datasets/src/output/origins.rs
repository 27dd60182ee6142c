//! Where the audio of a shard's rows is, if its job wrote none. A later job hears it there.
//!
//! The table can't say that. Its paths are as the input wrote them, a tar's rows have only their
//! members' names, and steps may drop or change any column.

use std::io::{self, Write};

use arrow::array::{Array, ArrowPrimitiveType, AsArray, RecordBatch};
use arrow::datatypes::{Float64Type, UInt32Type};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use crate::column::{DURATION, ERROR, OFFSET, PATH};
use crate::input::column::{CHANNEL, CHECKSUM, MORE_VOICES, ORIGIN, STORED};

/// One row's audio: a file, and the part of it that the row is.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// As in [`PATH`].
    pub path: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duration: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub channel: Option<u32>,
    /// The hash of the file, if a job wrote it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<u32>,
}

impl Origin {
    /// All of the file at `path`.
    pub(crate) fn of_file(path: String) -> Self {
        Self { path, ..Self::default() }
    }

    /// Those of an input's `rows`. A failed row has none, and a prompt's voice is not its audio.
    pub fn of_rows(rows: &RecordBatch) -> Vec<Option<Self>> {
        let is_stored = rows.column_by_name(STORED).is_some();
        let places = rows.column_by_name(if is_stored { ORIGIN } else { PATH });
        let Some(places) = places.filter(|_| rows.column_by_name(MORE_VOICES).is_none()) else {
            return vec![None; rows.num_rows()];
        };
        let errors = &rows[ERROR];
        let offset = numbers::<Float64Type>(rows, OFFSET);
        let duration = numbers::<Float64Type>(rows, DURATION);
        let channel = numbers::<UInt32Type>(rows, CHANNEL);
        let checksum = numbers::<UInt32Type>(rows, CHECKSUM);
        let origin = |(row, place): (usize, Option<&str>)| {
            let place = place.filter(|_| errors.is_null(row))?;
            if is_stored {
                return serde_json::from_str(place).ok();
            }
            Some(Self {
                path: place.into(),
                offset: offset(row),
                duration: duration(row),
                channel: channel(row),
                checksum: checksum(row),
            })
        };
        places.as_string::<i64>().iter().enumerate().map(origin).collect()
    }
}

/// Gives each row's number, if `rows` have such a column.
fn numbers<T: ArrowPrimitiveType>(
    rows: &RecordBatch,
    name: &str,
) -> impl Fn(usize) -> Option<T::Native> {
    let numbers = rows.column_by_name(name).and_then(|numbers| numbers.as_primitive_opt::<T>());
    move |row| numbers.filter(|numbers| numbers.is_valid(row)).map(|numbers| numbers.value(row))
}

/// The origins of all of a table's rows, as gzipped JSON in Base64. Every reader of a shard fetches
/// its footer, so they must be small there. Gzip's checksum also guards them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PackedOrigins(String);

impl PackedOrigins {
    /// `None` if no row has one.
    pub fn new(origins: &[Option<Origin>]) -> io::Result<Option<Self>> {
        if origins.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut compressor = GzEncoder::new(Vec::new(), Compression::default());
        compressor.write_all(&serde_json::to_vec(origins)?)?;
        Ok(Some(Self(STANDARD.encode(compressor.finish()?))))
    }

    /// `None` if they are damaged.
    pub(super) fn unpack(&self) -> Option<Vec<Option<Origin>>> {
        let compressed = STANDARD.decode(&self.0).ok()?;
        serde_json::from_str(&io::read_to_string(GzDecoder::new(&compressed[..])).ok()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn origins_read_back_exactly_or_not_at_all() {
        let span = |row: u32| Origin {
            offset: Some(f64::from(row) / 44_100.0),
            channel: Some(row % 2),
            ..Origin::of_file(format!("/data/talks/é {}.flac", row / 10))
        };
        let origins = Vec::from_iter((0..40).map(|row| (row % 7 > 0).then(|| span(row))));
        let packed = PackedOrigins::new(&origins).unwrap().unwrap();
        assert_eq!(packed.unpack().as_ref(), Some(&origins));
        for place in 0..packed.0.len() {
            let mut text = packed.0.clone();
            text.replace_range(place..=place, "A");
            assert!(PackedOrigins(text).unpack().is_none_or(|read| read == origins), "{place}");
        }
        assert!(PackedOrigins::new(&[None, None]).unwrap().is_none());
    }
}
