//! Takes one file through the detector: a short one whole, and a long one in blocks, which the
//! threads of the current pool decode side by side.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pipeline_audio::forks::PerProcess;
use pipeline_audio::{Decoder, Features, Info, Ranged, Request, Source, Span};
use pipeline_vad::{Activity, Detector, SAMPLE_RATE};

use super::pages::SharedFile;
use super::settings::Vad;
use crate::error::Error;

/// A clip with up to this many bytes of samples is decoded whole: 20 s at 48 kHz.
const SHORT_CLIP_BYTES: usize = 4 << 20;
/// A block is resampled with at least this many samples more at each end, which the filter needs.
const MARGIN: u64 = 1024;
/// With an odd rate, the filter spans up to this many periods of the two rates.
const MARGIN_PERIODS: u64 = 4;
const RATE: u64 = SAMPLE_RATE as u64;

static DETECTOR: PerProcess<Mutex<Option<Arc<Detector>>>> = PerProcess::new(Mutex::default);

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

/// The process's one detector, and what it is to hear.
#[derive(Clone)]
pub struct Listener {
    detector: Arc<Detector>,
    features: Features,
    channel: Option<usize>,
}

/// What came of listening to a file.
pub struct Heard {
    /// That of the span, at 16 kHz.
    pub activity: Activity,
    /// What was wrong with the file, if it could be decoded all the same.
    pub warning: Option<String>,
}

/// A stretch of one file.
pub(super) struct Clip<'a> {
    pub(super) file: &'a dyn Ranged,
    pub(super) is_remote: bool,
    pub(super) span: Span,
    /// It outranks the step's.
    pub(super) channel: Option<usize>,
    pub(super) cancelled: Option<&'a AtomicBool>,
}

impl Listener {
    /// A process's first call reads the weights, and may download them.
    ///
    /// # Errors
    /// If the weights can't be had.
    pub fn new(vad: &Vad) -> Result<Self, Error> {
        let mut kept = DETECTOR.lock();
        let detector = match &*kept {
            Some(detector) => detector,
            None => kept.insert(Arc::new(Detector::load(&|| ()).map_err(|error| {
                Error::Execution(format!(
                    "{error}. To go on without them, leave `vad` out, and cut at fixed lengths with --segment"
                ))
            })?)),
        };
        let detector = Arc::clone(detector);
        Ok(Self { detector, features: Features::waveform(), channel: vad.channel })
    }

    /// Listens to a span of a file, on the current rayon pool.
    ///
    /// # Errors
    /// Why it can't be decoded.
    pub fn listen(&self, file: &dyn Ranged, is_remote: bool, span: Span) -> Result<Heard, String> {
        self.listen_to(&Clip { file, is_remote, span, channel: None, cancelled: None }, &drop)
    }

    /// `note_time` is given the time of each piece of work, on the thread that did it.
    pub(super) fn listen_to(
        &self,
        clip: &Clip<'_>,
        note_time: &(dyn Fn(Duration) + Sync),
    ) -> Result<Heard, String> {
        let mut request = Request::new(&self.features);
        request.span = clip.span;
        request.channel = clip.channel.or(self.channel);
        request.cancelled = clip.cancelled;
        let began = Instant::now();
        if let Some(Decoded { samples, warning }) =
            decode(Source::ranged(clip.file), &request, SHORT_CLIP_BYTES)?
        {
            note_time(began.elapsed());
            let read = |range: Range<usize>| Ok::<_, String>(&samples[range]);
            let activity = self.detector.listen_in_blocks(samples.len(), read, note_time)?;
            return Ok(Heard { activity, warning });
        }
        let file = SharedFile::new(clip.file, clip.is_remote);
        let blocks = Blocks::new(Source::ranged(&file), request)?;
        note_time(began.elapsed());
        let read = |range| blocks.read(range);
        let activity = self.detector.listen_in_blocks(blocks.samples as usize, read, note_time)?;
        Ok(Heard { activity, warning: blocks.warnings.into_inner().into_values().next() })
    }
}

struct Decoded {
    samples: Vec<f32>,
    warning: Option<String>,
}

/// `None` if the samples would take more than `most_bytes`.
fn decode(
    source: Source<'_>,
    request: &Request<'_>,
    most_bytes: usize,
) -> Result<Option<Decoded>, String> {
    DECODER.with_borrow_mut(|decoder| {
        let clip = decoder.load_short(source, request, most_bytes).map_err(|it| it.to_string())?;
        Ok(clip.map(|mut clip| Decoded {
            samples: clip.to_vec(),
            warning: clip.warning().map(String::from),
        }))
    })
}

/// A long span, of which any range of resampled samples can be read.
struct Blocks<'a> {
    source: Source<'a>,
    request: Request<'a>,
    native_rate: u64,
    /// The span's length at 16 kHz.
    samples: u64,
    /// Every so many resampled samples, one falls on a sample of the file.
    period: u64,
    /// By the start of their block, so that the row's is the same in every run.
    warnings: Mutex<BTreeMap<usize, String>>,
}

impl<'a> Blocks<'a> {
    fn new(source: Source<'a>, request: Request<'a>) -> Result<Self, String> {
        let info = Info::count(source).and_then(|info| info.within(request.span));
        let info = info.map_err(|error| error.to_string())?;
        let native_rate = u64::from(info.sample_rate);
        let rounded = info.num_samples.saturating_mul(RATE).saturating_add(native_rate / 2);
        let samples = rounded / native_rate.max(1);
        let period = (1..RATE).find(|n| (n * native_rate).is_multiple_of(RATE)).unwrap_or(RATE);
        Ok(Self { source, request, native_rate, samples, period, warnings: Mutex::default() })
    }

    /// The samples are those of the whole span, but for the resampler's rounding.
    fn read(&self, range: Range<usize>) -> Result<Vec<f32>, String> {
        let margin = match self.native_rate {
            RATE => 0,
            _ => MARGIN.max(MARGIN_PERIODS * self.period),
        };
        let start = (range.start as u64).saturating_sub(margin) / self.period * self.period;
        let end = (range.end as u64 + margin).next_multiple_of(self.period);
        let rate = self.native_rate as f64;
        let skipped = (start * self.native_rate / RATE) as f64;
        let Span { offset, duration } = self.request.span;
        let mut request = self.request;
        request.span.offset = ((offset * rate).round() + skipped) / rate;
        // The last block ends as the span does, so that a fault at the file's end is found.
        request.span.duration = match end < self.samples {
            true => Some((end - start) as f64 / RATE as f64),
            false => duration.map(|seconds| ((seconds * rate).round() - skipped) / rate),
        };
        let decoded = decode(self.source, &request, usize::MAX)?;
        let wanted = range.start - start as usize..range.end - start as usize;
        let Some(Decoded { mut samples, warning }) =
            decoded.filter(|decoded| decoded.samples.len() >= wanted.end)
        else {
            let second = range.end as u64 / RATE;
            return Err(format!("its audio ends before {second} s, and its headers promise more"));
        };
        self.warnings.lock().extend(warning.map(|warning| (range.start, warning)));
        samples.truncate(wanted.end);
        samples.drain(..wanted.start);
        Ok(samples)
    }
}
