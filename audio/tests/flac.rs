//! FLAC streams that use every feature of RFC 9639 at random must give back their samples.

mod streams;

use pipeline_audio::{Error, Info, Source};
use streams::{Counted, Random, Writer, by_symphonia, channel, check_span, checked, mean, whole};

const FIXED: [&[i64]; 5] = [&[], &[1], &[2, -1], &[3, -3, 1], &[4, -6, 4, -1]];
/// The signature and STREAMINFO.
const METADATA_LEN: usize = 42;

#[derive(Clone, Copy, Debug)]
struct Plan {
    bits: usize,
    channels: usize,
    frames: usize,
    /// `None` lets it vary.
    block: Option<usize>,
    states_length: bool,
}

const SPEECH: Plan =
    Plan { bits: 16, channels: 1, frames: 50, block: Some(1024), states_length: true };

struct Written {
    bytes: Vec<u8>,
    channels: Vec<Vec<f32>>,
    frame_starts: Vec<usize>,
}

fn crc(bytes: &[u8], polynomial: usize, width: usize) -> usize {
    let shift = |crc: usize, _| (crc << 1) ^ ((crc >> (width - 1)) * polynomial);
    bytes.iter().fold(0, |crc, &byte| (0..8).fold(crc ^ (usize::from(byte) << (width - 8)), shift))
}

fn signed(random: &mut Random, bits: usize) -> i64 {
    random.below(1 << bits) as i64 - (1 << bits >> 1)
}

fn write_residual(out: &mut Writer, random: &mut Random, residual: &[i64], order: usize) {
    let len = residual.len() + order;
    let orders: Vec<_> =
        (0..5).filter(|n| len.is_multiple_of(1 << n) && len >> n > order).collect();
    let (partition_order, mut rest) = (random.pick(&orders), residual);
    let widest =
        |values: &[i64]| 64 - values.iter().fold(0, |all, v| all | v.abs()).leading_zeros();
    let parameter_bits = if widest(residual) > 14 { 5 } else { 4 + random.below(2) };
    out.put(&[(parameter_bits - 4, 2), (partition_order, 4)]);
    for partition in 0..1 << partition_order {
        let count = (len >> partition_order) - if partition == 0 { order } else { 0 };
        let values = rest.split_off(..count).unwrap();
        let width = widest(values) as usize;
        if random.below(6) == 0 {
            let width = width + usize::from(width > 0);
            out.put(&[(usize::MAX, parameter_bits), (width, 5)]);
            values.iter().for_each(|&value| out.put(&[(value as usize, width)]));
        } else {
            // Too few low bits make long runs of zeros.
            let low = width.saturating_sub(random.pick(&[0, 1, 1, 2, 3, 6]));
            out.put(&[(low, parameter_bits)]);
            for folded in values.iter().map(|value| ((value << 1) ^ (value >> 63)) as usize) {
                out.put(&[(1, (folded >> low) + 1), (folded, low)]);
            }
        }
    }
}

fn write_subframe(out: &mut Writer, random: &mut Random, samples: &[i64], depth: usize) {
    let wasted = samples.iter().fold(1 << 3, |all, sample| all | sample).trailing_zeros() as usize;
    let (samples, depth) =
        (samples.iter().map(|s| s >> wasted).collect::<Vec<_>>(), depth - wasted);
    let (precision, is_fixed) = (1 + random.below(15), random.below(3) == 0);
    let most = random.pick(&[8, 8, 8, 12, 32]);
    let (weights, shift) = match is_fixed {
        true => (random.pick(&FIXED).to_vec(), 0),
        false => ((0..=random.below(most)).map(|_| signed(random, precision)).collect(), precision),
    };
    let order = weights.len();
    let residual = samples.windows(order + 1).map(|run| {
        run[order]
            - (run[..order].iter().rev().zip(&weights).map(|(x, w)| x * w).sum::<i64>() >> shift)
    });
    let residual: Vec<i64> = residual.collect();
    let (kind, plain) = match () {
        () if samples.iter().all(|&sample| sample == samples[0]) => (0, 1),
        () if residual.is_empty() || residual.iter().any(|r| r.abs() >= 1 << 29) => {
            (1, samples.len())
        }
        () => (order + if is_fixed { 8 } else { 31 }, order),
    };
    out.put(&[(kind, 7), (usize::from(wasted > 0), 1), (1, wasted)]);
    samples[..plain].iter().for_each(|&sample| out.put(&[(sample as usize, depth)]));
    if kind >= 32 {
        out.put(&[(precision - 1, 4), (shift, 5)]);
        weights.iter().for_each(|&weight| out.put(&[(weight as usize, precision)]));
    }
    if kind >= 8 {
        write_residual(out, random, &residual, order);
    }
}

