//! Numbers at fixed places in a header.

use crate::error::{Error, Result};

pub(super) fn bytes_at(header: &[u8], at: usize, len: usize) -> Result<&[u8]> {
    let field = header.get(at..).and_then(|rest| rest.get(..len));
    field.ok_or_else(|| Error::Truncated("one of the file's headers is incomplete".into()))
}

pub(super) fn tag(header: &[u8], at: usize) -> Result<[u8; 4]> {
    be(header, at, 4).map(|value| (value as u32).to_be_bytes())
}

/// A big-endian number of `len` bytes.
pub(super) fn be(header: &[u8], at: usize, len: usize) -> Result<u64> {
    Ok(bytes_at(header, at, len)?.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// A little-endian number of `len` bytes.
pub(super) fn le(header: &[u8], at: usize, len: usize) -> Result<u64> {
    Ok(bytes_at(header, at, len)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// A file's own name for something, made safe for a message.
pub(super) fn quoted(name: &[u8]) -> String {
    format!("`{}`", name[..name.len().min(40)].escape_ascii())
}

/// `ticks` at `from` a second, as the nearest count at `to` a second.
pub(crate) fn rescale(ticks: u64, from: u64, to: u32) -> u64 {
    let from = u128::from(from.max(1));
    ((u128::from(ticks) * u128::from(to) + from / 2) / from).min(u64::MAX.into()) as u64
}
