//! Audio inside another file. Its location says where, so any process can read any row alone.
//!
//! | Location | Is |
//! |---|---|
//! | `FILE#bytes=START+LENGTH/NAME` | Those bytes |
//! | `FILE#unzipped=START+LENGTH/NAME` | Those bytes of a gzipped file's content |
//! | `FILE#floats=START+LENGTH/RATE` | A waveform that a job stored, read as a WAV file |
//! | `FILE#row=N/COLUMN` | A cell of a Parquet file, counting from 1 |
//! | `FILE#batch=START+ROW/COLUMN` | A cell of a compressed Arrow batch |
//!
//! Gzipped bytes and cells can only be read along with their neighbours, which are then kept for a while.

mod cache;
mod floats;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use pipeline_audio::forks::PerProcess;
use twox_hash::XxHash3_128;

use self::cache::Cache;
pub use self::floats::{WAV_HEADER_BYTES, float_wav_header};
use super::columnar::{TableFile, TableResult, guarded};
use super::gzip;
use crate::storage::{OUTAGE, Opening, Reader, Storage, is_outage, is_s3};

/// An object is asked for its version this often.
const OBJECT_LIFE_S: u64 = 5;

/// A file's location and version.
type Key = (String, Option<u128>);
type Files = Arc<[Option<Bytes>]>;

static OBJECTS: PerProcess<Cache<(String, u64), Arc<Reader>>> =
    PerProcess::new(|| Cache::new(u64::MAX));
static TABLES: PerProcess<Cache<Key, TableFile>> = PerProcess::new(|| Cache::new(UNZIPPED_BYTES));
static UNZIPPED: PerProcess<Cache<Key, Arc<Reader>>> =
    PerProcess::new(|| Cache::new(UNZIPPED_BYTES));
/// By file, column and first row.
static CELLS: PerProcess<Cache<(Key, String, u64), Files>> =
    PerProcess::new(|| Cache::new(256 << 20));
/// These are on disk.
const UNZIPPED_BYTES: u64 = 4 << 30;

pub(super) fn of_bytes(file: &str, is_gzipped: bool, start: u64, len: u64, name: &str) -> String {
    format!("{file}#{}={start}+{len}/{name}", if is_gzipped { "unzipped" } else { "bytes" })
}

pub(super) fn of_floats(file: &str, range: &Range<u64>, rate: u64, hash: Option<u32>) -> String {
    let len = range.end - range.start;
    format!("{file}#floats={}+{len}/{}", range.start, floats::name(rate, hash))
}

/// The stretch of its file that a location from [`of_bytes`] is, unless that file is gzipped.
pub(super) fn byte_range(location: &str) -> Option<Range<u64>> {
    if let (_, Place::Bytes(range), _) = parse(location)? { Some(range) } else { None }
}

/// `row` counts from 0.
pub(super) fn of_row(file: &str, row: u64, column: &str) -> String {
    format!("{file}#row={}/{column}", row + 1)
}

pub(super) fn of_batch(file: &str, start: u64, row: usize, column: &str) -> String {
    format!("{file}#batch={start}+{row}/{column}")
}

#[derive(Debug, PartialEq)]
enum Place {
    Bytes(Range<u64>),
    Unzipped(Range<u64>),
    Floats(Range<u64>),
    Row(u64),
    Batch(u64, u64),
}

/// The file, the place in it, and the name.
fn parse(location: &str) -> Option<(&str, Place, &str)> {
    location.match_indices('#').find_map(|(at, _)| {
        let (place, name) = location[at + 1..].split_once('/')?;
        let (kind, numbers) = place.split_once('=')?;
        let pair = || {
            let (first, second) = numbers.split_once('+')?;
            first.parse::<u64>().ok().zip(second.parse().ok())
        };
        let range = || pair().and_then(|(start, len)| Some(start..start.checked_add(len)?));
        let place = match kind {
            "bytes" => Place::Bytes(range()?),
            "unzipped" => Place::Unzipped(range()?),
            "floats" => Place::Floats(range()?),
            "row" => Place::Row(numbers.parse::<u64>().ok()?.checked_sub(1)?),
            "batch" => pair().map(|(start, row)| Place::Batch(start, row))?,
            _ => return None,
        };
        Some((&location[..at], place, name))
    })
}

/// The file that a location is, or is in.
pub fn container(location: &str) -> &str {
    parse(location).map_or(location, |(file, ..)| file)
}

/// The name that a location has in its archive, if it is in one.
pub(crate) fn member_name(location: &str) -> Option<&str> {
    let (file, place, name) = parse(location)?;
    let is_archive = [".tar", ".tar.gz", ".tgz"].iter().any(|end| file.ends_with(end));
    (is_archive && matches!(place, Place::Bytes(_) | Place::Unzipped(_))).then_some(name)
}

/// Rows that are cheap to read together, and costly to read apart.
pub struct Neighbourhood<'a> {
    /// The same for all of them.
    pub key: (&'a str, u64),
    /// The part of the cache that this one row takes.
    pub share_of_cache: f64,
}

