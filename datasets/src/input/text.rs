//! A manifest's bytes to text, a block at a time, in the encodings that editors and spreadsheets save.

use std::io::Read;
use std::sync::Arc;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use super::gzip::{Content, is_gzip};
use super::source::Description;
use crate::manifest::Columns;
use crate::storage::Reader;

pub(super) const BLOCK_BYTES: u64 = 4 << 20;
/// Stands for bytes that are not text, so that their row can fail alone.
pub(super) const DAMAGE: char = '\0';
pub(super) const DAMAGED_ROW: &str = "the row holds bytes that are not valid text";

/// These would decode as control characters.
const NOT_IN_WINDOWS_1252: [u8; 5] = [0x81, 0x8d, 0x8f, 0x90, 0x9d];

/// The limit of a file that is held whole, such as Kaldi's `text`.
const MAX_HELD_BYTES: usize = 8 << 30;
pub(super) const MAX_ROW_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub(super) struct Text {
    reader: Arc<Reader>,
    is_gzip: bool,
    encoding: &'static Encoding,
    is_named: bool,
    mark_len: usize,
    /// Excel for Mac ends lines with a bare carriage return.
    has_bare_returns: bool,
    /// Its head is neither UTF-8 nor UTF-16, so its encoding is a guess.
    pub(super) is_legacy: bool,
}

impl Text {
    pub(super) fn open(reader: Arc<Reader>, columns: &Columns) -> Result<Self, String> {
        let head = Content::head(&reader, BLOCK_BYTES).map_err(|error| error.to_string())?;
        let is_gzip = is_gzip(&reader).map_err(|error| error.to_string())?;
        let refuse = |what: &str| {
            Err(format!("this is {what}; give a folder, or a CSV, TSV or JSONL manifest"))
        };
        let named = columns.options.encoding();
        let (encoding, mark_len) = match head[..] {
            [0x28, 0xb5, 0x2f, 0xfd, ..] => return refuse("zstd data, and only gzip is read"),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => return refuse("xz data, and only gzip is read"),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
                return refuse("bzip2 data, and only gzip is read");
            }
            [b'P', b'K', 3, 4, ..] => return refuse("a ZIP archive or an Excel workbook"),
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return refuse("UTF-32 text"),
            [1..0x80, 0, 1..=0xff, 0, ..] => (UTF_16LE, 0),
            [0, 1..0x80, 0, 1..=0xff, ..] => (UTF_16BE, 0),
            _ if head.starts_with(b"version https://git-lfs") => {
                return Err("this is a Git LFS pointer; fetch the file with `git lfs pull`".into());
            }
            _ => Encoding::for_bom(&head).unwrap_or((named.unwrap_or(UTF_8), 0)),
        };
        if encoding == UTF_8 {
            let head = without_padding(&head[mark_len..]);
            if head.contains(&0) {
                return refuse("a binary file");
            }
            if named.is_none() {
                refuse_unknown_encodings(head)?;
            }
        }
        let is_legacy = (encoding, named) == (UTF_8, None)
            && str::from_utf8(&head).is_err_and(|error| error.error_len().is_some());
        let head = encoding.decode_without_bom_handling(&head).0;
        let bare_returns = head.matches('\r').count() - head.matches("\r\n").count();
        let has_bare_returns = bare_returns as u64 > count_lines(&*head);
        Ok(Self {
            reader,
            is_gzip,
            encoding,
            is_named: named.is_some(),
            mark_len,
            has_bare_returns,
            is_legacy,
        })
    }

    /// A small file that is in memory.
    pub(super) fn decode(bytes: Vec<u8>, columns: &Columns) -> Result<String, String> {
        match String::from_utf8(bytes) {
            Ok(text)
                if !text.contains(['\u{feff}', '\0']) && columns.options.encoding().is_none() =>
            {
                Ok(text)
            }
            other => {
                let bytes = other.map_or_else(|error| error.into_bytes(), String::into_bytes);
                Self::open(Reader::of_bytes(bytes.into()).into(), columns)?.read_all()
            }
        }
    }

    pub(super) fn reader(&self) -> &Reader {
        &self.reader
    }

    pub(super) fn describe(&self, description: &mut Description) {
        description.encoding =
            Some(if self.is_legacy { WINDOWS_1252 } else { self.encoding }.name());
        description.is_gzipped = self.is_gzip;
        if self.is_legacy {
            description.warn(
                "the text is not UTF-8, and Windows-1252 is a guess; --encoding settles it".into(),
            );
        }
    }

    pub(super) fn start(&self) -> Reading {
        Reading {
            content: Content::new(&self.reader, self.is_gzip, BLOCK_BYTES),
            decoder: self.encoding.new_decoder_without_bom_handling(),
            pending: Vec::new(),
            is_at_end: false,
            is_surely_utf8: self.is_named,
            text: self.clone(),
        }
    }

    pub(super) fn read_all(&self) -> Result<String, String> {
        let (mut reading, mut all, mut line_start) = (self.start(), String::new(), 0);
        while !reading.is_at_end {
            let start = all.len();
            reading.read_more(&mut all)?;
            line_start = all[start..].rfind('\n').map_or(line_start, |end| start + end);
            if all.len() - line_start > MAX_ROW_BYTES {
                return Err(overlong(count_lines(&all) + 1));
            } else if all.len() > MAX_HELD_BYTES {
                return Err(format!("the text is over the limit of {} GiB", MAX_HELD_BYTES >> 30));
            }
        }
        Ok(all)
    }
}

