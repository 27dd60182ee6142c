//! Huffman codes to spectral lines, raised to the power 4/3 but not yet scaled.
//!
//! One look-up gives a code's values and its length with their sign bits, and a second gives the
//! signed powers. Only long codes and escaped values take a branch.

use super::side::Coding;
use super::tables::{ESCAPE_BITS, PAIR_CODES, QUAD_CODES};
use super::{LINES, Lines};
use crate::forks::PerProcess;
use crate::formats::bits::Bits;

/// The bits that the first look-up takes, at most. Its table then fills 4 KB.
const ROOT_BITS: u32 = 10;
const MAX_VALUE: usize = 15 + (1 << 13);

#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
struct Entry {
    /// That of the code and its signs, or 0 where a second look is needed.
    len: u8,
    symbol: u8,
    /// For an escape, the code's length. For a long code, where its entries start, and then
    /// `symbol` says how many more bits choose among them.
    detail: u16,
}

#[derive(Default)]
struct Book {
    root_bits: u32,
    entries: Vec<Entry>,
}

impl Book {
    fn new(codes: &[u16], signs: impl Fn(u8) -> Option<u8>) -> Self {
        let mut next = 0_u64;
        let codes = codes.iter().map(|&code| {
            let (bits, len) = (next, u32::from(code >> 8));
            next = next.wrapping_add(1 << (64 - len));
            (bits, len, code as u8)
        });
        let codes: Vec<_> = codes.collect();
        let longest = |codes: &[(u64, u32, u8)]| codes.iter().map(|code| code.1).max().unwrap_or(1);
        let root_bits = longest(&codes).min(ROOT_BITS);
        let root = |bits: u64| (bits >> (64 - root_bits)) as usize;
        let mut entries = vec![Entry::default(); 1 << root_bits];
        for family in codes.chunk_by(|a, b| root(a.0) == root(b.0)) {
            let depth = longest(family).max(root_bits);
            let mut at = root(family[0].0);
            if depth > root_bits {
                let (more, start) = (depth - root_bits, entries.len());
                entries[at] = Entry { len: 0, symbol: more as u8, detail: start as u16 };
                entries.resize(start + (1 << more), Entry::default());
                at = start;
            }
            for &(_, len, symbol) in family {
                let signed_len = signs(symbol).map_or(0, |signs| len as u8 + signs);
                let entry = Entry { len: signed_len, symbol, detail: len as u16 };
                entries[at..][..1 << (depth - len)].fill(entry);
                at += 1 << (depth - len);
            }
        }
        Self { root_bits, entries }
    }
}

pub(super) struct Huffman {
    /// By table number. Those from 16 to 23 share a book, as do those from 24.
    pairs: [Book; 25],
    quads: [Book; 2],
    /// By symbol and then the last bits read, which hold the signs.
    pair_values: [[[f32; 2]; 4]; 256],
    quad_values: [[[f32; 4]; 16]; 16],
    powers: Vec<f32>,
}

pub(super) static HUFFMAN: PerProcess<Huffman> = PerProcess::new(Huffman::new);

/// Gives each value that isn't zero a sign. The last takes the lowest bit.
fn signed<const N: usize>(mut values: [f32; N], mut signs: usize) -> [f32; N] {
    for value in values.iter_mut().rev().filter(|value| **value != 0.0) {
        *value *= [1.0, -1.0][signs & 1];
        signs >>= 1;
    }
    values
}

