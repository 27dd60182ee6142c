//! A manifest's file as text: decompressed, decoded, and with lines that end in a line feed.

use std::io::{self, Read};
use std::sync::Arc;

use encoding_rs::Encoding;

use super::gzip::{Content, is_gzip};
use super::source::Description;
use crate::manifest::Columns;
use crate::storage::Reader;
use crate::text::{BLOCK_BYTES, Decoder, count_lines};

const ADVICE: &str =
    "save it as UTF-8, or give its --encoding, such as windows-1252, shift_jis or utf-16le";
/// The error of a row past the first block that holds [`crate::text::DAMAGE`].
pub(super) const DAMAGED_ROW: &str =
    "the row holds bytes that are not valid text; mend it, or give the manifest's --encoding";

/// The limit of a file that is held whole, such as Kaldi's `text`.
const MAX_HELD_BYTES: usize = 8 << 30;
pub(super) const MAX_ROW_BYTES: usize = 64 << 20;

pub(super) struct Text {
    pub(super) file: Arc<Reader>,
    is_gzip: bool,
    encoding: &'static Encoding,
    /// Excel for Mac ends lines with a bare carriage return.
    has_bare_returns: bool,
}

impl Text {
    /// Refuses a file whose first block is not text.
    pub(super) fn open(file: Arc<Reader>, columns: &Columns) -> io::Result<Self> {
        let is_gzip = is_gzip(&file)?;
        let content = Content::new(&file, is_gzip, BLOCK_BYTES);
        let mut decoder = Decoder::new(content, columns.options.encoding())?;
        let mut head = String::new();
        decoder.read_more(&mut head)?;
        let bare_returns = head.matches('\r').count() - head.matches("\r\n").count();
        let has_bare_returns = bare_returns as u64 > count_lines(&head);
        if has_bare_returns {
            head = head.replace('\r', "\n");
        }
        decoder.check(&head, ADVICE)?;
        Ok(Self { file, is_gzip, encoding: decoder.encoding, has_bare_returns })
    }

    pub(super) fn describe(&self, description: &mut Description) {
        description.encoding = Some(self.encoding.name());
        description.is_gzipped = self.is_gzip;
    }

    pub(super) fn content(&self) -> Content {
        Content::new(&self.file, self.is_gzip, BLOCK_BYTES)
    }

    /// Starts a pass over its [`content`](Self::content).
    pub(super) fn decoder<R: Read>(&self, content: R) -> io::Result<Decoder<R>> {
        Decoder::new(content, Some(self.encoding))
    }

    pub(super) fn read_more(
        &self,
        decoder: &mut Decoder<impl Read>,
        out: &mut String,
    ) -> io::Result<()> {
        let start = out.len();
        decoder.read_more(out)?;
        if self.has_bare_returns {
            let mended = out.split_off(start).replace('\r', "\n");
            *out += &mended;
        }
        Ok(())
    }

    /// About `len` bytes of whole lines from its start, and the share of the file that they are.
    pub(super) fn head(&self, len: usize) -> io::Result<(String, f64)> {
        let mut content = self.content();
        let mut decoder = self.decoder(&mut content)?;
        let mut head = String::new();
        // A JSON array may be all on one line.
        while !decoder.is_at_end && (head.len() < len || !head.contains(['\n', '}'])) {
            self.read_more(&mut decoder, &mut head)?;
            if head.len() > MAX_ROW_BYTES {
                return Err(overlong(1));
            }
        }
        if decoder.is_at_end {
            return Ok((head, 1.0));
        }
        if let Some(end) = head.rfind('\n').filter(|&end| end > head.len() / 2) {
            head.truncate(end + 1);
        }
        Ok((head, content.position() as f64 / self.file.size() as f64))
    }

    pub(super) fn read_all(&self) -> io::Result<String> {
        let mut decoder = self.decoder(self.content())?;
        let mut all = String::new();
        let mut line_start = 0;
        while !decoder.is_at_end {
            let start = all.len();
            self.read_more(&mut decoder, &mut all)?;
            line_start = all[start..].rfind('\n').map_or(line_start, |end| start + end);
            if all.len() - line_start > MAX_ROW_BYTES {
                return Err(overlong(count_lines(&all) + 1));
            } else if all.len() > MAX_HELD_BYTES {
                let limit = MAX_HELD_BYTES >> 30;
                return Err(io::Error::other(format!("the text is over the limit of {limit} GiB")));
            }
        }
        decoder.check(&all, ADVICE)?;
        Ok(all)
    }
}

/// The whole of a file that is held in memory.
pub(super) fn read_whole(file: impl Into<Arc<Reader>>, columns: &Columns) -> io::Result<String> {
    Text::open(file.into(), columns)?.read_all()
}

/// The text of a small file inside a tar.
pub(super) fn decode(bytes: &[u8], columns: &Columns) -> io::Result<String> {
    crate::text::read_as(bytes, columns.options.encoding(), ADVICE)
}

pub(super) fn overlong(line: u64) -> io::Error {
    let limit = MAX_ROW_BYTES >> 20;
    io::Error::other(format!("a row at or after line {line} is over the limit of {limit} MiB"))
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
