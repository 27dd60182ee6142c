//! Which of a track's decoded samples are meant to be heard.

use super::boxes::{after_dates, children, find};
use super::table::durations;
use crate::error::{Error, Result};
use crate::formats::codec::{Codec, Stream};
use crate::formats::fields::{be, rescale};

/// The ticks in a second of a track, and how many of them its table of packets adds up to.
#[derive(Clone, Copy)]
pub(super) struct Timing<'a> {
    pub(super) scale: u64,
    /// Unknown if fragments follow.
    pub(super) duration: Option<u64>,
    pub(super) packets: u64,
    /// The body of `stbl`.
    pub(super) lists: &'a [u8],
}

/// Where the sound ends. Times need not count samples, as when a clock drifts or recordings were
/// joined, so they only pick the last packet and say how much of it is heard.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    /// Up to the last one, and with it.
    pub(super) packets: u64,
    pub(super) last_frames: u64,
    /// In samples, if the times do count them.
    pub(super) stated: u64,
}

impl Timing<'_> {
    /// For sound that lasts until the tick `end`.
    fn ending(self, end: u64, rate: u32) -> Option<Ending> {
        let listed = durations(self.lists).map(|(count, _)| count).fold(0, u64::saturating_add);
        if listed != self.packets {
            return None;
        }
        let (mut packets, mut left) = (0, end);
        for (count, ticks) in durations(self.lists) {
            if (1..=count * ticks).contains(&left) {
                let before = (left - 1) / ticks;
                return Some(Ending {
                    packets: packets + before + 1,
                    last_frames: rescale(left - before * ticks, self.scale, rate),
                    stated: rescale(end, self.scale, rate),
                });
            }
            (packets, left) = (packets + count, left.checked_sub(count * ticks)?);
        }
        None
    }
}

/// Sets the stream's delay and end from the edit list, or else from iTunes's comment. An end
/// that is known by its packet is returned instead.
pub(super) fn trim(
    stream: &mut Stream,
    movie: &[u8],
    track: &[u8],
    timing: Timing<'_>,
) -> Result<Option<Ending>> {
    let movie_scale = find(movie, &[b"mvhd"]).and_then(after_dates).unwrap_or(0).max(1);
    let edit = edit(track, movie_scale, timing.scale)?;
    if let (Codec::Aac(_), Some((delay, length))) = (&stream.codec, itunes_trim(movie))
        && edit.is_none_or(|(start, _)| start == 0)
    {
        (stream.delay, stream.end) = (delay, (length > 0).then(|| delay.saturating_add(length)));
        return Ok(None);
    }
    let Some((first_tick, length)) = edit else { return Ok(None) };
    let rate = stream.rate;
    // Opus's own pre-skip holds where an edit falls short of it.
    let start = rescale(first_tick, timing.scale, rate);
    stream.delay = stream.delay.max(start);
    let Some(duration) = timing.duration.filter(|_| length > 0) else { return Ok(None) };
    // An edit's length is rounded to the movie's ticks, often milliseconds. Allowing one more
    // loses no sound, and then the track's own duration gives the exact end.
    let slack = u64::from(!movie_scale.is_multiple_of(rate.into()));
    let length = length.saturating_add(slack);
    let is_padded = matches!(stream.codec, Codec::Aac(_) | Codec::Opus(_) | Codec::Mpeg(_));
    let is_shifted = stream.delay > start;
    let last_tick = first_tick.saturating_add(rescale(length, movie_scale, timing.scale as u32));
    if is_padded
        && !is_shifted
        && let Some(ending) = timing.ending(last_tick.min(duration), rate)
    {
        return Ok(Some(ending));
    }
    let end = stream.delay.saturating_add(rescale(length, movie_scale, rate));
    let duration = rescale(duration, timing.scale, rate).saturating_add(stream.delay - start);
    stream.end = (is_shifted || end < duration).then_some(end.min(duration));
    Ok(None)
}

/// Where the stretch that is played starts, in the track's ticks, and its length in the movie's.
fn edit(track: &[u8], movie_scale: u64, scale: u64) -> Result<Option<(u64, u64)>> {
    let Some(list @ [version, ..]) = find(track, &[b"edts", b"elst"]) else { return Ok(None) };
    let width = if *version == 1 { 8 } else { 4 };
    let mut stretch: Option<(u64, u64)> = None;
    for entry in list.get(8..).unwrap_or_default().chunks_exact(2 * width + 4) {
        let (length, start) = (be(entry, 0, width)?, be(entry, width, width)?);
        let ticks = |length| rescale(length, movie_scale, scale as u32);
        stretch = match stretch {
            // A start of -1 marks a pause, which holds no samples.
            _ if entry[width] & 0x80 != 0 => stretch,
            None => Some((start, length)),
            Some((first, so_far))
                if first.saturating_add(ticks(so_far)).abs_diff(start) <= ticks(1) =>
            {
                Some((first, so_far.saturating_add(length)))
            }
            Some(_) => {
                let cause = "an MP4 edit list that splices several stretches";
                return Err(Error::Unsupported(cause.into()));
            }
        };
    }
    Ok(stretch)
}

/// The delay and the length, which are the second and fourth numbers of `iTunSMPB`.
fn itunes_trim(movie: &[u8]) -> Option<(u64, u64)> {
    let items = find(find(movie, &[b"udta", b"meta"])?.get(4..)?, &[b"ilst"])?;
    let is_it = |item: &&[u8]| find(item, &[b"name"]).is_some_and(|it| it.ends_with(b"iTunSMPB"));
    let text = find(children(items, b"----").find(is_it)?, &[b"data"])?.get(8..)?;
    let mut numbers = str::from_utf8(text).ok()?.split_whitespace();
    let mut next_but_one = || u64::from_str_radix(numbers.nth(1)?, 16).ok();
    Some((next_but_one()?, next_but_one()?))
}