impl Huffman {
    fn new() -> Self {
        use std::array::from_fn;
        let powers: Vec<_> =
            (0..MAX_VALUE).map(|x| (x as f64 * (x as f64).cbrt()) as f32).collect();
        let mut pairs: [Book; 25] = Default::default();
        for (number, codes) in PAIR_CODES {
            pairs[number] = Book::new(codes, |symbol| {
                let (x, y) = (symbol >> 4, symbol & 15);
                (number < 16 || x.max(y) < 15).then(|| u8::from(x > 0) + u8::from(y > 0))
            });
        }
        let inverted: [u16; 16] = from_fn(|code| 0x040f - code as u16);
        let quad = |symbol: usize| [3, 2, 1, 0].map(|bit| (symbol >> bit & 1) as f32);
        Self {
            pairs,
            quads: [QUAD_CODES, inverted].map(|c| Book::new(&c, |s| Some(s.count_ones() as u8))),
            pair_values: from_fn(|xy| from_fn(|s| signed([powers[xy >> 4], powers[xy & 15]], s))),
            quad_values: from_fn(|symbol| from_fn(|signs| signed(quad(symbol), signs))),
            powers,
        }
    }

    /// Reads lines up to the bit `end`, and returns the line from which all are zero.
    #[inline(always)]
    pub(super) fn read(
        &self,
        coding: &Coding,
        mut bits: Bits<'_>,
        end: usize,
        lines: &mut Lines,
    ) -> usize {
        let mut at = 0;
        for (region_end, table) in coding.regions {
            let pairs = lines[at..region_end].as_chunks_mut().0;
            let book = &self.pairs[if table < 16 { table } else { table & !7 }];
            match table.checked_sub(16) {
                _ if book.entries.is_empty() => pairs.fill([0.0; 2]),
                escaped => {
                    self.read_pairs(book, escaped.map_or(0, |e| ESCAPE_BITS[e]), &mut bits, pairs);
                }
            }
            at = region_end;
        }
        let (book, mut ahead) = (&self.quads[coding.quad_table], bits.peek());
        for quad in lines[at..LINES].as_chunks_mut().0 {
            let (entry, word) =
                (book.entries[(ahead >> (64 - book.root_bits)) as usize], bits.peek());
            bits.skip(entry.len.into());
            if bits.position > end {
                break;
            }
            ahead = word.rotate_left(entry.len.into());
            *quad = self.quad_values[usize::from(entry.symbol & 15)][ahead as usize & 15];
            at += 4;
        }
        lines[at..].fill(0.0);
        at
    }

    #[inline(always)]
    fn read_pairs(&self, book: &Book, escape: u32, bits: &mut Bits<'_>, pairs: &mut [[f32; 2]]) {
        // Each look-up uses what is left of the last word, so that it needn't wait for a load.
        let (entries, shift, mut ahead) = (&book.entries[..], 64 - book.root_bits, bits.peek());
        for pair in pairs {
            let (mut entry, word) = (entries[(ahead >> shift) as usize], bits.peek());
            if entry.len == 0 {
                if entry.detail >= 1 << ROOT_BITS {
                    let more = word << ROOT_BITS >> (64 - entry.symbol);
                    entry = entries[usize::from(entry.detail) + more as usize];
                }
                if entry.len == 0 {
                    let (x, x_len) = self.escaped(entry.symbol >> 4, escape, word << entry.detail);
                    let len = u32::from(entry.detail) + x_len;
                    let (y, y_len) = self.escaped(entry.symbol & 15, escape, word << len);
                    bits.skip(len + y_len);
                    (*pair, ahead) = ([x, y], word << (len + y_len));
                    continue;
                }
            }
            bits.skip(entry.len.into());
            ahead = word.rotate_left(entry.len.into());
            *pair = self.pair_values[usize::from(entry.symbol)][ahead as usize & 3];
        }
    }

    /// One value of an escaped pair, from the bits that follow, and how many it took.
    #[inline(always)]
    fn escaped(&self, value: u8, escape: u32, word: u64) -> (f32, u32) {
        let extra = escape * u32::from(value == 15);
        let power = self.powers[usize::from(value) + (word >> 1 >> (63 - extra)) as usize];
        let sign = (word << extra >> 63 << 31) as u32;
        (f32::from_bits(power.to_bits() | sign), extra + u32::from(value > 0))
    }
}
