//! Reads one channel of one frame: its predictor, and its Rice-coded residual.

use super::predict::Sample;
use crate::formats::bits::{Bits, PEEKED};

pub(super) const MAX_ORDER: usize = 32;
const FIXED: [&[i32]; 5] = [&[], &[1], &[2, -1], &[3, -3, 1], &[4, -6, 4, -1]];

#[derive(Clone, Default)]
pub(super) struct Subframe<T> {
    /// `order` samples and then residuals, until they are all made samples. It may be longer.
    pub(super) values: Vec<T>,
    pub(super) len: usize,
    pub(super) order: usize,
    /// For the latest sample first, and zeros past `order`.
    pub(super) weights: [i32; MAX_ORDER],
    pub(super) shift: u32,
    /// Low bits that are zero in every sample, and were left out.
    pub(super) wasted: u32,
}

impl<T: Sample> Subframe<T> {
    /// `None` if it holds a forbidden value.
    #[inline(always)]
    pub(super) fn read(&mut self, bits: &mut Bits<'_>, len: usize, depth: u32) -> Option<()> {
        let kind = bits.take(7) as usize;
        self.wasted = if bits.flag() { unary(bits)?.checked_add(1)? } else { 0 };
        let depth = depth.checked_sub(self.wasted).filter(|&depth| depth > 0)?;
        (self.len, self.order, self.weights, self.shift) = (len, 0, [0; MAX_ORDER], 0);
        self.reserve(len);
        let values = &mut self.values[..len];
        match kind {
            0 => values.fill(T::wrap(bits.take_signed(depth))),
            1 => read_plain(bits, depth, values),
            8..=12 | 32..=63 => {
                self.order = if kind < 32 { kind - 8 } else { kind - 31 };
                read_plain(bits, depth, values.get_mut(..self.order)?);
                let weights = &mut self.weights[..self.order];
                if kind < 32 {
                    weights.copy_from_slice(FIXED[self.order]);
                } else {
                    let precision = Some(bits.take(4) + 1).filter(|&precision| precision < 16)?;
                    self.shift = u32::try_from(bits.take_signed(5)).ok()?;
                    read_plain(bits, precision, weights);
                }
                read_residual(bits, self.order, values)?;
            }
            _ => return None,
        }
        Some(())
    }

    pub(super) fn reserve(&mut self, len: usize) {
        // The excess fills a last vector, and keeps rows from sharing their cache sets.
        if self.values.len() < len + 16 {
            self.values.resize(len + 48, T::default());
        }
    }
}

#[inline(always)]
fn read_plain<T: Sample>(bits: &mut Bits<'_>, depth: u32, values: &mut [T]) {
    for value in values {
        *value = T::wrap(bits.take_signed(depth));
    }
}

#[inline(always)]
fn read_residual<T: Sample>(bits: &mut Bits<'_>, order: usize, values: &mut [T]) -> Option<()> {
    let parameter_bits = Some(4 + bits.take(2)).filter(|&bits| bits <= 5)?;
    let (partitions, len) = (1 << bits.take(4), values.len());
    if len % partitions != 0 {
        return None;
    }
    let mut skipped = order;
    for partition in values.chunks_exact_mut(len / partitions) {
        let values = partition.get_mut(std::mem::take(&mut skipped)..)?;
        match bits.take(parameter_bits) {
            escape if escape == (1 << parameter_bits) - 1 => match bits.take(5) {
                0 => values.fill(T::default()),
                depth => read_plain(bits, depth, values),
            },
            low @ ..=10 => read_rice::<T, 4>(bits, low, values)?,
            low => read_rice::<T, 2>(bits, low, values)?,
        }
    }
    Some(())
}

/// Takes `N` codes from each word, and looks only afterwards whether they were all within it.
#[inline(always)]
fn read_rice<T: Sample, const N: usize>(
    stream: &mut Bits<'_>,
    low: u32,
    values: &mut [T],
) -> Option<()> {
    let (mut bits, (groups, rest)) = (*stream, values.as_chunks_mut::<N>());
    for group in groups {
        let (mut word, mut used) = (bits.peek(), N as u32 * (low + 1));
        for value in group.iter_mut() {
            let zeros = word.leading_zeros();
            word = word.wrapping_shl(zeros);
            // The bit that ends the zeros comes along, and is taken off the quotient.
            *value =
                unfold((zeros.wrapping_sub(1) << low).wrapping_add((word >> (63 - low)) as u32));
            word <<= low + 1;
            used += zeros;
        }
        if used <= PEEKED {
            bits.skip(used);
        } else {
            bits = read_long_codes(bits, low, group)?;
        }
    }
    *stream = if rest.is_empty() { bits } else { read_long_codes(bits, low, rest)? };
    Some(())
}

#[cold]
fn read_long_codes<'a, T: Sample>(mut bits: Bits<'a>, low: u32, out: &mut [T]) -> Option<Bits<'a>> {
    for value in out {
        *value = unfold(unary(&mut bits)? << low | bits.take(low));
    }
    Some(bits)
}

/// The zeros before the next one. Past the end of the bytes, it stops.
#[inline(always)]
fn unary(bits: &mut Bits<'_>) -> Option<u32> {
    let start = bits.position;
    while bits.peek().leading_zeros() >= PEEKED && !bits.is_past_end() {
        bits.skip(PEEKED);
    }
    bits.skip(bits.peek().leading_zeros() + 1);
    u32::try_from(bits.position - start - 1).ok()
}

#[inline(always)]
fn unfold<T: Sample>(folded: u32) -> T {
    T::wrap(((folded >> 1) as i32 ^ -((folded & 1) as i32)).into())
}
