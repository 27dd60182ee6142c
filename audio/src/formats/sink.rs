//! Collects the wanted span of the wanted channels out of a codec's packets.

use std::ops::Range;

use symphonia::core::audio::conv::IntoSample;
use symphonia::core::audio::sample::Sample;
use symphonia::core::audio::{Audio, AudioBuffer, GenericAudioBufferRef};

use super::{check_finite, check_length, chosen_channels};
use crate::error::Result;
use crate::spec::Channel;

pub(super) struct Interleaved<'a> {
    pub(super) samples: &'a [f32],
    pub(super) channels: usize,
}

/// One packet's samples.
pub(super) enum Block<'a> {
    Planar(GenericAudioBufferRef<'a>),
    Interleaved(Interleaved<'a>),
}

pub(super) struct Sink<'a> {
    pub(super) out: &'a mut Vec<f32>,
    pub(super) channel: Channel,
    pub(super) wanted: Range<u64>,
    /// Samples of the recording seen so far.
    pub(super) position: u64,
    /// In the last packet.
    pub(super) channels: usize,
}

impl Sink<'_> {
    /// The first `to_drop` samples, counted down over calls, are no part of the recording.
    pub(super) fn push(&mut self, block: &Block<'_>, to_drop: &mut u64) -> Result<()> {
        let (length, channel_count) = match block {
            Block::Planar(buffer) => (buffer.frames(), buffer.num_planes()),
            Block::Interleaved(block) => (block.samples.len() / block.channels, block.channels),
        };
        let dropped = (*to_drop).min(length as u64);
        *to_drop -= dropped;
        let (start, end) = (self.position, self.position + length as u64 - dropped);
        (self.position, self.channels) = (end, channel_count);
        let index = |sample: u64| (dropped + sample.clamp(start, end) - start) as usize;
        let (frames, filled) = (index(self.wanted.start)..index(self.wanted.end), self.out.len());
        check_length((filled + frames.len()) as u64)?;
        let channels = chosen_channels(self.channel, channel_count)?;
        match block {
            Block::Interleaved(block) => self.mix_interleaved(block, channels, frames),
            Block::Planar(GenericAudioBufferRef::U8(buffer)) => self.mix(buffer, channels, frames),
            Block::Planar(GenericAudioBufferRef::U16(buffer)) => self.mix(buffer, channels, frames),
            Block::Planar(GenericAudioBufferRef::U24(buffer)) => self.mix(buffer, channels, frames),
            Block::Planar(GenericAudioBufferRef::U32(buffer)) => self.mix(buffer, channels, frames),
            Block::Planar(GenericAudioBufferRef::S8(buffer)) => self.mix(buffer, channels, frames),
            Block::Planar(GenericAudioBufferRef::S16(buffer)) => self.mix(buffer, channels, frames),
            Block::Planar(GenericAudioBufferRef::S24(buffer)) => self.mix(buffer, channels, frames),
            Block::Planar(GenericAudioBufferRef::S32(buffer)) => self.mix(buffer, channels, frames),
            Block::Planar(GenericAudioBufferRef::F32(buffer)) => self.mix(buffer, channels, frames),
            Block::Planar(GenericAudioBufferRef::F64(buffer)) => self.mix(buffer, channels, frames),
        }
        check_finite(&self.out[filled..])
    }

    /// MP3, the one codec that interleaves, has one channel or two.
    fn mix_interleaved(
        &mut self,
        block: &Interleaved<'_>,
        channels: Range<usize>,
        frames: Range<usize>,
    ) {
        if block.channels == 1 {
            return self.out.extend_from_slice(&block.samples[frames]);
        }
        let pairs = block.samples.as_chunks::<2>().0[frames].iter();
        match channels.len() {
            1 => self.out.extend(pairs.map(|pair| pair[channels.start])),
            _ => self.out.extend(pairs.map(|[left, right]| (left + right) / 2.0)),
        }
    }

    fn mix<S: Sample + IntoSample<f32>>(
        &mut self,
        buffer: &AudioBuffer<S>,
        channels: Range<usize>,
        frames: Range<usize>,
    ) {
        let (start, count) = (self.out.len(), channels.len());
        let mut planes = channels
            .filter_map(|channel| buffer.plane(channel))
            .map(|plane| &plane[frames.clone()]);
        self.out
            .extend(planes.next().unwrap_or_default().iter().map(|&sample| sample.into_sample()));
        let sums = &mut self.out[start..];
        for plane in planes {
            sums.iter_mut().zip(plane).for_each(|(sum, &sample)| *sum += sample.into_sample());
        }
        if count > 1 {
            sums.iter_mut().for_each(|sum| *sum /= count as f32);
        }
    }
}
