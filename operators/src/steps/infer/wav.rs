//! Wraps the audio that a model made as WAV files of floats.
//!
//! In that form Decode reads it like any other file, and SQL hands it out as it is. The audio crate
//! writes only whole-number samples, which would round what a later model hears.

use arrow::array::LargeBinaryArray;
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};

pub(crate) const WAV_HEADER_BYTES: usize = 44;
const FORMAT_CHUNK_BYTES: u32 = 16;
const IEEE_FLOAT: u16 = 3;
const CHANNELS: u16 = 1;
const SAMPLE_BYTES: u16 = 4;

fn header(samples: &[f32], rate: u32) -> Vec<u8> {
    let data_bytes = size_of_val(samples) as u32;
    let riff_bytes = data_bytes + WAV_HEADER_BYTES as u32 - 8;
    let fields: [&[u8]; _] = [
        b"RIFF",
        &riff_bytes.to_le_bytes(),
        b"WAVEfmt ",
        &FORMAT_CHUNK_BYTES.to_le_bytes(),
        &IEEE_FLOAT.to_le_bytes(),
        &CHANNELS.to_le_bytes(),
        &rate.to_le_bytes(),
        &rate.saturating_mul(SAMPLE_BYTES.into()).to_le_bytes(),
        &SAMPLE_BYTES.to_le_bytes(),
        &(8 * SAMPLE_BYTES).to_le_bytes(),
        b"data",
        &data_bytes.to_le_bytes(),
    ];
    fields.concat()
}

/// Each clip is copied once, and then freed.
pub(super) fn wav_files(clips: Vec<Option<Vec<f32>>>, rate: u32) -> LargeBinaryArray {
    let size = |clip: &Vec<f32>| WAV_HEADER_BYTES + size_of_val(&clip[..]);
    let sizes = clips.iter().map(|clip| clip.as_ref().map_or(0, size));
    let offsets = OffsetBuffer::<i64>::from_lengths(sizes);
    let nulls = NullBuffer::from_iter(clips.iter().map(Option::is_some));
    let mut bytes = Vec::with_capacity(clips.iter().flatten().map(size).sum());
    for clip in clips.into_iter().flatten() {
        bytes.extend(header(&clip, rate));
        bytes.extend_from_slice(bytemuck::cast_slice(&clip));
    }
    LargeBinaryArray::new(offsets, Buffer::from_vec(bytes), Some(nulls))
}
