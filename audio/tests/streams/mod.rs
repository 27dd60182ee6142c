//! What the FLAC and MP3 tests share: writing streams, and reading them with both decoders.

use std::io::{self, Cursor};
use std::sync::atomic::{AtomicUsize, Ordering};

use pipeline_audio::{Channel, Decoder, Error, Features, Info, Ranged, Request, Source, Span};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use symphonia::core::codecs::audio::AudioDecoderOptions;
use symphonia::core::io::{MediaSourceStream, ReadOnlySource};

pub struct Random(ChaCha8Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64() as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

#[derive(Default)]
pub struct Writer {
    pub bytes: Vec<u8>,
    len: usize,
}

impl Writer {
    /// Appends the low `count` bits of each value.
    pub fn put(&mut self, fields: &[(usize, usize)]) {
        for &(value, count) in fields {
            for bit in (0..count).rev() {
                self.bytes.resize(self.len / 8 + 1, 0);
                let is_set = bit < 64 && value >> bit & 1 == 1;
                self.bytes[self.len / 8] |= u8::from(is_set) << (7 - self.len % 8);
                self.len += 1;
            }
        }
    }
}

/// A file that counts the bytes read from it.
pub struct Counted<'a>(&'a [u8], AtomicUsize, u128);

impl<'a> Counted<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        static FILES: AtomicUsize = AtomicUsize::new(0);
        Self(bytes, AtomicUsize::new(0), FILES.fetch_add(1, Ordering::Relaxed) as u128)
    }

    /// Since the last call.
    pub fn bytes_read(&self) -> usize {
        self.1.swap(0, Ordering::Relaxed)
    }
}

impl Ranged for Counted<'_> {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.1.fetch_add(buffer.len(), Ordering::Relaxed);
        buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn identity(&self) -> Option<u128> {
        Some(self.2)
    }
}

#[derive(Debug, PartialEq)]
pub struct Decoded {
    pub samples: Vec<f32>,
    pub rate: u32,
    pub warning: Option<String>,
}

pub fn load(source: Source<'_>, channel: Channel, span: Span) -> Result<Decoded, Error> {
    let mut features = Features::waveform();
    (features.sample_rate, features.channel) = (None, channel);
    let mut request = Request::new(&features);
    request.span = span;
    let mut decoder = Decoder::new();
    let mut clip = decoder.load_from(source, &request)?;
    let warning = clip.warning().map(String::from);
    Ok(Decoded { samples: clip.to_vec(), rate: clip.sample_rate(), warning })
}

pub fn whole(bytes: &[u8]) -> Result<Decoded, Error> {
    load(Source::of_bytes(bytes), Channel::Mean, Span::default())
}

pub fn channel(bytes: &[u8], index: usize) -> Vec<f32> {
    load(Source::of_bytes(bytes), Channel::Index(index), Span::default()).unwrap().samples
}

/// Checks that `len` samples from `start`, read by range, are those of the whole.
pub fn check_span(file: &Counted<'_>, all: &Decoded, start: usize, len: usize) {
    let seconds = |samples: usize| samples as f64 / f64::from(all.rate);
    let span = Span { offset: seconds(start), duration: Some(seconds(len)) };
    let part = load(Source::ranged(file), Channel::Mean, span).unwrap().samples;
    assert!(part == all.samples[start..all.samples.len().min(start + len)], "{start} + {len}");
}

/// Decodes a file, and checks that its spans and its stated lengths agree with the result.
pub fn checked(bytes: &[u8]) -> Decoded {
    let (all, file) = (whole(bytes).unwrap(), Counted::new(bytes));
    let (len, mut random) = (all.samples.len(), Random::new(bytes.len() as u64));
    for start in [len - 1, random.below(len), random.below(len), random.below(len), 0] {
        check_span(&file, &all, start, 1 + random.below(5000));
    }
    assert_eq!(Info::count(Source::ranged(&file)).unwrap().num_samples, len as u64);
    let probed = Info::probe(Source::ranged(&file)).unwrap();
    assert!(!probed.is_exact || probed.num_samples == len as u64);
    all
}

