//! WAV and its relatives: big-endian RIFX, and RF64, BW64 and Wave64 for large files.

use std::ops::Range;

use super::adpcm::{Adpcm, Kind};
use super::extent::{Extent, Surplus, between_headers, is_name};
use super::{Coding, Format, MAX_CHUNKS, Raw, ends_early, is_placeholder};
use crate::error::{Error, Result};
use crate::formats::Layout;
use crate::formats::codec::pcm::{Encoding, Order};
use crate::formats::fields::{be, le, tag};
use crate::formats::trailers::audio_end;
use crate::source::Source;

/// How far from its end a piped file is searched for chunks.
const SEARCHED_TAIL: u64 = 2048;
const TAG_EXTENSIBLE: u64 = 0xfffe;

/// How a kind of file lays out its chunks.
#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Riff(Order),
    /// Ids are GUIDs that start with the usual letters, and sizes have 64 bits.
    Wave64,
}

struct Chunk {
    id: [u8; 4],
    body: u64,
    size: u64,
}

pub(crate) fn parse(source: Source<'_>) -> Result<Layout> {
    let head = source.read(0..24)?;
    let (dialect, container, mut offset) = match &tag(&head, 0)? {
        b"riff" => (Dialect::Wave64, "w64", 40),
        b"RIFX" => (Dialect::Riff(Order::Big), "wav", 12),
        b"RIFF" => (Dialect::Riff(Order::Little), "wav", 12),
        _ => (Dialect::Riff(Order::Little), "rf64", 12),
    };
    let mut file_size =
        dialect.chunk(source, 0)?.map_or(0, |all| all.body.saturating_add(all.size));
    let (mut format, mut size_64, mut stated_frames, mut data) = (None, None, None, None);
    for _ in 0..MAX_CHUNKS {
        let Some(chunk) = dialect.chunk(source, offset)? else { break };
        let body = || source.read(chunk.body..chunk.body + chunk.size.min(40));
        match &chunk.id {
            b"fmt " => format = Some(parse_format(&body()?, dialect)?),
            b"fact" => stated_frames = dialect.number(&body()?, 0, 4).ok(),
            b"ds64" => {
                let sizes = body()?;
                (file_size, size_64) =
                    (le(&sizes, 0, 8)?.saturating_add(8), Some(le(&sizes, 8, 8)?));
            }
            b"data" => {
                let size = size_64.filter(|_| chunk.size == 0xffff_ffff).unwrap_or(chunk.size);
                data = Some((chunk.body, size));
            }
            _ => {}
        }
        if format.is_some() && data.is_some() {
            break;
        }
        offset = dialect.after(source, &chunk)?;
    }
    let (start, declared) = data.ok_or_else(|| ends_early("WAV"))?;
    let no_format = || Error::Corrupt("the WAV file has no format chunk".into());
    let (data, warning) = extent(source, dialect, start, declared, file_size)?;
    let (start, size) = (data.start, data.end - data.start);
    let Some(format) = format.ok_or_else(no_format)? else {
        if size > source.len() - start + 1 {
            return Err(Error::Truncated("the WAV file ends in the middle of its audio".into()));
        }
        return Ok(Layout::Mpeg(start..start + size));
    };
    let mut raw = Raw::new(container, format, format.declared_part(start..source.len(), size)?);
    // The stated length is often wrong, so it is believed only where it cuts a last block's padding.
    if let (Coding::Adpcm(adpcm), Some(frames)) = (format.coding, stated_frames)
        && padded_lengths(raw.frames, adpcm).contains(&frames)
        && frames * format.channels as u64 != raw.frames
    {
        raw.frames = frames;
    }
    Ok(Layout::Raw(Raw { warning, ..raw }))
}

fn padded_lengths(frames: u64, adpcm: Adpcm) -> Range<u64> {
    frames.saturating_sub(adpcm.block_frames()) + 1..frames
}

impl Dialect {
    fn order(self) -> Order {
        match self {
            Self::Riff(order) => order,
            Self::Wave64 => Order::Little,
        }
    }

    fn number(self, bytes: &[u8], at: usize, len: usize) -> Result<u64> {
        match self.order() {
            Order::Little => le(bytes, at, len),
            Order::Big => be(bytes, at, len),
        }
    }

    fn chunk(self, source: Source<'_>, offset: u64) -> Result<Option<Chunk>> {
        let body = offset.saturating_add(if self == Self::Wave64 { 24 } else { 8 });
        if body > source.len() {
            return Ok(None);
        }
        let header = source.read(offset..body)?;
        let size = match self {
            Self::Wave64 => le(&header, 16, 8)?.saturating_sub(24),
            Self::Riff(_) => self.number(&header, 4, 4)?,
        };
        Ok(Some(Chunk { id: tag(&header, 0)?, body, size }))
    }

    /// Where the next chunk starts. Some writers forget the byte that pads an odd size.
    fn after(self, source: Source<'_>, chunk: &Chunk) -> Result<u64> {
        let end = chunk.body.saturating_add(chunk.size).min(source.len());
        Ok(match self {
            Self::Wave64 => end.next_multiple_of(8),
            Self::Riff(_) if chunk.size.is_multiple_of(2) => end,
            Self::Riff(_) => {
                let is_unpadded = !self.is_chunk(source, end + 1)?
                    && source.read(end..end + 1)?.first().is_some_and(u8::is_ascii_alphabetic);
                end + u64::from(!is_unpadded)
            }
        })
    }

