//! Which rows there are, and in what order: manifests, epochs and built-in corpora.

#![forbid(unsafe_code)]

mod epoch;
mod error;
mod manifest;
mod tones;

pub use epoch::epoch_order;
pub use error::Error;
pub use manifest::{Columns, Manifest, column};
pub use tones::write_tone_clips;