/// Each channel as symphonia decodes it, with nothing trimmed.
pub fn by_symphonia(bytes: &[u8]) -> Vec<Vec<f32>> {
    let source = Box::new(ReadOnlySource::new(Cursor::new(bytes)));
    let (stream, hint) = (MediaSourceStream::new(source, Default::default()), Default::default());
    let probe = symphonia::default::get_probe();
    let mut reader = probe.probe(&hint, stream, Default::default(), Default::default()).unwrap();
    let parameters = reader.tracks()[0].codec_params.as_ref().unwrap().audio().unwrap();
    let options = AudioDecoderOptions::default().gapless(false);
    let mut decoder =
        symphonia::default::get_codecs().make_audio_decoder(parameters, &options).unwrap();
    let (mut channels, mut planes) = (Vec::<Vec<f32>>::new(), Vec::<Vec<f32>>::new());
    while let Ok(Some(packet)) = reader.next_packet() {
        decoder.decode(&packet).unwrap().copy_to_vecs_planar(&mut planes);
        channels.resize(planes.len(), Vec::new());
        channels.iter_mut().zip(&planes).for_each(|(channel, plane)| channel.extend(plane));
    }
    channels
}

pub fn mean(channels: &[Vec<f32>]) -> Vec<f32> {
    let sum = |at: usize| channels.iter().map(|channel| channel[at]).sum::<f32>();
    (0..channels[0].len()).map(|at| sum(at) / channels.len() as f32).collect()
}

/// The file with each kind of tag that programs add. The cover art looks like MP3 frames.
pub fn tagged(bytes: &[u8]) -> Vec<Vec<u8>> {
    let art = b"\xff\xfb\x90\x00".repeat(64);
    let (v1, v2) =
        ([&b"TAG"[..], &[b'x'; 125]].concat(), [b"ID3\x03\0\0\0\0\x02\0", &art[..]].concat());
    let ape = |flags: u32| {
        let fields = [2000, art.len() as u32 + 32, 1, flags, 0, 0].map(u32::to_le_bytes);
        [b"APETAGEX", fields.as_flattened()].concat()
    };
    vec![
        [&v2, &v2, bytes, &v1].concat(),
        [bytes, &v2].concat(),
        [bytes, &ape(0xa000_0000), &art, &ape(0x8000_0000)].concat(),
        [bytes, b"art", &art[3..], &ape(0), &v1].concat(),
        [bytes, b"LYRICSBEGININD0000210000021LYRICS200", &v1].concat(),
    ]
}

/// Calls `check` with what each of many damaged copies gives, if it decodes.
pub fn mutate(original: &[u8], rounds: usize, check: impl Fn(&[u8], Decoded)) {
    let mut random = Random::new(original.len() as u64);
    for _ in 0..rounds {
        let mut bytes = original.to_vec();
        let reach = random.pick(&[64, original.len(), original.len()]);
        let at = random.below(reach);
        let run = at..bytes.len().min(at + 1 + random.below(900));
        match random.below(5) {
            0 => bytes[run].fill(random.pick(&[0, 0xff])),
            1 => drop(bytes.drain(run)),
            2 => bytes.truncate(at),
            _ => bytes[at] ^= 1 << random.below(8),
        }
        let (source, late) = (Source::of_bytes(&bytes), Span { offset: 2.5, duration: Some(0.1) });
        let decoded = whole(&bytes);
        let others = [Info::count(source).err(), load(source, Channel::Mean, late).err()];
        for error in others.iter().flatten().chain(decoded.as_ref().err()) {
            assert!(!error.to_string().contains("gave up"), "a panic was caught, after byte {at}");
        }
        decoded.into_iter().for_each(|decoded| check(&bytes, decoded));
    }
}
