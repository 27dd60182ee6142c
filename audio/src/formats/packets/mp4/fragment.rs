//! Where the packets of a fragmented file lie, which each `moof` box lists for those after it.

use super::boxes::{children, find};
use crate::error::{Error, Result};
use crate::formats::fields::be;

/// Packets of one size, one after another.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) offset: u64,
    pub(super) size: u32,
    pub(super) count: u32,
}

/// Each track's id and usual packet size, from the body of `mvex`.
pub(super) fn default_sizes(extends: &[u8]) -> Result<Vec<(u64, u64)>> {
    let tracks = children(extends, b"trex").take(256);
    tracks.map(|track| Ok((be(track, 4, 4)?, be(track, 16, 4)?))).collect()
}

/// One track's packets, from the body of the `moof` box that starts at `start`.
pub(super) fn runs(
    fragment: &[u8],
    start: u64,
    track_id: u64,
    default_sizes: &[(u64, u64)],
) -> Result<Vec<Run>> {
    let damaged = || Error::Corrupt(format!("the MP4 fragment at byte {start} is damaged"));
    let (mut runs, mut offset) = (Vec::new(), start);
    for track in children(fragment, b"traf") {
        let header = find(track, &[b"tfhd"]).ok_or_else(damaged)?;
        let (flags, id) = (be(header, 1, 3)?, be(header, 4, 4)?);
        // Flags say which fields are there. With no base, the data follows the last track's.
        let base = match (flags & 1, flags & 0x2_0000) {
            (1, _) => be(header, 8, 8)?,
            (_, 0) => offset,
            _ => start,
        };
        let usual_size = match flags & 0x10 {
            0 => default_sizes.iter().find(|it| it.0 == id).map_or(0, |it| it.1),
            _ => be(header, 8 + 8 * (flags & 1) as usize + field_bytes(flags & 0x0a), 4)?,
        };
        offset = base;
        for list in children(track, b"trun") {
            let (flags, count) = (be(list, 1, 3)?, be(list, 4, 4)?);
            if flags & 1 != 0 {
                offset = base.wrapping_add_signed((be(list, 8, 4)? as i32).into());
            }
            let mut add = |size: u64, count: u64| {
                if id == track_id && size * count > 0 {
                    runs.push(Run { offset, size: size as u32, count: count as u32 });
                }
                offset = offset.saturating_add(size * count);
            };
            if flags & 0x200 == 0 {
                add(usual_size, count);
                continue;
            }
            let (first, stride) = (8 + field_bytes(flags & 0x105), field_bytes(flags & 0xf00));
            for entry in 0..count as usize {
                add(be(list, first + entry * stride, 4).map_err(|_| damaged())?, 1);
            }
        }
    }
    Ok(runs)
}

fn field_bytes(flags: u64) -> usize {
    4 * flags.count_ones() as usize
}
