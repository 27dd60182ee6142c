//! Ogg: Vorbis, Opus or FLAC, perhaps beside video, and perhaps one stream after another.

use std::sync::Arc;

use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

use super::{Demuxer, Input, MAX_PACKET_BYTES, Packet, Trim, no_audio};
use crate::error::{Error, Result};
use crate::formats::codec::{Codec, Stream, opus, vorbis};
use crate::formats::fields::le;

const HEADER_BYTES: usize = 27;
const LONGEST_PAGE: usize = HEADER_BYTES + 255 * 256;
const CONTINUES: u8 = 1;
const FIRST: u8 = 2;
const LAST: u8 = 4;
/// How each codec's first packet starts, and its name if we can't decode it.
const CODECS: [(&[u8], Option<&str>); 6] = [
    (b"\x01vorbis", None),
    (b"OpusHead", None),
    (b"\x7fFLAC", None),
    (b"Speex   ", Some("Speex")),
    (b"CELT    ", Some("CELT")),
    (b"PCM     ", Some("PCM in Ogg")),
];

#[derive(Clone, Copy, Default)]
struct Page {
    offset: u64,
    end: u64,
    flags: u8,
    /// The samples in the packets that end on it or before, if any ends on it.
    granule: Option<u64>,
    serial: u32,
    sequence: u32,
    segments: u8,
}

impl Page {
    /// `None` if there is no whole page at the start of `bytes`.
    fn parse(bytes: &[u8], offset: u64) -> Option<Self> {
        let segments = *bytes.get(26).filter(|_| bytes.starts_with(b"OggS"))?;
        let lengths = bytes.get(HEADER_BYTES..HEADER_BYTES + usize::from(segments))?;
        let len = HEADER_BYTES + lengths.iter().map(|&len| 1 + usize::from(len)).sum::<usize>();
        (len <= bytes.len()).then_some(Self {
            offset,
            end: offset + len as u64,
            flags: bytes[5],
            granule: le(bytes, 6, 8).ok().filter(|&granule| granule as i64 >= 0),
            serial: le(bytes, 14, 4).ok()? as u32,
            sequence: le(bytes, 18, 4).ok()? as u32,
            segments,
        })
    }

    fn body(&self) -> u64 {
        self.offset + HEADER_BYTES as u64 + u64::from(self.segments)
    }

    /// `bytes` starts with the page.
    fn is_intact(&self, bytes: &[u8]) -> bool {
        let mut checksum = Crc32::new(0);
        for part in [&bytes[..22], &[0; 4], &bytes[26..(self.end - self.offset) as usize]] {
            checksum.process_buf_bytes(part);
        }
        le(bytes, 22, 4) == Ok(checksum.crc().into())
    }
}

/// A place among one logical stream's packets.
#[derive(Clone, Default)]
struct Pages {
    page: Page,
    segment: u8,
    offset: u64,
    /// The last granule position before this page.
    granule: u64,
    /// Whether a page after the headers has been read. A captured broadcast jumps to its first.
    has_started: bool,
    /// Whether the next packet is the first to end on this page.
    is_fresh: bool,
}

enum Next {
    Packet(Packet),
    /// The first page of another stream.
    Link(Page),
    End,
}

impl Pages {
    fn enter(&mut self, page: Page) {
        self.granule = self.page.granule.unwrap_or(self.granule);
        (self.page, self.segment, self.offset, self.is_fresh) = (page, 0, page.body(), true);
    }

