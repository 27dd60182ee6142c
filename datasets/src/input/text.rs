//! A manifest's bytes to text, a block at a time, in the encodings that editors and spreadsheets save.

use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::storage::Reader;

pub(super) const BLOCK_BYTES: u64 = 4 << 20;
/// Stands for bytes that are not text, so that their row can fail alone.
pub(super) const DAMAGE: char = '\0';
pub(super) const DAMAGED_ROW: &str = "the row holds bytes that are not valid text";

#[derive(Clone)]
pub(super) struct Text {
    reader: Arc<Reader>,
    position: u64,
    encoding: &'static Encoding,
    /// Excel for Mac ends lines with a bare carriage return.
    has_bare_returns: bool,
    /// Once there is UTF-8 beyond ASCII, other bytes are damage and not Windows-1252.
    is_surely_utf8: bool,
    /// Its head is neither UTF-8 nor UTF-16, so its encoding is a guess.
    pub(super) is_legacy: bool,
}

impl Text {
    pub(super) fn open(reader: Reader) -> Result<Self, String> {
        let head = reader.read_range(0..BLOCK_BYTES).map_err(|error| error.to_string())?;
        let refuse = |what: &str| {
            Err(format!("this is {what}; give a folder, or a CSV, TSV or JSONL manifest"))
        };
        let (encoding, mark_len) = match head[..] {
            [0x1f, 0x8b, ..] => return refuse("gzip data"),
            [b'P', b'A', b'R', b'1', ..] => return refuse("a Parquet file"),
            [b'P', b'K', 3, 4, ..] => return refuse("a ZIP archive or an Excel workbook"),
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return refuse("UTF-32 text"),
            [1..0x80, 0, 1..=0xff, 0, ..] => (UTF_16LE, 0),
            [0, 1..0x80, 0, 1..=0xff, ..] => (UTF_16BE, 0),
            _ => Encoding::for_bom(&head).unwrap_or((UTF_8, 0)),
        };
        if encoding == UTF_8 {
            let head = without_padding(&head[mark_len..]);
            if head.contains(&0) {
                return refuse("a binary file");
            }
            refuse_mixed_encodings(head)?;
        }
        let is_legacy = encoding == UTF_8
            && str::from_utf8(&head).is_err_and(|error| error.error_len().is_some());
        let head = encoding.decode_without_bom_handling(&head).0;
        let bare_returns = head.matches('\r').count() - head.matches("\r\n").count();
        let has_bare_returns = bare_returns as u64 > count_lines(&*head);
        let (reader, position) = (Arc::new(reader), mark_len as u64);
        Ok(Self { reader, position, encoding, has_bare_returns, is_surely_utf8: false, is_legacy })
    }

    pub(super) fn reader(&self) -> &Reader {
        &self.reader
    }

    pub(super) fn is_at_end(&self) -> bool {
        self.position >= self.reader.size()
    }

    pub(super) fn fraction_read(&self) -> f64 {
        self.position as f64 / self.reader.size() as f64
    }

    pub(super) fn read_more(&mut self, out: &mut String) -> Result<(), String> {
        let block = self.reader.read_range(self.position..self.position + BLOCK_BYTES);
        let block = self.reader.check_unchanged().and(block).map_err(|error| error.to_string())?;
        let is_last = self.position + block.len() as u64 == self.reader.size();
        let block = if is_last { &block } else { &block[..self.whole_characters(&block)] };
        self.position += block.len() as u64;

        let start = out.len();
        if self.encoding == UTF_8 {
            self.push_utf8(if is_last { without_padding(block) } else { block }, out);
        } else {
            let text = self.encoding.decode_without_bom_handling_and_without_replacement(block);
            *out +=
                &text.ok_or_else(|| format!("the text is not valid {}", self.encoding.name()))?;
        }
        if self.has_bare_returns {
            let mended = out.split_off(start).replace('\r', "\n");
            *out += &mended;
        }
        Ok(())
    }

    /// How much of a full block to take, so that no character is split, nor a line if possible.
    fn whole_characters(&self, block: &[u8]) -> usize {
        if self.encoding == UTF_8 {
            let line_end = memchr::memrchr(b'\n', block).map(|end| end + 1);
            let last_character = || block.iter().rposition(|byte| !(0x80..0xc0).contains(byte));
            return line_end.or_else(last_character).filter(|&len| len > 0).unwrap_or(block.len());
        }
        let high_byte = block[block.len() - if self.encoding == UTF_16LE { 1 } else { 2 }];
        block.len() - if (0xd8..0xdc).contains(&high_byte) { 2 } else { 0 }
    }

    fn push_utf8(&mut self, block: &[u8], out: &mut String) {
        if let Ok(text) = str::from_utf8(block) {
            self.is_surely_utf8 = self.is_surely_utf8 || !text.is_ascii();
            return *out += text;
        }
        if !self.is_surely_utf8 && !has_wide_utf8(block) {
            return *out += &WINDOWS_1252.decode_without_bom_handling(block).0;
        }
        for chunk in block.utf8_chunks() {
            *out += chunk.valid();
            out.extend(chunk.invalid().first().map(|_| DAMAGE));
        }
    }
}

/// DOS tools end a file with Ctrl-Z, and a crash can leave zeros there.
fn without_padding(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|byte| !matches!(byte, 0 | 0x1a)).map_or(0, |last| last + 1)]
}

/// Two letters of Windows-1252 can pass for one of UTF-8, but seldom most of a line's.
fn has_wide_utf8(bytes: &[u8]) -> bool {
    bytes.split(|byte| b"\r\n".contains(byte)).any(|line| {
        let wide =
            line.utf8_chunks().flat_map(|chunk| chunk.valid().chars()).filter(|c| !c.is_ascii());
        wide.count() > line.utf8_chunks().filter(|chunk| !chunk.invalid().is_empty()).count()
    })
}

fn refuse_mixed_encodings(head: &[u8]) -> Result<(), String> {
    match str::from_utf8(head) {
        Err(error) if error.error_len().is_some() && has_wide_utf8(head) => Err(format!(
            "line {} is not valid UTF-8, though other text in the file is; save it all as UTF-8",
            1 + count_lines(&head[..error.valid_up_to()])
        )),
        _ => Ok(()),
    }
}

pub(super) fn count_lines(text: impl AsRef<[u8]>) -> u64 {
    memchr::memchr_iter(b'\n', text.as_ref()).count() as u64
}

/// Turns rising byte offsets into line numbers, reading the text once.
pub(super) struct LineCounter<'a> {
    text: &'a [u8],
    offset: usize,
    line: u64,
}

impl<'a> LineCounter<'a> {
    pub(super) fn new(text: &'a str, first_line: u64) -> Self {
        Self { text: text.as_bytes(), offset: 0, line: first_line }
    }

    pub(super) fn line_at(&mut self, offset: usize) -> u64 {
        self.line += count_lines(&self.text[self.offset..offset]);
        self.offset = offset;
        self.line
    }
}
