//! The tags that programs put around a stream of audio.

use crate::error::Result;
use crate::source::Source;

/// Enough bytes for [`tag_len`].
pub(super) const TAG_HEAD: usize = 32;
const ID3V1_LEN: u64 = 128;
const APE_HAS_HEADER: u32 = 1 << 31;
const APE_IS_HEADER: u32 = 1 << 29;
/// More tags than this at the end of one file are taken for junk.
const MOST_TRAILERS: usize = 8;

fn id3v2_len(head: &[u8], magic: &[u8]) -> Option<u64> {
    let [2..=4, _, flags, size @ ..] = *head.strip_prefix(magic)?.first_chunk::<7>()? else {
        return None;
    };
    let size = size.iter().fold(0, |size, byte| size << 7 | u64::from(byte & 0x7f));
    Some(size + if flags & 0x10 == 0 { 10 } else { 20 })
}

/// The length of an APE tag without its header, and its flags.
fn ape(head: &[u8]) -> Option<(u64, u32)> {
    let fields = head.strip_prefix(b"APETAGEX")?.first_chunk::<16>()?.as_chunks().0;
    Some((u32::from_le_bytes(fields[1]).into(), u32::from_le_bytes(fields[3])))
}

/// The length of the tag that starts here, if one does.
pub(super) fn tag_len(head: &[u8]) -> Option<u64> {
    match ape(head) {
        Some((len, flags)) => Some(32 + if flags & APE_IS_HEADER == 0 { 0 } else { len }),
        None => id3v2_len(head, b"ID3").or(head.starts_with(b"TAG").then_some(ID3V1_LEN)),
    }
}

/// Where the tags at the end of a file start. Some can be found only from their ends.
pub(super) fn audio_end(source: Source<'_>) -> Result<u64> {
    let mut end = source.len();
    for _ in 0..MOST_TRAILERS {
        let tail = source.read(end.saturating_sub(ID3V1_LEN)..end)?;
        let last = |count: usize| &tail[tail.len().saturating_sub(count)..];
        let lyrics = || str::from_utf8(last(15).strip_suffix(b"LYRICS200")?).ok()?.parse().ok();
        let len = ape(last(32))
            .map(|(len, flags)| len + if flags & APE_HAS_HEADER == 0 { 0 } else { 32 })
            .or_else(|| lyrics().map(|len: u64| len + 15))
            .or_else(|| id3v2_len(last(10), b"3DI"))
            .or(tail.starts_with(b"TAG").then_some(ID3V1_LEN));
        match len.and_then(|len| end.checked_sub(len)) {
            Some(start) => end = start,
            None => break,
        }
    }
    Ok(end)
}

/// Whether the file holds nothing but tags, zeros and line ends from `offset` on.
pub(super) fn is_trailer(source: Source<'_>, mut offset: u64) -> Result<bool> {
    let mut window = source.slice(0..audio_end(source)?).window();
    loop {
        let bytes = window.at(offset, TAG_HEAD)?;
        let blanks = bytes.iter().take_while(|byte| b"\0\r\n".contains(byte)).count();
        offset += match tag_len(bytes) {
            _ if bytes.is_empty() => return Ok(true),
            Some(len) => len,
            None if blanks == 0 => return Ok(false),
            None => blanks as u64,
        };
    }
}