    fn is_chunk(self, source: Source<'_>, offset: u64) -> Result<bool> {
        Ok(self
            .chunk(source, offset)?
            .is_some_and(|chunk| is_name(&chunk.id) && chunk.size <= source.len() - chunk.body + 1))
    }
}

/// Where the samples at `start` really lie, allowing for what piped and unfinished files declare.
fn extent(
    source: Source<'_>,
    dialect: Dialect,
    start: u64,
    declared: u64,
    file_size: u64,
) -> Result<Extent> {
    let (len, rest) = (source.len(), source.len() - start);
    if dialect == Dialect::Wave64
        && let Some(data) = between_headers(source, start)?
    {
        return Ok((data, None));
    }
    let counts_header = declared > rest && [0, 8].contains(&len.wrapping_sub(declared));
    let is_unknown = match declared {
        // An empty data chunk is told from an unfinished one by what follows it.
        0 => !dialect.is_chunk(source, start)?,
        _ => is_placeholder(declared) && (declared > rest || file_size != len),
    };
    if is_unknown {
        return Ok((start..start + piped_size(source.slice(start..len), dialect)?, None));
    }
    if counts_header {
        return Ok((start..len, None));
    }
    // Past 4 GiB, some writers let the sizes wrap.
    let has_wrapped = len > file_size && (len - file_size).is_multiple_of(1 << 32);
    if has_wrapped && declared < rest {
        return Ok((start..start + declared + ((rest - declared) >> 32 << 32), None));
    }
    let counted = start..start.saturating_add(declared);
    if rest.saturating_sub(declared) <= 8 {
        return Ok((counted, None));
    }
    let next_chunk = dialect.after(source, &Chunk { id: *b"data", body: start, size: declared })?;
    let is_chunk = dialect.is_chunk(source, next_chunk)?;
    Surplus { is_chunk, is_in_file: file_size == len }.settle(source, "WAV", counted)
}

/// How much of `rest` comes before the tags and chunks that were written after the samples.
fn piped_size(rest: Source<'_>, dialect: Dialect) -> Result<u64> {
    let end = audio_end(rest)?;
    let from = end.saturating_sub(SEARCHED_TAIL);
    let tail = rest.read(from..end)?;
    let mut kept = tail.len();
    for (at, header) in tail.windows(8).enumerate().rev() {
        if matches!(&header[..4], b"LIST" | b"id3 " | b"ID3 " | b"cue ") {
            let size = dialect.number(header, 4, 4)?;
            if [size, size + size % 2].map(|size| at as u64 + 8 + size).contains(&(kept as u64)) {
                kept = at;
            }
        }
    }
    Ok(from + kept as u64)
}

/// `None` is MPEG audio.
fn parse_format(chunk: &[u8], dialect: Dialect) -> Result<Option<Format>> {
    let (word, order) = (|at| dialect.number(chunk, at, 2), dialect.order());
    let tag = match word(0)? {
        TAG_EXTENSIBLE if order == Order::Big => word(24)? | word(26)?,
        TAG_EXTENSIBLE => word(24)?,
        tag => tag,
    };
    let (channels, rate, block_bytes) = (word(2)?, dialect.number(chunk, 4, 4)?, word(12)?);
    let bits = word(14)?;
    let unsupported = |name: &str| Err(Error::Unsupported(name.into()));
    // The block size is often wrong, so for PCM it is believed only of fewer bits stored in 32,
    // and of 16 only if the bytes in a second agree.
    let is_in_32_bits = block_bytes == 4 * channels
        && ((17..=24).contains(&bits)
            || bits == 16 && dialect.number(chunk, 8, 4)? == rate * block_bytes);
    let coding = match tag {
        // Writers disagree on which end of the 32 holds them.
        0x01 if is_in_32_bits => {
            return unsupported(&format!("WAV with {bits}-bit samples in 4 bytes"));
        }
        0x01 if (1..=8).contains(&bits) => Coding::Pcm(Encoding::U8),
        0x01 => Coding::Pcm(Encoding::integer(bits, order)?),
        0x03 => Coding::Pcm(Encoding::float(bits, order)?),
        0x06 => Coding::Pcm(Encoding::ALaw),
        0x07 => Coding::Pcm(Encoding::MuLaw),
        0x02 => Coding::Adpcm(Adpcm::new(Kind::Microsoft, channels, block_bytes)?),
        0x11 if bits == 4 => Coding::Adpcm(Adpcm::new(Kind::Ima, channels, block_bytes)?),
        0x11 => return unsupported(&format!("{bits}-bit IMA ADPCM")),
        0x50 | 0x55 => return Ok(None),
        0x31 => return unsupported("GSM 6.10"),
        0x10 | 0x17 => return unsupported("OKI ADPCM"),
        0x20 => return unsupported("Yamaha ADPCM"),
        0x22 => return unsupported("TrueSpeech"),
        0x38 => return unsupported("NMS ADPCM"),
        0x14 | 0x40 | 0x45 | 0x64 => return unsupported("G.726 (G.721, G.723) ADPCM"),
        0x42 => return unsupported("G.723.1"),
        0x65 | 0x28f => return unsupported("G.722"),
        0x83 => return unsupported("G.729"),
        0x57 | 0x58 => return unsupported("AMR"),
        0xff | 0x1600..=0x1610 => return unsupported("AAC in a WAV file"),
        0x160..=0x163 => return unsupported("WMA"),
        0x92 | 0x2000 => return unsupported("AC-3"),
        0x2001 => return unsupported("DTS"),
        _ => return unsupported(&format!("a WAV file with the codec {tag:#06x}")),
    };
    Format::new(coding, channels, rate).map(Some)
}
