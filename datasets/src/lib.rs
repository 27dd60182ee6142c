//! Which rows there are and in what order, and where they are stored.

#![forbid(unsafe_code)]

mod epoch;
mod error;
mod manifest;
mod tones;

// These serve the engine, and are no part of the stable interface.
#[doc(hidden)]
pub mod input;
#[doc(hidden)]
pub mod inspect;
#[doc(hidden)]
pub mod output;
#[doc(hidden)]
pub mod storage;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod threads;
#[doc(hidden)]
pub mod values;

pub use epoch::epoch_order;
pub use error::Error;
pub use input::MemoryTable;
pub use manifest::{Columns, Manifest, column};
pub use tones::write_tone_clips;
