//! Apple's Core Audio Format: its chunks, and the codecs that need no table of packets.

use std::ops::Range;

use super::adpcm::Adpcm;
use super::extent::{Surplus, between_headers, is_name};
use super::{Coding, Format, MAX_CHUNKS, Raw, ends_early};
use crate::error::{Error, Result};
use crate::formats::Layout;
use crate::formats::codec::pcm::{Encoding, Order};
use crate::formats::fields::{be, tag};
use crate::source::Source;

/// The description, and where the other chunks' bodies lie.
#[derive(Default)]
pub(crate) struct Chunks {
    pub(crate) rate: u64,
    pub(crate) codec: [u8; 4],
    flags: u64,
    /// 0 if it varies.
    pub(crate) packet_bytes: u64,
    /// 0 if it varies.
    pub(crate) packet_frames: u64,
    pub(crate) channels: u64,
    bits: u64,
    pub(crate) cookie: Range<u64>,
    pub(crate) packet_table: Range<u64>,
    pub(crate) data: Range<u64>,
}

impl Chunks {
    pub(crate) fn read(source: Source<'_>) -> Result<Self> {
        let description = source.read(20..52)?;
        let field = |at| be(&description, at, 4);
        let mut chunks = Self {
            rate: f64::from_bits(be(&description, 0, 8)?).round() as u64,
            codec: tag(&description, 8)?,
            flags: field(12)?,
            packet_bytes: field(16)?,
            packet_frames: field(20)?,
            channels: field(24)?,
            bits: field(28)?,
            ..Self::default()
        };
        let mut offset = 8;
        for _ in 0..MAX_CHUNKS {
            if offset + 12 > source.len() {
                break;
            }
            let header = source.read(offset..offset + 12)?;
            let (id, size, start) = (tag(&header, 0)?, be(&header, 4, 8)?, offset + 12);
            // A recording that was never closed has a size of -1, or that of no samples.
            let is_open = &id == b"data" && (size == u64::MAX || size <= 4);
            let end = if is_open { source.len() } else { start.saturating_add(size) };
            match &id {
                b"data" | b"pakt" if end > source.len() => {
                    return Err(Error::Truncated("the CAF file ends before its audio does".into()));
                }
                b"data" => chunks.data = start + 4..end,
                b"pakt" => chunks.packet_table = start..end,
                b"kuki" => chunks.cookie = start..end.min(start + 4096),
                _ => {}
            }
            offset = end.min(source.len());
        }
        if chunks.data.start == 0 { Err(ends_early("CAF")) } else { Ok(chunks) }
    }
}

pub(crate) fn parse(source: Source<'_>) -> Result<Layout> {
    let Chunks { rate, codec, flags, packet_bytes, channels, bits, data, .. } =
        Chunks::read(source)?;
    let order = if flags & 2 == 0 { Order::Big } else { Order::Little };
    let coding = match &codec {
        b"lpcm" if packet_bytes != bits.div_ceil(8) * channels => {
            let cause = format!("CAF with {bits}-bit samples in frames of {packet_bytes} bytes");
            return Err(Error::Unsupported(cause));
        }
        b"lpcm" if flags & 1 == 0 => Coding::Pcm(Encoding::integer(bits, order)?),
        b"lpcm" => Coding::Pcm(Encoding::float(bits, order)?),
        b"alaw" => Coding::Pcm(Encoding::ALaw),
        b"ulaw" => Coding::Pcm(Encoding::MuLaw),
        b"ima4" => Coding::Adpcm(Adpcm::quicktime(channels)?),
        _ => return Ok(Layout::CafPackets),
    };
    let format = Format::new(coding, channels, rate)?;
    let extent = match between_headers(source, data.start)? {
        Some(data) => (data, None),
        None => {
            let (next, left) = (source.read(data.end..data.end + 12)?, source.len() - data.end);
            let is_chunk = be(&next, 4, 8).is_ok_and(|size| size <= left && is_name(&next[..4]));
            Surplus { is_chunk, is_in_file: false }.settle(source, "CAF", data)?
        }
    };
    Ok(Layout::Raw(Raw::of_extent("caf", format, extent)))
}
