//! Containers of packets. All are read alike: walk the packets, adding up their lengths without
//! decoding them, until one is needed. Timestamps are too coarse or too often wrong to seek by.
//!
//! A walk leaves marks, which are kept, so that the next span of the recording starts near its place.

pub(super) mod adts;
pub(super) mod caf;
mod cursor;
pub(super) mod matroska;
pub(super) mod mp4;
pub(super) mod ogg;

use std::sync::{Arc, Mutex};

use self::cursor::{Cursor, Step};
use super::codec::decoder::PacketDecoder;
use super::codec::{Stream, aac};
use super::sink::Sink;
use super::{Effort, MAX_SAMPLES};
use crate::error::{Error, Result};
use crate::indexes::{Index, lock};
use crate::info::Info;
use crate::source::{Source, Window};

/// No real packet comes near this, even one that holds cover art.
const MAX_PACKET_BYTES: usize = 64 << 20;
/// The packets between two marks.
const MARK_EVERY: u64 = 128;
/// A probe walks this much. That is all of most clips.
const PROBED_BYTES: u64 = 256 << 10;

/// A place among a container's packets. It is small, and a clone resumes from there.
pub(super) trait Demuxer: Clone + Send + Sync + 'static {
    const NAME: &'static str;

    fn open(input: &mut Input<'_>) -> Result<Self>;

    /// That of the last packet, or at first of the first.
    fn stream(&self) -> &Arc<Stream>;

    fn next(&mut self, input: &mut Input<'_>) -> Result<Option<Packet>>;

    /// The samples that the headers promise, if they do, when it has just been opened.
    fn stated_length(&self, _input: &mut Input<'_>) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Whether all the packets can be walked with nothing more read.
    fn has_table(&self) -> bool {
        false
    }

    /// The size of what its clones share.
    fn shared_bytes(&self) -> usize {
        0
    }
}

pub(super) struct Input<'a> {
    source: Source<'a>,
    window: Window<'a>,
    /// The last packet, if it lay in several pieces.
    joined: Vec<u8>,
    warning: Option<&'static str>,
}

impl<'a> Input<'a> {
    fn new(source: Source<'a>) -> Self {
        Self { source, window: source.window(), joined: Vec::new(), warning: None }
    }

    /// Up to `most` of the last packet's bytes.
    fn bytes(&mut self, packet: &Packet, most: usize) -> Result<&[u8]> {
        match packet.len.min(most) {
            0 => Ok(&[]),
            len if packet.is_joined => Ok(&self.joined[..len]),
            len => self.window.get(packet.offset, len),
        }
    }

    /// Ends a stream that promised no length. What came before the cut is sound.
    fn cut<T>(&mut self) -> Result<Option<T>> {
        self.warning = Some("truncated: the file ends in the middle of its audio");
        Ok(None)
    }
}

#[derive(Default)]
pub(super) struct Packet {
    offset: u64,
    len: usize,
    /// Then its bytes are in [`Input::joined`].
    is_joined: bool,
    trim: Trim,
}

impl Packet {
    fn at(offset: u64, len: u64) -> Self {
        Self { offset, len: len.min(usize::MAX as u64) as usize, ..Self::default() }
    }
}

/// What a container says about padding as it goes.
#[derive(Default, Clone, Copy)]
enum Trim {
    #[default]
    None,
    /// So many samples at this packet's start, and at its end.
    Ends(u64, u64),
    /// From this packet on, only so many samples count, or all do.
    After(Option<u64>),
}

struct Marks<D> {
    cursors: Mutex<Vec<Cursor<D>>>,
    bytes: usize,
}

impl<D: Demuxer> Index for Marks<D> {
    fn bytes(&self) -> usize {
        self.bytes
    }
}

impl<D: Demuxer> Marks<D> {
    fn of(input: &mut Input<'_>) -> Result<Arc<Self>> {
        input.source.index(|| {
            let start = Cursor::new(D::open(input)?);
            refuse_he_aac(start.clone(), input)?;
            // Taking packets for 100 bytes each, and allowing for the video among them.
            let marks = (input.source.len() / 100 / MARK_EVERY).min(1 << 15) as usize;
            let bytes = start.demuxer.shared_bytes() + marks * size_of::<Cursor<D>>();
            Ok(Self { cursors: vec![start].into(), bytes })
        })
    }

    fn start(&self) -> Cursor<D> {
        lock(&self.cursors)[0].clone()
    }

    /// Walks to the first packet that the sample at `position` needs, or else to the end.
    fn seek(
        &self,
        position: u64,
        input: &mut Input<'_>,
        check_cancelled: impl Fn() -> Result<()>,
    ) -> Result<(Cursor<D>, Option<Step>)> {
        let marks = lock(&self.cursors);
        let passed = marks.partition_point(|mark| mark.is_well_before(position)).max(1);
        let mut cursor = marks[passed - 1].clone();
        // On new ground, other threads wait for this one's marks instead of walking it too.
        let mut marks = (passed == marks.len()).then_some(marks);
        loop {
            if let Some(marks) = &mut marks
                && cursor.steps == MARK_EVERY * marks.len() as u64
            {
                check_cancelled()?;
                marks.push(cursor.clone());
            }
            match cursor.step(input)? {
                Some(step) if !step.is_needed(cursor.stream(), position) => {}
                step => return Ok((cursor, step)),
            }
        }
    }

    fn length(&self, input: &mut Input<'_>) -> Result<u64> {
        Ok(self.seek(u64::MAX, input, || Ok(()))?.0.position)
    }

    /// With whether it is exact.
    fn estimate(&self, input: &mut Input<'_>) -> Result<(u64, bool)> {
        let (mut cursor, len) = (self.start(), input.source.len());
        if len <= PROBED_BYTES || cursor.demuxer.has_table() {
            return Ok((self.length(input)?, true));
        }
        if let Some(length) = cursor.demuxer.stated_length(input)? {
            return Ok((length, false));
        }
        let mut first = None;
        while let Some(Step { packet, position, .. }) = cursor.step(input)? {
            let first = *first.get_or_insert(packet.offset);
            if let walked @ PROBED_BYTES.. = packet.offset.saturating_sub(first) {
                return Ok((
                    (position as f64 * (len - first) as f64 / walked as f64) as u64,
                    false,
                ));
            }
        }
        Ok((cursor.position, true))
    }
}

fn refuse_he_aac<D: Demuxer>(mut cursor: Cursor<D>, input: &mut Input<'_>) -> Result<()> {
    let (stream, mut packets) = (Arc::clone(cursor.stream()), Vec::new());
    while aac::may_hide_sbr(&stream)
        && packets.len() < 8
        && let Some(step) = cursor.step(input)?
    {
        packets.push(input.bytes(&step.packet, 8192)?.to_vec());
    }
    input.warning = None;
    aac::refuse_hidden_sbr(&stream, &packets)
}

pub(super) fn info<D: Demuxer>(source: Source<'_>, effort: Effort) -> Result<Info> {
    let input = &mut Input::new(source);
    let marks = Marks::<D>::of(input)?;
    let (length, is_exact) = match effort {
        Effort::Headers => marks.estimate(input)?,
        Effort::Exact => (marks.length(input)?, true),
    };
    let stream = Arc::clone(marks.start().stream());
    let info = Info::new((D::NAME, stream.codec_name()), stream.rate, stream.channels, length);
    Ok(Info { is_exact, ..info })
}

pub(super) fn decode<D: Demuxer>(source: Source<'_>, sink: &mut Sink<'_>) -> Result<()> {
    let input = &mut Input::new(source);
    let marks = Marks::<D>::of(input)?;
    let wanted = sink.start(marks.start().stream().rate)?;
    // Counting is far quicker than decoding up to the limit.
    if wanted.end - wanted.start > MAX_SAMPLES
        && source.len() > 4 * PROBED_BYTES
        && marks.estimate(input)?.0 > MAX_SAMPLES
    {
        sink.expect(marks.length(input)?)?;
    }
    let (mut cursor, mut next) = marks.seek(wanted.start, input, || sink.check_cancelled())?;
    let mut decoder: Option<PacketDecoder> = None;
    while let Some(step) = next {
        sink.check_cancelled()?;
        sink.project(step.packet.offset, source.len())?;
        let (stream, bytes) = (cursor.stream(), input.bytes(&step.packet, usize::MAX)?);
        let decoder = match &mut decoder {
            Some(decoder) if decoder.is_for(stream) => decoder,
            other => other.insert(PacketDecoder::new(stream, bytes)?),
        };
        let kept = if cursor.position > wanted.start { step.kept } else { 0..0 };
        sink.seek(step.position as i64);
        decoder.decode(bytes, (step.number, step.frames), kept, sink).map_err(|error| {
            let seconds = step.position as f64 / f64::from(stream.rate);
            match error {
                Error::Corrupt(cause) => Error::Corrupt(format!("{cause}, at {seconds:.2} s")),
                other => other,
            }
        })?;
        if sink.is_full() {
            return Ok(());
        }
        next = cursor.step(input)?;
    }
    sink.seek(cursor.position as i64);
    match input.warning {
        Some(_) if cursor.position == 0 => {
            return Err(Error::Truncated("the file ends before its samples start".into()));
        }
        Some(warning) => sink.warn(warning),
        None => {}
    }
    Ok(())
}

fn no_audio() -> Error {
    Error::NotAudio("the file has no audio track".into())
}
