//! Where the voice detector hears speech in a row, and how a long one is divided for Whisper.

use std::convert::Infallible;
use std::ops::Range;

use pipeline_vad::{Activity, Detector, Limits, Rules, SAMPLE_RATE, STEP};

/// Places in a row, in samples.
pub(super) type Span = Range<usize>;

pub(super) const MILLISECOND: usize = SAMPLE_RATE / 1000;
/// Whisper closes its last segment more reliably if some silence follows it in the window.
const MAX_PACKED: usize = 28 * SAMPLE_RATE;
const NEARLY_FULL: usize = 21 * SAMPLE_RATE;
/// What is kept of a long pause, on each side.
const MARGIN: usize = 400 * MILLISECOND;
/// Shorter pauses are kept whole, and with them any word that the detector missed.
const LONG_PAUSE: usize = 2 * SAMPLE_RATE;
/// Where times are wanted a window has no joins, so it takes longer pauses to stay full.
const LONG_TIMED_PAUSE: usize = 5 * SAMPLE_RATE;
/// Whisper's times are rough, so less speech than this beside a segment is taken to be its own.
const PASSED_OVER: usize = SAMPLE_RATE;
/// Whisper overlooks plain speech beside music, so a song of this length gets windows of its own.
const LONG_ADMITTED: usize = 5 * SAMPLE_RATE;
/// A span that is too short for Silero's rules counts if it is this likely, as one word may be.
const SURE_PROBABILITY: f32 = 0.85;
/// Most clips have speech this early, which spares the detector the rest.
const FIRST_LOOK: usize = 1500 * MILLISECOND;
/// The detector misses quiet speech, so it hears audio raised towards this peak.
const LEAST_PEAK: f32 = 0.5;
const MAX_GAIN: f32 = 1000.0;
/// The gain follows the level over stretches of this length.
const GAIN_BLOCK: usize = 2 * SAMPLE_RATE;
const GAIN_STEP: usize = 64;
/// Nothing that stays under two steps of 16 bits is worth a pass of the encoder.
const AUDIBLE_PEAK: f32 = 2.0 / 32768.0;

fn peak(samples: &[f32]) -> f32 {
    // Integers order positive floats alike, and their maximum is found with vectors.
    f32::from_bits(samples.iter().fold(0, |peak, sample| peak.max(sample.abs().to_bits())))
}

/// The gain at each border between blocks of the audio. It suits the louder of the two.
fn gains(samples: &[f32]) -> Vec<f32> {
    let peaks = Vec::from_iter(samples.chunks(GAIN_BLOCK).map(peak));
    let at_border = |next: usize| {
        let around = &peaks[next.saturating_sub(1)..peaks.len().min(next + 1)];
        (LEAST_PEAK / peak(around)).clamp(1.0, MAX_GAIN)
    };
    (0..=peaks.len()).map(at_border).collect()
}

fn listen(detector: &Detector, samples: &[f32]) -> Activity {
    let gains = gains(samples);
    let raised = |span: Span| {
        let mut raised = samples[span.clone()].to_vec();
        // The gain moves in steps that are too small to be heard as a sound's onset.
        for (start, steady) in span.step_by(GAIN_STEP).zip(raised.chunks_mut(GAIN_STEP)) {
            let (block, share) =
                (start / GAIN_BLOCK, (start % GAIN_BLOCK) as f32 / GAIN_BLOCK as f32);
            let gain = gains[block] + share * (gains[block + 1] - gains[block]);
            steady.iter_mut().for_each(|sample| *sample *= gain);
        }
        Ok::<_, Infallible>(raised)
    };
    let Ok(activity) = detector.listen_in_blocks(samples.len(), raised, drop);
    activity
}

fn voiced(activity: &Activity) -> Vec<Span> {
    let usual = Rules::default();
    let is_sure = |span: &Span| {
        let steps = &activity.probabilities[span.start / STEP..span.end.div_ceil(STEP)];
        steps.iter().any(|&probability| probability >= SURE_PROBABILITY)
    };
    let mut spans = activity.spans(&Rules { min_speech: 0, pad: 0, ..usual });
    spans.retain(|span| span.len() > usual.min_speech || is_sure(span));
    spans
}

pub(super) fn has_speech(detector: &Detector, clip: &[f32]) -> bool {
    let is_in = |samples: &[f32]| !voiced(&listen(detector, samples)).is_empty();
    clip.len() > FIRST_LOOK && is_in(&clip[..FIRST_LOOK]) || is_in(clip)
}

