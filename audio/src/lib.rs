//! Audio bytes to samples to features. Synchronous, with no Arrow and no file access.
//!
//! ```
//! use pipeline_audio::{Decoder, Features, Request};
//!
//! # let bytes = include_bytes!("../../fixtures/features/inputs/speech_16k.wav");
//! let features = Features::lhotse();
//! let mut decoder = Decoder::new();
//! let values = decoder.load(bytes, &Request::new(&features))?.to_vec();
//! assert_eq!(values.len(), 149 * features.dim());
//! # Ok::<(), pipeline_audio::Error>(())
//! ```

mod decoder;
mod encode;
mod error;
mod features;
#[doc(hidden)]
pub mod forks;
mod formats;
mod framing;
mod indexes;
mod info;
mod resample;
mod source;
mod spec;
mod stream;
mod vector;

pub use decoder::{Clip, Decoder, Request, Span};
pub use encode::{AudioFormat, AudioWriter, Encoded};
pub use error::Error;
pub use features::simd_level;
pub use info::Info;
pub use source::{Ranged, Source};
pub use spec::{
    Channel, FeatureKind, Features, KaldiFbank, KaldiFrames, KaldiMfcc, LibrosaMel, LudwigFbank,
    LudwigType, WhisperMel, Window,
};
pub use stream::{Outcome, Shape, Streamed};
