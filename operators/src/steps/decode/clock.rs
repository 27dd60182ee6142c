//! Splits the time that one thread spends on some rows among the kinds of work.

use std::time::{Duration, Instant};

use pipeline_audio::{Error, Outcome, Streamed};
use pipeline_runtime::trace;

/// Wall time in each stage, over some rows on one thread.
#[derive(Default)]
pub(super) struct StageClock {
    pub(super) read: Duration,
    pub(super) decode: Duration,
    pub(super) resample: Duration,
    pub(super) features: Duration,
}

impl StageClock {
    /// Runs a stream, and splits its time among the stages.
    pub(super) fn stream(
        &mut self,
        work: impl FnOnce() -> Result<Outcome, Error>,
    ) -> Result<Outcome, String> {
        let start = Instant::now();
        let outcome = trace::within("decode", work).map_err(|error| error.to_string())?;
        if let Outcome::Done(Streamed { decode_time, resample_time, .. }) = outcome {
            self.decode += decode_time;
            self.resample += resample_time;
            self.features += start.elapsed().saturating_sub(decode_time + resample_time);
        }
        Ok(outcome)
    }
}
