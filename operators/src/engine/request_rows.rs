//! Makes each of a flow's requests a batch of one row.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, LargeStringArray, RecordBatch,
    StructArray, UInt32Array, new_null_array,
};
use arrow::compute::take_record_batch;
use arrow::datatypes::DataType;
use datafusion::error::Result as PlanResult;
use pipeline_datasets::input::column::INPUT_COLUMNS;
use pipeline_datasets::{Columns, Manifest, column, epoch_order};
use pipeline_flow::{Flow, Input, Order, Prompt};
use serde_json::Value;

use super::{LoadedSteps, read_input};
use crate::columns::{batch, named, set, with_column};
use crate::error::{Error, Result};
use crate::steps::infer::REQUEST;
use crate::threads::blocking;

/// Requests are all made ready before the first arrives, so that making them is no part of any latency.
const MAX_REQUESTS: u64 = 1 << 22;

/// The requests in the source's order, in its groups.
pub(super) async fn request_groups(
    flow: &Flow,
    steps: &LoadedSteps,
) -> Result<Vec<Vec<RecordBatch>>> {
    let (manifest, prompts) = match &flow.source.input {
        Input::Prompts(prompts) if prompts.is_empty() => {
            return Err(Error::Settings("there are no prompts".into()));
        }
        Input::Prompts(prompts) => {
            let columns = steps.columns().clone();
            (blocking(move || template(&columns)).await?, Some(prompts))
        }
        _ => (read_input(flow, steps).await?, None),
    };
    let count = prompts.map_or(manifest.len(), |prompts| prompts.len()) as u32;
    let groups = match &flow.source.order {
        Order::Listed(groups) => groups.to_vec(),
        Order::Epochs { epochs, .. } if epochs.end.saturating_mul(count.into()) > MAX_REQUESTS => {
            return Err(Error::Settings(format!("a run has at most {MAX_REQUESTS} requests")));
        }
        Order::Epochs { epochs, shuffle_seed } => {
            let numbers = |epoch| {
                let rows = epoch_order(count, *shuffle_seed, epoch);
                rows.into_iter().map(|row| epoch as u32 * count + row).collect()
            };
            epochs.clone().map(numbers).collect()
        }
    };
    let mut places = 0..;
    let mut request = |number: u32| {
        let row = match prompts {
            Some(prompts) => prompt_row(&prompts[(number % count) as usize], &manifest)?,
            None => take_record_batch(manifest.rows(), &UInt32Array::from(vec![number % count]))?,
        };
        let place = UInt32Array::from_iter(places.by_ref().take(1).map(Some));
        with_column(&repeated(row, number / count)?, REQUEST, Arc::new(place))
    };
    let requests = groups.into_iter().map(|group| group.into_iter().map(&mut request).collect());
    requests.collect::<PlanResult<_>>().map_err(Error::from_engine)
}

/// A row that comes round again has a new id, and so a new seed.
fn repeated(row: RecordBatch, round: u32) -> PlanResult<RecordBatch> {
    if round == 0 {
        return Ok(row);
    }
    let id = format!("{}#{}", row[column::ID].as_string::<i64>().value(0), round + 1);
    with_column(&row, column::ID, text(&id))
}

/// One prompt, read as a job would read it, so that it has the default voice and every column.
fn template(columns: &Columns) -> Result<Manifest> {
    let write = || {
        let mut file = tempfile::Builder::new().suffix(".jsonl").tempfile()?;
        writeln!(file, r#"{{"text": "a prompt"}}"#).map(|()| file)
    };
    let file = write().map_err(|error| Error::Storage(format!("a temporary file: {error}")))?;
    Ok(Manifest::open_for_models(file.path(), columns, 1)?)
}

fn text(text: &str) -> ArrayRef {
    Arc::new(LargeStringArray::from(vec![text]))
}

fn prompt_row(prompt: &Prompt, template: &Manifest) -> PlanResult<RecordBatch> {
    let cell = |value: &Value| match value {
        Value::Null => new_null_array(&DataType::LargeUtf8, 1),
        Value::Bool(flag) => Arc::new(BooleanArray::from(vec![*flag])),
        Value::String(words) => text(words),
        _ if value.is_i64() => Arc::new(Int64Array::from(vec![value.as_i64()])),
        _ if value.is_f64() => Arc::new(Float64Array::from(vec![value.as_f64()])),
        other => text(&other.to_string()),
    };
    let mut columns = named(template.rows());
    set(&mut columns, column::ID, text(&prompt.id));
    set(&mut columns, column::TEXT, text(&prompt.text));
    set(&mut columns, column::LINE, new_null_array(&DataType::UInt64, 1));
    if !prompt.columns.is_empty() {
        let own = prompt.columns.iter().map(|(name, value)| (name.clone(), cell(value)));
        set(&mut columns, INPUT_COLUMNS, Arc::new(StructArray::from(batch(own.collect())?)));
    }
    batch(columns)
}
