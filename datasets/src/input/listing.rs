//! A text manifest: how it is laid out, judging by its head, and where it may be cut.

use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;

use super::delimited::Delimited;
use super::gzip::Content;
use super::header::{Header, names_main_column};
use super::json::{self, Json};
use super::lhotse::{Lhotse, open_twin, recordings};
use super::ljspeech::LjSpeech;
use super::options::delimiter_name;
use super::pieces::{PIECE_BYTES, Pieces};
use super::rows::{RowsBuilder, locate};
use super::source::{Fingerprint, Source};
use super::text::{MAX_ROW_BYTES, Text, overlong};
use super::written::Table;
use super::{NO_ROWS, Piece, digest, lines};
use crate::error::Cause;
use crate::manifest::Columns;
use crate::storage::{self, Reader, Storage};
use crate::text::{Decoder, count_lines};

/// Columns and their types are told from this much: some 50,000 rows.
pub(super) const HEAD_BYTES: usize = 8 << 20;
/// A stretch ends with the row that passes this size.
pub(super) const STRETCH_BYTES: usize = PIECE_BYTES;
/// A longer manifest's digest is of samples, and a job checks the rest shard by shard.
const WHOLLY_DIGESTED_BYTES: u64 = 256 << 20;
const DIGEST_SAMPLES: u64 = 16;

/// What a syntax makes of a manifest's head.
pub(super) struct Head {
    pub(super) header: Header,
    pub(super) table: Table,
    /// Where the first row starts.
    pub(super) data_start: usize,
    pub(super) rows: usize,
}

enum Syntax {
    Delimited(Delimited),
    Json(Box<Json>),
    LjSpeech(LjSpeech),
    Lines,
}

pub(super) struct Listing {
    text: Text,
    base: String,
    columns: Columns,
    syntax: Syntax,
    head: Head,
}

