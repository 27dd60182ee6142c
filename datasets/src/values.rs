//! Any Arrow array's rows as bytes to hash, and their size. Neither depends on how rows are batched.

use std::ops::Range;

use arrow::array::{Array, ArrayAccessor, ArrayRef, AsArray};
use arrow::datatypes::{ArrowNativeType, DataType};

/// Appends the bytes of the row with this number.
pub type Encoder<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

/// Stored hashes depend on this form, so it may gain types and must not change otherwise.
pub fn encoder(array: &dyn Array) -> Encoder<'_> {
    let value: Encoder<'_> = match array.data_type() {
        DataType::Boolean => {
            let flags = array.as_boolean();
            Box::new(|row, out| out.push(flags.value(row).into()))
        }
        DataType::Utf8 => of_bytes(array.as_string::<i32>()),
        DataType::LargeUtf8 => of_bytes(array.as_string::<i64>()),
        DataType::Utf8View => of_bytes(array.as_string_view()),
        DataType::Binary => of_bytes(array.as_binary::<i32>()),
        DataType::LargeBinary => of_bytes(array.as_binary::<i64>()),
        DataType::BinaryView => of_bytes(array.as_binary_view()),
        DataType::FixedSizeBinary(_) => of_bytes(array.as_fixed_size_binary()),
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            of_lists(lists.value_offsets(), lists.values())
        }
        DataType::LargeList(_) => {
            let lists = array.as_list::<i64>();
            of_lists(lists.value_offsets(), lists.values())
        }
        DataType::Map(..) => of_lists(array.as_map().value_offsets(), array.as_map().entries()),
        DataType::FixedSizeList(_, len) => {
            let len = *len as usize;
            let item = encoder(array.as_fixed_size_list().values());
            Box::new(move |row, out| (row * len..(row + 1) * len).for_each(|at| item(at, out)))
        }
        DataType::Struct(_) => {
            let fields = Vec::from_iter(array.as_struct().columns().iter().map(|of| encoder(of)));
            Box::new(move |row, out| fields.iter().for_each(|field| field(row, out)))
        }
        DataType::Dictionary(..) if array.null_count() < array.len() => {
            let keys = array.as_any_dictionary().normalized_keys();
            let value = encoder(array.as_any_dictionary().values());
            return Box::new(move |row, out| match array.is_valid(row) {
                true => value(keys[row], out),
                false => out.push(0),
            });
        }
        other => match other.primitive_width() {
            Some(width) => {
                let data = array.to_data();
                let bytes = data.buffers()[0].slice(data.offset() * width);
                Box::new(move |row, out| out.extend_from_slice(&bytes[row * width..][..width]))
            }
            None => Box::new(|_, _| ()),
        },
    };
    let nulls = array.nulls();
    Box::new(move |row, out| {
        let is_valid = nulls.is_none_or(|nulls| nulls.is_valid(row));
        out.push(is_valid.into());
        if is_valid {
            value(row, out);
        }
    })
}

fn of_bytes<'a>(values: impl ArrayAccessor<Item: AsRef<[u8]>> + 'a) -> Encoder<'a> {
    Box::new(move |row, out| {
        let value = values.value(row);
        out.extend((value.as_ref().len() as u32).to_le_bytes());
        out.extend_from_slice(value.as_ref());
    })
}

fn of_lists<'a>(offsets: &'a [impl ArrowNativeType], items: &'a dyn Array) -> Encoder<'a> {
    let item = encoder(items);
    Box::new(move |row, out| {
        let places = between(offsets, &(row..row + 1));
        out.extend((places.len() as u32).to_le_bytes());
        places.for_each(|place| item(place, out));
    })
}

fn between(offsets: &[impl ArrowNativeType], rows: &Range<usize>) -> Range<usize> {
    offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
}

/// About how many bytes the values of some rows take.
pub(crate) fn size_of_rows(array: &dyn Array, rows: Range<usize>) -> usize {
    match array.data_type() {
        DataType::Utf8 => between(array.as_string::<i32>().value_offsets(), &rows).len(),
        DataType::LargeUtf8 => between(array.as_string::<i64>().value_offsets(), &rows).len(),
        DataType::Binary => between(array.as_binary::<i32>().value_offsets(), &rows).len(),
        DataType::LargeBinary => between(array.as_binary::<i64>().value_offsets(), &rows).len(),
        DataType::Utf8View => size_of_views(&array.as_string_view().views()[rows]),
        DataType::BinaryView => size_of_views(&array.as_binary_view().views()[rows]),
        DataType::FixedSizeBinary(width) => rows.len() * *width as usize,
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            size_of_rows(lists.values(), between(lists.value_offsets(), &rows))
        }
        DataType::LargeList(_) => {
            let lists = array.as_list::<i64>();
            size_of_rows(lists.values(), between(lists.value_offsets(), &rows))
        }
        DataType::Map(..) => {
            size_of_rows(array.as_map().entries(), between(array.as_map().value_offsets(), &rows))
        }
        DataType::FixedSizeList(_, len) => {
            let len = *len as usize;
            size_of_rows(array.as_fixed_size_list().values(), rows.start * len..rows.end * len)
        }
        DataType::Struct(_) => size_of_columns(array.as_struct().columns(), rows),
        DataType::Dictionary(..) => {
            let values = array.as_any_dictionary().values();
            rows.len() * (size_of_rows(values, 0..values.len()) / values.len().max(1))
        }
        other => rows.len() * other.primitive_width().unwrap_or(1),
    }
}

/// Neighbours that share their bytes, as the segments of one recording do, count once.
fn size_of_views(views: &[u128]) -> usize {
    views.chunk_by(u128::eq).map(|same| same[0] as u32 as usize).sum()
}

pub(crate) fn size_of_columns(columns: &[ArrayRef], rows: Range<usize>) -> usize {
    columns.iter().map(|column| size_of_rows(column, rows.clone())).sum()
}

/// The end of the shortest run of `rows`, from their start, that takes `bytes`, or else their end.
pub(crate) fn end_of_bytes(columns: &[ArrayRef], rows: Range<usize>, bytes: usize) -> usize {
    let is_full = |end: usize| size_of_columns(columns, rows.start..end) >= bytes;
    let mut too_short = rows.start;
    let mut end = rows.end;
    if !is_full(end) {
        return end;
    }
    while end - too_short > 1 {
        let middle = too_short.midpoint(end);
        if is_full(middle) { end = middle } else { too_short = middle }
    }
    end
}
