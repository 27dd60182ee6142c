//! How a long recording is cut into overlapping windows, as transformers' pipeline cuts it.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::config::Framing;
use crate::options::Options;

const LENGTH_S: f64 = 30.0;
/// This is more than the positional convolution sees to either side, and costs 15% more work.
const CONTEXT_S: f64 = 2.0;

/// Both lengths are in frames.
#[derive(Debug, Clone, Copy)]
pub(super) struct Windowing {
    framing: Framing,
    pub(super) length: i64,
    /// So much at each end of a window is heard, but is decoded from the window beside it.
    context: i64,
}

#[derive(Debug, Clone)]
pub(super) struct Window {
    pub(super) samples: Range<usize>,
    /// Those of its own frames that count.
    pub(super) kept: Range<usize>,
    pub(super) is_last: bool,
}

impl Windowing {
    pub(super) fn new(options: &Options, framing: Framing, rate: u32) -> Result<Self> {
        let length_s = options.within("chunk_length_s", 1.0..=300.0)?.unwrap_or(LENGTH_S);
        let context_s = options.within("stride_length_s", 0.0..=150.0)?;
        let context_s = context_s.unwrap_or(CONTEXT_S.min(length_s / 6.0));
        let frames = |seconds: f64| (seconds * f64::from(rate) / framing.hop as f64).round() as i64;
        let length = frames(length_s);
        // With less context, the frames that straddle a window's end would be lost.
        let context = frames(context_s).max(framing.overhang());
        ensure!(
            2 * context < length,
            "stride_length_s must be under half of chunk_length_s, which is {length_s}"
        );
        Ok(Self { framing, length, context })
    }

    /// The kept frames of a recording's windows are all of its frames, each once.
    pub(super) fn window(self, samples: usize, index: usize) -> Window {
        let hop = self.framing.hop as usize;
        let (length, context) = (self.length as usize, self.context as usize);
        let start = index * (length - 2 * context) * hop;
        let end = samples.min(start + length * hop);
        let is_last = end == samples;
        let frames = self.framing.frames((end - start) as i64) as usize;
        let first_kept = if index == 0 { 0 } else { context };
        let kept = first_kept..if is_last { frames } else { length - context };
        Window { samples: start..end, kept, is_last }
    }
}
