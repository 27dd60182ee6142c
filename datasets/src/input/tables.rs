//! Which files of a folder or a pattern are the shards of one table.

use super::folder::Found;
use super::series::Series;
use super::source::Source;
use super::tars::has_tar_extension;
use crate::error::Cause;
use crate::manifest::Columns;
use crate::storage::Storage;

const TEXT_EXTENSIONS: [&str; 4] = ["jsonl", "ndjson", "csv", "tsv"];

/// The kinds of file, by how surely each holds rows. Only the first kind that is there is read, since
/// a folder often has a copy in another form, or a file that describes the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    Columnar,
    Text,
    /// It may as well be settings.
    Json,
    Unknown,
}

impl Form {
    /// `None` for audio, which no table is.
    fn of(file: &Found) -> Option<Self> {
        let name = file.name.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        let extension = name.trim_end_matches(".gz").rsplit_once('.').unwrap_or_default().1;
        Some(match () {
            _ if file.is_audio() || has_tar_extension(&name) => return None,
            _ if file.is_shard() => Self::Columnar,
            // Tools mark their own notes so.
            _ if name.starts_with('_') => Self::Unknown,
            _ if TEXT_EXTENSIONS.contains(&extension) || name.ends_with(".json.gz") => Self::Text,
            _ if extension == "json" => Self::Json,
            _ => Self::Unknown,
        })
    }
}

pub(super) struct Tables {
    files: Vec<Found>,
    /// The first file that may hold rows and is not read.
    left_out: Option<String>,
}

/// `None` if it holds no table.
pub(super) fn of_folder(files: Vec<Found>) -> Result<Option<Tables>, Cause> {
    choose(files, Form::Json, Form::Text)
}

/// What a pattern matches may have any extension, as lists of prompts do.
pub(super) fn of_pattern(files: Vec<Found>) -> Result<Option<Tables>, Cause> {
    choose(files, Form::Unknown, Form::Unknown)
}

/// No form after `last_read` is read, and none after `last_missed` is worth a warning.
fn choose(files: Vec<Found>, last_read: Form, last_missed: Form) -> Result<Option<Tables>, Cause> {
    let mut faults = files.iter().filter_map(|file| Some((&file.name, file.error.as_ref()?)));
    if let Some((name, cause)) = faults.next() {
        return Err(format!("{name}: {cause}").into());
    }
    let best = files.iter().filter_map(Form::of).min().filter(|form| *form <= last_read);
    let (files, others): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|file| Form::of(file) == best);
    let is_missed = |file: &Found| Form::of(file).is_some_and(|form| form <= last_missed);
    let left_out = others.into_iter().find(is_missed).map(|file| file.name);
    Ok(best.map(|_| Tables { files, left_out }))
}

impl Tables {
    pub(super) fn open(
        self,
        storage: &Storage,
        root: &str,
        columns: &Columns,
    ) -> Result<Source, Cause> {
        let first = self.files[0].name.clone();
        let mut source = Series::open(storage, root, self.files, columns)?;
        if let Some(name) = self.left_out {
            source.description.warn(format!(
                "the rows are those of files like {first}, and {name} is not read; to read such files, name one or give a pattern"
            ));
        }
        Ok(source)
    }
}
