//! Whether a job that an earlier release began would go on with rows like those that it has.

use std::collections::{BTreeMap, HashSet};

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{FieldRef, Int64Type};
use pipeline_audio::{FeatureKind, Features};
use pipeline_datasets::column::{DURATION, ID, PATH};
use pipeline_datasets::input::Prober;
use pipeline_datasets::output::table::{NUM_SAMPLES, SAMPLE_RATE};
use pipeline_datasets::output::{Folder, JobFile, Receipt};

use super::prepare::Prepared;
use crate::chain::Stage;
use crate::error::{Error, Result};
use crate::shard::table::{before_decoding, renames_own_columns};
use crate::sql_steps::Filter;
use crate::steps::infer::Infer;
use crate::steps::measure::has_duration_column;

/// The length of Whisper's window, in seconds and in frames.
const WINDOW_S: i64 = 30;
const WINDOW_FRAMES: usize = 3000;
const OTHER_COLUMNS: &str = "gave the input's own columns other types, or left some out";
const NEVER_OPUS: [&str; 7] = ["wav", "flac", "mp3", "sph", "aif", "aiff", "au"];

/// The [`JobFile::revision`] of new jobs, and of older ones that prove to have no [`difference`].
pub(super) const REVISION: u32 = 2;

/// What would differ between the shards that are `done` and new ones, if anything.
pub(super) fn difference(
    prepared: &Prepared,
    file: &JobFile,
    done: &BTreeMap<u64, Receipt>,
) -> Result<Option<String>> {
    let Prepared { settings, input, chain, folder, .. } = prepared;
    let embeds_audio = settings.embed_media && settings.audio_format.is_some();
    let is_cropped = settings.features.max_length.is_some();
    let has_good_rows = done.values().any(|receipt| receipt.tally.rows > receipt.tally.errors);
    let fault = match file.revision {
        REVISION => return Ok(None),
        later if later > REVISION => return Ok(Some("a later release began it".into())),
        _ if done.is_empty() => return Ok(None),
        _ if tests_stated_length_of_new_audio(prepared)? => {
            "tested --where on the input's durations, and not on those of the audio that it made"
        }
        1 if has_other_columns(prepared, file, done)? => OTHER_COLUMNS,
        1 => return Ok(None),
        _ if chain.models().any(Infer::is_built_in_whisper) => {
            "ran Whisper without the voice detector, retries or scores that it has now"
        }
        // Every sample's JSON differs, if only in its `warning`, which was null.
        _ if settings.has_tars() && has_good_rows => "wrote other keys in its samples' JSON",
        _ if embeds_audio && (is_cropped || renames_own_columns(input.schema())) => {
            "described the input's audio as if it were the embedded audio"
        }
        _ if input.has_revised_spans() => "took other offsets or sounds from this input",
        _ if has_other_columns(prepared, file, done)? => OTHER_COLUMNS,
        _ if has_misjudged_rows(prepared, file, done)? => {
            "tested --where on stated durations that are wrong"
        }
        _ if needs_one_window(prepared) && has_long_rows(folder, done)? => {
            "cut clips to Whisper's 30 s, which now takes --segment 30 or --max-length 3000"
        }
        _ if has_read_opus(prepared, file, done)? => "decoded Opus with a decoder that had a fault",
        _ => return Ok(None),
    };
    Ok(Some(format!("an earlier release began it, and {fault}")))
}

/// Whether an earlier release wrote the input's own columns in other types, or wrote others.
pub(super) fn has_other_columns(
    prepared: &Prepared,
    file: &JobFile,
    done: &BTreeMap<u64, Receipt>,
) -> Result<bool> {
    let Some(&index) = done.keys().next().filter(|_| file.revision < REVISION) else {
        return Ok(false);
    };
    let shard = prepared.folder.required_shard(index)?;
    let no_rows = prepared.parents.prepare(RecordBatch::new_empty(prepared.input.schema()));
    let columns =
        no_rows.and_then(|rows| before_decoding(&rows, &[])).map_err(Error::from_engine)?;
    let stored = shard.schema().fields();
    // A name that clashed with one of ours was stored with `input_` before it.
    let is_stored = |((name, values), field): (&(String, ArrayRef), &FieldRef)| {
        field.name().trim_start_matches("input_") == name.trim_start_matches("input_")
            && field.data_type() == values.data_type()
    };
    Ok(!columns.iter().zip(stored).all(is_stored))
}

