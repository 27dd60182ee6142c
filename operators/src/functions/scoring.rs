//! `wer`, `cer` and `normalize_text`, and how they and the aggregates read their arguments.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, LargeStringArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_datafusion_err};
use datafusion::error::Result;
use pipeline_transcript::{Normalizer, Unit, error_rate};

use super::scalar::{Parameters, Scalar};

pub(super) const PAIR: Parameters = Parameters {
    usage: "(reference, hypothesis [, normalizer]), each of which is text",
    accepts: |kinds| are_texts_and_normalizer(kinds, 2),
};
const TEXT: Parameters = Parameters {
    usage: "(text [, normalizer]), each of which is text",
    accepts: |kinds| are_texts_and_normalizer(kinds, 1),
};

pub(super) fn all() -> Vec<Scalar> {
    let wer = Scalar::new("wer", PAIR, DataType::Float64, |pairs| rates(pairs, Unit::Word));
    let cer = Scalar::new("cer", PAIR, DataType::Float64, |pairs| rates(pairs, Unit::Character));
    let normalize = Scalar::new("normalize_text", TEXT, DataType::Utf8, normalized);
    vec![
        wer.with_check_of_constant(2, check_normalizer),
        cer.with_check_of_constant(2, check_normalizer),
        normalize.with_check_of_constant(1, check_normalizer),
    ]
}

/// A column of spoken digits may have been read as numbers, so any single value passes for a text.
fn are_texts_and_normalizer(kinds: &[&DataType], count: usize) -> bool {
    let Some((texts, rest)) = kinds.split_at_checked(count) else { return false };
    texts.iter().all(|kind| !kind.is_nested())
        && rest.len() <= 1
        && rest.iter().all(|kind| kind.is_string() || kind.is_null())
}

/// A misspelt name would otherwise fail each of a job's rows, after its models had run.
fn check_normalizer(name: &ScalarValue) -> Result<()> {
    name.try_as_str().flatten().map(normalizer_named).transpose().map(drop)
}

fn normalizer_named(name: &str) -> Result<Normalizer> {
    name.parse().map_err(|error| plan_datafusion_err!("{error}"))
}

fn texts_of(values: &ArrayRef) -> Result<LargeStringArray> {
    Ok(cast(values, &DataType::LargeUtf8)?.as_string().clone())
}

/// Each row's normalizer, which is the default if the call has no `names`.
fn normalizers(names: Option<&ArrayRef>, rows: usize) -> Result<Vec<Option<Normalizer>>> {
    let Some(names) = names else { return Ok(vec![Some(Normalizer::default()); rows]) };
    texts_of(names)?.iter().map(|name| name.map(normalizer_named).transpose()).collect()
}

/// Scores each row of a call that takes a [`PAIR`]. A row with a null has no score.
pub(super) fn score_pairs<T>(
    arguments: &[ArrayRef],
    unit: Unit,
    score: fn(&str, &str, Unit, Normalizer) -> T,
) -> Result<Vec<Option<T>>> {
    let references = texts_of(&arguments[0])?;
    let hypotheses = texts_of(&arguments[1])?;
    let normalizers = normalizers(arguments.get(2), references.len())?;
    let rows = references.iter().zip(&hypotheses).zip(normalizers);
    let scores = rows.map(|((reference, hypothesis), normalizer)| {
        Some(score(reference?, hypothesis?, unit, normalizer?))
    });
    Ok(scores.collect())
}

fn rates(arguments: &[ArrayRef], unit: Unit) -> Result<ArrayRef> {
    Ok(Arc::new(Float64Array::from(score_pairs(arguments, unit, error_rate)?)))
}

fn normalized(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let texts = texts_of(&arguments[0])?;
    let rows = texts.iter().zip(normalizers(arguments.get(1), texts.len())?);
    let normalized = rows.map(|(text, normalizer)| Some(normalizer?.apply(text?)));
    Ok(Arc::new(StringArray::from_iter(normalized)))
}
