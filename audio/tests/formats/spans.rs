//! Parts of long recordings: the right samples, from few of the bytes.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use pipeline_audio::{Decoder, Error, Features, Info, Ranged, Request, Source, Span};

use super::headers::wav_header;
use super::packets::{ogg, opus_head, opus_packets, simple_blocks, webm};
use super::{entries, fixture, span, whole};

/// Its `start`, and then a pattern up to its `size`.
struct File {
    start: Vec<u8>,
    size: u64,
    identity: u64,
    bytes_read: AtomicU64,
}

impl File {
    fn new(start: Vec<u8>) -> Self {
        static FILES: AtomicU64 = AtomicU64::new(0);
        let identity = FILES.fetch_add(1, Ordering::Relaxed);
        Self { size: start.len() as u64, start, identity, bytes_read: 0.into() }
    }

    /// The samples, the length that is reported, and the bytes that it took.
    fn load(&self, span: Span, max_length: Option<usize>) -> Result<(Vec<f32>, usize, u64), Error> {
        let mut features = Features::waveform();
        (features.sample_rate, features.max_length) = (None, max_length);
        let (mut request, mut decoder) = (Request::new(&features), Decoder::new());
        request.span = span;
        let mut clip = decoder.load_from(Source::ranged(self), &request)?;
        Ok((clip.to_vec(), clip.num_samples(), self.bytes_read.swap(0, Ordering::Relaxed)))
    }
}

fn pattern(offset: u64) -> u8 {
    (offset % 251) as u8
}

impl Ranged for File {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        assert!(offset + buffer.len() as u64 <= self.size);
        self.bytes_read.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        for (byte, offset) in buffer.iter_mut().zip(offset..) {
            *byte = self.start.get(offset as usize).copied().unwrap_or(pattern(offset));
        }
        Ok(())
    }

    fn identity(&self) -> Option<u128> {
        Some(self.identity.into())
    }
}

#[test]
fn reading_by_range_changes_nothing() {
    for entry in entries() {
        let bytes = fixture(entry["file"].as_str().unwrap());
        let ranged = File::new(bytes.clone()).load(Span::default(), None);
        assert!(ranged.map(|it| it.0) == whole(&bytes).map(|it| it.0), "{}", entry["file"]);
    }
}

#[test]
fn spans_of_a_long_stream_match_the_whole_and_share_one_walk() {
    let packets = [&opus_packets(50)[..]; 120].concat();
    for (name, bytes, tolerance) in [
        ("ogg", ogg(&opus_head(312, 0), &packets, 0, 500), 1e-5),
        ("webm", webm(&opus_head(312, 0), &simple_blocks(&packets)), 1e-5),
        ("adts", fixture("audio/aac_adts.aac").repeat(250), 0.0),
        ("chained", fixture("audio/vorbis_chained.ogg").repeat(100), 0.0),
    ] {
        let ((all, rate), file) = (whole(&bytes).unwrap(), File::new(bytes));
        let probe = Info::probe(Source::ranged(&file)).unwrap();
        assert!(!probe.is_exact || probe.num_samples == all.len() as u64, "{name}");
        assert!(probe.num_samples.abs_diff(all.len() as u64) < all.len() as u64 / 20, "{name}");
        assert_eq!(Info::count(Source::ranged(&file)).unwrap().num_samples, all.len() as u64);
        file.bytes_read.store(0, Ordering::Relaxed);
        for start in [17, 3, 20, 9, 0, 12].map(|step| step * (all.len() - 3000) / 20) {
            let (part, _, bytes_read) = file.load(span(start, 3000, rate), None).unwrap();
            let is_close = part.iter().zip(&all[start..]).all(|(a, b)| (a - b).abs() <= tolerance);
            assert!(part.len() == 3000 && is_close, "{name} at {start}");
            assert!(bytes_read < file.size / 3, "{name}: {bytes_read} of {}", file.size);
        }
        let (start, length, bytes_read) = file.load(Span::default(), Some(100)).unwrap();
        assert!(start == all[..100] && length == all.len() && bytes_read < file.size / 2, "{name}");
    }
}

#[test]
fn a_wav_past_4_gib_gives_its_last_samples_and_is_too_long_whole() {
    let size = 44 + (5 << 30);
    for header in [wav_header(u32::MAX, u32::MAX), wav_header(36 + (1 << 30), 1 << 30)] {
        let file = File { size, ..File::new(header) };
        let (part, _, bytes_read) = file.load(span((5 << 29) - 2, 10, 8000), None).unwrap();
        let level = |at| f32::from(i16::from_le_bytes([pattern(at), pattern(at + 1)])) / 32768.0;
        assert_eq!(part, [level(size - 4), level(size - 2)]);
        assert!(bytes_read < 4096);
        assert_eq!(file.load(Span::default(), Some(5)).unwrap().1, 5 << 29);
        assert!(matches!(file.load(Span::default(), None), Err(Error::Limit(_))));
    }
}

#[test]
fn stopping_early_still_reports_a_cut() {
    let noise: Vec<f32> = (0..200_000u32).map(|it| (it * 7919 % 1000) as f32 / 2e3).collect();
    let flac = pipeline_audio::AudioFormat::Flac.encode(&noise, 16_000).unwrap().bytes;
    let cut = File::new(flac[..flac.len() * 3 / 4].into()).load(Span::default(), Some(100));
    assert!(matches!(cut, Err(Error::Truncated(_))));

    let (adts, mut features) = (fixture("audio/aac_adts.aac").repeat(9), Features::lhotse());
    features.max_length = Some(10);
    let mut decoder = Decoder::new();
    let clip = decoder.load(&adts[..adts.len() - 3], &Request::new(&features)).unwrap();
    assert!(clip.warning().unwrap().contains("truncated"));
}
