//! A WebDataset shard. Files whose names agree up to the first dot are one row.
//!
//! Only headers and texts are read here. A row's audio is fetched when it is decoded.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufReader, ErrorKind, Read};
use std::sync::Arc;

use tar::{Archive, Entries, EntryType};

use super::cursor::Cursor;
use super::gzip::{Content, is_gzip};
use super::header::{TEXT_NAMES, is_audio_path, simplified};
use super::records::{self, Field, Parts, Record, with_own_names};
use super::source::Source;
use super::{json, packed, text};
use crate::column::{ID, PATH, TEXT};
use crate::error::Cause;
use crate::manifest::Columns;
use crate::storage::{Reader, is_outage, is_s3};
use crate::text::BLOCK_BYTES;

const KEY: &str = "__key__";
const LABEL_EXTENSIONS: [&str; 7] = ["txt", "text", "json", "cls", "lab", "wrd", "transcript"];
const MAX_LABEL_BYTES: u64 = 64 << 20;
/// A header and a short text.
const LOCAL_BLOCK_BYTES: u64 = 4 << 10;
/// Twice the record that `tar` pads an archive to.
const MAX_PADDING_BYTES: u64 = 20 << 10;
const MAX_RECORD_BYTES: u64 = 1 << 20;
const ZEROED: &str = "the tar has a long run of zeros, where any rows are lost";

pub(super) fn is_tar(head: &[u8]) -> bool {
    head.get(257..262) == Some(b"ustar") && head.get(..257).is_some_and(|start| start.contains(&0))
}

pub(super) fn has_tar_extension(name: &str) -> bool {
    [".tar", ".tar.gz", ".tgz"].iter().any(|end| name.ends_with(end))
}

#[derive(Default)]
pub(super) struct Sample {
    pub(super) key: String,
    /// Each member's name and location.
    pub(super) audio: Vec<(String, String)>,
    /// Each member's extension and text.
    labels: Vec<(String, String)>,
    error: Option<String>,
}

struct Walk<'a> {
    location: &'a str,
    columns: &'a Columns,
    is_gzip: bool,
    samples: Vec<Sample>,
    /// The latest sample with each key.
    places: HashMap<String, usize>,
    /// Each sample's place, with each extension that it has.
    extensions: HashSet<(usize, String)>,
    /// Where the last entry of any kind ends.
    end: u64,
    /// Where each audio member lies, for the links to it.
    ranges: HashMap<String, (u64, u64)>,
    /// The sample of the last member, and where that member ends.
    last: Option<(usize, u64)>,
}

/// Damage ends the samples with one that failed.
pub(super) fn samples(
    file: &Arc<Reader>,
    location: &str,
    columns: &Columns,
) -> io::Result<Vec<Sample>> {
    let (samples, places, extensions, end, ranges, last) = Default::default();
    let mut walk = Walk {
        location,
        columns,
        is_gzip: is_gzip(file)?,
        samples,
        places,
        extensions,
        end,
        ranges,
        last,
    };
    let (walked, size) = if walk.is_gzip {
        let content = Counted(Content::new(file, true, BLOCK_BYTES), 0);
        let mut tar = Archive::new(BufReader::with_capacity(32 << 10, content));
        tar.set_ignore_zeros(true);
        let walked = tar.entries().and_then(|entries| walk.read(entries));
        // The checksum is at the end.
        let mut rest = tar.into_inner();
        (walked.and_then(|()| io::copy(&mut rest, &mut io::sink()).map(drop)), rest.get_ref().1)
    } else {
        let block_bytes = if is_s3(location) { BLOCK_BYTES } else { LOCAL_BLOCK_BYTES };
        let mut tar = Archive::new(Cursor::new(file, 0, block_bytes));
        // Tars that were joined with `cat` have zeros between them.
        tar.set_ignore_zeros(true);
        (tar.entries_with_seek().and_then(|entries| walk.read(entries)), file.size())
    };
    let cause = match (walked, walk.last) {
        (Err(error), _) if is_outage(&error) || error.kind() == ErrorKind::FileTooLarge => {
            return Err(error);
        }
        (_, Some((sample, end))) if end > size => {
            walk.samples[sample].error =
                Some("the tar is truncated, and later rows are lost".into());
            return Ok(walk.samples);
        }
        // A whole tar ends with blocks of zeros.
        (Ok(()), Some((_, end))) if end.next_multiple_of(512) >= size => {
            "the tar is truncated, and any later rows are lost".into()
        }
        (Ok(()), None) if size == 0 => "the file is empty, so any rows are lost".into(),
        (Ok(()), _) if !is_padding(walk.end, size) => ZEROED.into(),
        (Ok(()), _) => return Ok(walk.samples),
        (Err(error), None) if !walk.is_gzip && error.kind() == ErrorKind::Other => {
            "this is not a tar, so any rows are lost".into()
        }
        (Err(error), _) => {
            format!("the tar is truncated or damaged, and any later rows are lost: {error:.200}")
        }
    };
    walk.fail(cause);
    Ok(walk.samples)
}

