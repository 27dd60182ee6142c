//! AIFF and AIFF-C.

use super::adpcm::Adpcm;
use super::extent::{Surplus, is_name};
use super::{Coding, Format, MAX_CHUNKS, Raw, ends_early, is_placeholder};
use crate::error::{Error, Result};
use crate::formats::codec::pcm::Encoding;
use crate::formats::codec::refuse_tag;
use crate::formats::cut_short;
use crate::formats::fields::{be, tag};
use crate::source::Source;

pub(crate) fn parse(source: Source<'_>) -> Result<Raw> {
    let is_compressed = &tag(&source.read(0..12)?, 8)? == b"AIFC";
    let (mut offset, mut common, mut sound) = (12, None, None);
    for _ in 0..MAX_CHUNKS {
        if offset + 8 > source.len() || common.is_some() && sound.is_some() {
            break;
        }
        let chunk = source.read(offset..offset + 32)?;
        let size = be(&chunk, 4, 4)?;
        match &tag(&chunk, 0)? {
            b"COMM" => common = Some(parse_common(&chunk[8..], is_compressed)?),
            b"SSND" => sound = Some((offset + 16, size, be(&chunk, 8, 4)?)),
            _ => {}
        }
        offset += 8 + size + size % 2;
    }
    let (body, size, lead) = sound.ok_or_else(|| ends_early("AIFF"))?;
    let no_format = || Error::Truncated("the AIFF file lacks its COMM chunk".into());
    let (format, frames) = common.ok_or_else(no_format)?;
    let rest = body + lead..source.len();
    let is_unfinished = size <= 8 && source.read(rest.start..rest.start + 4)?[..] != *b"ID3 ";
    if is_unfinished || is_placeholder(size) && body + size > source.len() + 8 {
        return Ok(Raw::new("aiff", format, rest));
    }
    let end = (body + size).saturating_sub(8);
    let is_chunk = is_chunk(source, end)? || is_chunk(source, end + size % 2)?;
    let surplus = Surplus { is_chunk, is_in_file: false };
    let (Coding::Pcm(encoding), 1..) = (format.coding, frames) else {
        let counted = format.declared_part(rest.clone(), end.saturating_sub(rest.start))?;
        return Ok(Raw::of_extent("aiff", format, surplus.settle(source, "AIFF", counted)?));
    };
    let chunk = rest.start..end.min(rest.end);
    let held = format.frames_in(chunk.end.saturating_sub(chunk.start));
    if held < frames {
        return Err(cut_short(held, frames));
    }
    // The count of frames outranks the chunk's size, which may count padding or its own header.
    let counted = rest.start..rest.start + frames * (format.channels * encoding.width()) as u64;
    let (sound, outer) = surplus.settle(source, "AIFF", chunk)?;
    let (data, inner) = Surplus::default().settle(source.slice(0..sound.end), "AIFF", counted)?;
    Ok(Raw::of_extent("aiff", format, (data, inner.or(outer))))
}

fn is_chunk(source: Source<'_>, offset: u64) -> Result<bool> {
    let header = source.read(offset..offset + 8)?;
    Ok(be(&header, 4, 4).is_ok_and(|size| offset + size <= source.len() && is_name(&header[..4])))
}

/// With the number of frames that it states.
fn parse_common(chunk: &[u8], is_compressed: bool) -> Result<(Format, u64)> {
    let (channels, frames, bits) = (be(chunk, 0, 2)?, be(chunk, 2, 4)?, be(chunk, 6, 2)?);
    // The rate is an 80-bit float.
    let rate = be(chunk, 10, 8)? as f64 * 2f64.powi(be(chunk, 8, 2)? as i32 - 16_383 - 63);
    let codec = if is_compressed { tag(chunk, 18)? } else { *b"NONE" };
    let coding = match Encoding::of_apple_tag(codec, bits) {
        Some(encoding) => Coding::Pcm(encoding?),
        None if &codec == b"ima4" => Coding::Adpcm(Adpcm::quicktime(channels)?),
        None => return Err(refuse_tag(codec)),
    };
    Ok((Format::new(coding, channels, rate.round() as u64)?, frames))
}