fn tests_stated_length_of_new_audio(prepared: &Prepared) -> Result<bool> {
    let mut filters = prepared.chain.stages.iter().filter_map(Stage::sql);
    Ok(prepared.chain.makes_audio()
        && filters.any(|sql| sql.reads.contains(DURATION))
        && has_duration_column(&prepared.no_rows()?))
}

/// Whether any row of a finished shard is Opus. Only files whose names allow that are opened.
fn has_read_opus(
    prepared: &Prepared,
    file: &JobFile,
    done: &BTreeMap<u64, Receipt>,
) -> Result<bool> {
    if prepared.input.stored_features().is_some() {
        return Ok(false);
    }
    let prober = Prober::new(&prepared.storage, false, None);
    let may_be_opus = |path: Option<&str>| {
        let extension = path?.rsplit('.').next()?.to_lowercase();
        Some(!NEVER_OPUS.contains(&extension.as_str()))
    };
    for finished in prepared.finished_pieces(file.shard_rows, done) {
        let (_, Some(piece)) = finished? else { break };
        let rows = piece.rows();
        let chosen = rows[PATH].as_string::<i64>().iter().map(may_be_opus).collect();
        let rows = filter_record_batch(&rows, &chosen)
            .map_err(|error| Error::from_engine(error.into()))?;
        let infos = prober.probe(&rows).map_err(Error::Storage)?;
        if infos.iter().flatten().any(|info| info.codec == "opus") {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a clip over 30 s fails, for the job's features or for those that a stage takes.
fn needs_one_window(prepared: &Prepared) -> bool {
    let Prepared { settings, input, chain, .. } = prepared;
    let is_one_window = |features: &Features| {
        matches!(&features.kind, FeatureKind::WhisperMel(mel) if mel.is_one_window)
            && features.max_length.is_none_or(|frames| frames > WINDOW_FRAMES)
    };
    let mut heard = chain.stages.iter().filter_map(|stage| stage.features.as_ref());
    let is_decoded = input.stored_features().is_none();
    is_decoded && (is_one_window(&settings.features) || heard.any(is_one_window))
}

/// Whether a shard has a good row that is longer than Whisper's window.
fn has_long_rows(folder: &Folder, done: &BTreeMap<u64, Receipt>) -> Result<bool> {
    for &index in done.keys() {
        let table = folder.required_shard(index)?.rows()?;
        let counts = |name: &str| table[name].as_primitive::<Int64Type>().iter();
        let mut lengths = counts(NUM_SAMPLES).zip(counts(SAMPLE_RATE));
        if lengths.any(|(samples, rate)| samples > rate.map(|rate| rate * WINDOW_S)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a shard has a row that `--where` now drops, or lacks one that it now keeps.
fn has_misjudged_rows(
    prepared: &Prepared,
    file: &JobFile,
    done: &BTreeMap<u64, Receipt>,
) -> Result<bool> {
    let Prepared { filter, folder, .. } = prepared;
    let Some(filter) = filter.of_stated_durations() else { return Ok(false) };
    for finished in prepared.finished_pieces(file.shard_rows, done) {
        let (receipt, Some(piece)) = finished? else { break };
        let table = folder.required_shard(receipt.shard)?.rows()?;
        if is_misjudged(filter, &piece.rows(), &table).map_err(Error::from_engine)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_misjudged(
    filter: &Filter,
    rows: &RecordBatch,
    table: &RecordBatch,
) -> datafusion::error::Result<bool> {
    let written: HashSet<&str> = table[ID].as_string::<i32>().iter().flatten().collect();
    let ids = rows[ID].as_string::<i64>();
    let is_lost = |&row: &u32| !written.contains(ids.value(row as usize));
    Ok(filter.wrongly_dropped(rows)?.iter().any(is_lost) || filter.has_wrongly_kept(table)?)
}
