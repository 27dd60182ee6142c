//! The Arrow type of each kind of output.

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use pipeline_stage::protocol::{self, ValueKind};

/// The type of an output's column.
pub fn data_type(kind: &ValueKind) -> DataType {
    let list = |item| DataType::new_list(item, true);
    match kind {
        ValueKind::Text => DataType::Utf8,
        ValueKind::Integer => DataType::Int64,
        ValueKind::Float => DataType::Float64,
        ValueKind::Boolean => DataType::Boolean,
        ValueKind::Floats => list(DataType::Float32),
        ValueKind::Doubles => list(DataType::Float64),
        ValueKind::Integers => list(DataType::Int64),
        ValueKind::Texts => list(DataType::Utf8),
        ValueKind::Bytes => DataType::Binary,
        ValueKind::Int8 => DataType::Int8,
        ValueKind::Int16 => DataType::Int16,
        ValueKind::Int32 => DataType::Int32,
        ValueKind::Uint8 => DataType::UInt8,
        ValueKind::Uint16 => DataType::UInt16,
        ValueKind::Uint32 => DataType::UInt32,
        ValueKind::Uint64 => DataType::UInt64,
        ValueKind::Float16 => DataType::Float16,
        ValueKind::Float32 => DataType::Float32,
        ValueKind::Date => DataType::Date32,
        ValueKind::Time => DataType::Time64(TimeUnit::Microsecond),
        ValueKind::Timestamp(unit, zone) => {
            DataType::Timestamp(time_unit(*unit), zone.as_deref().map(Into::into))
        }
        ValueKind::Duration(unit) => DataType::Duration(time_unit(*unit)),
        ValueKind::Decimal(precision, scale) => DataType::Decimal128(*precision, *scale),
        ValueKind::List(item) => list(data_type(item)),
        ValueKind::FixedList(item, size) => {
            DataType::new_fixed_size_list(data_type(item), *size, true)
        }
        ValueKind::Struct(members) => DataType::Struct(fields(members)),
    }
}

pub(super) fn fields(outputs: &[(String, ValueKind)]) -> Fields {
    outputs.iter().map(|(name, kind)| Field::new(name, data_type(kind), true)).collect()
}

fn time_unit(unit: protocol::TimeUnit) -> TimeUnit {
    match unit {
        protocol::TimeUnit::Second => TimeUnit::Second,
        protocol::TimeUnit::Millisecond => TimeUnit::Millisecond,
        protocol::TimeUnit::Microsecond => TimeUnit::Microsecond,
        protocol::TimeUnit::Nanosecond => TimeUnit::Nanosecond,
    }
}
