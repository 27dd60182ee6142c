//! Whether a job that an earlier release began would go on with rows like those that it has.

use std::collections::{BTreeMap, HashSet};

use arrow::array::{AsArray, RecordBatch};
use pipeline_datasets::column::ID;
use pipeline_datasets::output::{Folder, JobFile, Receipt};

use super::prepare::Prepared;
use super::table::renames_own_columns;
use crate::error::{Error, Result};

/// The [`JobFile::revision`] of new jobs.
pub(super) const REVISION: u32 = 1;

/// What would differ between the shards that are `done` and new ones, if anything.
pub(super) fn difference(
    prepared: &Prepared,
    folder: &Folder,
    file: &JobFile,
    done: &BTreeMap<u64, Receipt>,
) -> Result<Option<String>> {
    let Prepared { settings, input, .. } = prepared;
    let embeds_audio = settings.embed_media && settings.audio_format.is_some();
    let is_cropped = settings.features.max_length.is_some();
    let fault = match file.revision {
        REVISION => return Ok(None),
        later if later > REVISION => return Ok(Some("a later release began it".into())),
        _ if settings.has_tars() => "wrote other keys in its samples' JSON",
        _ if embeds_audio && (is_cropped || renames_own_columns(input.schema())) => {
            "described the input's audio as if it were the embedded audio"
        }
        _ if input.has_revised_spans() => "took other offsets or sounds from this input",
        _ if has_misjudged_rows(prepared, folder, file, done)? => {
            "tested --where on stated durations that are wrong"
        }
        _ => return Ok(None),
    };
    Ok(Some(format!("an earlier release began it, and {fault}")))
}

/// Whether a shard has a row that `--where` now drops, or lacks one that it now keeps.
fn has_misjudged_rows(
    prepared: &Prepared,
    folder: &Folder,
    file: &JobFile,
    done: &BTreeMap<u64, Receipt>,
) -> Result<bool> {
    let Prepared { filter, input, .. } = prepared;
    if !filter.reads_stated_duration() {
        return Ok(false);
    }
    let shards = done.last_key_value().map_or(0, |(last, _)| last + 1);
    for (index, piece) in (0..shards).zip(input.pieces(file.shard_rows)) {
        if !done.contains_key(&index) {
            continue;
        }
        let table = folder.required_shard(index)?.rows()?;
        if is_misjudged(prepared, &piece?.rows(), &table).map_err(Error::from_engine)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_misjudged(
    prepared: &Prepared,
    rows: &RecordBatch,
    table: &RecordBatch,
) -> datafusion::error::Result<bool> {
    let written: HashSet<&str> = table[ID].as_string::<i32>().iter().flatten().collect();
    let ids = rows[ID].as_string::<i64>();
    let is_lost = |&row: &u32| !written.contains(ids.value(row as usize));
    let filter = &prepared.filter;
    Ok(filter.wrongly_dropped(rows)?.iter().any(is_lost) || filter.has_wrongly_kept(table)?)
}
