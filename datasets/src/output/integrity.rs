//! Whether a job's files are still as it wrote them.
//!
//! A file that differs is *damaged* if it is no longer whole, and may then be made again. If it is
//! whole, someone has *edited* it, and their work must not be lost.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufRead, BufReader};
use std::sync::Arc;

use arrow::array::AsArray;
use flate2::read::MultiGzDecoder;
use pipeline_audio::{Decoder, Features, Info, Request};
use pipeline_transcript::subtitles::SubtitleFormat;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::export::Export;
use super::folder::{Folder, SUBTITLE_LIST, is_media_name, media_folder, tar_name};
use super::inventory::Inventory;
use super::receipt::Tally;
use super::shard::{Cursor, Shard};
use super::table::OUTPUT_PATH;
use crate::error::{Error, Result};
use crate::storage::{Checksum, Reader, Recording, Storage, if_present, is_outage, parent};

const TAR_BLOCK_BYTES: u64 = 512;

/// How much is read to check a file.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Depth {
    Sizes,
    Checksums,
}

/// From the best to the worst. The others hold the location of a file that is so.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Sound,
    Damaged(String),
    Edited(String),
}

impl Folder {
    /// The worst condition among a shard's Parquet file, its tar and its media files.
    pub fn condition_of(&self, shard: &Shard, depth: Depth) -> Result<Condition> {
        let table = match shard.is_intact(depth)? {
            true => Condition::Sound,
            false => Condition::Damaged(shard.location().into()),
        };
        let inventory = shard.inventory();
        let payload = match shard.receipt.tally.bytes {
            0 => Condition::Sound,
            _ if self.has_tars => self.condition_of_tar(shard, inventory, depth)?,
            _ => self.condition_of_media(shard, inventory, depth)?,
        };
        Ok(table.max(payload))
    }

    fn condition_of_tar(
        &self,
        shard: &Shard,
        inventory: Option<&Inventory>,
        depth: Depth,
    ) -> Result<Condition> {
        let location = self.location(&tar_name(shard.receipt.shard));
        let size = shard.receipt.tally.bytes;
        let checksum =
            inventory.and_then(|inventory| inventory.tar).filter(|_| depth == Depth::Checksums);
        self.judge(&location, |tar| {
            if tar.size() == size {
                // A tool that rewrites a tar pads it otherwise, so this is a change in place.
                let is_same = checksum.map_or(Ok(true), |checksum| checksum.matches(&tar))?;
                return Ok(if is_same { Verdict::Same } else { Verdict::Broken });
            }
            // A retry that was killed leaves its tar beside the earlier index. It is longer, unless
            // it has replaced a row's parts.
            let has_parts = inventory.is_some_and(|inventory| !inventory.positions.is_empty());
            let may_be_a_retry =
                (tar.size() > size || has_parts) && !shard.receipt.failed.is_empty();
            Ok(match tar_maker(tar)? {
                Some(Maker::Us) if may_be_a_retry => Verdict::Broken,
                Some(_) => Verdict::Whole,
                None => Verdict::Broken,
            })
        })
    }

    /// The location of a shard's tar, if it is a whole one that another tool wrote.
    pub fn foreign_tar(&self, shard: u64) -> Result<Option<String>> {
        let location = self.location(&tar_name(shard));
        let maker = if_present(self.storage.open(&location).and_then(tar_maker));
        let maker = maker.map_err(Error::at(&location))?.flatten();
        Ok((maker == Some(Maker::Other)).then_some(location))
    }

    /// The positions of the rows whose samples a shard's tar has, as far as it can be read.
    pub fn positions_in_tar(&self, shard: u64) -> Result<BTreeSet<u32>> {
        let location = self.location(&tar_name(shard));
        let mut positions = BTreeSet::new();
        let note = |header: &tar::Header| {
            let name = String::from_utf8_lossy(&header.path_bytes()).into_owned();
            positions.extend(
                name.split(['_', '.']).nth(1).and_then(|digits| digits.parse::<u32>().ok()),
            );
        };
        let walked = self.storage.open(&location).and_then(|tar| walk_tar(tar, note));
        walked.map(|_| positions).map_err(Error::at(&location))
    }

