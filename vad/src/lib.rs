//! Voice activity: Silero's detector on vector kernels, its spans, and cutting at pauses.
//!
//! All audio is mono at 16 kHz, and all places and lengths are counted in its samples.
//!
//! ```no_run
//! use pipeline_vad::{Detector, Limits, Rules, SAMPLE_RATE};
//!
//! # let samples = vec![0.0; SAMPLE_RATE];
//! let activity = Detector::load(&|| ())?.listen(&samples);
//! let speech = activity.spans(&Rules::default());
//! let utterances = activity.cut(&speech, &Limits::at_most(30 * SAMPLE_RATE));
//! # Ok::<(), pipeline_vad::Error>(())
//! ```

mod activity;
mod cut;
mod detector;
mod network;
mod spans;

pub use activity::{Activity, SAMPLE_RATE, STEP};
pub use cut::Limits;
pub use detector::{Detector, WEIGHTS};
pub use pipeline_wheels::Error;
pub use spans::Rules;
