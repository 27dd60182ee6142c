//! Rows as Python's own values, written as a pickle, which Python reads quickly with no package.
//!
//! Pickles go only from the engine to its child. `runner/inputs.py` has the functions that they call.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Date32Type, Float16Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type,
    Int64Type, TimeUnit, UInt8Type, UInt16Type, UInt32Type, UInt64Type,
};
use arrow::error::{ArrowError, Result};
use arrow::util::display::array_value_to_string;

const HELPERS: &str = "_pipeline_runner.inputs";
const MILLISECONDS_PER_DAY: i64 = 86_400_000;

/// The names are those in Python's `pickletools`.
mod opcode {
    pub(super) const PROTO: u8 = 0x80;
    pub(super) const STOP: u8 = b'.';
    pub(super) const NONE: u8 = b'N';
    pub(super) const NEWTRUE: u8 = 0x88;
    pub(super) const NEWFALSE: u8 = 0x89;
    pub(super) const BININT: u8 = b'J';
    pub(super) const LONG1: u8 = 0x8a;
    pub(super) const BINFLOAT: u8 = b'G';
    pub(super) const BINUNICODE8: u8 = 0x8d;
    pub(super) const BINBYTES8: u8 = 0x8e;
    pub(super) const BYTEARRAY8: u8 = 0x96;
    pub(super) const MARK: u8 = b'(';
    pub(super) const LIST: u8 = b'l';
    pub(super) const DICT: u8 = b'd';
    pub(super) const TUPLE: u8 = b't';
    pub(super) const GLOBAL: u8 = b'c';
    pub(super) const REDUCE: u8 = b'R';
    pub(super) const LONG_BINPUT: u8 = b'r';
    pub(super) const LONG_BINGET: u8 = b'j';
}

/// One row, as a dict.
pub fn row(rows: &RecordBatch, index: usize) -> Result<Vec<u8>> {
    let mut pickle = Pickle::new();
    pickle.row(rows, index)?;
    Ok(pickle.finish())
}

/// All the rows, as a list of dicts.
pub fn rows(rows: &RecordBatch) -> Result<Vec<u8>> {
    let mut pickle = Pickle::new();
    pickle.group(opcode::LIST, |pickle| {
        (0..rows.num_rows()).try_for_each(|index| pickle.row(rows, index))
    })?;
    Ok(pickle.finish())
}

struct Pickle {
    bytes: Vec<u8>,
    /// The columns' names are written once, and later rows refer to them.
    has_names: bool,
}

impl Pickle {
    fn new() -> Self {
        Self { bytes: vec![opcode::PROTO, 5], has_names: false }
    }

    fn finish(mut self) -> Vec<u8> {
        self.bytes.push(opcode::STOP);
        self.bytes
    }

    fn write(&mut self, opcode: u8, argument: &[u8]) {
        self.bytes.push(opcode);
        self.bytes.extend_from_slice(argument);
    }

    fn sized(&mut self, opcode: u8, contents: &[u8]) {
        self.write(opcode, &(contents.len() as u64).to_le_bytes());
        self.bytes.extend_from_slice(contents);
    }

    fn text(&mut self, text: &str) {
        self.sized(opcode::BINUNICODE8, text.as_bytes());
    }

    fn binary(&mut self, contents: &[u8]) {
        self.sized(opcode::BINBYTES8, contents);
    }

    fn integer(&mut self, number: impl Into<i128>) {
        let number = number.into();
        if let Ok(small) = i32::try_from(number) {
            return self.write(opcode::BININT, &small.to_le_bytes());
        }
        self.write(opcode::LONG1, &[size_of::<i128>() as u8]);
        self.bytes.extend(number.to_le_bytes());
    }

    fn float(&mut self, number: impl Into<f64>) {
        self.write(opcode::BINFLOAT, &number.into().to_be_bytes());
    }

    /// A list, a dict or a tuple, as `ending` says, of what `items` writes.
    fn group(&mut self, ending: u8, items: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.bytes.push(opcode::MARK);
        items(self)?;
        self.bytes.push(ending);
        Ok(())
    }

