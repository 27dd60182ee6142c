//! MP3 streams, made by encoders and at random, held to symphonia and to their own whole decode.

mod streams;

use pipeline_audio::{Error, Info, Source};
use streams::{Counted, Random, Writer, by_symphonia, channel, check_span, checked, mean, whole};

const RATES: [usize; 9] = [44_100, 48_000, 32_000, 22_050, 24_000, 16_000, 11_025, 12_000, 8000];
const DECODER_DELAY: usize = 529;

#[derive(Clone, Copy, Debug)]
struct Plan {
    /// An index into [`RATES`].
    rate: usize,
    channels: usize,
    frames: usize,
    is_variable: bool,
    is_free_format: bool,
}

const MUSIC: Plan =
    Plan { rate: 0, channels: 2, frames: 150, is_variable: true, is_free_format: false };

impl Plan {
    fn is_mpeg_1(self) -> bool {
        self.rate < 3
    }

    fn granules(self) -> usize {
        1 + usize::from(self.is_mpeg_1())
    }

    fn side_len(self) -> usize {
        [[9, 17], [17, 32]][self.granules() - 1][self.channels - 1]
    }

    fn header(self, bit_rate: usize, padding: usize, mode: usize) -> Writer {
        let mut out = Writer::default();
        out.put(&[(0x7ff, 11), ([3, 2, 0][self.rate / 3], 2), (0b011, 3)]);
        out.put(&[(if self.is_free_format { 0 } else { bit_rate }, 4), (self.rate % 3, 2)]);
        out.put(&[
            (padding, 1),
            (0, 1),
            (if self.channels == 1 { 0b1100 } else { mode }, 4),
            (0, 4),
        ]);
        out
    }

    /// The length of so many frames, for the bit rates numbered 12 to 14.
    fn bytes(self, bit_rate: usize, frames: usize) -> usize {
        let kilobits = [[128, 144, 160], [224, 256, 320]][self.granules() - 1][bit_rate - 12];
        frames * 72_000 * self.granules() * kilobits / RATES[self.rate]
    }
}

fn noise(random: &mut Random, len: usize) -> Vec<u8> {
    (0..len).map(|_| random.below(256) as u8).collect()
}

/// One channel of one granule. Any bits are valid Huffman codes, if there are enough of them.
fn write_coding(out: &mut Writer, random: &mut Random, plan: Plan, bits: usize, window: usize) {
    let tables: Vec<usize> = (0..32).filter(|table| ![4, 14].contains(table)).collect();
    out.put(&[(bits, 12), (random.below(bits.saturating_sub(200) / 20 + 1), 9), (150, 8)]);
    out.put(&[(random.below(512), if plan.is_mpeg_1() { 4 } else { 9 }), (window.min(1), 1)]);
    if window > 0 {
        out.put(&[(window, 2), (0, 1), (random.pick(&tables), 5), (random.pick(&tables), 5)]);
        out.put(&[(random.below(512), 9)]);
    } else {
        (0..3).for_each(|_| out.put(&[(random.pick(&tables), 5)]));
        out.put(&[(random.below(12), 4), (random.below(8), 3)]);
    }
    out.put(&[(random.below(8), 1 + plan.granules())]);
}

/// Frames of noise, which use every table and window, each kind of stereo, and the reservoir.
fn frames(plan: Plan, seed: u64) -> Vec<Vec<u8>> {
    let (random, mut spare) = (&mut Random::new(seed), 0);
    let frames = (0..plan.frames).map(|frame| {
        let bit_rate = if plan.is_variable { 12 + random.below(3) } else { 12 };
        let len = plan.bytes(bit_rate, frame + 1) - plan.bytes(bit_rate, frame);
        let mode = random.pick(&[0b0000, 0b1000, 0b0100, 0b0110]);
        let mut out = plan.header(bit_rate, len - plan.bytes(bit_rate, 1), mode);
        let (payload, count) = (len - 4 - plan.side_len(), plan.granules() * plan.channels);
        let reach = spare.min(256 * plan.granules() - 1);
        let bits =
            ((reach + payload) * 8 / count - random.below(400)).min(1000 + random.below(3000));
        spare = reach + payload - (bits * count).div_ceil(8);
        let windows: Vec<_> = (0..4).map(|_| random.pick(&[0, 0, 1, 2, 3])).collect();
        if plan.is_mpeg_1() {
            let reused = if windows.contains(&2) { 0 } else { random.below(256) };
            out.put(&[(reach, 9), (0, 7 - 2 * plan.channels), (reused, 4 * plan.channels)]);
        } else {
            out.put(&[(reach, 8), (0, plan.channels)]);
        }
        for coding in 0..count {
            let window = windows[if mode & 0b0100 > 0 { coding / plan.channels } else { coding }];
            write_coding(&mut out, random, plan, bits, window);
        }
        [out.bytes, noise(random, payload)].concat()
    });
    frames.collect()
}

