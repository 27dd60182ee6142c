//! WAV and its relatives: big-endian RIFX, and RF64, BW64 and Wave64 for large files.

use std::ops::Range;

use super::adpcm::{Adpcm, Kind};
use super::{Coding, Format, MAX_CHUNKS, Raw, ends_early, is_placeholder};
use crate::error::{Error, Result};
use crate::formats::Layout;
use crate::formats::codec::pcm::{Encoding, Order};
use crate::formats::fields::{be, le, tag};
use crate::source::Source;

/// So few bytes after the samples are taken for tags or padding.
const SMALL_TRAILER: u64 = 4096;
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
    let (size, warning) = data_size(source, dialect, start, declared, file_size)?;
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
        Ok(self.chunk(source, offset)?.is_some_and(|chunk| {
            chunk.id.iter().all(|byte| byte.is_ascii_alphanumeric() || b" _".contains(byte))
                && chunk.size <= source.len() - chunk.body + 1
        }))
    }
}

/// The true size of the samples at `start`, allowing for what piped and unfinished files declare.
fn data_size(
    source: Source<'_>,
    dialect: Dialect,
    start: u64,
    declared: u64,
    file_size: u64,
) -> Result<(u64, Option<String>)> {
    let (len, rest) = (source.len(), source.len() - start);
    let counts_header = declared > rest && [0, 8].contains(&len.wrapping_sub(declared));
    let is_unknown = match declared {
        // An empty data chunk is told from an unfinished one by what follows it.
        0 => !dialect.is_chunk(source, start)?,
        _ => is_placeholder(declared) && (declared > rest || file_size != len),
    };
    if is_unknown || counts_header {
        return Ok((rest, None));
    }
    // Past 4 GiB, some writers let the sizes wrap.
    let has_wrapped = len > file_size && (len - file_size).is_multiple_of(1 << 32);
    if has_wrapped && declared < rest {
        return Ok((declared + ((rest - declared) >> 32 << 32), None));
    }
    let surplus = rest.saturating_sub(declared);
    if surplus <= 8 || file_size == len && surplus < declared.min(SMALL_TRAILER) {
        return Ok((declared, None));
    }
    let end = start + declared;
    let next = source.read(end..end + SMALL_TRAILER)?;
    let is_tag =
        |at: usize| [&b"ID3"[..], b"TAG", b"APETAG"].iter().any(|it| next[at..].starts_with(it));
    let next_chunk = dialect.after(source, &Chunk { id: *b"data", body: start, size: declared })?;
    let is_padding = surplus <= SMALL_TRAILER && next.iter().all(|&byte| byte == 0);
    Ok(if next.starts_with(b"RIFF") {
        (declared, Some("another WAV file follows this one's end, and was left out".into()))
    } else if is_padding || is_tag(0) || is_tag(1) || dialect.is_chunk(source, next_chunk)? {
        (declared, None)
    } else if surplus >= declared
        || file_size == len && !next[1..4].iter().all(u8::is_ascii_alphabetic)
    {
        let cause = format!("the WAV header counts only {declared} of {rest} bytes; all were read");
        (rest, Some(cause))
    } else {
        let cause = format!("{surplus} bytes past the end that the WAV header gives were left out");
        (declared, Some(cause))
    })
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
    // The block size is often wrong, so for PCM it is believed only of 24 bits stored in 32.
    let is_in_32_bits = bits == 24 && block_bytes == 4 * channels;
    let coding = match tag {
        // Writers disagree on which end of the 32 holds them.
        0x01 if is_in_32_bits => return unsupported("WAV with 24-bit samples in 4 bytes"),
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