    fn condition_of_media(
        &self,
        shard: &Shard,
        inventory: Option<&Inventory>,
        depth: Depth,
    ) -> Result<Condition> {
        let Some(rows) = shard.rows_unless_damaged()? else {
            return Ok(Condition::Damaged(shard.location().into()));
        };
        let folder = self.location(&media_folder(shard.receipt.shard));
        let sizes: HashMap<String, u64> =
            self.storage.sizes_in(&folder).map_err(Error::at(&folder))?.into_iter().collect();
        let paths = rows[OUTPUT_PATH].as_string::<i32>();
        let names = paths.iter().enumerate().filter_map(|(row, path)| {
            Some((row, path?.rsplit('/').next().filter(|name| is_media_name(name))?))
        });
        // A shard with no inventory knows only the sum of its files' sizes.
        let total: u64 = names.clone().filter_map(|(_, name)| sizes.get(name)).sum();
        let is_total_right = total == shard.receipt.tally.bytes;
        let mut worst = Condition::Sound;
        for (row, name) in names {
            let location = format!("{folder}/{name}");
            let condition = match inventory.and_then(|inventory| inventory.payload(row)) {
                Some(written)
                    if depth == Depth::Sizes && sizes.get(name) == Some(&written.bytes) =>
                {
                    continue;
                }
                Some(written) => {
                    self.judge(&location, |file| compare_media(file, name, written))?
                }
                None if is_total_right => continue,
                None => self.judge(&location, |file| {
                    Ok(if is_whole_media(file, name)? { Verdict::Same } else { Verdict::Broken })
                })?,
            };
            // A retry that was killed may have replaced the good parts of a row that has a failed one.
            let position = inventory.and_then(|inventory| inventory.positions.get(row));
            let may_be_a_retry =
                position.is_some_and(|position| shard.receipt.failed.contains(position));
            worst = worst.max(match condition {
                Condition::Edited(file) if may_be_a_retry => Condition::Damaged(file),
                condition => condition,
            });
        }
        Ok(match worst {
            Condition::Sound if !is_total_right && inventory.is_none() => Condition::Edited(folder),
            worst => worst,
        })
    }

    /// The condition of a finished job's manifest for other tools. Without a `checksum`, it can only
    /// be held to its number of lines.
    pub fn condition_of_export(
        &self,
        export: Export,
        checksum: Option<Checksum>,
        totals: &Tally,
    ) -> Result<Condition> {
        if let Export::Subtitles(format) = export {
            return self.condition_of_subtitles(format, checksum, totals.shards);
        }
        let location = self.location(export.file_name());
        let lines = totals.rows - totals.errors;
        self.judge(&location, |file| {
            if checksum.map_or(Ok(false), |checksum| checksum.matches(&file))? {
                return Ok(Verdict::Same);
            }
            let is_cut_between_lines = || {
                let file = self.storage.open(&location)?;
                let mut start = Prefix { rest: BufReader::new(Cursor::new(file)), is_same: true };
                let has_shards = export.write_lines(self, totals.shards, &mut start).is_ok();
                io::Result::Ok(has_shards && start.is_same && start.rest.fill_buf()?.is_empty())
            };
            Ok(match count_json_lines(file, export == Export::Lhotse)? {
                Some(found) if checksum.is_none() && found == lines => Verdict::Same,
                None | Some(0) => Verdict::Broken,
                Some(found) if found < lines && is_cut_between_lines()? => Verdict::Broken,
                Some(_) => Verdict::Whole,
            })
        })
    }

    /// The worst condition among the subtitle files and their list, which has this `checksum`.
    fn condition_of_subtitles(
        &self,
        format: SubtitleFormat,
        checksum: Option<Checksum>,
        shards: u64,
    ) -> Result<Condition> {
        let list = self.judge(&self.location(SUBTITLE_LIST), |file| {
            let is_same = checksum.map_or(Ok(false), |checksum| checksum.matches(&file))?;
            Ok(if is_same { Verdict::Same } else { Verdict::Broken })
        })?;
        if list != Condition::Sound {
            return Ok(list);
        }
        let mut files = self.checked_subtitles()?.into_iter();
        let Some((changed, _)) = files.find(|(_, is_as_written)| !is_as_written) else {
            return Ok(Condition::Sound);
        };
        // If a shard is lost too, an edit comes to light when the files are written again.
        Ok(match self.edited_subtitles(format, shards) {
            Ok(Some(file)) => Condition::Edited(file),
            Ok(None) | Err(_) => Condition::Damaged(self.location(&changed)),
        })
    }

    /// Fails if `location` is a finished job's manifest for other tools, and is cut or damaged.
    pub(crate) fn check_export(storage: &Storage, location: &str) -> Result<()> {
        #[derive(Deserialize)]
        struct Summary {
            #[serde(flatten)]
            totals: Tally,
            export: Checksum,
        }
        let is_named = |export: &Export| location.rsplit('/').next() == Some(export.file_name());
        let export = Export::ALL.into_iter().find(is_named).filter(|export| export.lists_audio());
        let Some(export) = export else { return Ok(()) };
        let folder = Self::new(storage, parent(location), false);
        // Without a summary that has its checksum, it is a manifest like any other.
        let Ok(Some(summary)) = folder.summary::<Summary>() else { return Ok(()) };
        match folder.condition_of_export(export, Some(summary.export), &summary.totals)? {
            Condition::Damaged(file) => {
                Err(Error::new(file, "it is missing, cut or damaged; run its job again"))
            }
            _ => Ok(()),
        }
    }

    /// A file that is missing counts as damaged.
    fn judge(
        &self,
        location: &str,
        compare: impl FnOnce(Reader) -> io::Result<Verdict>,
    ) -> Result<Condition> {
        let verdict = if_present(self.storage.open(location).and_then(compare));
        Ok(match verdict.map_err(Error::at(location))? {
            Some(Verdict::Same) => Condition::Sound,
            Some(Verdict::Whole) => Condition::Edited(location.into()),
            Some(Verdict::Broken) | None => Condition::Damaged(location.into()),
        })
    }
}

