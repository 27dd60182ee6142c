//! QuickTime's IMA ADPCM. It rounds its steps otherwise than WAV's, which symphonia overlooks.

pub(super) const BLOCK_BYTES: usize = 34;
pub(super) const BLOCK_FRAMES: usize = 64;

const STEPS: [i32; 89] = [
    7, 8, 9, 10, 11, 12, 13, 14, 16, 17, 19, 21, 23, 25, 28, 31, 34, 37, 41, 45, 50, 55, 60, 66,
    73, 80, 88, 97, 107, 118, 130, 143, 157, 173, 190, 209, 230, 253, 279, 307, 337, 371, 408, 449,
    494, 544, 598, 658, 724, 796, 876, 963, 1060, 1166, 1282, 1411, 1552, 1707, 1878, 2066, 2272,
    2499, 2749, 3024, 3327, 3660, 4026, 4428, 4871, 5358, 5894, 6484, 7132, 7845, 8630, 9493,
    10442, 11487, 12635, 13899, 15289, 16818, 18500, 20350, 22385, 24623, 27086, 29794, 32767,
];

/// Interleaves the samples of one block for each channel.
pub(super) fn decode(blocks: &[u8], out: &mut [f32]) {
    let channels = blocks.len() / BLOCK_BYTES;
    for (channel, block) in blocks.chunks_exact(BLOCK_BYTES).enumerate() {
        let header = i16::from_be_bytes([block[0], block[1]]);
        let (mut level, mut index) = (i32::from(header & !0x7f), (header & 0x7f) as usize);
        let codes = block[2..].iter().flat_map(|byte| [byte & 15, byte >> 4]).map(i32::from);
        for (code, sample) in codes.zip(out[channel..].iter_mut().step_by(channels)) {
            index = index.min(STEPS.len() - 1);
            let (step, size) = (STEPS[index], code & 7);
            let parts = (0..3).map(|bit| (size >> bit & 1) * (step >> (2 - bit)));
            let change = (step >> 3) + parts.sum::<i32>();
            level = (level + if code < 8 { change } else { -change }).clamp(-32768, 32767);
            index = index.saturating_add_signed(if size < 4 { -1 } else { 2 * size as isize - 6 });
            *sample = level as f32 / 32768.0;
        }
    }
}