/// Whether the zeros between two offsets may only fill a record, which can be a large power of two.
fn is_padding(start: u64, end: u64) -> bool {
    let record = 1 << (end | MAX_RECORD_BYTES).trailing_zeros();
    end.saturating_sub(start) <= MAX_PADDING_BYTES.max(record + 1024)
}

struct Counted(Content, u64);

impl Read for Counted {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).inspect(|len| self.1 += *len as u64)
    }
}

impl Walk<'_> {
    fn fail(&mut self, cause: String) {
        let key = self.location.rsplit('/').next().unwrap_or_default().into();
        self.samples.push(Sample { key, error: Some(cause), ..Sample::default() });
    }

    fn read<R: Read>(&mut self, entries: Entries<'_, R>) -> io::Result<()> {
        let name_of =
            |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_start_matches("./").to_string();
        for entry in entries {
            let mut entry = entry?;
            let (name, kind) = (name_of(&entry.path_bytes()), entry.header().entry_type());
            if !is_padding(self.end, entry.raw_header_position()) {
                // Long attributes lie before the header too.
                let attributes = entry.pax_extensions()?.into_iter().flatten().flatten();
                let len: usize = attributes.map(|it| it.value_bytes().len()).sum();
                if !is_padding(self.end.saturating_add(len as u64), entry.raw_header_position()) {
                    self.fail(ZEROED.into());
                }
            }
            self.end = entry.raw_file_position().saturating_add(entry.size());
            let base = name.rfind('/').map_or(0, |slash| slash + 1);
            let Some(dot @ 1..) = name[base..].find('.') else { continue };
            let (key, extension) = (&name[..base + dot], &name[base + dot + 1..]);
            if kind.is_dir() || kind.is_pax_global_extensions() || name.starts_with("__MACOSX/") {
                continue;
            }
            let known = self.places.get(key).copied();
            let open = known.filter(|&place| !self.extensions.contains(&(place, extension.into())));
            let place = open.unwrap_or(self.samples.len());
            if open.is_none() {
                self.places.insert(key.into(), place);
                self.samples.push(Sample { key: key.into(), ..Sample::default() });
            }
            self.extensions.insert((place, extension.into()));
            let (sample, range) =
                (&mut self.samples[place], (entry.raw_file_position(), entry.size()));
            self.last = Some((place, range.0.saturating_add(range.1)));
            let is_named = |name: &Option<String>| name.as_deref() == Some(extension);
            let last_extension =
                extension.rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
            if is_audio_path(&name) || extension == "audio" || is_named(&self.columns.audio) {
                let range = match kind {
                    EntryType::Regular | EntryType::Continuous => Some(range),
                    EntryType::Link => entry
                        .link_name_bytes()
                        .and_then(|to| self.ranges.get(&name_of(&to)).copied()),
                    _ => None,
                };
                let Some((start, len)) = range else {
                    sample.error =
                        Some(format!("{name} is a link or a sparse file, and has no audio"));
                    continue;
                };
                let location = packed::of_bytes(self.location, self.is_gzip, start, len, &name);
                sample.audio.push((name.clone(), location));
                self.ranges.insert(name, (start, len));
            } else if LABEL_EXTENSIONS.contains(&&*last_extension) || is_named(&self.columns.text) {
                if range.1 > MAX_LABEL_BYTES {
                    let limit = MAX_LABEL_BYTES >> 20;
                    sample.error = Some(format!("{name} is over the limit of {limit} MiB"));
                    continue;
                }
                let mut bytes = Vec::new();
                entry.read_to_end(&mut bytes)?;
                match text::decode(&bytes, self.columns) {
                    Ok(text) => sample.labels.push((extension.into(), text)),
                    Err(cause) => sample.error = Some(format!("{name}: {cause}")),
                }
            }
        }
        Ok(())
    }
}