    /// What one of the runner's functions gives for the values that `arguments` writes.
    fn call(&mut self, function: &str, arguments: impl FnOnce(&mut Self)) {
        self.write(opcode::GLOBAL, format!("{HELPERS}\n{function}\n").as_bytes());
        self.bytes.push(opcode::MARK);
        arguments(self);
        self.bytes.extend([opcode::TUPLE, opcode::REDUCE]);
    }

    fn row(&mut self, rows: &RecordBatch, index: usize) -> Result<()> {
        self.group(opcode::DICT, |pickle| {
            let columns = rows.schema_ref().fields().iter().zip(rows.columns());
            for (place, (field, column)) in (0u32..).zip(columns) {
                if pickle.has_names {
                    pickle.write(opcode::LONG_BINGET, &place.to_le_bytes());
                } else {
                    pickle.text(field.name());
                    pickle.write(opcode::LONG_BINPUT, &place.to_le_bytes());
                }
                pickle.value(column, index)?;
            }
            pickle.has_names = true;
            Ok(())
        })
    }

    fn value(&mut self, array: &dyn Array, index: usize) -> Result<()> {
        if array.is_null(index) || array.data_type().is_null() {
            self.bytes.push(opcode::NONE);
            return Ok(());
        }
        match array.data_type() {
            DataType::Boolean => self.bytes.push(match array.as_boolean().value(index) {
                true => opcode::NEWTRUE,
                false => opcode::NEWFALSE,
            }),
            DataType::Int8 => self.integer(array.as_primitive::<Int8Type>().value(index)),
            DataType::Int16 => self.integer(array.as_primitive::<Int16Type>().value(index)),
            DataType::Int32 => self.integer(array.as_primitive::<Int32Type>().value(index)),
            DataType::Int64 => self.integer(array.as_primitive::<Int64Type>().value(index)),
            DataType::UInt8 => self.integer(array.as_primitive::<UInt8Type>().value(index)),
            DataType::UInt16 => self.integer(array.as_primitive::<UInt16Type>().value(index)),
            DataType::UInt32 => self.integer(array.as_primitive::<UInt32Type>().value(index)),
            DataType::UInt64 => self.integer(array.as_primitive::<UInt64Type>().value(index)),
            DataType::Float16 => self.float(array.as_primitive::<Float16Type>().value(index)),
            DataType::Float32 => self.float(array.as_primitive::<Float32Type>().value(index)),
            DataType::Float64 => self.float(array.as_primitive::<Float64Type>().value(index)),
            DataType::Utf8 => self.text(array.as_string::<i32>().value(index)),
            DataType::LargeUtf8 => self.text(array.as_string::<i64>().value(index)),
            DataType::Utf8View => self.text(array.as_string_view().value(index)),
            DataType::Binary => self.binary(array.as_binary::<i32>().value(index)),
            DataType::LargeBinary => self.binary(array.as_binary::<i64>().value(index)),
            DataType::BinaryView => self.binary(array.as_binary_view().value(index)),
            DataType::FixedSizeBinary(_) => self.binary(array.as_fixed_size_binary().value(index)),
            DataType::Decimal32(..)
            | DataType::Decimal64(..)
            | DataType::Decimal128(..)
            | DataType::Decimal256(..) => {
                let digits = array_value_to_string(array, index)?;
                self.call("decimal_of", |pickle| pickle.text(&digits));
            }
            DataType::Date32 => self.date(array.as_primitive::<Date32Type>().value(index).into()),
            DataType::Date64 => self.date(ticks(array, index).div_euclid(MILLISECONDS_PER_DAY)),
            DataType::Time32(unit) | DataType::Time64(unit) => {
                self.time("time_of", ticks(array, index), *unit, None);
            }
            DataType::Duration(unit) => self.time("duration_of", ticks(array, index), *unit, None),
            DataType::Timestamp(unit, zone) => {
                self.time("timestamp_of", ticks(array, index), *unit, zone.as_deref());
            }
            _ => return self.nested(array, index),
        }
        Ok(())
    }