impl Listing {
    pub(super) fn open(
        storage: &Storage,
        reader: Arc<Reader>,
        location: &str,
        columns: &Columns,
    ) -> Result<Source, Cause> {
        let text = Text::open(Arc::clone(&reader), columns)?;
        let (start, fraction_read) = text.head(HEAD_BYTES)?;
        let name = Path::new(location.trim_end_matches(".gz"));
        let extension = name.extension().unwrap_or_default().to_ascii_lowercase();
        let is_named_json = ["json", "jsonl", "ndjson"].iter().any(|known| extension == *known);
        let is_json = json::looks_like_json(&start) || columns.are_prompts && is_named_json;
        let is_table = ["csv", "tsv", "psv"].iter().any(|known| extension == *known);
        // Spreadsheets save tab-separated text as .txt.
        let has_tabbed_header = start.lines().next().is_some_and(|line| {
            line.contains('\t') && names_main_column(line.split('\t'), columns)
        });
        let is_list = (extension == "txt" || !is_json && !is_table)
            && !(columns.have_voices && has_tabbed_header)
            && columns.options.delimiter.is_none();
        let mut base = columns.options.base(storage::parent(location));
        let mut companion = None;
        let exists = |path: &str| locate(&base, path).is_ok_and(|it| storage.open(&it).is_ok());
        // A corpus's own layout is no ordinary table, even if its audio is not wanted.
        if columns.text_is_optional && !columns.options.plain {
            let audio = columns.for_audio();
            let is_corpus = match is_json {
                true => json::dialect(&start).is_some(),
                false => {
                    let found = LjSpeech::of(&start, false, &exists, &audio);
                    found.is_ok_and(|found| found.is_some())
                }
            };
            if is_corpus {
                return Self::open(storage, reader, location, &audio);
            }
        }
        let may_be_corpus = !columns.are_prompts && !columns.options.plain;
        let (syntax, head) = if columns.are_prompts && is_list {
            (Syntax::Lines, lines::head(&start, columns)?)
        } else if is_json {
            let mut lhotse = json::dialect(&start).filter(|_| !columns.are_prompts);
            match &mut lhotse {
                Some(Lhotse::Recordings) if may_be_corpus => {
                    if let Some((file, twin)) =
                        open_twin(storage, location, "recordings", "supervisions")?
                    {
                        let plain =
                            Columns { options: columns.options.as_plain(), ..columns.clone() };
                        return Self::open(storage, file, &twin, &plain)
                            .map_err(|cause| format!("{twin}: {cause}").into());
                    }
                }
                Some(Lhotse::Supervisions(known)) => match recordings(storage, location, columns) {
                    Ok((recordings, digest)) => (*known, companion) = (recordings, Some(digest)),
                    Err(_) if Json::of(&start, None, columns).is_ok() => lhotse = None,
                    Err(cause) => return Err(cause.into()),
                },
                _ => {}
            }
            Json::of(&start, lhotse, columns)
                .map(|(json, head)| (Syntax::Json(json.into()), head))?
        } else if may_be_corpus
            && columns.options.delimiter.is_none_or(|it| it == '|')
            && let Some((it, head)) =
                LjSpeech::of(&start, name.ends_with("metadata.csv"), &exists, columns)?
        {
            (Syntax::LjSpeech(it), head)
        } else {
            let (it, head) = Delimited::of(&start, &exists, columns)?;
            if it.has_clips_folder {
                base += "/clips";
            }
            (Syntax::Delimited(it), head)
        };
        let is_blank = start.len() > head.data_start && start[head.data_start..].trim().is_empty();
        if head.rows == 0 && (fraction_read == 1.0 || is_blank) {
            return Err(NO_ROWS[0].into());
        }
        let (kind, delimiter) = match &syntax {
            Syntax::Delimited(table) => (table.kind(), Some(table.delimiter())),
            Syntax::Json(json) => (json.kind(), None),
            Syntax::LjSpeech(_) => ("LJSpeech", Some('|')),
            Syntax::Lines => ("list of prompts", None),
        };
        let mut description = head.table.description(kind, &base);
        description.delimiter = delimiter.map(delimiter_name);
        text.describe(&mut description);
        let schema =
            RowsBuilder::new(&base, &head.table).for_prompts(columns, (0, 0)).finish().schema();
        let estimated_rows = (head.rows as f64 / fraction_read).round() as u64;
        let file = Arc::clone(&text.file);
        let listing = Arc::new(Self { text, base, columns: columns.clone(), syntax, head });
        Ok(Source {
            description,
            schema,
            estimated_rows,
            stored_features: None,
            fingerprint: Arc::new(move || fingerprint(&file, companion.as_ref())),
            pieces: Arc::new(move |rows| Arc::clone(&listing).pieces(rows)),
        })
    }

    fn pieces(self: Arc<Self>, rows: usize) -> Pieces {
        let decoder = match self.text.decoder(self.text.content()) {
            Ok(decoder) => decoder,
            Err(error) => return Box::new([Err(error.into())].into_iter()),
        };
        let to_skip = self.head.data_start;
        let mut stretches = Stretches {
            listing: self,
            decoder,
            rows,
            buffer: String::new(),
            used: 0,
            to_skip,
            line: 1,
            rows_on_line: 0,
        };
        Box::new(std::iter::from_fn(move || stretches.try_next().transpose()))
    }
}

/// `companion` is the digest of another file that the rows draw on.
fn fingerprint(reader: &Reader, companion: Option<&String>) -> Fingerprint {
    let size = reader.size();
    let block = 1 << 20;
    let (step, len) = match size {
        ..=WHOLLY_DIGESTED_BYTES => (16 * block, 16 * block),
        _ => ((size - block) / (DIGEST_SAMPLES - 1), block),
    };
    let digest_at = |start| reader.read_range(start..start + len).map(|bytes| digest([bytes]));
    let digests: Result<Vec<_>, _> = (0..size).step_by(step as usize).map(digest_at).collect();
    Ok((size, "bytes", digest(digests?.iter().chain(companion))))
}

