//! A safe handle on libopus's multistream decoder.

#![expect(unsafe_code, reason = "libopus takes raw pointers")]

use std::ptr::NonNull;

use opusic_sys::{
    OpusMSDecoder, opus_multistream_decode_float, opus_multistream_decoder_create,
    opus_multistream_decoder_destroy, opus_packet_get_nb_samples,
};

/// The samples in each channel of a packet that starts with `head`, at `rate`.
pub(super) fn packet_frames(head: &[u8], rate: i32) -> Option<u64> {
    let len = i32::try_from(head.len()).ok()?;
    // SAFETY: libopus reads at most `len` bytes.
    let frames = unsafe { opus_packet_get_nb_samples(head.as_ptr(), len, rate) };
    u64::try_from(frames).ok()
}

pub(super) struct MultistreamDecoder {
    state: NonNull<OpusMSDecoder>,
    channels: usize,
}

// SAFETY: The state is an allocation that only this handle reaches, and it is tied to no thread.
unsafe impl Send for MultistreamDecoder {}

impl MultistreamDecoder {
    /// The first `pairs` of the `streams` have two channels. For each channel of the output,
    /// `map` says which of the streams' channels it is. Returns `None` if these don't agree.
    pub(super) fn new(rate: i32, streams: u8, pairs: u8, map: &[u8]) -> Option<Self> {
        let channels = i32::try_from(map.len()).ok()?;
        // SAFETY: libopus checks the counts, and copies `channels` bytes of the map.
        let state = unsafe {
            opus_multistream_decoder_create(
                rate,
                channels,
                streams.into(),
                pairs.into(),
                map.as_ptr(),
                &mut 0,
            )
        };
        Some(Self { state: NonNull::new(state)?, channels: map.len() })
    }

    /// Writes the packet's samples to the start of `out`, interleaved, and returns their number
    /// for each channel. Returns `None` if the packet is invalid, or too long for `out`.
    pub(super) fn decode(&mut self, packet: &[u8], out: &mut [f32]) -> Option<usize> {
        let len = i32::try_from(packet.len()).ok()?;
        let room = i32::try_from(out.len() / self.channels).unwrap_or(i32::MAX);
        // SAFETY: The state is live. libopus reads at most `len` bytes, and writes at most `room`
        // samples for each channel.
        let frames = unsafe {
            opus_multistream_decode_float(
                self.state.as_ptr(),
                packet.as_ptr(),
                len,
                out.as_mut_ptr(),
                room,
                0,
            )
        };
        usize::try_from(frames).ok()
    }
}

impl Drop for MultistreamDecoder {
    fn drop(&mut self) {
        // SAFETY: libopus allocated the state, and nothing uses it after this.
        unsafe { opus_multistream_decoder_destroy(self.state.as_ptr()) }
    }
}
