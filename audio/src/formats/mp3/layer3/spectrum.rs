//! From a granule's coded lines to its spectrum: scaling, joint stereo, and the order of lines.

use std::f32::consts::{FRAC_1_SQRT_2, PI, SQRT_2};

use super::side::{Bands, Coding, Factors, MAX_BANDS};
use super::{LINES, Lines};
use crate::formats::mp3::header::Header;

/// What is added to the scale factors of long bands, when a granule asks.
const EMPHASIS: [u8; 22] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 3, 2, 0];
const QUARTER_POWERS: [f32; 4] = [1.0, 1.189_207_1, SQRT_2, 1.681_792_9];

/// 2 to the power `quarters / 4`.
#[inline(always)]
fn gain(quarters: i32) -> f32 {
    QUARTER_POWERS[quarters as usize & 3] * f32::from_bits(((127 + (quarters >> 2)) as u32) << 23)
}

/// Scales the first `used` lines by their bands' gains, and by a further 2^(`quarters` / 4).
#[inline(always)]
pub(super) fn scale(
    (coding, factors, bands): (&Coding, &Factors, &Bands),
    quarters: i32,
    used: usize,
    lines: &mut Lines,
) {
    const RUN: usize = 8;
    let (base, step) = (coding.gain - 210 + quarters, 2 << u8::from(coding.has_coarse_factors));
    // Whole runs are written, and the next band overwrites the excess.
    let mut gains = [0.0; LINES + RUN];
    for (band, range) in bands.ranges().enumerate().take_while(|(_, range)| range.start < used) {
        let cut = match band.checked_sub(bands.long) {
            Some(short) => 8 * coding.window_gains[short % 3],
            None => step * i32::from(EMPHASIS[band] * u8::from(coding.has_emphasis)),
        };
        let (run, mut at) =
            ([gain(base - cut - step * i32::from(factors.values[band])); RUN], range.start);
        while at < range.end {
            gains[at..at + RUN].copy_from_slice(&run);
            at += RUN;
        }
    }
    lines.iter_mut().zip(&gains).for_each(|(line, gain)| *line *= gain);
}

#[inline(always)]
pub(super) fn undo_mid_side(mid: &mut [f32], side: &mut [f32]) {
    for (mid, side) in mid.iter_mut().zip(side) {
        (*mid, *side) = ((*mid + *side) * FRAC_1_SQRT_2, (*mid - *side) * FRAC_1_SQRT_2);
    }
}

/// Above the right channel's last line, each band of the left is shared out by its position.
pub(super) fn undo_intensity(
    header: Header,
    (coding, positions, bands): (&Coding, &Factors, &Bands),
    left: &mut Lines,
    right: &mut Lines,
) {
    let windows = if coding.shape.is_short() { 3 } else { 1 };
    // A band is shared if it is silent on the right, as is all that lies above it in its window.
    let mut is_shared = [true; MAX_BANDS + 3];
    for (band, range) in bands.ranges().enumerate() {
        is_shared[band] = right[range].iter().all(|&line| line == 0.0);
    }
    for band in (0..bands.widths.len()).rev() {
        let above = if band < bands.long { band + 1..band + 4 } else { band + 3..band + 4 };
        is_shared[band] &= is_shared[above].iter().all(|&is_shared| is_shared);
    }
    for (band, range) in bands.ranges().enumerate() {
        // The top band has no position of its own.
        let source = if band + windows < bands.widths.len() { band } else { band - windows };
        let centre = if header.is_mpeg_1() { 3 } else { 0 };
        let position = if is_shared[source] { positions.values[source] } else { centre };
        let (left, right) = (&mut left[range.clone()], &mut right[range]);
        if is_shared[band] && position < positions.limits[source] {
            let [to_left, to_right] = shares(header, coding, position);
            for (left, right) in left.iter_mut().zip(right) {
                (*left, *right) = (*left * to_left, *left * to_right);
            }
        } else if header.has_mid_side() {
            undo_mid_side(left, right);
        }
    }
}

fn shares(header: Header, coding: &Coding, position: u8) -> [f32; 2] {
    if header.is_mpeg_1() {
        let (sin, cos) = (f32::from(position) * PI / 12.0).sin_cos();
        return [sin / (sin + cos), cos / (sin + cos)];
    }
    let less = gain(-(i32::from(position.div_ceil(2)) << (coding.compression & 1)));
    if position % 2 == 1 { [less, 1.0] } else { [1.0, less] }
}

/// The stream gives a short band window by window. The transform wants its lines by frequency.
pub(super) fn interleave_windows(bands: &Bands, lines: &mut Lines) {
    let coded = *lines;
    for range in bands.ranges().skip(bands.long).step_by(3) {
        let (first, rest) = coded[range.start..].split_at(range.len());
        let (second, third) = rest.split_at(range.len());
        let triples = lines[range.start..].as_chunks_mut().0.iter_mut();
        for (triple, ((&a, &b), &c)) in triples.zip(first.iter().zip(second).zip(third)) {
            *triple = [a, b, c];
        }
    }
}