/// Whole rows of a manifest, as text.
pub struct Stretch {
    listing: Arc<Listing>,
    pub(super) text: String,
    first_line: u64,
    /// How many rows of earlier stretches are on its first line.
    rows_on_line: u64,
}

impl Stretch {
    pub(super) fn rows(&self) -> RecordBatch {
        let Listing { base, columns, syntax, head, .. } = &*self.listing;
        let mut rows = RowsBuilder::new(base, &head.table)
            .for_prompts(columns, (self.first_line, self.rows_on_line));
        match syntax {
            Syntax::Delimited(it) => it.read(&self.text, self.first_line, &head.header, &mut rows),
            Syntax::Json(it) => it.read(&self.text, self.first_line, &head.header, &mut rows),
            Syntax::LjSpeech(it) => it.read(&self.text, self.first_line, &head.header, &mut rows),
            Syntax::Lines => lines::read(&self.text, self.first_line, &head.header, &mut rows),
        }
        rows.finish()
    }
}

struct Stretches {
    listing: Arc<Listing>,
    decoder: Decoder<Content>,
    rows: usize,
    buffer: String,
    used: usize,
    /// The header's length, until it is passed.
    to_skip: usize,
    line: u64,
    rows_on_line: u64,
}

impl Stretches {
    fn advance(&mut self, len: usize) -> String {
        let passed = self.buffer[self.used..][..len].to_string();
        let lines = count_lines(&passed);
        if let Syntax::Json(json) = &self.listing.syntax
            && self.listing.head.header.are_prompts
        {
            let earlier = if lines == 0 { self.rows_on_line } else { 0 };
            self.rows_on_line = earlier + json.rows_on_last_line(&passed);
        }
        self.line += lines;
        self.used += len;
        passed
    }

    fn try_next(&mut self) -> Result<Option<Piece>, Cause> {
        loop {
            let rest = &self.buffer[self.used..];
            let is_all = self.decoder.is_at_end;
            if is_all && rest.is_empty() {
                return Ok(None);
            }
            let cut = match &self.listing.syntax {
                _ if self.to_skip > 0 => Some(self.to_skip).filter(|&len| len <= rest.len()),
                Syntax::Delimited(it) => it.cut(rest, self.rows, is_all),
                Syntax::Json(it) => it.cut(rest, self.line, self.rows, is_all)?,
                Syntax::Lines | Syntax::LjSpeech(_) => end_of_lines(rest, self.rows, is_all),
            };
            match cut {
                Some(len) => {
                    let first_line = self.line;
                    let rows_on_line = self.rows_on_line;
                    let text = self.advance(len);
                    if std::mem::take(&mut self.to_skip) == 0 {
                        let listing = Arc::clone(&self.listing);
                        return Ok(Some(Piece::Text(Stretch {
                            listing,
                            text,
                            first_line,
                            rows_on_line,
                        })));
                    }
                }
                None if is_all => return Err("the file changed while it was being read".into()),
                None if rest.len() > STRETCH_BYTES + MAX_ROW_BYTES => {
                    return Err(overlong(self.line).into());
                }
                None => {
                    self.buffer.drain(..std::mem::take(&mut self.used));
                    self.listing.text.read_more(&mut self.decoder, &mut self.buffer)?;
                }
            }
        }
    }
}

/// The length of the first `lines` lines, if `text` has them or is all there is.
pub(super) fn end_of_lines(text: &str, lines: usize, is_all: bool) -> Option<usize> {
    let mut ends = (1..).zip(memchr::memchr_iter(b'\n', text.as_bytes()));
    let last = ends.find(|&(count, end)| count == lines || end >= STRETCH_BYTES);
    last.map(|(_, end)| end + 1).or(is_all.then_some(text.len()))
}
