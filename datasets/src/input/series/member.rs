//! One file or input of a series, and how it is opened.

use std::path::Path;

use super::partitions::with_partitions;
use crate::column;
use crate::error::Cause;
use crate::input::folder::Found;
use crate::input::listing::HEAD_BYTES;
use crate::input::pattern::is_pattern;
use crate::input::records::{self, Field, Parts, Record, with_own_names};
use crate::input::source::Source;
use crate::input::tars::has_tar_extension;
use crate::input::{NO_ROWS, detect};
use crate::manifest::Columns;
use crate::storage::{Reader, Storage, parent};

/// Gzipped text is usually about this many times its file's size.
const GZIP_RATIO: u64 = 4;

pub(super) struct Member {
    /// Its location, from the folder that all the members are in.
    pub(super) name: String,
    location: String,
    /// If it is not, it may be any input, and has no size.
    pub(super) is_file: bool,
    pub(super) size: u64,
    /// See [`Columns::label`].
    pub(super) label: Option<String>,
}

pub(super) enum Opened {
    Rows(Source),
    /// One failed row stands for it, and says nothing about its columns.
    Truncated(Source),
    /// Tools that write shards may leave some with no rows.
    Empty,
}

impl Opened {
    pub(super) fn into_source(self) -> Option<Source> {
        match self {
            Self::Rows(source) | Self::Truncated(source) => Some(source),
            Self::Empty => None,
        }
    }
}

/// The deepest folder that holds all the locations. It is empty if there is none.
pub(in crate::input) fn common_folder(locations: &[String]) -> &str {
    let Some(first) = locations.first() else { return "" };
    let holds_all = |folder: &&str| locations.iter().all(|location| location.starts_with(folder));
    let mut folders = first.rmatch_indices('/').map(|(slash, _)| &first[..=slash]);
    folders.find(|folder| holds_all(folder) && !is_pattern(folder)).unwrap_or_default()
}

impl Member {
    pub(super) fn of_files(root: &str, files: Vec<Found>) -> Vec<Self> {
        let of_file = |mut file: Found| {
            file.measure(root);
            let location = format!("{}/{}", root.trim_end_matches('/'), file.name);
            Self { name: file.name, location, is_file: true, size: file.size, label: None }
        };
        files.into_iter().map(of_file).collect()
    }

    pub(super) fn of_locations(locations: Vec<String>) -> Vec<Self> {
        let root_len = common_folder(&locations).len();
        let of_location = |location: String| {
            let file = Path::new(&location).metadata().ok().filter(|found| found.is_file());
            Self {
                name: location[root_len..].into(),
                is_file: file.is_some(),
                size: file.map_or(0, |file| file.len()),
                location,
                label: None,
            }
        };
        locations.into_iter().map(of_location).collect()
    }

    /// How much text is parsed to learn its columns. `None` for a tar, which would be read whole.
    pub(super) fn surveyed_bytes(&self) -> Option<u64> {
        let is_gzipped = self.name.ends_with(".gz");
        let as_found = Found { name: self.name.clone(), size: self.size, error: None };
        match () {
            _ if !self.is_file => Some(0),
            _ if has_tar_extension(&self.name) => None,
            _ if as_found.is_shard() => (!is_gzipped).then_some(0),
            _ if is_gzipped => Some((self.size * GZIP_RATIO).min(HEAD_BYTES as u64)),
            _ => Some(self.size.min(HEAD_BYTES as u64)),
        }
    }

    /// `count` is the number of members.
    pub(super) fn open(
        &self,
        storage: &Storage,
        columns: &Columns,
        count: usize,
    ) -> Result<Opened, Cause> {
        let Self { name, location, .. } = self;
        let columns = &Columns { label: self.label.clone(), ..columns.clone() };
        let is_shard =
            count > 1 && name.ends_with(".parquet") && !name.ends_with("metadata.parquet");
        let open = || {
            if !self.is_file {
                return detect::input(storage, location, columns).map(Opened::Rows);
            }
            let reader = storage.start_opening(location, 64 << 10).wait()?;
            if is_shard && is_cut_parquet(&reader)? {
                return failed_row(name, location).map(Opened::Truncated);
            }
            match detect::file(storage, location, reader, columns) {
                Err(cause) if count > 1 && NO_ROWS.contains(&&*cause.to_string()) => {
                    Ok(Opened::Empty)
                }
                source => with_partitions(source?, name).map(Opened::Rows),
            }
        };
        open().map_err(|cause| format!("{name}: {cause}").into())
    }
}

/// A whole Parquet file ends as it starts.
fn is_cut_parquet(file: &Reader) -> std::io::Result<bool> {
    const MARK: &[u8] = b"PAR1";
    let size = file.size();
    Ok(size < 8 || file.read_range(0..4)? == MARK && file.read_range(size - 4..size)? != MARK)
}

fn failed_row(name: &str, location: &str) -> Result<Source, Cause> {
    let records = || {
        let cells = [(column::ID, Some(name)), (column::PATH, None), (column::TEXT, None)];
        std::iter::once(Record {
            fields: cells.map(|(key, text)| Field::text(key, text)).into(),
            location: Some(location.into()),
            error: Some("the Parquet file is truncated, and its rows are lost".into()),
            ..Record::default()
        })
    };
    let columns = with_own_names(&Columns::default());
    let (rows, description) =
        records::read_all("Parquet", records, parent(location), &columns, Parts::default())?;
    Ok(Source::held(rows, description))
}