    fn next(&mut self, input: &mut Input<'_>) -> Result<Next> {
        input.joined.clear();
        let mut is_orphan = false;
        loop {
            if self.segment == self.page.segments {
                let page = match self.next_page(input)? {
                    Some(page) if page.flags & FIRST != 0 => return Ok(Next::Link(page)),
                    Some(page) => page,
                    None => return Ok(Next::End),
                };
                if self.has_started && page.sequence != self.page.sequence.wrapping_add(1) {
                    return Err(damaged_at(page.offset));
                }
                is_orphan = page.flags & CONTINUES != 0 && input.joined.is_empty();
                self.enter(page);
                continue;
            }
            let bytes =
                input.window.at(self.page.offset, (self.page.end - self.page.offset) as usize)?;
            let lengths = &bytes[HEADER_BYTES..][self.segment.into()..self.page.segments.into()];
            let last = lengths.iter().position(|&len| len < 255);
            let count = last.map_or(lengths.len(), |last| last + 1);
            let len: usize = lengths[..count].iter().map(|&len| usize::from(len)).sum();
            let mut packet = Packet::at(self.offset, len as u64);
            (self.segment, self.offset) = (self.segment + count as u8, self.offset + len as u64);
            if std::mem::take(&mut is_orphan) {
                continue;
            }
            if last.is_none() || !input.joined.is_empty() {
                if input.joined.len() > MAX_PACKET_BYTES {
                    return Err(Error::Limit("an Ogg packet is larger than 64 MiB".into()));
                }
                input.joined.extend(&bytes[(packet.offset - self.page.offset) as usize..][..len]);
                (packet.len, packet.is_joined) = (input.joined.len(), true);
            }
            if last.is_some() {
                if std::mem::take(&mut self.is_fresh) {
                    let end = self.page.granule.filter(|_| self.page.flags & LAST != 0);
                    packet.trim = Trim::After(end.and_then(|end| end.checked_sub(self.granule)));
                }
                return Ok(Next::Packet(packet));
            }
        }
    }

    /// The next that is this stream's, or that starts another.
    fn next_page(&self, input: &mut Input<'_>) -> Result<Option<Page>> {
        let (mut offset, has_ended) = (self.page.end, self.page.flags & LAST != 0);
        loop {
            let bytes = page_bytes(input, offset)?;
            match Page::parse(bytes, offset) {
                Some(page) if !page.is_intact(bytes) => return Err(damaged_at(offset)),
                // Streams that play together start together.
                Some(page) if page.flags & FIRST != 0 && self.page.flags & FIRST == 0 => {
                    return Ok(Some(page));
                }
                Some(page) if page.serial == self.page.serial => return Ok(Some(page)),
                Some(page) => offset = page.end,
                None if bytes.is_empty() && has_ended => return Ok(None),
                None if bytes.is_empty() => {
                    input.warning = Some("the Ogg stream has no end mark, so it may be truncated");
                    return Ok(None);
                }
                None if b"OggS".starts_with(&bytes[..bytes.len().min(4)]) => {
                    // A damaged length also points past the end, but leaves pages after it.
                    return match find_magic(&bytes[1..]) {
                        Some(_) => Err(damaged_at(offset)),
                        None => input.cut(),
                    };
                }
                // Tags may follow a stream, or lie between two.
                None if has_ended => {
                    offset +=
                        find_magic(bytes).unwrap_or(bytes.len().saturating_sub(4).max(1)) as u64;
                }
                None => return Err(damaged_at(offset)),
            }
        }
    }

    fn header(&mut self, input: &mut Input<'_>) -> Result<Vec<u8>> {
        match self.next(input)? {
            Next::Packet(packet) => Ok(input.bytes(&packet, usize::MAX)?.into()),
            _ => Err(ends_in_headers()),
        }
    }
}

/// At least the page at `offset`, if the file has it all.
fn page_bytes<'a>(input: &'a mut Input<'_>, offset: u64) -> Result<&'a [u8]> {
    let head = input.window.get(offset, HEADER_BYTES + 255)?;
    let lengths = head.iter().skip(HEADER_BYTES).take(head.get(26).map_or(0, |&it| it.into()));
    let len = HEADER_BYTES + lengths.map(|&len| 1 + usize::from(len)).sum::<usize>();
    input.window.at(offset, len)
}

fn find_magic(bytes: &[u8]) -> Option<usize> {
    bytes.windows(5).position(|bytes| bytes == b"OggS\0")
}

fn damaged_at(offset: u64) -> Error {
    Error::Corrupt(format!("Ogg data is missing or damaged at byte {offset}"))
}

fn ends_in_headers() -> Error {
    Error::Truncated("the Ogg stream ends within its headers".into())
}

#[derive(Clone)]
pub(crate) struct Ogg {
    pages: Pages,
    stream: Arc<Stream>,
    /// The granule position of the first decoded sample.
    origin: u64,
}

