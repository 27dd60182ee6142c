//! Which of a track's decoded samples are meant to be heard.

use super::boxes::{after_dates, children, find};
use crate::error::{Error, Result};
use crate::formats::codec::{Codec, Stream, aac};
use crate::formats::fields::{be, rescale};

/// The ticks in a second of a track, and how many of them its table of packets adds up to.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub(super) scale: u64,
    /// Unknown if fragments follow.
    pub(super) duration: Option<u64>,
    pub(super) packets: u64,
}

/// Sets the stream's delay and end from the edit list, or else from iTunes's comment.
pub(super) fn trim(stream: &mut Stream, movie: &[u8], track: &[u8], timing: Timing) -> Result<()> {
    let movie_scale = find(movie, &[b"mvhd"]).and_then(after_dates).unwrap_or(0).max(1);
    let edit = edit(track, movie_scale, timing.scale)?;
    if let (Codec::Aac(_), Some((delay, length))) = (&stream.codec, itunes_trim(movie))
        && edit.is_none_or(|(start, _)| start == 0)
    {
        (stream.delay, stream.end) = (delay, (length > 0).then(|| delay.saturating_add(length)));
        return Ok(());
    }
    let Some((start, length)) = edit else { return Ok(()) };
    let rate = stream.rate;
    // Opus's own pre-skip holds where an edit falls short of it.
    let start = rescale(start, timing.scale, rate);
    stream.delay = stream.delay.max(start);
    let Some(duration) = timing.duration.filter(|_| length > 0) else { return Ok(()) };
    // An edit's length is rounded to the movie's ticks, often milliseconds. Allowing one more
    // loses no sound, and then the track's own duration gives the exact end.
    let slack = u64::from(!movie_scale.is_multiple_of(rate.into()));
    let end = stream.delay.saturating_add(rescale(length.saturating_add(slack), movie_scale, rate));
    let duration = rescale(duration, timing.scale, rate).saturating_add(stream.delay - start);
    let is_padded = match stream.codec {
        // A recorder whose clock drifts gives times that don't count samples.
        Codec::Aac(_) => timing.packets * aac::FRAMES <= duration.saturating_add(2 * aac::FRAMES),
        Codec::Opus(_) | Codec::Mpeg(_) => true,
        _ => false,
    };
    stream.end = if is_padded { Some(end.min(duration)) } else { (end < duration).then_some(end) };
    Ok(())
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