/// `None` if the row is as cheap to read alone.
pub fn neighbourhood(location: &str) -> Option<Neighbourhood<'_>> {
    // Tables of audio are usually written 100 rows at a time, and a clip is seldom over 500 KB.
    const RUN_ROWS: u64 = 128;
    const SHARE_OF_A_CELL: f64 = 1.0 / 512.0;
    let (file, place, _) = parse(location)?;
    let (part, share_of_cache) = match place {
        Place::Bytes(_) | Place::Floats(_) => return None,
        // Half of the cache is left for the shards that come next.
        Place::Unzipped(range) => {
            (0, 2.0 * (range.end - range.start) as f64 / UNZIPPED_BYTES as f64)
        }
        Place::Row(row) => (row / RUN_ROWS, SHARE_OF_A_CELL),
        Place::Batch(start, _) => (start, SHARE_OF_A_CELL),
    };
    Some(Neighbourhood { key: (file, part), share_of_cache })
}

/// `None` if the location is an ordinary file's.
pub(crate) fn start_opening(storage: &Storage, location: &str, head_bytes: u64) -> Option<Opening> {
    let (file, place, name) = parse(location)?;
    if let Place::Bytes(range) = place {
        return Some(storage.start_opening_part(file, range, head_bytes));
    }
    let (storage, location, column) = (storage.clone(), file.to_string(), name.to_string());
    Some(Opening::Later(Box::new(move || {
        let file = open(&storage, &location)?;
        let stamp = file.stamp();
        let inner = match place {
            Place::Unzipped(range) => unzipped(&file, &location)?.member(range),
            Place::Floats(range) => waveform(&file, &location, range, &column),
            place => guarded(|| cell(file, &location, &place, &column)).map_err(as_io),
        };
        Ok(inner?.with_stamp(stamp))
    })))
}

/// It goes through `storage` each time, which may forbid it.
fn open(storage: &Storage, location: &str) -> io::Result<Arc<Reader>> {
    static START: PerProcess<Instant> = PerProcess::new(Instant::now);
    if !is_s3(location) {
        return storage.open(location).map(Arc::new);
    }
    storage.object(location)?;
    let key = (location.into(), START.elapsed().as_secs() / OBJECT_LIFE_S);
    OBJECTS.get(key, || Ok((storage.start_opening(location, 8).wait()?.into(), 0)))
}

/// A gzipped file's content.
pub(super) fn unzipped(file: &Arc<Reader>, location: &str) -> io::Result<Arc<Reader>> {
    UNZIPPED.get((location.into(), file.identity()), || {
        gzip::spool(file)
            .map(|content| (content.size(), content))
            .map(|(size, it)| (it.into(), size))
    })
}

/// It is kept as a cell is, since each segment of a long one would read it again.
fn waveform(file: &Reader, location: &str, range: Range<u64>, name: &str) -> io::Result<Reader> {
    let key = ((location.to_string(), file.identity()), name.to_string(), range.start);
    let files = CELLS.get(key, || -> io::Result<_> {
        let wav = floats::as_wav(file, range, name)?;
        let bytes = wav.len() as u64;
        Ok((Files::from([Some(wav)]), bytes))
    })?;
    Ok(Reader::of_bytes(files[0].clone().unwrap_or_default()))
}

fn cell(file: Arc<Reader>, location: &str, place: &Place, column: &str) -> TableResult<Reader> {
    let key = (location.to_string(), file.identity());
    let identity =
        key.1.map(|it| XxHash3_128::oneshot(format!("{it} {place:?} {column}").as_bytes()));
    let table = TABLES.get(key.clone(), || -> TableResult<_> {
        let copied = if gzip::is_gzip(&file)? { file.size() } else { 0 };
        Ok((TableFile::open(file, location)?, copied))
    })?;
    let cached = |first: u64, read: &dyn Fn() -> TableResult<Vec<Option<Bytes>>>| {
        CELLS.get((key, column.into(), first), || -> TableResult<_> {
            let files = read()?;
            let bytes = files.iter().flatten().map(|file| file.len() as u64).sum();
            Ok((files.into(), bytes))
        })
    };
    let (files, index) = match (&table, place) {
        (TableFile::Parquet(file), &Place::Row(row)) => {
            let run = file.run_of(row, column)?;
            (cached(run.start, &|| file.files(run.clone(), column))?, row - run.start)
        }
        (TableFile::Ipc(file), &Place::Batch(start, row)) => {
            (cached(start, &|| file.files(start, column))?, row)
        }
        _ => return Err("the file changed while it was being read".into()),
    };
    let bytes = files.get(index as usize).cloned().flatten().ok_or("the row holds no audio")?;
    Ok(Reader::of_known_bytes(bytes, identity))
}

/// An outage stays one, however the libraries wrapped it.
fn as_io(error: Box<dyn std::error::Error + Send + Sync>) -> io::Error {
    let mut causes =
        std::iter::successors(Some(&*error as &dyn std::error::Error), |it| it.source());
    match causes.any(|cause| cause.downcast_ref().is_some_and(is_outage)) {
        true => io::Error::new(OUTAGE, error),
        false => io::Error::other(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_reads_back_and_other_names_are_left_alone() {
        let member = of_bytes("/a #1/s.tar", false, 512, 7, "x#row=1/y.wav");
        assert_eq!(parse(&member), Some(("/a #1/s.tar", Place::Bytes(512..519), "x#row=1/y.wav")));
        assert_eq!(
            parse(&of_row("s3://b/t", 0, "audio")),
            Some(("s3://b/t", Place::Row(0), "audio"))
        );
        for name in
            ["/take #2.wav", "/a#row=1.wav", "/a#row=0/b", "/a#bytes=1+18446744073709551615/b"]
        {
            assert_eq!(container(name), name);
        }
    }
}