fn write_frame(random: &mut Random, plan: Plan, number: usize, mut rows: Vec<Vec<i64>>) -> Vec<u8> {
    let layout = if plan.channels == 2 { random.pick(&[1, 8, 9, 10]) } else { plan.channels - 1 };
    if let [left, right] = &mut rows[..] {
        for (left, right) in left.iter_mut().zip(right) {
            let (mid, side) = ((*left + *right) >> 1, *left - *right);
            let pairs = [(*left, *right), (*left, side), (side, *right), (mid, side)];
            (*left, *right) = pairs[layout.saturating_sub(7)];
        }
    }
    let mut out = Writer::default();
    out.put(&[(0x7ffc, 15), (usize::from(plan.block.is_none()), 1), (0x75, 8), (layout << 4, 8)]);
    let more =
        (0..6).find(|&more| number < [0x80, 0x800, 0x1_0000, 0x20_0000, 1 << 26][more]).unwrap();
    out.put(&[(number >> (6 * more) | if more > 0 { 0xff80 >> more } else { 0 }, 8)]);
    (0..more).rev().for_each(|byte| out.put(&[(2, 2), (number >> (6 * byte), 6)]));
    out.put(&[(rows[0].len() - 1, 16)]);
    out.put(&[(crc(&out.bytes, 0x107, 8), 8)]);
    for (index, row) in rows.iter().enumerate() {
        let is_side = matches!((layout, index), (9, 0) | (8 | 10, 1));
        write_subframe(&mut out, random, row, plan.bits + usize::from(is_side));
    }
    [&out.bytes[..], &(crc(&out.bytes, 0x1_8005, 16) as u16).to_be_bytes()].concat()
}

fn write(plan: Plan, seed: u64) -> Written {
    let (random, mut bytes) = (&mut Random::new(seed), vec![0; METADATA_LEN]);
    let (mut channels, mut frame_starts) = (vec![Vec::new(); plan.channels], Vec::new());
    for frame in 0..plan.frames {
        let len = match plan.block {
            Some(block) if frame + 1 == plan.frames => 1 + random.below(block),
            block => block.unwrap_or_else(|| 16 + random.below(1000)),
        };
        let number = if plan.block.is_some() { frame } else { channels[0].len() };
        let rows = channels.iter_mut().map(|channel: &mut Vec<f32>| {
            let (loudness, wasted) = (
                random.pick(&[0, 3, 5, plan.bits / 2, plan.bits, plan.bits]),
                random.pick(&[0, 0, 2]),
            );
            let row: Vec<_> =
                (0..len).map(|_| signed(random, loudness) >> wasted << wasted).collect();
            channel
                .extend(row.iter().map(|&level| level as f32 / (1_u64 << (plan.bits - 1)) as f32));
            row
        });
        let rows = rows.collect();
        frame_starts.push(bytes.len());
        bytes.extend(write_frame(random, plan, number, rows));
    }
    let mut head = Writer::default();
    head.put(&[(0x664c_6143, 32), (0x8000_0022, 32)]);
    head.put(&[(plan.block.unwrap_or(16), 16), (plan.block.unwrap_or(1024), 16), (0, 48)]);
    head.put(&[(16_000, 20), (plan.channels - 1, 3), (plan.bits - 1, 5)]);
    head.put(&[(if plan.states_length { channels[0].len() } else { 0 }, 36), (0, 128)]);
    bytes[..METADATA_LEN].copy_from_slice(&head.bytes);
    Written { bytes, channels, frame_starts }
}