    fn nested(&mut self, array: &dyn Array, index: usize) -> Result<()> {
        match array.data_type() {
            DataType::List(_) => self.list(&array.as_list::<i32>().value(index)),
            DataType::LargeList(_) => self.list(&array.as_list::<i64>().value(index)),
            DataType::ListView(_) => self.list(&array.as_list_view::<i32>().value(index)),
            DataType::LargeListView(_) => self.list(&array.as_list_view::<i64>().value(index)),
            DataType::FixedSizeList(..) => self.array(&array.as_fixed_size_list().value(index)),
            DataType::Struct(fields) => self.group(opcode::DICT, |pickle| {
                fields.iter().zip(array.as_struct().columns()).try_for_each(|(field, column)| {
                    pickle.text(field.name());
                    pickle.value(column, index)
                })
            }),
            DataType::Map(..) => self.group(opcode::DICT, |pickle| {
                let entries = array.as_map().value(index);
                (0..entries.len()).try_for_each(|entry| {
                    entries.columns().iter().try_for_each(|column| pickle.value(column, entry))
                })
            }),
            DataType::Dictionary(..) => {
                let dictionary = array.as_any_dictionary();
                let key = cast(&dictionary.keys().slice(index, 1), &DataType::UInt64)?;
                self.value(dictionary.values(), key.as_primitive::<UInt64Type>().value(0) as usize)
            }
            DataType::RunEndEncoded(_, values) => {
                self.value(&cast(&array.slice(index, 1), values.data_type())?, 0)
            }
            DataType::Union(..) => self.value(&array.as_union().value(index), 0),
            // Python has no type for an interval of months, so it comes as Arrow words it.
            DataType::Interval(_) => {
                array_value_to_string(array, index).map(|words| self.text(&words))
            }
            other => Err(ArrowError::CastError(format!("Python has no type for {other}"))),
        }
    }

    fn list(&mut self, items: &ArrayRef) -> Result<()> {
        self.group(opcode::LIST, |pickle| {
            (0..items.len()).try_for_each(|item| pickle.value(items, item))
        })
    }

    /// A list of fixed length goes as one buffer, if it holds only numbers.
    fn array(&mut self, items: &ArrayRef) -> Result<()> {
        let code = struct_code(items.data_type()).filter(|_| items.null_count() == 0);
        let Some((code, width)) = code.zip(items.data_type().primitive_width()) else {
            return self.list(items);
        };
        let data = items.to_data();
        let numbers = &data.buffers()[0][data.offset() * width..][..data.len() * width];
        self.call("array_of", |pickle| {
            pickle.sized(opcode::BYTEARRAY8, numbers);
            pickle.text(code);
        });
        Ok(())
    }

    fn date(&mut self, days: i64) {
        self.call("date_of", |pickle| pickle.integer(days));
    }

    /// Python's times end at microseconds.
    fn time(&mut self, function: &str, ticks: i64, unit: TimeUnit, zone: Option<&str>) {
        let ticks = i128::from(ticks);
        let microseconds = match unit {
            TimeUnit::Second => ticks * 1_000_000,
            TimeUnit::Millisecond => ticks * 1000,
            TimeUnit::Microsecond => ticks,
            TimeUnit::Nanosecond => ticks.div_euclid(1000),
        };
        self.call(function, |pickle| {
            pickle.integer(microseconds);
            zone.into_iter().for_each(|zone| pickle.text(zone));
        });
    }
}

/// The number that a date, a time or a duration is stored as.
fn ticks(array: &dyn Array, index: usize) -> i64 {
    let data = array.to_data();
    match data.data_type().primitive_width() {
        Some(4) => data.buffer::<i32>(0)[index].into(),
        _ => data.buffer::<i64>(0)[index],
    }
}

/// The letter for a type of number, in Python's `struct` module and in NumPy.
fn struct_code(data_type: &DataType) -> Option<&'static str> {
    Some(match data_type {
        DataType::Int8 => "b",
        DataType::Int16 => "h",
        DataType::Int32 => "i",
        DataType::Int64 => "q",
        DataType::UInt8 => "B",
        DataType::UInt16 => "H",
        DataType::UInt32 => "I",
        DataType::UInt64 => "Q",
        DataType::Float16 => "e",
        DataType::Float32 => "f",
        DataType::Float64 => "d",
        _ => return None,
    })
}
