//! Joins the results that a stage streamed for each row into one value.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, UInt64Array, make_array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::compute::take;
use arrow::datatypes::DataType;
use arrow::error::Result;

/// Each row has the next `counts[row]` of the `results`, whose nulls must hold no items. Text, bytes
/// and lists are concatenated. For any other type, the last value is kept.
pub(super) fn joined(results: ArrayRef, counts: &[usize]) -> Result<ArrayRef> {
    if counts.iter().all(|&count| count == 1) {
        return Ok(results);
    }
    let mut end = 0;
    let place = |count: &usize| {
        end += count;
        end - count..end
    };
    let rows = Vec::from_iter(counts.iter().map(place));
    let last_value = |row: &Range<usize>| row.clone().rfind(|&result| results.is_valid(result));
    if !matches!(results.data_type(), DataType::Utf8 | DataType::Binary | DataType::List(_)) {
        let places = rows.iter().map(|row| Some(last_value(row)? as u64));
        return take(&results, &UInt64Array::from_iter(places), None);
    }
    // A row's results lie side by side, so leaving out the offsets between them joins them.
    let data = results.to_data();
    let offsets = data.buffer::<i32>(0);
    let bounds = [0].into_iter().chain(rows.iter().map(|row| row.end));
    let mut buffers = data.buffers().to_vec();
    buffers[0] = Buffer::from_vec(bounds.map(|bound| offsets[bound]).collect());
    let nulls = NullBuffer::from_iter(rows.iter().map(|row| last_value(row).is_some()));
    let joined = data.into_builder().len(rows.len()).offset(0).buffers(buffers).nulls(Some(nulls));
    Ok(make_array(joined.build()?))
}
