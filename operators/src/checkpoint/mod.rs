//! A job keeps its rows as they were before each filter, so that an update can follow a changed
//! filter without repeating the steps before it.
//!
//! ```text
//! Scan ─ Decode ─ Infer ─ Checkpoint ─ where ─ Infer ─ Write
//!                           ▲    └─ a copy of the rows ──▲
//!     the rows that an update takes up here
//! ```

mod node;
mod records;

pub(crate) use self::node::{Checkpoint, take_records};
pub(crate) use self::records::{Unchanged, holds_payloads, rejoin};
