//! Wraps the audio that a model made as WAV files of floats.
//!
//! In that form Decode reads it like any other file, and SQL hands it out as it is. The audio crate
//! writes only whole-number samples, which would round what a later model hears.

use arrow::array::LargeBinaryArray;
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
pub(crate) use pipeline_datasets::input::WAV_HEADER_BYTES;
use pipeline_datasets::input::float_wav_header;

/// Each clip is copied once, and then freed.
pub(super) fn wav_files(clips: Vec<Option<Vec<f32>>>, rate: u32) -> LargeBinaryArray {
    let size = |clip: &Vec<f32>| WAV_HEADER_BYTES + size_of_val(&clip[..]);
    let sizes = clips.iter().map(|clip| clip.as_ref().map_or(0, size));
    let offsets = OffsetBuffer::<i64>::from_lengths(sizes);
    let nulls = NullBuffer::from_iter(clips.iter().map(Option::is_some));
    let mut bytes = Vec::with_capacity(clips.iter().flatten().map(size).sum());
    for clip in clips.into_iter().flatten() {
        bytes.extend(float_wav_header(size_of_val(&clip[..]) as u32, rate));
        bytes.extend_from_slice(bytemuck::cast_slice(&clip));
    }
    LargeBinaryArray::new(offsets, Buffer::from_vec(bytes), Some(nulls))
}