fn overlap(one: &Span, other: &Span) -> usize {
    one.end.min(other.end).saturating_sub(one.start.max(other.start))
}

/// Those of some spans, which are in order and apart, that reach into `place`.
fn reaching<'a>(spans: &'a [Span], place: &Span) -> &'a [Span] {
    let later = &spans[spans.partition_point(|span| span.end <= place.start)..];
    &later[..later.partition_point(|span| span.start < place.end)]
}

fn covered_len(spans: &[Span], pieces: &[Span]) -> usize {
    let of_piece = |piece| reaching(spans, piece).iter().map(move |span| overlap(span, piece));
    pieces.iter().flat_map(of_piece).sum()
}

/// What is known of the speech in a long recording.
pub(super) struct SpeechMap {
    activity: Activity,
    gives_times: bool,
    /// What the detector takes for speech.
    voiced: Vec<Span>,
    /// The same, with the pauses that are kept.
    utterances: Vec<Span>,
    /// What lies between those, unless it is silent.
    gaps: Vec<Span>,
    /// The parts of gaps in which Whisper has heard speech after all.
    admitted: Vec<Span>,
}

impl SpeechMap {
    pub(super) fn new(detector: &Detector, samples: &[f32], gives_times: bool) -> Self {
        let activity = listen(detector, samples);
        let voiced = voiced(&activity);
        let long_pause = if gives_times { LONG_TIMED_PAUSE } else { LONG_PAUSE };
        let (utterances, mut gaps) = divide(&voiced, samples.len(), long_pause);
        gaps.retain(|gap| peak(&samples[gap.clone()]) >= AUDIBLE_PEAK);
        Self { activity, gives_times, voiced, utterances, gaps, admitted: Vec::new() }
    }

    /// The gaps, packed into windows for Whisper's second opinion.
    pub(super) fn doubtful_windows(&self) -> Vec<Vec<Span>> {
        self.activity.pack(&self.gaps, MAX_PACKED)
    }

    pub(super) fn admit(&mut self, pieces: &[Span]) {
        self.admitted.extend_from_slice(pieces);
        self.admitted.sort_by_key(|piece| piece.start);
    }

    /// All that is to be transcribed, cut at pauses and packed into windows.
    pub(super) fn windows(&self) -> Vec<Vec<Span>> {
        let mut spans = [&self.utterances[..], &self.admitted].concat();
        spans.sort_by_key(|span| span.start);
        let stands_apart =
            |span: &Span| span.len() >= LONG_ADMITTED && !reaching(&self.admitted, span).is_empty();
        let may_share = |one: &Span, next: &Span| {
            // Whisper's times are too rough to tell on which side of a join a word lies.
            let has_true_times = !self.gives_times || one.end == next.start;
            has_true_times && stands_apart(one) == stands_apart(next)
        };
        let runs = spans.chunk_by(may_share);
        runs.flat_map(|run| self.pack(run)).collect()
    }

    /// Each window ends at the longest pause that leaves it nearly full.
    fn pack(&self, spans: &[Span]) -> Vec<Vec<Span>> {
        let pieces = self.activity.cut(spans, &Limits::at_most(MAX_PACKED));
        let mut rest = &pieces[..];
        let mut windows = Vec::new();
        while !rest.is_empty() {
            let totals = rest.iter().scan(0, |total, piece| {
                *total += piece.len();
                Some(*total)
            });
            let totals = Vec::from_iter(totals.take_while(|&total| total <= MAX_PACKED));
            let mut count = totals.len().max(1);
            if count < rest.len() {
                let full_enough =
                    (1..=totals.len()).filter(|count| totals[count - 1] >= NEARLY_FULL);
                count = full_enough
                    .max_by_key(|count| self.pause_at(rest[count - 1].end))
                    .unwrap_or(count);
            }
            windows.push(joined(&rest[..count]));
            rest = &rest[count..];
        }
        windows
    }

    /// The length of the pause that a place lies in.
    fn pause_at(&self, place: usize) -> usize {
        let (before, after) =
            self.voiced.split_at(self.voiced.partition_point(|it| it.start < place));
        let start = before.last().map_or(0, |span| span.end);
        let end = after.first().map_or(self.activity.samples, |span| span.start);
        if start <= place { end - start } else { 0 }
    }