pub(super) fn overlong(line: u64) -> String {
    format!("a row at or after line {line} is over the limit of {} MiB", MAX_ROW_BYTES >> 20)
}

/// One pass over a text.
pub(super) struct Reading {
    text: Text,
    content: Content,
    decoder: Decoder,
    /// Bytes that were read and are not yet text.
    pending: Vec<u8>,
    is_at_end: bool,
    /// Once there is UTF-8 beyond ASCII, other bytes are damage and not Windows-1252.
    is_surely_utf8: bool,
}

impl Reading {
    pub(super) fn is_at_end(&self) -> bool {
        self.is_at_end
    }

    pub(super) fn fraction_read(&self) -> f64 {
        if self.is_at_end {
            1.0
        } else {
            self.content.position() as f64 / self.text.reader.size() as f64
        }
    }

    pub(super) fn read_more(&mut self, out: &mut String) -> Result<(), String> {
        let (mut bytes, mark_len) =
            (std::mem::take(&mut self.pending), std::mem::take(&mut self.text.mark_len));
        // One byte more tells whether the block is the last.
        let full = mark_len + BLOCK_BYTES as usize;
        let read =
            self.content.by_ref().take((full + 1 - bytes.len()) as u64).read_to_end(&mut bytes);
        read.map_err(|error| error.to_string())?;
        self.is_at_end = bytes.len() <= full;
        let (mut block, start) =
            (&bytes[mark_len.min(bytes.len())..full.min(bytes.len())], out.len());
        if self.text.encoding == UTF_8 {
            block = if self.is_at_end { without_padding(block) } else { whole_characters(block) };
            self.push_utf8(block, out);
        } else {
            out.reserve(
                self.decoder.max_utf8_buffer_length_without_replacement(block.len()).unwrap_or(0),
            );
            let (result, _) =
                self.decoder.decode_to_string_without_replacement(block, out, self.is_at_end);
            if result != DecoderResult::InputEmpty {
                let name = self.text.encoding.name();
                return Err(format!(
                    "the text is not valid {name}; name its encoding with --encoding"
                ));
            }
        }
        bytes.drain(..bytes.len().min(mark_len + block.len()));
        self.pending = bytes;
        if self.text.has_bare_returns {
            let mended = out.split_off(start).replace('\r', "\n");
            *out += &mended;
        }
        Ok(())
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

/// As much of a full block of UTF-8 as splits no character, nor a line if possible.
fn whole_characters(block: &[u8]) -> &[u8] {
    let line_end = memchr::memrchr(b'\n', block).map(|end| end + 1);
    let last_character = || block.iter().rposition(|byte| !(0x80..0xc0).contains(byte));
    &block[..line_end.or_else(last_character).filter(|&len| len > 0).unwrap_or(block.len())]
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

/// In the languages of Windows-1252, letters beyond ASCII seldom come three in a row.
fn is_of_another_script(bytes: &[u8]) -> bool {
    let runs = || bytes.split(u8::is_ascii).map(<[u8]>::len);
    2 * runs().filter(|len| *len >= 3).sum::<usize>() > runs().sum::<usize>().max(8)
}

fn refuse_unknown_encodings(head: &[u8]) -> Result<(), String> {
    let Some(error) = str::from_utf8(head).err().filter(|error| error.error_len().is_some()) else {
        return Ok(());
    };
    let line = 1 + count_lines(&head[..error.valid_up_to()]);
    match () {
        _ if has_wide_utf8(head) => Err(format!(
            "line {line} is not valid UTF-8, though other text in the file is; save it all as UTF-8, or give --encoding"
        )),
        _ if is_of_another_script(head) => Err(format!(
            "line {line} is not UTF-8, nor likely Windows-1252; name its encoding with --encoding, such as windows-1251, shift_jis or gbk"
        )),
        _ if head.iter().any(|byte| NOT_IN_WINDOWS_1252.contains(byte)) => Err(format!(
            "line {line} is not UTF-8, and the file is not Windows-1252; name its encoding with --encoding, such as macintosh or windows-1250"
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
