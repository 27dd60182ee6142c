//! What the detector heard in a recording.

/// The only rate that the detector hears, in hertz.
pub const SAMPLE_RATE: usize = 16_000;
/// The samples for which it gives one probability: 32 ms.
pub const STEP: usize = 512;

/// Two numbers for each [`STEP`] of a recording, which is 9 MB for ten hours.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Activity {
    /// The probability of speech in each step. The last step is filled up with silence.
    pub probabilities: Vec<f32>,
    /// The mean square of each step's samples.
    pub powers: Vec<f32>,
    /// The recording's length.
    pub samples: usize,
}