    /// Pieces in two groups, on either side of the longest pause between their spans of speech.
    pub(super) fn halves(&self, pieces: &[Span]) -> Option<[Vec<Span>; 2]> {
        let spans = pieces.iter().flat_map(|piece| reaching(&self.voiced, piece));
        let spans = Vec::from_iter(spans);
        let pauses = spans.windows(2).map(|pair| pair[0].end..pair[1].start);
        let pause = pauses.filter(|pause| !pause.is_empty()).max_by_key(Span::len)?;
        let middle = pause.start.midpoint(pause.end);
        Some([0..middle, middle..usize::MAX].map(|side| {
            let within = pieces.iter().map(|it| it.start.max(side.start)..it.end.min(side.end));
            within.filter(|piece| !piece.is_empty()).collect()
        }))
    }

    /// How many of these pieces' samples the detector takes for speech.
    pub(super) fn voiced_len(&self, pieces: &[Span]) -> usize {
        covered_len(&self.voiced, pieces)
    }

    /// Whether pieces that lie beside a segment may hold speech that is not the segment's own.
    pub(super) fn has_more_speech(&self, pieces: &[Span]) -> bool {
        // A word that starts just after the segment's rough end may well be its last.
        let earliest = pieces.first().map_or(0, |piece| piece.start + MARGIN / 2);
        let has_whole_span = |piece: &Span| {
            let is_whole =
                |span: &Span| span.start >= earliest && overlap(span, piece) == span.len();
            reaching(&self.voiced, piece).iter().any(is_whole)
        };
        self.voiced_len(pieces) + covered_len(&self.admitted, pieces) >= PASSED_OVER
            || pieces.iter().any(has_whole_span)
    }

    /// A segment's place without the pauses at its ends, which Whisper tends to count in.
    pub(super) fn tightened(&self, place: Span) -> Span {
        const PAD: usize = 100 * MILLISECOND;
        // Its times are rough, so it may also take in the edge of its neighbour's speech.
        let is_own = |span: &&Span| overlap(span, &place) >= (span.len() / 2).min(SAMPLE_RATE / 2);
        let own = || reaching(&self.voiced, &place).iter().filter(is_own);
        match own().next().zip(own().next_back()) {
            Some((first, last)) if reaching(&self.admitted, &place).is_empty() => {
                place.start.max(first.start.saturating_sub(PAD))..place.end.min(last.end + PAD)
            }
            _ => place,
        }
    }
}

/// Divides all of a recording into utterances, one for each `voiced` span, and the gaps between them.
fn divide(voiced: &[Span], len: usize, long_pause: usize) -> (Vec<Span>, Vec<Span>) {
    let mut utterances = voiced.to_vec();
    let mut gaps = Vec::new();
    for next in 0..=voiced.len() {
        let before = next.checked_sub(1).map(|index| voiced[index].end);
        let after = voiced.get(next).map(|span| span.start);
        let pause = before.unwrap_or(0)..after.unwrap_or(len);
        let gap = match (before, after) {
            _ if pause.len() >= long_pause => {
                before.map_or(0, |end| end + MARGIN)..after.map_or(len, |start| start - MARGIN)
            }
            (None, _) => 0..0,
            (_, None) => len..len,
            (Some(end), Some(start)) => end.midpoint(start)..end.midpoint(start),
        };
        if before.is_some() {
            utterances[next - 1].end = gap.start;
        }
        if after.is_some() {
            utterances[next].start = gap.end;
        }
        gaps.extend((!gap.is_empty()).then_some(gap));
    }
    (utterances, gaps)
}

/// Pieces that touch become one.
fn joined(pieces: &[Span]) -> Vec<Span> {
    let runs = pieces.chunk_by(|one, next| one.end == next.start);
    runs.map(|run| run[0].start..run[run.len() - 1].end).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_sample_is_in_one_utterance_or_one_gap() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let mut len = random.usize(0..2) * random.usize(0..2 * LONG_PAUSE);
            let mut voiced = Vec::new();
            for _ in 0..random.usize(1..6) {
                let end = len + random.usize(1..LONG_PAUSE);
                voiced.push(len..end);
                len = end + random.usize(0..2) * random.usize(0..2 * LONG_PAUSE);
            }
            let (utterances, gaps) = divide(&voiced, len, LONG_PAUSE);
            assert!(voiced.iter().zip(&utterances).all(|(it, own)| overlap(it, own) == it.len()));
            assert!(gaps.iter().all(|gap| gap.len() >= LONG_PAUSE - 2 * MARGIN));
            let mut all = [utterances, gaps].concat();
            all.sort_by_key(|span| span.start);
            assert_eq!(joined(&all), [Span { start: 0, end: len }]);
        }
    }
}
