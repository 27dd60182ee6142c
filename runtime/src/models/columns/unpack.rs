//! Reads the results that `runner/packing.py` has packed into Arrow columns.
//!
//! ```text
//! data   = any number of blocks
//! block  = u32 results, and a column of so many values for each output
//! column = u8 0, or u8 1 and a byte for each value that is 0 if it is null; then those that are not:
//!          numbers, times, booleans   each at its own width
//!          text, bytes                a u32 length for each, and then their contents
//!          lists                      a u32 length for each, and then a column of all their items
//!          fixed lists                a column of all their items
//!          structs                    a column for each field
//! ```

use std::sync::Arc;

use arrow::array::{
    ArrayData, ArrayRef, BinaryArray, BooleanArray, FixedSizeListArray, ListArray,
    NullBufferBuilder, StringArray, StructArray, UInt64Array, make_array, new_null_array,
};
use arrow::buffer::{MutableBuffer, OffsetBuffer};
use arrow::compute::take;
use arrow::datatypes::DataType;
use arrow::error::{ArrowError, Result};
use pipeline_datasets::column::{DURATION, OFFSET};
use pipeline_datasets::input::column::WARNING;
use pipeline_stage::protocol::ValueKind;

use super::types::data_type;

/// What a part may say of itself without declaring it.
const OF_A_PART: [(&str, DataType); 3] =
    [(OFFSET, DataType::Float64), (DURATION, DataType::Float64), (WARNING, DataType::Utf8)];

/// Gathers packed results into one column for each output.
pub struct Unpacker {
    columns: Vec<(String, Column)>,
}

impl Unpacker {
    /// Where a stage `makes_rows`, its `outputs` are followed by `offset`, `duration` and `warning`.
    pub fn new(outputs: &[(String, ValueKind)], makes_rows: bool) -> Self {
        let declared = outputs.iter().map(|(name, kind)| (name.as_str(), data_type(kind)));
        let all = declared.chain(OF_A_PART.into_iter().filter(|_| makes_rows));
        Self { columns: all.map(|(name, kind)| (name.into(), Column::new(kind))).collect() }
    }

    /// Returns how many results `data` held.
    pub fn add(&mut self, mut data: &[u8]) -> Result<usize> {
        let mut results = 0;
        while let Some((count, rest)) = data.split_first_chunk() {
            let count = u32::from_le_bytes(*count) as usize;
            data = rest;
            self.columns.iter_mut().try_for_each(|(_, column)| column.add(count, &mut data))?;
            results += count;
        }
        if data.is_empty() { Ok(results) } else { Err(cut_short()) }
    }

    /// Each column's name, and a value in it for each result so far.
    pub fn finish(self) -> Result<Vec<(String, ArrayRef)>> {
        self.columns.into_iter().map(|(name, column)| Ok((name, column.finish()?))).collect()
    }
}

/// Until it is finished, only `validity` knows of its nulls.
struct Column {
    data_type: DataType,
    validity: NullBufferBuilder,
    valid_count: usize,
    bytes: MutableBuffer,
    offsets: Vec<i32>,
    children: Vec<Column>,
}

impl Column {
    fn new(data_type: DataType) -> Self {
        let children = match &data_type {
            DataType::List(item) | DataType::FixedSizeList(item, _) => std::slice::from_ref(item),
            DataType::Struct(fields) => &fields[..],
            _ => &[],
        };
        Self {
            children: children.iter().map(|child| Self::new(child.data_type().clone())).collect(),
            data_type,
            validity: NullBufferBuilder::new(0),
            valid_count: 0,
            bytes: MutableBuffer::new(0),
            offsets: vec![0],
        }
    }

    fn add(&mut self, count: usize, data: &mut &[u8]) -> Result<()> {
        let valid = self.add_validity(count, data)?;
        self.valid_count += valid;
        match self.data_type {
            DataType::Utf8 | DataType::Binary => {
                let total = self.add_lengths(valid, data)?;
                self.bytes.extend_from_slice(next(data, total)?);
            }
            DataType::List(_) => {
                let total = self.add_lengths(valid, data)?;
                self.children[0].add(total, data)?;
            }
            DataType::FixedSizeList(_, size) => {
                self.children[0].add(valid.saturating_mul(size as usize), data)?;
            }
            DataType::Struct(_) => {
                self.children.iter_mut().try_for_each(|child| child.add(valid, data))?;
            }
            // A boolean has no width of its own, and is packed as one byte.
            _ => {
                let width = self.data_type.primitive_width().unwrap_or(1);
                self.bytes.extend_from_slice(next(data, valid.saturating_mul(width))?);
            }
        }
        Ok(())
    }

