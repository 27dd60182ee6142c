//! EBML, Matroska's syntax: elements of an id, a size and a body.

use crate::formats::fields::be;

pub(super) const LONGEST_HEADER: usize = 12;

pub(super) struct Header {
    pub(super) id: u64,
    /// A live recording leaves its outer elements without one.
    pub(super) size: Option<u64>,
    pub(super) len: usize,
}

impl Header {
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let (_, id_len) = number(bytes).filter(|&(_, len)| len <= 4)?;
        let (size, size_len) = number(&bytes[id_len..])?;
        let size = (size != (1 << (7 * size_len)) - 1).then_some(size);
        Some(Self { id: be(bytes, 0, id_len).ok()?, size, len: id_len + size_len })
    }
}

/// A number whose leading zeros give its length, and that length.
pub(super) fn number(bytes: &[u8]) -> Option<(u64, usize)> {
    let len = bytes.first().filter(|&&byte| byte != 0)?.leading_zeros() as usize + 1;
    Some((be(bytes, 0, len).ok()? & ((1 << (7 * len)) - 1), len))
}

/// The bodies of the elements with this `id` that lie directly in `bytes`.
pub(super) fn children(mut bytes: &[u8], id: u64) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            let header = Header::parse(bytes)?;
            let body;
            (body, bytes) = bytes[header.len..].split_at_checked(header.size?.try_into().ok()?)?;
            if header.id == id {
                return Some(body);
            }
        }
    })
}

pub(super) fn child(bytes: &[u8], id: u64) -> Option<&[u8]> {
    children(bytes, id).next()
}

pub(super) fn integer(bytes: &[u8], id: u64) -> Option<u64> {
    child(bytes, id).and_then(|body| be(body, 0, body.len()).ok())
}

pub(super) fn float(bytes: &[u8], id: u64) -> Option<f64> {
    let bits = integer(bytes, id)?;
    match child(bytes, id)?.len() {
        4 => Some(f32::from_bits(bits as u32).into()),
        _ => Some(f64::from_bits(bits)),
    }
}

/// Takes a size that is written as bytes to add up, the last of them below 255.
pub(super) fn take_xiph_size(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().position(|&byte| byte < 255)?;
    let size = 255 * last as u64 + u64::from(bytes[last]);
    *bytes = &bytes[last + 1..];
    Some(size)
}