/// The frames after a first one that describes them, as LAME's does.
fn with_summary(plan: Plan, frames: &[Vec<u8>], delay: usize, padding: usize) -> Vec<u8> {
    let (mut out, len) = (plan.header(12, 0, 0), plan.bytes(12, 1));
    let name = |name: &[u8; 4]| (u32::from_be_bytes(*name) as usize, 32);
    out.put(&[(0, 8 * plan.side_len()), name(if plan.is_variable { b"Xing" } else { b"Info" })]);
    out.put(&[(3, 32), (frames.len(), 32), (len + frames.concat().len(), 32)]);
    out.put(&[name(b"LAME"), (0, 8 * 17), (delay, 12), (padding, 12)]);
    out.bytes.resize(len, 0);
    [out.bytes, frames.concat()].concat()
}

fn gapless(plan: Plan, seed: u64) -> Vec<u8> {
    with_summary(plan, &frames(plan, seed), 576, 1700)
}

/// Within a share of the loudest sample that is about a fifth of a 16-bit step.
fn assert_close(actual: &[f32], expected: &[f32], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let peak = expected.iter().fold(0.0, |peak, sample| sample.abs().max(peak));
    let wrong = actual.iter().zip(expected).position(|(a, b)| (a - b).abs() > 6e-6 * peak);
    assert!(peak > 0.0 && wrong.is_none(), "{what}: sample {wrong:?}");
}

fn assert_like_symphonia(bytes: &[u8], delay: usize, what: &str) {
    let (expected, all) = (by_symphonia(bytes), checked(bytes));
    let kept = delay..if delay > 0 { delay + all.samples.len() } else { expected[0].len() };
    assert_close(&all.samples, &mean(&expected)[kept.clone()], what);
    for (index, expected) in expected.iter().enumerate() {
        assert_close(&channel(bytes, index), &expected[kept.clone()], what);
    }
}

#[test]
fn encoders_files_match_symphonia() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/inputs/audio");
    for name in ["lame_gapless", "ffmpeg_48k", "mpeg2_16k", "vbr_no_xing", "crc_vbr"] {
        let bytes = std::fs::read(format!("{folder}/mp3_{name}.mp3")).unwrap();
        let delay = if name == "vbr_no_xing" { 0 } else { 576 + DECODER_DELAY };
        assert_like_symphonia(&bytes, delay, name);
    }
}

#[test]
fn random_frames_match_symphonia_at_every_rate() {
    for (rate, channels) in (0..RATES.len()).flat_map(|rate| [(rate, 1), (rate, 2)]) {
        let plan = Plan { rate, channels, ..MUSIC };
        assert_like_symphonia(&frames(plan, rate as u64).concat(), 0, &format!("{plan:?}"));
    }
}

#[test]
fn layer_2_matches_symphonia() {
    let mut random = Random::new(1);
    // 384 kbit/s at 48 kHz. Sparse bits allocate few enough samples to fit.
    let mut frame = || {
        let sparse = noise(&mut random, 1148).into_iter().map(|byte| byte & 0x11);
        [0xff, 0xfd, 0xe4, 0x00].into_iter().chain(sparse).collect::<Vec<u8>>()
    };
    let bytes: Vec<u8> = (0..100).flat_map(|_| frame()).collect();
    assert_eq!(Info::from_file(&bytes).unwrap().codec, "mp2");
    assert_like_symphonia(&bytes, 0, "layer II");
}

#[test]
fn the_free_format_gives_what_a_stated_rate_does() {
    let plan = Plan { is_variable: false, ..MUSIC };
    let free = frames(Plan { is_free_format: true, ..plan }, 2).concat();
    assert!(checked(&free) == whole(&frames(plan, 2).concat()).unwrap());
}

#[test]
fn a_summary_trims_both_ends_unless_it_is_stale() {
    for plan in [MUSIC, Plan { rate: 5, channels: 1, is_variable: false, ..MUSIC }] {
        let frames = frames(plan, 3);
        let all = whole(&frames.concat()).unwrap().samples;
        for (delay, padding) in [(576, 1700), (0, 529), (3000, 4000), (576, 0)] {
            let end = all.len() - usize::saturating_sub(padding, DECODER_DELAY);
            let trimmed = checked(&with_summary(plan, &frames, delay, padding));
            assert!(
                trimmed.samples == all[delay + DECODER_DELAY..end] && trimmed.warning.is_none()
            );
        }
        let stale = [with_summary(plan, &frames[..70], 576, 1700), frames[70..].concat()].concat();
        assert!(checked(&stale).samples == all[576 + DECODER_DELAY..]);
    }
}

