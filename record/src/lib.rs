//! A [`Record`] is what any benchmark measured: raw facts, and a [`Description`] of its own columns
//! and plots. The text table, reports and `pipeline compare` read only that, so they work for a
//! benchmark that they have never heard of.
//!
//! ```
//! use pipeline_record::{Column, Description, Quantity, Rate, Record, Row, Trial};
//! use serde_json::json;
//!
//! let mut description = Description::new("bench sorting", Rate::of_samples("rows/s"));
//! let swaps = Column::new("swaps", "swaps", Quantity::Count);
//! description.columns = vec![Column::name("mode"), description.rate.column(), swaps];
//! let mut record = Record::new("sorting", description);
//! for (mode, wall_s, swaps) in [("bubble", 9.0, 2500), ("quick", 0.5, 160)] {
//!     let mut row = Row { rows: 100, ..Row::new(mode) };
//!     row.set_trials(vec![Trial::timed(wall_s); 3]);
//!     row.add(&json!({"swaps": swaps}))?;
//!     record.results.push(row);
//! }
//! record.recommendation = record.judge(|_| true).map(|verdict| record.advice(&verdict));
//! record.finish()?;
//! assert!(record.text(None).ends_with("The fastest is quick: 200 rows/s."));
//! # anyhow::Ok(())
//! ```

#![forbid(unsafe_code)]

mod column;
mod description;
mod fields;
mod grid;
mod load;
mod plot;
mod quantity;
mod record;
mod row;
pub mod statistics;
pub mod text;
mod trial;
pub mod units;
mod verdict;
mod view;

pub use column::{Column, Priority};
pub use description::{Description, Rate, Table};
pub use fields::{Fields, lookup};
pub use grid::Grid;
pub use load::LoadMeter;
pub use plot::{Curve, Divisor, Plot};
pub use quantity::Quantity;
pub use record::{Record, SCHEMA};
pub use row::{Memory, Row, Status};
pub use trial::{Amount, Request, Trial};
pub use verdict::{Score, Verdict};
pub use view::RowView;
