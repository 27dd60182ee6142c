//! FLAC's two CRCs. Each is checked over the bytes together with the checksum that ends them.

use std::ops::BitXor;

#[inline(always)]
pub(super) fn is_header_intact(bytes: &[u8]) -> bool {
    let shift = |crc: u8, _| (crc << 1) ^ ((crc >> 7) * 0x07);
    bytes.iter().fold(0, |crc, byte| (0..8).fold(crc ^ byte, shift)) == 0
}

/// The CRC-16's polynomial is (x + 1)(x¹⁵ + x + 1), so the bytes must divide by each factor.
///
/// The first asks for even parity. Modulo the second, X¹⁵ = X + 1 holds for X = x⁸ and X = x⁶⁴ as
/// it does for x, so whole words and then whole bytes can be folded with no table.
#[inline(always)]
pub(super) fn is_frame_intact(bytes: &[u8]) -> bool {
    let (head, blocks) = bytes.as_rchunks::<120>();
    let mut first = [0; 120];
    first[120 - head.len()..].copy_from_slice(head);
    let (mut rest, mut parity) = ([0; 15], 0);
    for block in std::iter::once(&first).chain(blocks) {
        let words = std::array::from_fn(|at| u64::from_ne_bytes(block.as_chunks().0[at]));
        parity = words.iter().fold(parity, BitXor::bitxor);
        rest = fold(rest, words);
    }
    let rest = rest.map(u64::to_ne_bytes);
    let rest =
        rest.as_flattened().as_chunks().0.iter().fold([0; 15], |rest, &next| fold(rest, next));
    let mut rest = rest.iter().fold(0, |rest, &byte| rest << 8 | u128::from(byte));
    while let high @ 1.. = rest >> 15 {
        rest = (rest & 0x7fff) ^ high ^ (high << 1);
    }
    rest == 0 && parity.count_ones() % 2 == 0
}

/// `rest`·X¹⁵ + `next`, with the highest power first.
#[inline(always)]
fn fold<T: Copy + BitXor<Output = T>>(rest: [T; 15], mut next: [T; 15]) -> [T; 15] {
    for at in 0..15 {
        next[at] = next[at] ^ rest[at] ^ rest[(at + 1) % 15];
    }
    next[13] = next[13] ^ rest[0];
    next
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn only_the_crc_of_long_division_passes() {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        for len in (0..400).chain([5000]) {
            let mut bytes = vec![0; len];
            random.fill_bytes(&mut bytes);
            let shift = |crc: u16, _| (crc << 1) ^ ((crc >> 15) * 0x8005);
            let crc = bytes.iter().fold(0, |crc, &b| (0..8).fold(crc ^ (u16::from(b) << 8), shift));
            // The last is divisible by x¹⁵ + x + 1 alone.
            for error in [0, 1, 3, random.next_u32() as u16, 0x8003] {
                let frame = [&bytes[..], &(crc ^ error).to_be_bytes()].concat();
                assert_eq!(is_frame_intact(&frame), error == 0, "{len}, {error}");
            }
        }
    }
}
