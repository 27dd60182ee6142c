//! MP4, M4A and QuickTime movies, whole or in fragments.

mod boxes;
mod description;
mod edits;
mod fragment;
mod table;

use std::borrow::Cow;
use std::sync::Arc;

use self::boxes::{Header, LONGEST_HEADER, after_dates, children, find};
use self::edits::{Ending, Timing};
use self::fragment::Run;
use self::table::Table;
use super::{Demuxer, Input, Packet, Trim, no_audio};
use crate::error::{Error, Result};
use crate::formats::codec::{Codec, Stream};
use crate::formats::fields::rescale;
use crate::formats::trailers::is_trailer;

/// Ten hours of video list their packets in about a tenth of this.
const MAX_HEADER_BYTES: u64 = 512 << 20;

#[derive(Clone)]
pub(crate) struct Mp4 {
    stream: Arc<Stream>,
    table: Table,
    fragments: Option<Fragments>,
    /// In samples, delay and all.
    duration: Option<u64>,
    ending: Option<Ending>,
    is_followed: bool,
    /// Packets may not share their bytes, or a small file could last for ever.
    bytes_left: u64,
}

#[derive(Clone)]
struct Fragments {
    track_id: u64,
    default_sizes: Arc<[(u64, u64)]>,
    next_box: u64,
    runs: Arc<[Run]>,
    run: usize,
    taken: u32,
}

/// The header of the outermost box at `offset`, which must be whole if it holds audio.
fn box_at(input: &mut Input<'_>, offset: u64) -> Result<Option<Header>> {
    let room = input.source.len().saturating_sub(offset);
    match Header::parse(input.window.get(offset, LONGEST_HEADER)?, room) {
        Some(header) if header.size <= room => Ok(Some(header)),
        Some(Header { kind, .. }) if matches!(&kind, b"mdat" | b"moof" | b"moov") => {
            Err(cut_short())
        }
        _ => Ok(None),
    }
}

fn body<'a>(input: &Input<'a>, offset: u64, header: &Header) -> Result<Cow<'a, [u8]>> {
    if header.size > MAX_HEADER_BYTES {
        let limit = MAX_HEADER_BYTES >> 20;
        return Err(Error::Limit(format!("the MP4 file's header is larger than {limit} MiB")));
    }
    input.source.read(offset + header.len..offset + header.size)
}

fn cut_short() -> Error {
    Error::Truncated("the MP4 file lacks its moov box, or some of its samples".into())
}

/// The body of `moov`, where the boxes after it start, and whether another file follows.
fn movie<'a>(input: &mut Input<'a>) -> Result<(Cow<'a, [u8]>, u64, bool)> {
    let (mut offset, mut movie) = (0, None);
    let (mut has_samples, mut is_followed) = (false, false);
    while let Some(header) = box_at(input, offset)? {
        match &header.kind {
            b"moov" if movie.is_none() => {
                movie = Some((body(input, offset, &header)?, offset + header.size));
            }
            b"mdat" => has_samples = true,
            b"ftyp" if has_samples && movie.is_some() => {
                is_followed = true;
                break;
            }
            b"moof" => break,
            _ => {}
        }
        offset += header.size;
    }
    movie.map(|(movie, next_box)| (movie, next_box, is_followed)).ok_or_else(cut_short)
}

impl Demuxer for Mp4 {
    const NAME: &'static str = "mp4";

