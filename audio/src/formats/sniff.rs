//! What a file's first and last bytes say about it.

use crate::error::{Error, Result};
use crate::source::Source;

const ID3V1_LEN: usize = 128;

/// What follows any leading ID3v2 tags.
pub(super) fn after_tags(mut source: Source<'_>) -> Result<Source<'_>> {
    while let [b'I', b'D', b'3', _, _, flags, a, b, c, d] = *source.read(0..10)? {
        let size = [a, b, c, d].iter().fold(0, |size, byte| size << 7 | u64::from(byte & 0x7f));
        let end = size + if flags & 0x10 == 0 { 10 } else { 20 };
        if end > source.len() {
            break;
        }
        source = source.slice(end..u64::MAX);
    }
    Ok(source)
}

/// The audio between a leading ID3v2 tag and, for FLAC, a trailing ID3v1 tag.
pub(super) fn without_tags(mut bytes: &[u8]) -> &[u8] {
    while let [b'I', b'D', b'3', _, _, flags, a, b, c, d, rest @ ..] = bytes {
        let size = [a, b, c, d].iter().fold(0, |size, byte| size << 7 | usize::from(*byte & 0x7f));
        let footer = if flags & 0x10 == 0 { 0 } else { 10 };
        let Some(after) = rest.get(size + footer..) else { break };
        bytes = after;
    }
    // symphonia takes the trailer for part of the last FLAC frame, and drops that frame.
    match bytes.len().checked_sub(ID3V1_LEN) {
        Some(end) if bytes.starts_with(b"fLaC") && bytes[end..].starts_with(b"TAG") => {
            &bytes[..end]
        }
        _ => bytes,
    }
}

/// Whether the bytes start with an MPEG audio frame, perhaps after zero padding.
pub(super) fn is_mpeg_audio(bytes: &[u8]) -> bool {
    let start = bytes.iter().position(|&byte| byte != 0).unwrap_or(0);
    matches!(bytes[start..], [0xff, second, ..] if second & 0xe0 == 0xe0 && second & 0x06 != 0)
}

/// Whether an Ogg file ends with a whole page that lacks the end-of-stream flag, as the pieces of
/// a split recording do. A cut download ends inside a page.
pub(super) fn is_open_ended_ogg(bytes: &[u8]) -> bool {
    let is_last_page = |page: &[u8]| {
        let (flags, lengths) = (page.get(5)?, page.get(27..27 + usize::from(*page.get(26)?))?);
        let body: usize = lengths.iter().map(|&length| usize::from(length)).sum();
        Some(flags & 4 == 0 && 27 + lengths.len() + body == page.len())
    };
    let last = || bytes.windows(4).rposition(|magic| magic == b"OggS");
    bytes.starts_with(b"OggS")
        && last().and_then(|start| is_last_page(&bytes[start..])) == Some(true)
}

/// Names the things most often found under an audio file's name.
pub(super) fn refuse_known_impostors(bytes: &[u8]) -> Result<()> {
    let head = bytes[..bytes.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    let starts = |prefix: &[u8]| head.starts_with(prefix);
    let not_audio = |what: &str| Err(Error::NotAudio(what.into()));
    let unsupported = |what: &str| Err(Error::Unsupported(what.into()));
    if bytes.is_empty() {
        not_audio("the file is empty")
    } else if starts(b"version https://git-lfs") {
        not_audio("a Git LFS pointer, not audio; run `git lfs pull`")
    } else if starts(b"<!doctype html") || starts(b"<html") {
        not_audio("an HTML page, not audio")
    } else if starts(b"#!amr") {
        unsupported("AMR")
    } else if starts(b"nist_1a") {
        unsupported("NIST SPHERE")
    } else if bytes.starts_with(b"FORM") {
        unsupported("AIFF")
    } else if bytes.starts_with(b"caff") {
        unsupported("CAF")
    } else if bytes.starts_with(b".snd") {
        unsupported("AU")
    } else if bytes.starts_with(b"riff") {
        unsupported("Wave64")
    } else if bytes.starts_with(b"RIFX") {
        unsupported("big-endian WAV")
    } else {
        Ok(())
    }
}
