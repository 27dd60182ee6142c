//! What a file's first bytes say it is.

use super::packets::adts;
use crate::error::{Error, Result};
use crate::source::Source;

const HEAD_BYTES: u64 = 512;
/// Enough for three of the longest ADTS frames, and part of another.
const SEARCHED_BYTES: u64 = 16 << 10;
const TS_PACKET: usize = 188;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Adts,
    Aiff,
    Au,
    Caf,
    Flac,
    Matroska,
    Mp4,
    Mpeg,
    Ogg,
    Sphere,
    Wav,
    /// Perhaps MPEG audio after some junk.
    Unknown,
}

/// Sound that we can't decode: where its mark lies, the mark, and its name.
const UNSUPPORTED: [(usize, &[u8], &str); 20] = [
    (0, b"#!AMR", "AMR"),
    (0, b"#!SILK", "SILK"),
    (1, b"#!SILK", "SILK"),
    (0, b"\x30\x26\xb2\x75\x8e\x66\xcf\x11", "WMA or WMV (ASF)"),
    (8, b"AVI ", "an AVI video"),
    (0, b"FLV\x01", "an FLV video"),
    (0, b"\0\0\x01\xba", "an MPEG program stream"),
    (0, b"\x06\x0e\x2b\x34", "an MXF video"),
    (0, b"wvpk", "WavPack"),
    (0, b"MAC ", "Monkey's Audio (APE)"),
    (0, b"TTA1", "True Audio (TTA)"),
    (0, b"MPCK", "Musepack"),
    (0, b"ajkg", "Shorten"),
    (0, b"DSD ", "DSD"),
    (0, b".RMF", "RealMedia"),
    (0, b"ADIF", "AAC in ADIF"),
    (0, b"Creative Voice", "Creative Voice (VOC)"),
    (0, b"\x7f\xfe\x80\x01", "DTS"),
    (0, b"\x0b\x77", "AC-3 or E-AC-3"),
    (8, b"8SVX", "8SVX"),
];

/// What else is found under an audio file's name.
const IMPOSTORS: [(usize, &[u8], &str); 14] = [
    (0, b"MThd", "a MIDI score"),
    (0, b"\x89PNG", "a PNG image"),
    (0, b"\xff\xd8\xff", "a JPEG image"),
    (0, b"GIF8", "a GIF image"),
    (8, b"WEBP", "a WebP image"),
    (0, b"%PDF", "a PDF document"),
    (0, b"PK\x03\x04", "a ZIP archive"),
    (0, b"Rar!", "a RAR archive"),
    (0, b"\x1f\x8b\x08", "a gzip file"),
    (257, b"ustar", "a tar archive"),
    (0, b"\x93NUMPY", "a NumPy array"),
    (0, b"PAR1", "a Parquet file"),
    (0, b"\0\x05\x16\x07", "a macOS resource fork (AppleDouble)"),
    (0, b"#EXTM3U", "an M3U playlist"),
];

/// The length of the ID3v2 tag that `bytes` start with.
fn id3v2_len(bytes: &[u8]) -> Option<u64> {
    let [b'I', b'D', b'3', _, _, flags, a, b, c, d, ..] = *bytes else { return None };
    let size = [a, b, c, d].iter().fold(0, |size, byte| size << 7 | u64::from(byte & 0x7f));
    Some(size + if flags & 0x10 == 0 { 10 } else { 20 })
}

/// The file's kind, and the file from where that starts, after any tags.
pub(super) fn recognise(mut source: Source<'_>) -> Result<(Kind, Source<'_>)> {
    if source.len() == 0 {
        return Err(Error::NotAudio("the file is empty".into()));
    }
    let mut head = source.read(0..HEAD_BYTES)?;
    while let Some(len) = id3v2_len(&head) {
        match source.len().checked_sub(len) {
            None => return Err(Error::Truncated("the file ends inside its ID3 tag".into())),
            Some(0) => return Err(Error::NotAudio("the file has an ID3 tag but no audio".into())),
            Some(_) => source = source.slice(len..u64::MAX),
        }
        head = source.read(0..HEAD_BYTES)?;
    }
    if let Some(kind) = by_mark(&head) {
        return Ok((kind, source));
    }
    refuse_by_mark(&head)?;
    let head = source.read(0..SEARCHED_BYTES)?;
    // Some taggers pad beyond the size that they give.
    let padding = head.iter().take_while(|&&byte| byte == 0).count();
    Ok(match (by_mark(&head[padding..]), adts::find_start(&head)) {
        (Some(kind @ (Kind::Flac | Kind::Mpeg)), _) => {
            (kind, source.slice(padding as u64..u64::MAX))
        }
        (_, Some(start)) => (Kind::Adts, source.slice(start as u64..u64::MAX)),
        _ => (Kind::Unknown, source),
    })
}

