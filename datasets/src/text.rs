//! Turns bytes into text: by their byte order mark, else in the encoding that the user named, else
//! as UTF-8. Nothing is guessed.

use std::io::{self, Chain, ErrorKind, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

/// The byte order mark. Files that were joined with `cat` have one at each seam.
pub const MARK: char = '\u{feff}';
/// Stands for bytes that are not text, as a zero byte never is.
pub(crate) const DAMAGE: char = '\0';
pub(crate) const BLOCK_BYTES: u64 = 4 << 20;

/// Reads all of a file whose encoding can't be named, without its byte order mark.
///
/// # Errors
/// If it can't be read, or is not text. The message names the line, and the caller names the file.
pub fn read(source: impl Read) -> io::Result<String> {
    read_as(source, None, "save it as UTF-8")
}

/// `advice` ends the message if the bytes are not text.
pub(crate) fn read_as(
    source: impl Read,
    named: Option<&'static Encoding>,
    advice: &str,
) -> io::Result<String> {
    let mut decoder = Decoder::new(source, named)?;
    let mut text = String::new();
    while !decoder.is_at_end {
        decoder.read_more(&mut text)?;
    }
    decoder.check(&text, advice)?;
    Ok(text)
}

/// The lines that are not blank, with their numbers and without byte order marks.
pub fn lines(text: &str, first_line: u64) -> impl Iterator<Item = (u64, &str)> {
    let lines = text.lines().map(|line| line.trim_start_matches(MARK));
    (first_line..).zip(lines).filter(|(_, line)| !line.trim().is_empty())
}

pub(crate) fn count_lines(text: impl AsRef<[u8]>) -> u64 {
    memchr::memchr_iter(b'\n', text.as_ref()).count() as u64
}

/// Decodes a stream a block at a time.
pub(crate) struct Decoder<R> {
    utf8: DecodeReaderBytes<Chain<io::Cursor<Vec<u8>>, R>, Vec<u8>>,
    pub(crate) encoding: &'static Encoding,
    pub(crate) is_at_end: bool,
    /// The bytes that were read past the end of the last block.
    pending: Vec<u8>,
}

impl<R: Read> Decoder<R> {
    pub(crate) fn new(mut source: R, named: Option<&'static Encoding>) -> io::Result<Self> {
        let mut start = Vec::new();
        source.by_ref().take(MARK.len_utf8() as u64).read_to_end(&mut start)?;
        let marked = Encoding::for_bom(&start).map(|(encoding, _)| encoding);
        let encoding = marked.or(named).unwrap_or(UTF_8);
        // UTF-8 passes through unchanged, so a U+FFFD that its author wrote is not taken for damage.
        let utf8 = DecodeReaderBytesBuilder::new()
            .encoding((encoding != UTF_8).then_some(encoding))
            .utf8_passthru(true)
            .strip_bom(true)
            .build(io::Cursor::new(start).chain(source));
        Ok(Self { utf8, encoding, is_at_end: false, pending: Vec::new() })
    }

    /// Appends the next block, with [`DAMAGE`] wherever its bytes are not valid.
    pub(crate) fn read_more(&mut self, out: &mut String) -> io::Result<()> {
        let mut block = std::mem::take(&mut self.pending);
        // One byte more tells whether the block is the last.
        self.utf8.by_ref().take(BLOCK_BYTES + 1 - block.len() as u64).read_to_end(&mut block)?;
        self.is_at_end = block.len() as u64 <= BLOCK_BYTES;
        if !self.is_at_end {
            self.pending = block.split_off(end_of_block(&block[..BLOCK_BYTES as usize]));
        }
        match str::from_utf8(&block) {
            Ok(text) if self.encoding == UTF_8 => *out += text,
            Ok(text) => *out += &text.replace(char::REPLACEMENT_CHARACTER, "\0"),
            Err(_) => block.utf8_chunks().for_each(|chunk| {
                *out += chunk.valid();
                out.extend(chunk.invalid().first().map(|_| DAMAGE));
            }),
        }
        Ok(())
    }

    /// Refuses `text`, which starts the stream, if it holds [`DAMAGE`].
    pub(crate) fn check(&self, text: &str, advice: &str) -> io::Result<()> {
        let Some((before, _)) = text.split_once(DAMAGE) else { return Ok(()) };
        let line = 1 + count_lines(before);
        let cause = format!(
            "line {line} is not {} text, or holds a zero byte: the file is in another encoding, damaged or binary; {advice}",
            self.encoding.name()
        );
        Err(io::Error::new(ErrorKind::InvalidData, cause))
    }
}

/// Where to end a full block of UTF-8 so as to split no character, nor a line if possible.
fn end_of_block(block: &[u8]) -> usize {
    let line_end = memchr::memrchr(b'\n', block).map(|end| end + 1);
    let last_character = || block.iter().rposition(|byte| !(0x80..0xc0).contains(byte));
    line_end.or_else(last_character).filter(|&len| len > 0).unwrap_or(block.len())
}

#[cfg(test)]
mod tests {
    use encoding_rs::{SHIFT_JIS, WINDOWS_1252};

    use super::*;

    fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(order).collect()
    }

    #[test]
    fn a_mark_comes_before_the_named_encoding() {
        for text in ["", "é", "café 🎵\r\n"] {
            let marked = format!("{MARK}{text}");
            let [little, big] = [u16::to_le_bytes, u16::to_be_bytes].map(|it| utf16(&marked, it));
            for bytes in [marked.into_bytes(), little, big] {
                assert_eq!(read(&bytes[..]).unwrap(), text);
                assert_eq!(read_as(&bytes[..], Some(WINDOWS_1252), "").unwrap(), text);
            }
        }
        assert_eq!(read_as(&b"caf\xe9"[..], Some(WINDOWS_1252), "").unwrap(), "café");
    }

    #[test]
    fn no_byte_is_replaced_in_silence() {
        let marked = utf16("\u{feff}a\nb", u16::to_le_bytes);
        let refusals = [
            (read(&b"a\ncaf\xe9"[..]), "line 2 is not UTF-8"),
            (read(&b"\xef\xbb\xbfa\n\n\xc3"[..]), "line 3 is not UTF-8"),
            (read(&marked[2..]), "line 1 is not UTF-8"),
            (read(&marked[..7]), "line 2 is not UTF-16LE"),
            (read_as(&b"a\n\x82"[..], Some(SHIFT_JIS), ""), "line 2 is not Shift_JIS"),
        ];
        for (result, cause) in refusals {
            assert!(result.unwrap_err().to_string().starts_with(cause), "{cause}");
        }
        assert_eq!(read("\u{feff}\u{fffd}".as_bytes()).unwrap(), "\u{fffd}");
    }
}