    fn open(input: &mut Input<'_>) -> Result<Self> {
        let (movie, next_box, is_followed) = movie(input)?;
        let handler = |track| find(track, &[b"mdia", b"hdlr"])?.get(8..12);
        let is_disabled =
            |track| find(track, &[b"tkhd"]).and_then(|it| it.get(3)).is_some_and(|it| it & 1 == 0);
        let tracks = children(&movie, b"trak").filter(|track| handler(track) == Some(b"soun"));
        let track = tracks.min_by_key(|track| is_disabled(track)).ok_or_else(no_audio)?;
        let damaged = || Error::Corrupt("the MP4 track's header is damaged".into());
        let scale = find(track, &[b"mdia", b"mdhd"]).and_then(after_dates).ok_or_else(damaged)?;
        let lists = find(track, &[b"mdia", b"minf", b"stbl"]).ok_or_else(damaged)?;
        let fragments = match find(&movie, &[b"mvex"]) {
            Some(extends) => Some(Fragments {
                track_id: find(track, &[b"tkhd"]).and_then(after_dates).ok_or_else(damaged)?,
                default_sizes: fragment::default_sizes(extends)?.into(),
                next_box,
                runs: Arc::default(),
                run: 0,
                taken: 0,
            }),
            None => None,
        };
        let mut stream = description::stream(find(lists, &[b"stsd"]).ok_or_else(damaged)?, scale)?;
        let duration = Some(table::duration(lists)).filter(|&it| it > 0 && fragments.is_none());
        let pcm_frame_bytes = match stream.codec {
            Codec::Pcm(encoding) => Some((encoding.width() * stream.channels) as u64),
            _ => None,
        };
        let bytes_left = input.source.len();
        let table = Table::new(lists, pcm_frame_bytes, bytes_left)?;
        let timing = Timing { scale, duration, packets: table.packets(), lists };
        let ending = edits::trim(&mut stream, &movie, track, timing)?;
        // The description says two channels whatever MP3's frames do.
        if let (Codec::Mpeg(_), Some(first)) = (&stream.codec, table.clone().next()?) {
            let is_mono = input.bytes(&first, 4)?.get(3).is_some_and(|mode| mode >> 6 == 3);
            stream.channels = if is_mono { 1 } else { 2 };
        }
        let duration = duration.map(|ticks| rescale(ticks, scale, stream.rate));
        Ok(Self {
            stream: stream.into(),
            table,
            fragments,
            duration,
            ending,
            is_followed,
            bytes_left,
        })
    }

    fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    fn next(&mut self, input: &mut Input<'_>) -> Result<Option<Packet>> {
        if self.is_followed {
            input.warning = Some("another MP4 file follows this one's end, and was left out");
        }
        if self.ending.is_some_and(|ending| self.table.taken() >= ending.packets) {
            return Ok(None);
        }
        let mut packet = match (self.table.next()?, &mut self.fragments) {
            (None, Some(fragments)) => fragments.next(input)?,
            (packet, _) => packet,
        };
        if let (Some(packet), Some(ending)) = (&mut packet, self.ending)
            && self.table.taken() == ending.packets
        {
            packet.trim = Trim::After(Some(ending.last_frames));
        }
        let len = packet.as_ref().map_or(0, |packet| packet.len as u64);
        self.bytes_left = self.bytes_left.checked_sub(len).ok_or_else(cut_short)?;
        Ok(packet)
    }

    fn stated_length(&self, _input: &mut Input<'_>) -> Result<Option<u64>> {
        let end = self.stream.end.or(self.ending.map(|ending| ending.stated));
        Ok(end.or(self.duration).map(|end| end.saturating_sub(self.stream.delay)))
    }

    fn has_table(&self) -> bool {
        self.fragments.is_none() && self.stream.telling_bytes() == 0
    }

    fn shared_bytes(&self) -> usize {
        let fragments = self.fragments.as_ref().map_or(0, |_| (self.bytes_left / 32).min(32 << 20));
        self.table.bytes() + fragments as usize
    }
}

impl Fragments {
    fn next(&mut self, input: &mut Input<'_>) -> Result<Option<Packet>> {
        while self.run == self.runs.len() {
            let offset = self.next_box;
            let Some(header) = box_at(input, offset)? else {
                return if is_trailer(input.source, offset)? { Ok(None) } else { input.cut() };
            };
            self.next_box += header.size;
            if &header.kind == b"moof" {
                let fragment = body(input, offset, &header)?;
                let runs = fragment::runs(&fragment, offset, self.track_id, &self.default_sizes)?;
                (self.runs, self.run) = (runs.into(), 0);
            }
        }
        let Run { offset, size, count } = self.runs[self.run];
        let offset = offset.saturating_add(u64::from(self.taken) * u64::from(size));
        self.taken += 1;
        if self.taken == count {
            (self.run, self.taken) = (self.run + 1, 0);
        }
        Ok(Some(Packet::at(offset, size.into())))
    }
}
