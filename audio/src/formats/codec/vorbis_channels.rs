//! Vorbis whose channels are coded apart or coupled in several steps, through lewton.
//!
//! symphonia 0.6 is faster, and garbles both: one channel's residue classes overwrite the next
//! one's, and it undoes the coupling in the wrong order.

use std::panic::{AssertUnwindSafe, catch_unwind};

use lewton::audio::{PreviousWindowRight, read_audio_packet_generic};
use lewton::header::{IdentHeader, SetupHeader, read_header_ident, read_header_setup};

use super::opus::WAV_ORDER;
use super::vorbis::IDENTIFICATION_BYTES;
use crate::error::{Error, Result};

pub(super) struct Decoder {
    identification: IdentHeader,
    setup: SetupHeader,
    overlap: PreviousWindowRight,
    samples: Vec<f32>,
    /// How many at their end belong to the next packet, and were given early.
    early: usize,
}

/// It trusts some of what a damaged stream says.
fn guarded<T, E>(what: &str, work: impl FnOnce() -> std::result::Result<T, E>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(work)).ok().and_then(|result| result.ok());
    result.ok_or_else(|| Error::Corrupt(format!("a Vorbis {what} is damaged")))
}

impl Decoder {
    pub(super) fn new(headers: &[u8]) -> Result<Self> {
        let (first, third) = headers.split_at(IDENTIFICATION_BYTES);
        let identification = guarded("header", || read_header_ident(first))?;
        let IdentHeader { audio_channels, blocksize_0, blocksize_1, .. } = identification;
        let setup = guarded("header", || {
            read_header_setup(third, audio_channels, (blocksize_0, blocksize_1))
        })?;
        Ok(Self {
            identification,
            setup,
            overlap: PreviousWindowRight::new(),
            samples: Vec::new(),
            early: 0,
        })
    }

    /// Interleaved, in WAV's order. See [`super::vorbis::Setup::lead`].
    pub(super) fn decode(&mut self, packet: &[u8], lead: usize) -> Result<&[f32]> {
        let Self { identification, setup, overlap, samples, early } = self;
        // It gives nothing for a first packet, and so would lose its lead.
        let turns = 1 + usize::from(overlap.is_empty() && lead > 0);
        let mut planes: Vec<Vec<f32>> = Vec::new();
        for _ in 0..turns {
            planes = guarded("packet", || {
                read_audio_packet_generic(identification, setup, packet, overlap)
            })?;
        }
        let order = planes.len().checked_sub(3).map_or(&[0, 1][..], |more| WAV_ORDER[more]);
        samples.drain(..samples.len() - *early);
        let frames = planes.iter().map(Vec::len).min().unwrap_or(0);
        let at =
            |frame: usize| order.iter().map(|&channel| &planes[channel]).map(move |it| it[frame]);
        samples.extend((0..frames).flat_map(at));
        *early = samples.len().min(lead * order.len());
        Ok(&samples[..samples.len() - *early])
    }
}