impl Ogg {
    /// Reads the headers of the first audio stream among those that start at `offset`.
    fn link(input: &mut Input<'_>, mut offset: u64) -> Result<Self> {
        let mut pages = Pages::default();
        loop {
            let bytes = page_bytes(input, offset)?;
            let page = Page::parse(bytes, offset).ok_or_else(ends_in_headers)?;
            if !page.is_intact(bytes) || page.flags & FIRST == 0 && offset == 0 {
                return Err(damaged_at(offset));
            }
            let body = &bytes[(page.body() - offset) as usize..];
            match CODECS.iter().find(|(magic, _)| body.starts_with(magic)) {
                _ if page.flags & FIRST == 0 => return Err(no_audio()),
                Some((_, Some(name))) => return Err(Error::Unsupported(name.to_string())),
                Some(_) => break pages.enter(page),
                None => offset = page.end,
            }
        }
        let first = pages.header(input)?;
        // The second holds comments in every codec.
        pages.header(input)?;
        let mut stream = match first.first() {
            Some(1) => vorbis::stream(&first, &pages.header(input)?)?,
            Some(b'O') => opus::stream(&first)?,
            _ => Stream::flac(first.get(9..).unwrap_or_default())?,
        };
        while let (Codec::Flac(_), mut ahead) = (&stream.codec, pages.clone())
            && let Next::Packet(packet) = ahead.next(input)?
            && input.bytes(&packet, 1)? != [0xff]
        {
            pages = ahead;
        }

        // The first page's position says where the samples start: late in a captured broadcast,
        // and before 0 in Vorbis that was cut without being decoded.
        let (mut ahead, mut frames, mut last_block, mut first_page) = (pages.clone(), 0, 0, None);
        while let Next::Packet(packet) = ahead.next(input)?
            && first_page.get_or_insert(ahead.page).offset == ahead.page.offset
        {
            if packet.len > 0 {
                frames += stream.frames(input.bytes(&packet, 16)?, packet.len, &mut last_block)?;
            }
            if ahead.segment == ahead.page.segments {
                break;
            }
        }
        input.warning = None;
        let granule =
            first_page.filter(|page| page.flags & LAST == 0).and_then(|page| page.granule);
        let granule = granule.unwrap_or(frames);
        if let Codec::Vorbis(_) = stream.codec {
            stream.delay = frames.saturating_sub(granule);
        }
        Ok(Self { pages, stream: stream.into(), origin: granule.saturating_sub(frames) })
    }
}

impl Demuxer for Ogg {
    const NAME: &'static str = "ogg";

    fn open(input: &mut Input<'_>) -> Result<Self> {
        Self::link(input, 0)
    }

    fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    fn next(&mut self, input: &mut Input<'_>) -> Result<Option<Packet>> {
        loop {
            match self.pages.next(input)? {
                Next::Packet(packet) => {
                    self.pages.has_started = true;
                    return Ok(Some(packet));
                }
                Next::Link(page) => *self = Self::link(input, page.offset)?,
                Next::End => return Ok(None),
            }
        }
    }

    /// From the last page, unless that is another stream's.
    fn stated_length(&self, input: &mut Input<'_>) -> Result<Option<u64>> {
        let len = input.source.len();
        let tail = input.source.read(len.saturating_sub(LONGEST_PAGE as u64)..len)?;
        let page = |at: usize| Page::parse(&tail[at..], 0).filter(|it| it.is_intact(&tail[at..]));
        let pages: Vec<Page> = (0..tail.len()).rev().filter_map(page).collect();
        if pages.iter().any(|page| page.flags & FIRST != 0) {
            return Ok(None);
        }
        let is_ours = |page: &Page| page.serial == self.pages.page.serial;
        // The links of a chain may share a serial number. Then it has too few pages for the file.
        let longest = pages.iter().map(|page| page.end).max().unwrap_or(0);
        let fills_file = |page: &&Page| {
            2 * longest * (1 + u64::from(page.sequence)) >= len || !pages.iter().all(is_ours)
        };
        let last = pages.iter().find(|it| is_ours(it) && it.granule.is_some()).filter(fills_file);
        let skipped = self.origin + self.stream.delay;
        Ok(last.and_then(|page| page.granule?.checked_sub(skipped)))
    }
}
