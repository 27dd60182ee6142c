//! Holds frames until their subframes fill the SIMD lanes, then mixes them into the sink.

use fearless_simd::{Level, dispatch};

use super::header::{Header, Stereo};
use super::predict::Sample;
use super::subframe::Subframe;
use crate::error::Result;
use crate::formats::sink::Sink;

/// As many as the widest vectors have lanes.
const SUBFRAMES: usize = 16;

#[derive(Default)]
pub(super) struct Batch<T> {
    headers: Vec<Header>,
    subframes: Vec<Subframe<T>>,
    filled: usize,
}

impl<T: Sample> Batch<T> {
    /// Room for the next frame's channels.
    pub(super) fn room(&mut self, header: &Header) -> &mut [Subframe<T>] {
        let end = self.filled + header.channels;
        self.subframes.resize(self.subframes.len().max(end), Subframe::default());
        &mut self.subframes[self.filled..end]
    }

    /// Keeps the frame that was read into that room.
    pub(super) fn keep(&mut self, header: Header, sink: &mut Sink<'_>) -> Result<()> {
        self.headers.push(header);
        self.filled += header.channels;
        if self.filled + header.channels > SUBFRAMES { self.flush(sink) } else { Ok(()) }
    }

    pub(super) fn flush(&mut self, sink: &mut Sink<'_>) -> Result<()> {
        if self.filled == 0 {
            return Ok(());
        }
        let (level, mut rest) =
            (Level::new(), &mut self.subframes[..std::mem::take(&mut self.filled)]);
        T::restore(level, rest);
        for header in self.headers.drain(..) {
            let channels;
            (channels, rest) = rest.split_at_mut(header.channels);
            sink.push((header.samples, header.channels), |wanted, chosen, out| {
                dispatch!(level, _ => {
                    separate(&header, channels);
                    let rows = channels[chosen].iter().map(|row| &row.values[wanted.clone()]);
                    mix(rows, header.bits, out);
                });
            })?;
        }
        Ok(())
    }
}

/// Puts back wasted bits, and turns a difference back into a channel.
#[inline(always)]
fn separate<T: Sample>(header: &Header, channels: &mut [Subframe<T>]) {
    for row in channels.iter_mut().filter(|row| row.wasted > 0) {
        for value in &mut row.values[..row.len] {
            *value = T::wrap((*value).into() << row.wasted);
        }
    }
    let [first, second] = channels else { return };
    let pairs = first.values[..first.len].iter_mut().zip(&mut second.values);
    let plus = |a: T, b: T| T::wrap(a.into().wrapping_add(b.into()));
    let minus = |a: T, b: i64| T::wrap(a.into().wrapping_sub(b));
    match header.stereo {
        Stereo::Independent => {}
        Stereo::LeftSide => pairs.for_each(|(left, side)| *side = minus(*left, (*side).into())),
        Stereo::SideRight => pairs.for_each(|(side, right)| *side = plus(*side, *right)),
        Stereo::MidSide => pairs.for_each(|(mid, side)| {
            let right = minus(*mid, (*side).into() >> 1);
            (*mid, *side) = (plus(right, *side), right);
        }),
    }
}

#[inline(always)]
fn mix<'a, T: Sample + 'a>(
    mut rows: impl ExactSizeIterator<Item = &'a [T]>,
    bits: u32,
    out: &mut Vec<f32>,
) {
    let (start, count, scale) = (out.len(), rows.len(), 1.0 / (1_u64 << (bits - 1)) as f32);
    out.extend(rows.next().unwrap_or_default().iter().map(|value| value.to_f32() * scale));
    for row in rows {
        out[start..].iter_mut().zip(row).for_each(|(sum, value)| *sum += value.to_f32() * scale);
    }
    if count > 1 {
        out[start..].iter_mut().for_each(|sum| *sum /= count as f32);
    }
}
