//! A manifest's bytes to text, in the encodings that editors and spreadsheets save.

use std::fs::{self, Metadata};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// Tens of millions of rows. The whole file is held in memory while it is parsed.
const MAX_BYTES: u64 = 8 << 30;

pub(super) fn read(path: &Path, metadata: &Metadata) -> Result<String, String> {
    if !metadata.is_file() {
        return Err("a manifest must be a regular file, not a pipe or a device".into());
    }
    if metadata.len() > MAX_BYTES {
        return Err(format!("the manifest is over the limit of {} GiB", MAX_BYTES >> 30));
    }
    let text = decode(fs::read(path).map_err(|error| error.to_string())?)?;
    // Excel for Mac ends lines with a bare carriage return.
    Ok(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}

fn decode(mut bytes: Vec<u8>) -> Result<String, String> {
    let refuse =
        |what: &str| Err(format!("this is {what}; give a folder, or a CSV, TSV or JSONL manifest"));
    let (encoding, mark_len) = match bytes[..] {
        [0x1f, 0x8b, ..] => return refuse("gzip data"),
        [b'P', b'A', b'R', b'1', ..] => return refuse("a Parquet file"),
        [b'P', b'K', 3, 4, ..] => return refuse("a ZIP archive or an Excel workbook"),
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return refuse("UTF-32 text"),
        [1..0x80, 0, 1..=0xff, 0, ..] => (UTF_16LE, 0),
        [0, 1..0x80, 0, 1..=0xff, ..] => (UTF_16BE, 0),
        _ => Encoding::for_bom(&bytes).unwrap_or((UTF_8, 0)),
    };
    bytes.drain(..mark_len);
    if encoding != UTF_8 {
        let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes);
        return text
            .map(Into::into)
            .ok_or_else(|| format!("the text is not valid {}", encoding.name()));
    }
    // DOS tools end a file with Ctrl-Z, and a crash can leave zeros there.
    while bytes.pop_if(|byte| matches!(byte, 0 | 0x1a)).is_some() {}
    if bytes.contains(&0) {
        return refuse("a binary file");
    }
    String::from_utf8(bytes).or_else(|error| {
        let bytes = error.as_bytes();
        if bytes.utf8_chunks().all(|chunk| chunk.valid().is_ascii()) {
            return Ok(WINDOWS_1252.decode_without_bom_handling(bytes).0.into());
        }
        let line = 1 + bytes[..error.utf8_error().valid_up_to()]
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count();
        Err(format!(
            "line {line} is not valid UTF-8, though other text in the file is; save it all as UTF-8"
        ))
    })
}

/// Turns rising byte offsets into line numbers, reading the text once.
pub(super) struct LineCounter<'a> {
    text: &'a [u8],
    offset: usize,
    line: u64,
}

impl<'a> LineCounter<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text: text.as_bytes(), offset: 0, line: 1 }
    }

    pub(super) fn line_at(&mut self, offset: usize) -> u64 {
        self.line +=
            self.text[self.offset..offset].iter().filter(|&&byte| byte == b'\n').count() as u64;
        self.offset = offset;
        self.line
    }
}
