//! MP4's syntax: boxes of a size, four letters and a body.

use crate::formats::fields::{be, tag};

pub(super) const LONGEST_HEADER: usize = 16;

pub(super) struct Header {
    pub(super) kind: [u8; 4],
    pub(super) len: u64,
    /// With the header.
    pub(super) size: u64,
}

impl Header {
    /// `room` is what is left of its parent, all of which a size of 0 claims.
    pub(super) fn parse(bytes: &[u8], room: u64) -> Option<Self> {
        let (len, size) = match be(bytes, 0, 4).ok()? {
            0 => (8, room),
            1 => (16, be(bytes, 8, 8).ok()?),
            size => (8, size),
        };
        (size >= len).then_some(Self { kind: tag(bytes, 4).ok()?, len, size })
    }
}

/// The kind and body of each box that lies directly in `bytes`.
pub(super) fn boxes(mut bytes: &[u8]) -> impl Iterator<Item = ([u8; 4], &[u8])> {
    std::iter::from_fn(move || {
        let header = Header::parse(bytes, bytes.len() as u64)?;
        let whole;
        (whole, bytes) = bytes.split_at_checked(header.size.try_into().ok()?)?;
        Some((header.kind, &whole[header.len as usize..]))
    })
}

pub(super) fn children<'a>(bytes: &'a [u8], kind: &[u8; 4]) -> impl Iterator<Item = &'a [u8]> {
    boxes(bytes).filter(move |(found, _)| found == kind).map(|(_, body)| body)
}

/// The body of the first box down a path of kinds.
pub(super) fn find<'a>(bytes: &'a [u8], path: &[&[u8; 4]]) -> Option<&'a [u8]> {
    path.iter().try_fold(bytes, |parent, kind| children(parent, kind).next())
}

/// The field after the two dates in a header: a movie's or medium's time scale, or a track's id.
pub(super) fn after_dates(header: &[u8]) -> Option<u64> {
    be(header, if *header.first()? == 1 { 20 } else { 12 }, 4).ok()
}
