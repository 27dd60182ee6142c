//! Each thread's decoder, and the calls to it that all kinds of row share.

use std::cell::RefCell;
use std::time::Instant;

use pipeline_audio::{Clip, Decoder, Ranged, Request, Source};
use pipeline_runtime::trace;

use super::clock::StageClock;
use super::rows::Rows;
use super::state::{Audio, Measures};

pub(super) const CHANGED: &str = "the file changed while it was being read";

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

impl Rows<'_> {
    /// Runs `work` with this thread's decoder. If the storage failed meanwhile, that is the error.
    pub(super) fn with_source<T>(
        &self,
        row: usize,
        audio: &Audio,
        work: impl FnOnce(&mut Decoder, Source<'_>) -> Result<T, String>,
    ) -> Result<T, String> {
        let source = match audio {
            Audio::Held(bytes) => Source::of_bytes(bytes),
            Audio::Ranged(recording) => recording.source(),
        };
        let result = DECODER.with_borrow_mut(|decoder| work(decoder, source));
        if let Audio::Ranged(recording) = audio {
            // A smaller file was counted when it was opened.
            if self.is_ranged(recording.size(), &self.request_for(row)) {
                self.context.counts.bytes_read.add(recording.bytes_read());
            }
            recording.take_fault().map_or(Ok(()), |fault| Err(self.source.explain(row, fault)))?;
        }
        result
    }
}

/// Decodes the clip whole, unless it is too long for that.
pub(super) fn load_short<'a>(
    decoder: &'a mut Decoder,
    source: Source<'_>,
    request: &Request<'_>,
    most_bytes: usize,
) -> Result<Option<Clip<'a>>, String> {
    trace::within("decode", || decoder.load_short(source, request, most_bytes))
        .map_err(|error| error.to_string())
}

pub(super) fn write_clip(mut clip: Clip<'_>, out: &mut [f32], clock: &mut StageClock) -> Measures {
    let start = Instant::now();
    trace::within("features", || clip.write(out));
    clock.features += start.elapsed();
    clock.decode += clip.decode_time();
    clock.resample += clip.resample_time();
    Measures {
        frames: clip.frames(),
        sample_rate: clip.sample_rate(),
        num_samples: clip.num_samples(),
        warning: clip.warning().map(String::from),
        ..Measures::default()
    }
}
