//! The MP4 edit list, which says how much encoder delay to drop. symphonia reads it but hides it.

use crate::error::{Error, Result};

pub(super) fn is_mp4(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(b"ftyp")
}

/// Where track `track_id` starts playing, in its own time units.
pub(super) fn edit_start(bytes: &[u8], track_id: u32) -> Result<u64> {
    let list = children(bytes, b"moov")
        .flat_map(|movie| children(movie, b"trak"))
        .find(|track| id_of(track) == Some(u64::from(track_id)))
        .and_then(|track| children(children(track, b"edts").next()?, b"elst").next());
    let Some(list @ [version, ..]) = list else { return Ok(0) };
    let width = if *version == 1 { 8 } else { 4 };
    let mut starts = (list.get(8..).unwrap_or_default().chunks_exact(2 * width + 4))
        .map(|entry| &entry[width..2 * width])
        // A start of -1 marks a pause before the track, which holds no samples.
        .filter(|start| start[0] & 0x80 == 0)
        .map(big_endian);
    match (starts.next(), starts.next()) {
        (start, None) => Ok(start.unwrap_or(0)),
        _ => Err(Error::Unsupported("an MP4 edit list that splices several stretches".into())),
    }
}

/// Whether the file has its index, and does not end inside its samples.
pub(super) fn is_whole(bytes: &[u8]) -> bool {
    let mut rest = bytes;
    while let Some((_, _, after)) = split_box(rest) {
        rest = after;
    }
    children(bytes, b"moov").next().is_some() && !matches!(rest.get(4..8), Some(b"mdat" | b"moof"))
}

fn id_of(track: &[u8]) -> Option<u64> {
    let header = children(track, b"tkhd").next()?;
    let offset = if *header.first()? == 1 { 20 } else { 12 };
    header.get(offset..offset + 4).map(big_endian)
}

/// The bodies of the boxes of one kind that lie directly in `bytes`.
fn children<'a>(mut bytes: &'a [u8], kind: &'a [u8; 4]) -> impl Iterator<Item = &'a [u8]> {
    std::iter::from_fn(move || {
        loop {
            let (found, body, rest) = split_box(bytes)?;
            bytes = rest;
            if found == kind {
                return Some(body);
            }
        }
    })
}

/// The first box's kind and body, and what follows it.
fn split_box(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (header_len, size) = match big_endian(bytes.get(..4)?) {
        0 => (8, bytes.len() as u64),
        1 => (16, big_endian(bytes.get(8..16)?)),
        size => (8, size),
    };
    let (whole, rest) = bytes.split_at_checked(usize::try_from(size).ok()?)?;
    Some((whole.get(4..8)?, whole.get(header_len..)?, rest))
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
