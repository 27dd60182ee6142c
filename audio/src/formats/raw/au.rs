//! Sun's AU, and its little-endian twin.

use super::extent::Surplus;
use super::{Coding, Format, Raw, ends_early, is_placeholder};
use crate::error::{Error, Result};
use crate::formats::codec::pcm::{Encoding, Order};
use crate::formats::fields::{be, le};
use crate::source::Source;

pub(crate) fn parse(source: Source<'_>) -> Result<Raw> {
    let header = source.read(0..24)?;
    let order = if header.starts_with(b".snd") { Order::Big } else { Order::Little };
    let field = |at| if order == Order::Big { be(&header, at, 4) } else { le(&header, at, 4) };
    let encoding = match field(12)? {
        1 => Encoding::MuLaw,
        code @ 2..=5 => Encoding::integer(8 * (code - 1), order)?,
        code @ 6..=7 => Encoding::float(32 * (code - 5), order)?,
        27 => Encoding::ALaw,
        24 => return Err(Error::Unsupported("G.722".into())),
        23..=26 => return Err(Error::Unsupported("G.726 (G.721, G.723) ADPCM".into())),
        code => return Err(Error::Unsupported(format!("an AU file with the codec {code}"))),
    };
    let format = Format::new(Coding::Pcm(encoding), field(20)?, field(16)?)?;
    let rest = field(4)?.max(24)..source.len();
    let extent = match field(8)? {
        _ if rest.start > rest.end => return Err(ends_early("AU")),
        size if size == 0 || is_placeholder(size) => (rest, None),
        size => Surplus::default().settle(source, "AU", format.declared_part(rest, size)?)?,
    };
    Ok(Raw::of_extent("au", format, extent))
}
