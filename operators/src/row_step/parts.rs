//! What a step may give for one row: one row, none, or many.

use std::ops::Range;

use super::outputs::Outputs;
use crate::step::Rows;

/// One of the rows that a step makes of a row. Its id is its parent's, `#`, and its number from 0.
#[derive(Debug)]
pub struct Part<T = ()> {
    /// The stretch of the parent's audio that it is, in seconds from the parent's start. Later steps
    /// hear only that, and only that is written. With `None`, it has all of the audio, and the text.
    pub seconds: Option<Range<f64>>,
    /// Its own columns.
    pub outputs: T,
}

/// What a [`RowStep`](crate::RowStep) returns. The type says how many rows that may be.
pub trait RowOutput {
    /// The columns of each row.
    type Outputs: Outputs;

    /// Whether rows stay, shrink or multiply.
    const ROWS: Rows;

    /// The rows, in order.
    fn into_parts(self) -> Vec<Part<Self::Outputs>>;
}

/// The row stays, with these columns added.
impl<T: Outputs> RowOutput for T {
    type Outputs = T;
    const ROWS: Rows = Rows::Same;

    fn into_parts(self) -> Vec<Part<T>> {
        vec![Part { seconds: None, outputs: self }]
    }
}

/// `None` drops the row.
impl<T: Outputs> RowOutput for Option<T> {
    type Outputs = T;
    const ROWS: Rows = Rows::Fewer;

    fn into_parts(self) -> Vec<Part<T>> {
        self.map(T::into_parts).unwrap_or_default()
    }
}

/// The parts take the row's place. There may be none.
impl<T: Outputs> RowOutput for Vec<Part<T>> {
    type Outputs = T;
    const ROWS: Rows = Rows::Many;

    fn into_parts(self) -> Self {
        self
    }
}
