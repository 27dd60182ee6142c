//! Where the packets that a movie's header lists lie.

use std::sync::Arc;

use super::boxes::find;
use crate::error::{Error, Result};
use crate::formats::fields::be;
use crate::formats::packets::Packet;

/// Uncompressed audio is listed frame by frame, and taken so many frames at a time.
const PCM_FRAMES: u64 = 4096;

/// The boxes' entries, as they are in the file.
struct Lists {
    /// 0 if `sizes` gives each.
    size: u64,
    sizes: Vec<u8>,
    is_pcm: bool,
    /// A first chunk, from 1, and the packets in each chunk from it on.
    runs: Vec<u8>,
    chunk_offsets: Vec<u8>,
    offset_width: usize,
    count: u64,
}

#[derive(Clone)]
pub(super) struct Table {
    lists: Arc<Lists>,
    packet: u64,
    /// How many have been started.
    chunks: usize,
    run: usize,
    left_in_chunk: u64,
    offset: u64,
}

impl Table {
    /// From the body of `stbl`.
    pub(super) fn new(boxes: &[u8], pcm_frame_bytes: Option<u64>, file_len: u64) -> Result<Self> {
        if find(boxes, &[b"stz2"]).is_some() {
            return Err(Error::Unsupported("an MP4 file with compact sample sizes".into()));
        }
        let entries =
            |kind, at| find(boxes, &[kind]).and_then(|it| it.get(at..)).map(<[u8]>::to_vec);
        let sizes = find(boxes, &[b"stsz"]).ok_or_else(damaged)?;
        let (size, count) = (pcm_frame_bytes.unwrap_or(be(sizes, 4, 4)?), be(sizes, 8, 4)?);
        if size * count > file_len {
            return Err(Error::Truncated("the MP4 file lacks some of its samples".into()));
        }
        let (chunk_offsets, offset_width) = match entries(b"co64", 8) {
            Some(offsets) => (offsets, 8),
            None => (entries(b"stco", 8).unwrap_or_default(), 4),
        };
        let (sizes, runs) = (sizes[12..].to_vec(), entries(b"stsc", 8).unwrap_or_default());
        let is_pcm = pcm_frame_bytes.is_some();
        let lists =
            Arc::new(Lists { size, sizes, is_pcm, runs, chunk_offsets, offset_width, count });
        Ok(Self { lists, packet: 0, chunks: 0, run: 0, left_in_chunk: 0, offset: 0 })
    }

    /// How many packets have been given.
    pub(super) fn taken(&self) -> u64 {
        self.packet
    }

    pub(super) fn packets(&self) -> u64 {
        self.lists.count
    }

    pub(super) fn bytes(&self) -> usize {
        self.lists.sizes.len() + self.lists.runs.len() + self.lists.chunk_offsets.len()
    }

    pub(super) fn next(&mut self) -> Result<Option<Packet>> {
        let lists = &*self.lists;
        if self.packet >= lists.count {
            return Ok(None);
        }
        let entry = |list, at, width| be(list, at, width).map_err(|_| damaged());
        while self.left_in_chunk == 0 {
            let width = lists.offset_width;
            self.offset = entry(&lists.chunk_offsets, self.chunks * width, width)?;
            self.chunks += 1;
            while lists.runs.len() >= 12 * (self.run + 2)
                && entry(&lists.runs, 12 * (self.run + 1), 4)? <= self.chunks as u64
            {
                self.run += 1;
            }
            self.left_in_chunk = entry(&lists.runs, 12 * self.run + 4, 4)?;
        }
        let most = if lists.is_pcm { PCM_FRAMES } else { 1 };
        let taken = most.min(self.left_in_chunk).min(lists.count - self.packet);
        let len = match lists.size {
            0 => entry(&lists.sizes, 4 * self.packet as usize, 4)?,
            size => size * taken,
        };
        let packet = Packet::at(self.offset, len);
        self.offset = self.offset.saturating_add(len);
        self.packet += taken;
        self.left_in_chunk -= taken;
        Ok(Some(packet))
    }
}

fn damaged() -> Error {
    Error::Corrupt("the MP4 file's table of samples is damaged".into())
}

/// Runs of so many packets that last so many ticks each, from the body of `stbl`.
pub(super) fn durations(boxes: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    let runs = find(boxes, &[b"stts"]).and_then(|body| body.get(8..)).unwrap_or_default();
    let runs = runs.as_chunks().0.iter().map(|run| u64::from_be_bytes(*run));
    runs.map(|both| (both >> 32, both & 0xffff_ffff))
}

/// The ticks that the table's packets last, from the body of `stbl`.
pub(super) fn duration(boxes: &[u8]) -> u64 {
    durations(boxes).map(|(count, ticks)| count * ticks).fold(0, u64::saturating_add)
}
