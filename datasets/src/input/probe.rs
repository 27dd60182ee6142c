//! What rows' files hold, found on many threads, and once for all the rows that share a file.

use std::collections::{HashMap, HashSet};
use std::io;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::Float64Type;
use parking_lot::Mutex;
use pipeline_audio::{Info, Span};

use super::{container, held_file};
use crate::column::{DURATION, ERROR, OFFSET, PATH};
use crate::storage::{Recording, Storage, Witnesses, is_outage, is_s3, tells_of_unreachable};
use crate::threads::map_on_threads;

const HEAD_BYTES: u64 = 32 << 10;
const OBJECTS_AT_ONCE: usize = 32;
const MAX_REMEMBERED: usize = 1 << 16;
const MAX_WITNESSES: usize = 64;

/// A file's own fault is the inner error. The outer one is an outage, which would befall any file.
pub(crate) type Outcome<T> = Result<Result<T, String>, String>;

pub struct Prober {
    storage: Storage,
    /// [`Info::probe`] or [`Info::count`].
    measure: fn(&Recording) -> Result<Info, pipeline_audio::Error>,
    pub(crate) threads: usize,
    known: Mutex<HashMap<String, Result<Info, String>>>,
    witnesses: Mutex<Witnesses>,
}

pub(crate) fn span_of(rows: &RecordBatch, row: usize) -> Span {
    let seconds = |name: &str| {
        rows[name].is_valid(row).then(|| rows[name].as_primitive::<Float64Type>().value(row))
    };
    Span { offset: seconds(OFFSET).unwrap_or(0.0), duration: seconds(DURATION) }
}

/// Whether a file's content is audio, whatever its name.
pub(super) fn is_audio(storage: &Storage, location: &str) -> bool {
    storage.open(location).is_ok_and(|file| Info::probe(Recording::new(file).source()).is_ok())
}

impl Prober {
    /// Unless it `is_exact`, it reads only headers, and some lengths are estimates.
    pub fn new(storage: &Storage, is_exact: bool, threads: Option<usize>) -> Self {
        Self {
            storage: storage.clone(),
            measure: if is_exact {
                |it| Info::count(it.source())
            } else {
                |it| Info::probe(it.source())
            },
            threads: threads.unwrap_or(std::thread::available_parallelism().map_or(1, usize::from)),
            known: Mutex::default(),
            witnesses: Mutex::default(),
        }
    }

    /// Reads a row's file, whether that travels with the row or is named by it.
    pub(crate) fn read_row<T>(
        &self,
        rows: &RecordBatch,
        row: usize,
        read: impl FnOnce(&Recording) -> Result<T, pipeline_audio::Error>,
    ) -> Outcome<T> {
        match held_file(rows, row) {
            Some(file) => Ok(read(&Recording::new(file)).map_err(|error| error.to_string())),
            None => self.read(rows[PATH].as_string::<i64>().value(row), read),
        }
    }

    fn read<T>(
        &self,
        location: &str,
        read: impl FnOnce(&Recording) -> Result<T, pipeline_audio::Error>,
    ) -> Outcome<T> {
        let fault = |error: io::Error| match is_outage(&error) {
            true => Err(format!("{location}: {error}")),
            false => Ok(Err(error.to_string())),
        };
        let recording = match self.storage.start_opening(location, HEAD_BYTES).wait() {
            Ok(file) => Recording::new(file),
            Err(error) => return fault(error),
        };
        let result = read(&recording).map_err(|error| error.to_string());
        recording.take_fault().map_or(Ok(result), fault)
    }

    /// Fails if some of `paths` were missing only because their storage has gone away meanwhile.
    fn confirm_absences(
        &self,
        paths: &[&str],
        infos: &[Result<Info, String>],
    ) -> Result<(), String> {
        let mut witnesses = self.witnesses.lock();
        let mut absent = Vec::new();
        for (path, info) in paths.iter().zip(infos) {
            match info {
                Ok(_) => witnesses.opened.insert(0, container(path).into()),
                Err(cause) if tells_of_unreachable(cause) => absent.push(container(path).into()),
                Err(_) => {}
            }
            witnesses.opened.truncate(MAX_WITNESSES);
        }
        if witnesses.opened.is_empty() {
            return Ok(());
        }
        witnesses.confirm_absence(&self.storage, &absent).map_err(|error| error.to_string())
    }

    /// For each row, what its span holds, or why it fails.
    pub fn probe(&self, rows: &RecordBatch) -> Result<Vec<Result<Info, String>>, String> {
        let (paths, errors) = (rows[PATH].as_string::<i64>(), rows[ERROR].as_string::<i64>());
        let mut known = self.known.lock();
        if known.len() > MAX_REMEMBERED {
            known.clear();
        }
        let ok_rows = (0..rows.num_rows()).filter(|&row| errors.is_null(row));
        let (held, named): (Vec<_>, Vec<_>) =
            ok_rows.partition(|&row| held_file(rows, row).is_some());
        let measured =
            map_on_threads(&held, self.threads, |&row| self.read_row(rows, row, self.measure))?;
        let held: HashMap<usize, _> = held.into_iter().zip(measured).collect();
        let mut seen = HashSet::new();
        let new: Vec<&str> = named
            .into_iter()
            .map(|row| paths.value(row))
            .filter(|it| !known.contains_key(*it) && seen.insert(*it))
            .collect();
        let is_remote = new.first().is_some_and(|path| is_s3(path));
        let threads = self.threads.max(if is_remote { OBJECTS_AT_ONCE } else { 1 });
        let infos = map_on_threads(&new, threads, |path| self.read(path, self.measure))?;
        self.confirm_absences(&new, &infos)?;
        known.extend(new.into_iter().map(String::from).zip(infos));
        let of_row = |row: usize| match errors.is_valid(row) {
            true => Err(errors.value(row).into()),
            false => held
                .get(&row)
                .unwrap_or_else(|| &known[paths.value(row)])
                .clone()?
                .within(span_of(rows, row))
                .map_err(|it| it.to_string()),
        };
        Ok((0..rows.num_rows()).map(of_row).collect())
    }
}