#[test]
fn every_depth_layout_and_predictor_is_exact() {
    let mut random = Random::new(1);
    for bits in [8, 12, 15, 16, 17, 20, 24, 32] {
        for channels in [1, 2, 2, 3, 8] {
            let block = random.pick(&[None, Some(16), Some(256), Some(777)]);
            let plan = Plan { bits, channels, frames: 37, block, states_length: channels != 3 };
            let file = write(plan, random.below(1000) as u64);
            assert!(checked(&file.bytes).samples == mean(&file.channels), "{plan:?}");
            assert!(channel(&file.bytes, channels - 1) == file.channels[channels - 1], "{plan:?}");
            // symphonia has no room for the 33 bits of a difference.
            assert!(bits == 32 || by_symphonia(&file.bytes) == file.channels, "{plan:?}");
        }
    }
}

#[test]
fn tags_change_nothing() {
    for states_length in [true, false] {
        let file = write(Plan { states_length, ..SPEECH }, 2);
        for bytes in streams::tagged(&file.bytes) {
            assert!(checked(&bytes) == whole(&file.bytes).unwrap());
        }
    }
}

#[test]
fn joined_files_give_all_their_samples() {
    for states_length in [true, false] {
        let [long, short] =
            [50, 20].map(|frames| write(Plan { frames, states_length, ..SPEECH }, 3));
        for parts in [&[&long, &short][..], &[&short, &long], &[&long; 2], &[&short; 5]] {
            let bytes: Vec<u8> = parts.iter().flat_map(|part| part.bytes.clone()).collect();
            let samples: Vec<f32> =
                parts.iter().flat_map(|part| part.channels[0].clone()).collect();
            assert!(checked(&bytes).samples == samples);
        }
    }
}

#[test]
fn a_span_of_a_long_file_reads_little_of_it() {
    for (block, states_length) in [(Some(1024), true), (None, false)] {
        let bytes = write(Plan { frames: 6000, block, states_length, ..SPEECH }, 4).bytes;
        let (all, file, mut random) =
            (whole(&bytes).unwrap(), Counted::new(&bytes), Random::new(4));
        assert_eq!(
            Info::count(Source::ranged(&file)).unwrap().num_samples,
            all.samples.len() as u64
        );
        assert!(bytes.len() > 4 << 20 && file.bytes_read() < 512 << 10);
        for _ in 0..20 {
            check_span(&file, &all, random.below(all.samples.len()), 16_000);
            assert!(file.bytes_read() < 512 << 10);
        }
    }
}

#[test]
fn a_cut_or_a_lost_frame_is_named() {
    for states_length in [true, false] {
        let Written { bytes, frame_starts: at, .. } = write(Plan { states_length, ..SPEECH }, 5);
        for len in [20, at[30] + 3, at[31] - 1, bytes.len() - 1] {
            assert!(matches!(whole(&bytes[..len]), Err(Error::Truncated(_))), "{len}");
            assert!(matches!(Info::from_file(&bytes[..len]), Err(Error::Truncated(_))), "{len}");
        }
        let holed = [&bytes[..at[30]], &bytes[at[31]..]].concat();
        assert!(whole(&holed).unwrap_err().to_string().contains("damaged at 1.92 s"));
    }
}

#[test]
fn a_piece_copied_from_a_longer_file_decodes_with_a_warning() {
    let Written { bytes, frame_starts: at, channels } = write(Plan { frames: 200, ..SPEECH }, 6);
    let piece = checked(&[&bytes[..METADATA_LEN], &bytes[at[40]..at[190]]].concat());
    assert!(piece.samples == channels[0][40 * 1024..190 * 1024]);
    assert!(piece.warning.unwrap().contains("truncated"));
}

#[test]
fn damage_never_panics_or_passes_in_silence() {
    for (bits, channels) in [(16, 1), (16, 2), (32, 2)] {
        let file = write(Plan { bits, channels, frames: 45, ..SPEECH }, 7);
        let samples = mean(&file.channels);
        streams::mutate(&file.bytes, 300, |bytes, decoded| {
            // STREAMINFO has no checksum.
            let is_believed = bytes[..METADATA_LEN] != file.bytes[..METADATA_LEN];
            assert!(decoded.samples == samples || decoded.warning.is_some() || is_believed);
        });
    }
}
