//! NIST SPHERE, whose header is lines of `name -type value`.

use super::extent::Surplus;
use super::{Coding, Format, Raw, ends_early};
use crate::error::{Error, Result};
use crate::formats::codec::pcm::{Encoding, Order};
use crate::formats::fields::quoted;
use crate::source::Source;

const MAX_HEADER_BYTES: u64 = 1 << 20;

pub(crate) fn parse(source: Source<'_>) -> Result<Raw> {
    let lacks = |name: &str| Error::Corrupt(format!("the SPHERE header has no valid {name}"));
    if source.len() < 32 {
        return Err(ends_early("SPHERE"));
    }
    let start = String::from_utf8_lossy(&source.read(0..32)?).into_owned();
    let size = start.split_whitespace().nth(1).and_then(|size| size.parse().ok());
    let size = size.filter(|&size| size <= MAX_HEADER_BYTES).ok_or_else(|| lacks("size"))?;
    if size > source.len() {
        return Err(ends_early("SPHERE"));
    }
    let header = String::from_utf8_lossy(&source.read(0..size)?).to_lowercase();
    let text = |name: &str| {
        let lines = header.lines().take_while(|line| !line.starts_with("end_head"));
        let mut fields = lines.map(str::split_whitespace);
        fields.find_map(|mut words| words.next().filter(|&word| word == name).and(words.nth(1)))
    };
    let number = |name: &str| Some(text(name)?.parse::<f64>().ok()?.round() as u64);
    let (coding, width) = (text("sample_coding").unwrap_or("pcm"), number("sample_n_bytes"));
    let order = text("sample_byte_format").unwrap_or("01");
    let encoding = match coding {
        _ if coding.contains("shorten") || order.contains("shortpack") => {
            let cause = "SPHERE compressed with Shorten; convert it with sph2pipe";
            return Err(Error::Unsupported(cause.into()));
        }
        "ulaw" | "mu-law" => Encoding::MuLaw,
        "alaw" => Encoding::ALaw,
        "pcm" => {
            let order = if order.starts_with('0') { Order::Little } else { Order::Big };
            Encoding::integer(width.unwrap_or(2).saturating_mul(8), order)?
        }
        _ => {
            let name = quoted(coding.as_bytes());
            return Err(Error::Unsupported(format!("SPHERE with the coding {name}")));
        }
    };
    let rate = number("sample_rate").ok_or_else(|| lacks("sample_rate"))?;
    let format = Format::new(Coding::Pcm(encoding), number("channel_count").unwrap_or(1), rate)?;
    let (rest, frames) = (size..source.len(), number("sample_count").unwrap_or(0));
    let bytes = frames.saturating_mul(encoding.width() as u64);
    let extent = if frames == 0 {
        (rest, None)
    } else if format.channels > 1 && bytes == rest.end - rest.start {
        // Some two-channel corpora count the samples of both.
        let held = format.frames_in(bytes);
        let cause = format!(
            "the SPHERE header counts {frames} samples, and each channel holds {held}: \
             it counts all channels together, or the file is truncated"
        );
        (rest, Some(cause))
    } else {
        let counted = format.declared_part(rest, bytes.saturating_mul(format.channels as u64))?;
        Surplus::default().settle(source, "SPHERE", counted)?
    };
    Ok(Raw::of_extent("sphere", format, extent))
}
