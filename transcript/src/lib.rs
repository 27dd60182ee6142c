//! What is done with transcripts as text: normalizing them, counting their errors, and making subtitles.

#![forbid(unsafe_code)]

mod characters;
mod errors;
mod normalize;
pub mod subtitles;
#[cfg(test)]
mod testing;

pub use errors::{ErrorCounts, Unit, error_rate};
pub use normalize::{Normalizer, UnknownNormalizer};
