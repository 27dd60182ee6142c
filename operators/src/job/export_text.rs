//! Warns of an export in which no row has a text, and says which column might be it.
//!
//! The input's first rows usually show that before any work is done. Otherwise the shards do, at the end.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use pipeline_datasets::column;
use pipeline_datasets::input::column::INPUT_COLUMNS;
use pipeline_datasets::output::table;
use pipeline_flow::Format;

use super::prepare::Prepared;
use crate::columns::{Named, named};
use crate::error::Result;
use crate::threads::blocking;

/// So many of an input's first rows tell whether it has texts.
const JUDGED_ROWS: usize = 1024;
/// Parts of the names of columns that hold what is said, the likeliest first.
const TEXT_WORDS: [&str; 9] = [
    "transcri",
    "text",
    "sentence",
    "caption",
    "utterance",
    "translation",
    "hyp",
    "script",
    "lyric",
];
const NAMED_COLUMNS: usize = 3;

/// A column that may hold the text.
struct Candidate {
    name: String,
    /// Whether a step of this job makes it. Otherwise it is the input's.
    is_output: bool,
}

/// It holds the job while a warning may yet be due.
pub(super) struct TextCheck(Option<Arc<Prepared>>);

impl TextCheck {
    pub(super) async fn before_writing(prepared: &Arc<Prepared>) -> Result<Self> {
        let format = prepared.settings.format;
        // Pictures and videos need no text, and subtitles have their own.
        if format == Format::Parquet || format.has_subtitles() || prepared.settings.writes_frames {
            return Ok(Self(None));
        }
        let job = Arc::clone(prepared);
        let Some(warning) = blocking(move || judge_input(&job)).await? else {
            return Ok(Self(Some(Arc::clone(prepared))));
        };
        prepared.engine.notices()(warning);
        Ok(Self(None))
    }

    /// The job has finished, so a shard that can't be read now is no reason to fail it.
    pub(super) async fn after_writing(self, shards: u64) {
        let Some(prepared) = self.0 else { return };
        let notify = Arc::clone(prepared.engine.notices());
        if let Ok(Some(warning)) = blocking(move || judge_shards(&prepared, shards)).await {
            notify(warning);
        }
    }
}

/// The warning, if the job's first rows have no text and no step gives them one.
fn judge_input(prepared: &Prepared) -> Result<Option<String>> {
    let outputs = prepared.outputs.clone();
    if outputs.iter().any(|(name, _)| name == table::TEXT) {
        return Ok(None);
    }
    let Some(first) = prepared.pieces(JUDGED_ROWS).next().transpose()? else { return Ok(None) };
    let rows = first.rows();
    let has_good_rows = rows[column::ERROR].null_count() > 0;
    if !has_good_rows || has_text(&rows[column::TEXT]) {
        return Ok(None);
    }
    let is_certain = prepared.input.description().columns.text.is_none()
        || rows.num_rows() as u64 >= prepared.input.estimated_rows();
    let opening = match is_certain {
        true => "no row of this export will have a text".into(),
        false => format!("none of the first {} rows of this export has a text", rows.num_rows()),
    };
    let own = named(&RecordBatch::from(rows[INPUT_COLUMNS].as_struct()));
    let candidates = candidates(outputs, own);
    let remedy = candidates.first().map(|Candidate { name, is_output }| match is_output {
        true => format!(
            "add --step {0}, or in a job file a last step with set = {{ text = {1:?} }}",
            in_shell(&format!("set text = {}", in_sql(name))),
            in_sql(name)
        ),
        false => format!("add --text-column {}", in_shell(name)),
    });
    let remedy = remedy.map(|remedy| format!("{remedy}, and run it with --overwrite"));
    Ok(Some(warning(&opening, &candidates, remedy)))
}

/// The warning, if the finished job has good rows, and none of them has a text.
fn judge_shards(prepared: &Prepared, shards: u64) -> Result<Option<String>> {
    let mut example = None;
    for index in 0..shards {
        let rows = prepared.folder.required_shard(index)?.rows()?;
        if rows.column_by_name(table::TEXT).is_some_and(has_text) {
            return Ok(None);
        }
        example = example.or((rows[table::ERROR].null_count() > 0).then_some(rows));
    }
    let Some(rows) = example else { return Ok(None) };
    let candidates = candidates(Named::new(), named(&rows));
    let remedy = candidates.first().map(|Candidate { name, .. }| {
        let folder = in_shell(prepared.folder.root());
        let format = serde_json::json!(prepared.settings.format);
        let format = format.as_str().unwrap_or_default();
        format!(
            "run: pipeline run {folder} --text-column {} --format {format} --output NEW",
            in_shell(name)
        )
    });
    Ok(Some(warning("no row of this export has a text", &candidates, remedy)))
}

fn warning(opening: &str, candidates: &[Candidate], remedy: Option<String>) -> String {
    let Some(remedy) = remedy else {
        return format!("{opening}, and no other column looks like one");
    };
    let names = candidates.iter().take(NAMED_COLUMNS).map(|column| format!("`{}`", column.name));
    let which = if candidates.len() > 1 { "the first" } else { "it" };
    format!(
        "{opening}. It may be in {}; to export {which}, {remedy}",
        Vec::from_iter(names).join(" or ")
    )
}

/// The columns of text that are named as a transcript is, and then those that hold several words.
fn candidates(outputs: Named, own: Named) -> Vec<Candidate> {
    let outputs = outputs.into_iter().map(|column| (column, true));
    let all = outputs.chain(own.into_iter().map(|column| (column, false)));
    let ranked = all.filter_map(|((name, values), is_output)| {
        // An output has no values yet.
        let may_hold_text = values.data_type().is_string() && (is_output || has_text(&values));
        let is_ours = table::NAMES.contains(&name.as_str()) && name != table::TEXT;
        let rank = rank(&name, &values).filter(|_| may_hold_text && !is_ours)?;
        Some((rank, Candidate { name, is_output }))
    });
    let mut ranked = Vec::from_iter(ranked);
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, candidate)| candidate).collect()
}

/// The lower it is, the likelier the column is the text.
fn rank(name: &str, values: &ArrayRef) -> Option<usize> {
    let name = name.to_lowercase();
    if name.ends_with("_id")
        || ["path", "file", "source_text"].iter().any(|word| name.contains(word))
    {
        return None;
    }
    let by_name = TEXT_WORDS.iter().position(|word| name.contains(word));
    let is_prose = || any_text(values, |text| text.contains(' ') && !text.starts_with(['{', '[']));
    by_name.or_else(|| is_prose().then_some(TEXT_WORDS.len()))
}

fn has_text(values: &ArrayRef) -> bool {
    any_text(values, |text| !text.is_empty())
}

fn any_text(values: &ArrayRef, is_wanted: fn(&str) -> bool) -> bool {
    let Ok(texts) = cast(values, &DataType::LargeUtf8) else { return false };
    texts.as_string::<i64>().iter().flatten().map(str::trim).any(is_wanted)
}

fn in_sql(name: &str) -> String {
    let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
    if is_plain { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

fn in_shell(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', "'\\''")) }
}
