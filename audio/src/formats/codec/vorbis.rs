//! Vorbis: as much of its headers as tells a packet's length without decoding it.

use super::{Codec, Stream};
use crate::error::{Error, Result};
use crate::formats::fields::{bytes_at, le};

pub(super) const LONGEST_BLOCK: u64 = 8192;
pub(super) const IDENTIFICATION_BYTES: usize = 30;
/// The decoder expands every codebook, whatever size it claims. libvorbis's stay far below this.
const MAX_CODEBOOK_VALUES: usize = 1 << 24;

#[derive(Debug)]
pub(crate) struct Setup {
    /// The first and the third, as the decoder takes them.
    pub(super) headers: Vec<u8>,
    /// For each mode.
    block_sizes: Vec<u64>,
    /// Whether it is mono, or stereo with one residue for both channels, as nearly all is.
    pub(super) is_usual: bool,
}

pub(crate) fn stream(identification: &[u8], setup: &[u8]) -> Result<Stream> {
    let identification = bytes_at(identification, 0, IDENTIFICATION_BYTES)?;
    let (channels, exponents) = (identification[11], identification[28]);
    if channels > 8 {
        return Err(Error::Unsupported(format!("Vorbis with {channels} channels")));
    }
    let size = |is_long| 1 << if is_long { exponents >> 4 } else { exponents & 15 };
    let mut header = Header { bytes: setup, at: 56, has_separate_residues: false };
    let long_modes = header.read(channels.into());
    let damaged = || Error::Corrupt("the Vorbis set-up header is damaged".into());
    let block_sizes = long_modes.ok_or_else(damaged)?.into_iter().map(size).collect();
    let is_usual = channels < 2 || channels == 2 && !header.has_separate_residues;
    let codec =
        Codec::Vorbis(Setup { headers: [identification, setup].concat(), block_sizes, is_usual });
    Stream::new(codec, le(identification, 12, 4)?, channels.into())
}

impl Setup {
    fn block(&self, packet: &[u8]) -> Option<u64> {
        let mask = self.block_sizes.len().next_power_of_two() - 1;
        self.block_sizes.get(usize::from(packet.first()? >> 1) & mask).copied()
    }

    /// The samples past its block's middle that the next block, being short, leaves as they are.
    pub(super) fn lead(&self, packet: &[u8]) -> Option<usize> {
        let (short, flag) =
            (1 << (self.headers[28] & 15), 2 + bit_width(self.block_sizes.len() - 1));
        let is_next_short = packet.get(flag / 8)? >> (flag % 8) & 1 == 0;
        is_next_short.then_some(self.block(packet)?.checked_sub(short)? as usize / 4)
    }

    /// A packet completes the samples between the last block's middle and its own.
    pub(super) fn frames(&self, packet: &[u8], last_block: &mut u64) -> Option<u64> {
        let block = self.block(packet)?;
        match std::mem::replace(last_block, block) {
            0 => Some(0),
            last => Some((last + block) / 4),
        }
    }
}

/// The set-up header (section 4.2.4 of the specification), and a place in it, in bits.
struct Header<'a> {
    bytes: &'a [u8],
    at: usize,
    has_separate_residues: bool,
}

impl Header<'_> {
    /// Whether each mode has long blocks, which is the last thing that it says.
    fn read(&mut self, channels: usize) -> Option<Vec<bool>> {
        let mut values = 0;
        for _ in 0..=self.take(8)? {
            values = Some(values + self.codebook()?).filter(|&it| it <= MAX_CODEBOOK_VALUES)?;
        }
        self.skip_list(6, 16)?;
        (0..=self.take(6)?).try_for_each(|_| self.floor())?;
        (0..=self.take(6)?).try_for_each(|_| self.residue())?;
        (0..=self.take(6)?).try_for_each(|_| self.mapping(channels))?;
        (0..=self.take(6)?).map(|_| Some(self.take(41)? & 1 == 1)).collect()
    }

    fn take(&mut self, len: usize) -> Option<usize> {
        let (start, end) = (self.at, self.at + len);
        let bytes = self.bytes.get(start / 8..end.div_ceil(8))?;
        self.at = end;
        Some((le(bytes, 0, bytes.len()).ok()? >> (start % 8) & ((1 << len) - 1)) as usize)
    }

    /// Passes a count, less one, and so many entries.
    fn skip_list(&mut self, count_bits: usize, entry_bits: usize) -> Option<()> {
        self.at += (self.take(count_bits)? + 1) * entry_bits;
        Some(())
    }

    /// Returns how many values it expands to.
    fn codebook(&mut self) -> Option<usize> {
        self.at += 24;
        let (dimensions, entries) = (self.take(16)?.max(1), self.take(24)?);
        if self.take(1)? == 1 {
            self.at += 5;
            let mut left = entries;
            while left > 0 {
                left = left.checked_sub(self.take(bit_width(left))?)?;
            }
        } else if self.take(1)? == 1 {
            for _ in 0..entries {
                self.at += 5 * self.take(1)?;
            }
        } else {
            self.at += 5 * entries;
        }
        let fits =
            |root: &usize| root.checked_pow(dimensions as u32).is_some_and(|it| it <= entries);
        let stored = match self.take(4)? {
            0 => return Some(entries),
            1 => (1..).take_while(fits).count(),
            _ => entries * dimensions,
        };
        self.at += 64;
        self.at += 1 + (self.take(4)? + 1) * stored;
        Some(entries * dimensions)
    }

    fn floor(&mut self) -> Option<()> {
        if self.take(16)? == 0 {
            self.at += 54;
            return self.skip_list(4, 8);
        }
        let classes: Vec<usize> =
            (0..self.take(5)?).map(|_| self.take(4)).collect::<Option<_>>()?;
        let mut dimensions = Vec::new();
        for _ in 0..classes.iter().max().map_or(0, |last| last + 1) {
            dimensions.push(self.take(3)? + 1);
            let subclass_bits = self.take(2)?;
            self.at += 8 * (usize::from(subclass_bits > 0) + (1 << subclass_bits));
        }
        self.at += 2;
        self.at += self.take(4)? * classes.iter().map(|&class| dimensions[class]).sum::<usize>();
        Some(())
    }

    fn residue(&mut self) -> Option<()> {
        self.has_separate_residues |= self.take(16)? < 2;
        self.at += 72;
        let (classes, mut books) = (self.take(6)? + 1, 0);
        self.at += 8;
        for _ in 0..classes {
            books += self.take(3)?.count_ones();
            if self.take(1)? == 1 {
                books += self.take(5)?.count_ones();
            }
        }
        self.at += 8 * books as usize;
        Some(())
    }

    fn mapping(&mut self, channels: usize) -> Option<()> {
        self.at += 16;
        let submaps = if self.take(1)? == 1 { self.take(4)? + 1 } else { 1 };
        if self.take(1)? == 1 {
            self.skip_list(8, 2 * bit_width(channels.saturating_sub(1)))?;
        }
        self.at += 2 + if submaps > 1 { 4 * channels } else { 0 } + 24 * submaps;
        Some(())
    }
}

fn bit_width(value: usize) -> usize {
    (usize::BITS - value.leading_zeros()) as usize
}