pub(super) fn by_mark(head: &[u8]) -> Option<Kind> {
    let word = |at: usize| head.get(at..at + 4).unwrap_or_default();
    Some(match (word(0), word(4), word(8)) {
        (b"RIFF" | b"RIFX" | b"RF64" | b"BW64", _, b"WAVE" | b"") => Kind::Wav,
        (b"riff", b"\x2e\x91\xcf\x11", _) => Kind::Wav,
        (b"fLaC", ..) => Kind::Flac,
        (b"OggS", ..) => Kind::Ogg,
        (b"FORM", _, b"AIFF" | b"AIFC") => Kind::Aiff,
        (b"caff", b"\0\x01\0\0", _) => Kind::Caf,
        (b".snd" | b"dns." | b"\0ds.", ..) => Kind::Au,
        (b"NIST", b"_1A\n" | b"_1A\r", _) => Kind::Sphere,
        (b"\x1a\x45\xdf\xa3", ..) => Kind::Matroska,
        (_, b"ftyp" | b"styp" | b"moov" | b"moof" | b"mdat", _) => Kind::Mp4,
        ([0, ..], b"wide" | b"free" | b"skip", _) => Kind::Mp4,
        // With 0xf8 it might be a bare FLAC frame, so that takes a run of frames to tell.
        ([0xff, 0xf0 | 0xf1 | 0xf9, ..], ..) => Kind::Adts,
        // That is how UTF-16 text starts.
        ([0xff, 0xfe, _, 0], ..) => return None,
        ([0xff, second @ 0xe0..=0xff, ..], ..) if second & 6 != 0 => Kind::Mpeg,
        _ => return None,
    })
}

fn refuse_by_mark(head: &[u8]) -> Result<()> {
    let named = |marks: &[(usize, &[u8], &'static str)]| {
        let is_there = |at: usize, mark| head.get(at..).is_some_and(|it| it.starts_with(mark));
        marks.iter().find(|(at, mark, _)| is_there(*at, mark)).map(|(.., name)| *name)
    };
    // Blu-ray puts four more bytes before each packet.
    let is_transport_stream = [0, 4].into_iter().any(|lead| {
        (0..3).all(|packet| head.get(lead + packet * (TS_PACKET + lead)) == Some(&0x47))
    });
    if let Some(name) =
        named(&UNSUPPORTED).or(is_transport_stream.then_some("an MPEG transport stream"))
    {
        return Err(Error::Unsupported(name.into()));
    }
    named(&IMPOSTORS).map_or(Ok(()), |name| Err(Error::NotAudio(format!("{name}, not audio"))))
}

/// Says what a file is in which no audio was found.
pub(super) fn not_audio(source: Source<'_>) -> Error {
    let head = match source.read(0..HEAD_BYTES) {
        Ok(head) => head,
        Err(error) => return error,
    };
    // So short a mark counts only once nothing else has been found.
    if let [0x56, 0xe0..=0xe7, ..] = *head {
        return Error::Unsupported("AAC in LATM (LOAS)".into());
    }
    let is_utf16 = head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff");
    let text = head.iter().skip_while(|byte| !byte.is_ascii()).filter(|&&it| it != 0 || !is_utf16);
    let text: Vec<u8> = text.map(u8::to_ascii_lowercase).collect();
    let text = text.trim_ascii_start();
    let has = |mark: &[u8]| text.windows(mark.len()).any(|it| it == mark);
    let is_text = text.iter().all(|it| !it.is_ascii_control() || it.is_ascii_whitespace());
    let what = match text {
        _ if text.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer, not audio; run `git lfs pull`"
        }
        [b'<', ..] if [&b"html"[..], b"<head", b"<body"].into_iter().any(has) => {
            "an HTML page, not audio"
        }
        [b'<', ..] if is_text => "an XML document (text), not audio",
        [b'{' | b'[', ..] if is_text => "JSON text, not audio",
        _ if is_text && has(b"annex/objects") => "a git-annex pointer, not audio",
        _ if is_text => "a text file, not audio",
        _ if head.iter().all(|&byte| byte == 0) => "not audio: it starts with nothing but zeros",
        _ => "not audio in a known format; samples with no header can't be read",
    };
    Error::NotAudio(what.into())
}