/// Compares what is written to it with a file, as far as that file goes.
struct Prefix {
    rest: BufReader<Cursor>,
    is_same: bool,
}

impl io::Write for Prefix {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let held = self.rest.fill_buf()?;
        let len = held.len().min(bytes.len());
        self.is_same &= held[..len] == bytes[..len];
        self.rest.consume(len);
        Ok(if len == 0 { bytes.len() } else { len })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Verdict {
    Same,
    /// It differs, and is a good file of its kind.
    Whole,
    Broken,
}

fn compare_media(file: Reader, name: &str, written: Checksum) -> io::Result<Verdict> {
    if written.matches(&file)? {
        return Ok(Verdict::Same);
    }
    // An edit keeps the size of a WAV file, but hardly ever that of a compressed one.
    let may_be_edited = file.size() != written.bytes || name.ends_with(".wav");
    Ok(if may_be_edited && is_whole_media(file, name)? { Verdict::Whole } else { Verdict::Broken })
}

/// Whether the file goes on to the end that its format promises.
fn is_whole_media(file: Reader, name: &str) -> io::Result<bool> {
    const PNG_END: &[u8] = b"IEND\xae\x42\x60\x82";
    let size = file.size();
    if name.ends_with(".png") {
        return Ok(file.read_range(size.saturating_sub(PNG_END.len() as u64)..size)? == PNG_END);
    }
    if name.ends_with(".mp4") {
        return boxes_fill(&file);
    }
    let recording = Recording::new(file);
    let decode_end = || {
        let info = Info::probe(recording.source()).ok()?;
        let features = Features::waveform();
        let mut request = Request::new(&features);
        request.span.offset =
            (info.num_samples as f64 / f64::from(info.sample_rate) - 1.0).max(0.0);
        Decoder::new().load_from(recording.source(), &request).ok().map(drop)
    };
    let is_whole = decode_end().is_some();
    recording.take_fault().filter(is_outage).map_or(Ok(is_whole), Err)
}

/// Whether an MP4's top-level boxes end exactly where the file does, with its pictures among them.
fn boxes_fill(file: &Reader) -> io::Result<bool> {
    let mut start = 0;
    let mut has_pictures = false;
    while start < file.size() {
        let header = file.read_range(start..start + 16)?;
        let size = match header.first_chunk().map(|size| u32::from_be_bytes(*size)) {
            Some(1) => header[4..].last_chunk().map_or(0, |size| u64::from_be_bytes(*size)),
            size => size.unwrap_or(0).into(),
        };
        if size < 8 {
            return Ok(false);
        }
        has_pictures |= header.get(4..8) == Some(b"mdat");
        start = start.saturating_add(size);
    }
    Ok(has_pictures && start == file.size())
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Maker {
    Us,
    Other,
}

/// Shows `visit` each header. Returns where the last member ends, or `None` if a header is damaged.
fn walk_tar(file: Reader, mut visit: impl FnMut(&tar::Header)) -> io::Result<Option<u64>> {
    let mut archive = tar::Archive::new(crate::input::Cursor::new(&Arc::new(file), 0, 4096));
    let mut end = 0;
    for entry in archive.entries_with_seek()? {
        let entry = match entry {
            Err(error) if is_outage(&error) => return Err(error),
            Err(_) => return Ok(None),
            Ok(entry) => entry,
        };
        visit(entry.header());
        end = (entry.raw_file_position() + entry.size()).next_multiple_of(TAR_BLOCK_BYTES);
    }
    Ok(Some(end))
}

/// `None` if the tar is not whole. Ours has no dates, and no padding after its two closing blocks.
fn tar_maker(file: Reader) -> io::Result<Option<Maker>> {
    let size = file.size();
    let mut has_dates = false;
    let note = |header: &tar::Header| has_dates |= header.mtime().is_ok_and(|time| time != 0);
    let Some(end) = walk_tar(file, note)? else { return Ok(None) };
    let closed = end + 2 * TAR_BLOCK_BYTES;
    Ok(match size {
        _ if end == 0 || size < closed => None,
        _ if size == closed && !has_dates => Some(Maker::Us),
        _ => Some(Maker::Other),
    })
}

/// `None` unless each line that is not blank is JSON.
fn count_json_lines(file: Reader, is_gzipped: bool) -> io::Result<Option<u64>> {
    let file = Cursor::new(file);
    let content: Box<dyn io::Read> =
        if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut count = 0;
    for line in BufReader::new(content).lines() {
        let line = match line {
            Err(error) if is_outage(&error) => return Err(error),
            Err(_) => return Ok(None),
            Ok(line) => line,
        };
        let line = line.trim_start_matches(crate::text::MARK).trim();
        if !line.is_empty() && serde_json::from_str::<IgnoredAny>(line).is_err() {
            return Ok(None);
        }
        count += u64::from(!line.is_empty());
    }
    Ok(Some(count))
}