#[test]
fn a_vbri_frame_is_no_sound() {
    let (frames, mut out) = (frames(MUSIC, 4).concat(), MUSIC.header(12, 0, 0));
    out.put(&[(0, 8 * 32), (0x5642_5249, 32), (1, 16), (0, 32), (frames.len(), 32), (150, 32)]);
    out.bytes.resize(MUSIC.bytes(12, 1), 0);
    assert!(checked(&[&out.bytes[..], &frames].concat()) == whole(&frames).unwrap());
}

#[test]
fn joined_files_give_their_recordings_back_to_back() {
    let stereo = gapless(MUSIC, 5);
    let mono = gapless(Plan { channels: 1, is_variable: false, ..MUSIC }, 6);
    let (tagged, bare) = (streams::tagged(&stereo).remove(0), frames(MUSIC, 7).concat());
    for parts in [[&stereo, &stereo, &mono], [&mono, &tagged, &bare], [&bare, &tagged, &tagged]] {
        let samples: Vec<f32> =
            parts.iter().flat_map(|part| whole(part).unwrap().samples).collect();
        let joined = checked(&parts.map(Vec::as_slice).concat());
        assert!(joined.samples == samples && joined.warning.is_none());
    }
    let two_rates = [stereo, gapless(Plan { rate: 1, ..MUSIC }, 8)].concat();
    assert!(whole(&two_rates).unwrap_err().to_string().contains("from 44100 to 48000 Hz"));
}

#[test]
fn tags_and_zeros_change_nothing_and_junk_is_reported() {
    let junk = noise(&mut Random::new(9), 5000);
    for bytes in [gapless(MUSIC, 9), frames(MUSIC, 9).concat()] {
        let clean = whole(&bytes).unwrap();
        for bytes in
            streams::tagged(&bytes).into_iter().chain([[&[0; 999], &bytes[..], &[0; 999]].concat()])
        {
            assert!(checked(&bytes) == clean);
        }
        let littered = checked(&[&junk[..], &bytes, &junk].concat());
        assert!(littered.samples == clean.samples);
        assert!(littered.warning.unwrap().contains("first 5000 bytes"));
    }
}

#[test]
fn a_cut_a_hole_or_a_damaged_frame_is_named() {
    let mut frames = frames(MUSIC, 10);
    let (described, bare) = (with_summary(MUSIC, &frames, 576, 1700), frames.concat());
    let cut = &described[..described.len() / 2];
    assert!(matches!(whole(cut), Err(Error::Truncated(_))));
    assert!(matches!(Info::probe(Source::of_bytes(cut)), Err(Error::Truncated(_))));
    assert!(checked(&bare[..bare.len() - 1]).warning.unwrap().contains("truncated"));

    let piece = checked(&frames[50..].concat());
    assert!(piece.samples[4 * 1152..] == whole(&bare).unwrap().samples[54 * 1152..]);

    frames[100][6..12].fill(0xff);
    let patched = checked(&frames.concat());
    assert!(patched.samples.len() == 150 * 1152 && patched.warning.unwrap().contains("2.61 s"));
    frames[100].fill(0);
    assert!(matches!(whole(&frames.concat()), Err(Error::Corrupt(_))));
}

#[test]
fn a_long_file_is_walked_once_at_most() {
    for is_variable in [false, true] {
        let bytes = gapless(Plan { frames: 6000, is_variable, ..MUSIC }, 11);
        let (all, file, mut random) =
            (whole(&bytes).unwrap(), Counted::new(&bytes), Random::new(4));
        assert_eq!(
            Info::count(Source::ranged(&file)).unwrap().num_samples,
            all.samples.len() as u64
        );
        assert!(bytes.len() > 4 << 20 && file.bytes_read() < 128 << 10);
        if is_variable {
            check_span(&file, &all, all.samples.len() - 1, 1);
            assert!(file.bytes_read() < bytes.len() * 5 / 4);
        }
        for _ in 0..20 {
            check_span(&file, &all, random.below(all.samples.len()), 16_000);
            assert!(file.bytes_read() < 512 << 10);
        }
    }
}

#[test]
fn damage_never_panics() {
    let free = Plan { is_variable: false, is_free_format: true, ..MUSIC };
    for plan in [MUSIC, Plan { rate: 8, ..MUSIC }, free] {
        streams::mutate(&gapless(Plan { frames: 100, ..plan }, 12), 200, |_, decoded| {
            assert!(decoded.samples.iter().all(|sample| sample.is_finite()));
        });
    }
}
