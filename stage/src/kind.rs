//! The types that a model's outputs may have.

use serde::{Deserialize, Serialize};

/// The type of one output. Jobs store these names, so a name that has been released must stay.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ValueKind {
    Text,
    /// It has 64 bits.
    Integer,
    /// It has 64 bits.
    Float,
    Boolean,
    /// A list of 32-bit floats.
    Floats,
    /// A list of 64-bit floats.
    Doubles,
    Integers,
    Texts,
    Bytes,
    Int8,
    Int16,
    Int32,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Float16,
    Float32,
    /// Days since 1970.
    Date,
    /// Microseconds since midnight.
    Time,
    /// Its unit, and its time zone if it has one.
    Timestamp(TimeUnit, Option<String>),
    Duration(TimeUnit),
    /// Its digits in all, and those after the point.
    Decimal(u8, i8),
    List(Box<ValueKind>),
    /// Its items' type, and their number.
    FixedList(Box<ValueKind>, i32),
    Struct(Vec<(String, ValueKind)>),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum TimeUnit {
    #[serde(rename = "s")]
    Second,
    #[serde(rename = "ms")]
    Millisecond,
    #[serde(rename = "us")]
    Microsecond,
    #[serde(rename = "ns")]
    Nanosecond,
}