/// `--audio-column` names an extension, and `--text-column` an extension or a key of the JSON.
pub(super) fn open(file: &Arc<Reader>, location: &str, columns: &Columns) -> Result<Source, Cause> {
    let samples = samples(file, location, columns)?;
    let mut own = with_own_names(&Columns::default());
    own.id = columns.id.clone().filter(|name| name != KEY).or(own.id);
    let records = || {
        // An empty tar has no rows, though it has the columns.
        let blank = samples.is_empty().then(|| record(&BLANK, location, columns));
        samples.iter().map(|sample| record(sample, location, columns)).chain(blank)
    };
    let (rows, mut description) =
        records::read_all("WebDataset", records, location, &own, Parts::default())?;
    description.audio_root = None;
    description.is_gzipped = is_gzip(file).unwrap_or_default();
    Ok(Source::held(rows.slice(0, samples.len()), description))
}

static BLANK: Sample =
    Sample { key: String::new(), audio: Vec::new(), labels: Vec::new(), error: None };

fn record<'a>(sample: &'a Sample, tar: &str, columns: &'a Columns) -> Record<'a> {
    let mut record = Record { error: sample.error.clone(), ..Record::default() };
    let is_wanted = |(name, _): &&(String, String)| {
        columns.audio.as_deref().is_none_or(|extension| name[sample.key.len() + 1..] == *extension)
    };
    let mut audio = sample.audio.iter().filter(is_wanted);
    let chosen = audio.next();
    if let (Some((first, _)), Some((other, _))) = (chosen, audio.next()) {
        record.warnings.push(format!(
            "{first} was taken, and not {other}; give --audio-column the extension to take"
        ));
    }
    record.location = Some(chosen.map_or(tar.into(), |(_, location)| location.clone()));
    if chosen.is_none() {
        let extension =
            columns.audio.as_ref().map_or(String::new(), |it| format!(" that ends in .{it}"));
        record
            .error
            .get_or_insert(format!("the sample {:?} has no audio file{extension}", sample.key));
    }
    let mut labels = Vec::new();
    for (extension, text) in &sample.labels {
        match json::parse(text) {
            Ok(fields) if extension.ends_with("json") => labels.extend(fields),
            Err(cause) if extension.ends_with("json") => {
                record.warnings.push(format!("{}.{extension}: {cause}", sample.key));
            }
            _ => labels.push(Field::text(extension, Some(text.trim_end_matches(['\r', '\n'])))),
        }
    }
    let mut take = |names: &[&str]| {
        let place =
            |name: &&str| labels.iter().position(|it| simplified(&it.key) == simplified(name));
        names.iter().find_map(place).and_then(|place| labels.remove(place).text)
    };
    let text = match &columns.text {
        Some(name) => take(&[name]),
        None => take(&[&["txt"], &TEXT_NAMES[..], &["normalized.txt", "wrd", "lab"]].concat()),
    };
    if let Some(name) = columns.text.as_ref().filter(|_| text.is_none()) {
        record.warnings.push(format!("it has no file or key {name:?} for its text"));
    }
    let id = columns.id.as_deref().filter(|name| *name == ID).and_then(|name| take(&[name]));
    record.fields = vec![
        Field::text(ID, id.or(Some(sample.key.as_str().into()))),
        Field::text(PATH, chosen.map(|(name, _)| name)),
        Field::text(TEXT, text),
    ];
    labels.into_iter().for_each(|field| record.add(field, "input"));
    record
}