    /// Returns how many of the values are not null.
    fn add_validity(&mut self, count: usize, data: &mut &[u8]) -> Result<usize> {
        if next(data, 1)? == [0] {
            // Every value takes a byte or more, so a wrong count is caught before it takes memory.
            if count > data.len() {
                return Err(cut_short());
            }
            self.validity.append_n_non_nulls(count);
            return Ok(count);
        }
        let flags = next(data, count)?;
        flags.iter().for_each(|&flag| self.validity.append(flag != 0));
        Ok(flags.iter().filter(|&&flag| flag != 0).count())
    }

    /// Returns the sum of the lengths.
    fn add_lengths(&mut self, count: usize, data: &mut &[u8]) -> Result<usize> {
        let start = self.offsets[self.offsets.len() - 1];
        let mut end = start;
        for length in next(data, count * size_of::<u32>())?.as_chunks().0 {
            end = end.checked_add_unsigned(u32::from_le_bytes(*length)).ok_or_else(|| {
                ArrowError::MemoryError("one output holds over 2 GiB for one batch of rows".into())
            })?;
            self.offsets.push(end);
        }
        Ok((end - start) as usize)
    }

    fn finish(mut self) -> Result<ArrayRef> {
        if self.valid_count == 0 {
            return Ok(new_null_array(&self.data_type, self.validity.len()));
        }
        let validity = self.validity.finish();
        let values = self.valid_values()?;
        let Some(validity) = validity else { return Ok(values) };
        let mut places = 0..;
        let places = validity.iter().map(|is_valid| if is_valid { places.next() } else { None });
        take(&values, &UInt64Array::from_iter(places), None)
    }

    fn valid_values(self) -> Result<ArrayRef> {
        let offsets = OffsetBuffer::new(self.offsets.into());
        let children = self.children.into_iter().map(Self::finish);
        let mut children = children.collect::<Result<Vec<_>>>()?;
        Ok(match self.data_type {
            DataType::Boolean => {
                Arc::new(BooleanArray::from_iter(self.bytes.iter().map(|&byte| Some(byte != 0))))
            }
            DataType::Utf8 => Arc::new(StringArray::try_new(offsets, self.bytes.into(), None)?),
            DataType::Binary => Arc::new(BinaryArray::try_new(offsets, self.bytes.into(), None)?),
            DataType::List(item) => {
                Arc::new(ListArray::try_new(item, offsets, children.remove(0), None)?)
            }
            DataType::FixedSizeList(item, size) => {
                Arc::new(FixedSizeListArray::try_new(item, size, children.remove(0), None)?)
            }
            DataType::Struct(fields) => Arc::new(StructArray::try_new(fields, children, None)?),
            primitive => {
                let data = ArrayData::builder(primitive).len(self.valid_count);
                make_array(data.add_buffer(self.bytes.into()).build()?)
            }
        })
    }
}

fn next<'a>(data: &mut &'a [u8], bytes: usize) -> Result<&'a [u8]> {
    data.split_off(..bytes).ok_or_else(cut_short)
}

fn cut_short() -> ArrowError {
    ArrowError::ParseError("a Python stage's results were cut short".into())
}

#[cfg(test)]
mod tests {
    use arrow::array::AsArray;
    use arrow::datatypes::Int8Type;

    use super::*;
    use crate::models::testing::Random;

    /// Three results: `[1, null]`, null and `[-1]`.
    const BLOCK: [u8; 22] = [3, 0, 0, 0, 1, 1, 0, 1, 2, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 1, 1, 255];

    fn unpacker() -> Unpacker {
        Unpacker::new(&[("lists".into(), ValueKind::List(ValueKind::Int8.into()))], false)
    }

    #[test]
    fn blocks_add_up_and_nulls_keep_their_places() {
        let mut unpacker = unpacker();
        assert_eq!(unpacker.add(&BLOCK.repeat(2)).unwrap(), 6);
        let lists = [Some(vec![Some(1), None]), None, Some(vec![Some(-1)])];
        let twice = lists.into_iter().cycle().take(6);
        let expected = ListArray::from_iter_primitive::<Int8Type, _, _>(twice);
        assert_eq!(unpacker.finish().unwrap()[0].1.as_list::<i32>(), &expected);
    }

    #[test]
    fn a_damaged_block_is_refused_or_gives_as_many_values_as_it_says() {
        assert!((1..BLOCK.len()).all(|len| unpacker().add(&BLOCK[..len]).is_err()));
        let mut random = Random(1);
        for _ in 0..2000 {
            let mut block = BLOCK;
            block[random.below(BLOCK.len())] = [0, 1, 2, 3, 255][random.below(5)];
            let mut unpacker = unpacker();
            if let Ok(count) = unpacker.add(&block) {
                assert_eq!(unpacker.finish().unwrap()[0].1.len(), count);
            }
        }
    }
}
