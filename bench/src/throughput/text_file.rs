//! A user's file of prompts or requests, as text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};

pub(super) const MAX_BYTES: usize = 64 << 20;

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is over {} MiB", MAX_BYTES >> 20);
    Ok(bytes)
}

/// UTF-8, or what a byte order mark says. Every line ends in `\n`.
pub(super) fn decode(bytes: &[u8]) -> Result<String> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    if encoding == UTF_8
        && let Err(error) = std::str::from_utf8(bytes)
    {
        let line = 1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
        bail!("line {line} is not UTF-8; save the file as UTF-8");
    }
    let text = encoding
        .decode_without_bom_handling_and_without_replacement(&bytes[mark..])
        .with_context(|| format!("it is damaged {}", encoding.name()))?;
    ensure!(!text.contains('\0'), "it is not UTF-8 text; save the file as UTF-8");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Those that are not blank, trimmed, with their numbers. Files that were joined have a mark at each seam.
pub(super) fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let trimmed = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
    (1..).zip(trimmed).filter(|(_, line)| !line.is_empty())
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_encodings_and_line_ends_make_no_difference() {
        let text = "\u{feff}é one \r\n\rtwo\n\u{feff}three";
        let wide = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
        for bytes in [Vec::from(text), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
            let text = decode(&bytes).unwrap();
            assert!(lines(&text).eq([(1, "é one"), (3, "two"), (4, "three")]));
        }
        assert!(decode(b"one\ncaf\xe9").unwrap_err().to_string().starts_with("line 2 "));
        assert!(decode(b"o\0n\0e\0").is_err());
    }
}
