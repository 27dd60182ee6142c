//! What a shard was made from and what it consists of, for noticing later changes to either.
//!
//! It is in the shard's footer beside the receipt, and is parsed only when it is wanted. Shards from
//! releases before it have none, and are checked as far as they can be without.

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::lineage::Lineage;
use super::origins::PackedOrigins;
use super::step_counts::RowCounts;
use crate::storage::{Checksum, Stamp, Summer};
use crate::values::encoder;

pub(super) const INVENTORY_KEY: &str = "pipeline.inventory";
const VERSION: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Inventory {
    version: u32,
    /// For each row of the shard's piece of the input, the version of its files. It may end early.
    pub sources: Vec<Stamp>,
    /// For each row of the table, its features or its media file.
    pub payloads: Vec<Option<Checksum>>,
    /// Only where a step splits rows: for each row of the table, its position in that piece.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub positions: Vec<u32>,
    /// Only where the job writes no audio files: for each row of the table, where its audio is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origins: Option<PackedOrigins>,
    /// For each row of that piece, what each step did with it.
    #[serde(default, skip_serializing_if = "RowCounts::is_empty")]
    pub counts: RowCounts,
    pub tar: Option<Checksum>,
    /// `None` in the shards of releases that could not update a job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) lineage: Option<Lineage>,
    /// The hash of the values in the table's other columns. See [`TableSummer`].
    pub(super) table: u32,
}

static EMPTY: Inventory = Inventory {
    version: VERSION,
    sources: Vec::new(),
    payloads: Vec::new(),
    positions: Vec::new(),
    origins: None,
    counts: RowCounts::NONE,
    tar: None,
    lineage: None,
    table: 0,
};

impl Default for &Inventory {
    fn default() -> Self {
        &EMPTY
    }
}

impl Default for Inventory {
    fn default() -> Self {
        EMPTY.clone()
    }
}

impl Inventory {
    pub fn source(&self, position: usize) -> Stamp {
        self.sources.get(position).copied().unwrap_or_default()
    }

    pub fn set_source(&mut self, position: usize, stamp: Stamp) {
        if stamp != self.source(position) {
            self.sources.resize(self.sources.len().max(position + 1), Stamp::NONE);
            self.sources[position] = stamp;
        }
    }

    pub fn lineage(&self) -> Option<&Lineage> {
        self.lineage.as_ref().filter(|lineage| lineage.is_known())
    }

    pub fn set_lineage(&mut self, lineage: Lineage) {
        self.lineage = Some(lineage);
    }

    pub fn payload(&self, row: usize) -> Option<Checksum> {
        self.payloads.get(row).copied().flatten()
    }
}

/// Hashes a table's values, however they are batched. Hashing the file would not do, because the
/// small columns are read without the features that lie between them.
#[derive(Default)]
pub(super) struct TableSummer {
    columns: Vec<Summer>,
}

impl TableSummer {
    pub(super) fn add(&mut self, rows: &RecordBatch) {
        if rows.num_rows() == 0 {
            return;
        }
        self.columns.resize_with(rows.num_columns(), Summer::default);
        let mut bytes = Vec::new();
        for (summer, column) in self.columns.iter_mut().zip(rows.columns()) {
            bytes.clear();
            let encode = encoder(column);
            (0..column.len()).for_each(|row| encode(row, &mut bytes));
            summer.add(&bytes);
        }
    }

    pub(super) fn hash(&self) -> u32 {
        let hashes = self.columns.iter().flat_map(|column| column.checksum().hash.to_le_bytes());
        Checksum::of(&hashes.collect::<Vec<_>>()).hash
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array, ListArray, StringArray};
    use arrow::datatypes::Float32Type;

    use super::*;

    fn hash(texts: [Option<&str>; 3], numbers: [i64; 3], last: f32, batch_rows: usize) -> u32 {
        let lists = [Some(vec![Some(1.0), Some(2.0)]), None, Some(vec![Some(last)])];
        let columns: [(&str, ArrayRef); 3] = [
            ("text", Arc::new(StringArray::from(texts.to_vec()))),
            ("number", Arc::new(Int64Array::from(numbers.to_vec()))),
            ("list", Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(lists))),
        ];
        let table = RecordBatch::try_from_iter(columns).unwrap();
        let mut summer = TableSummer::default();
        for start in (0..3).step_by(batch_rows) {
            summer.add(&table.slice(start, batch_rows.min(3 - start)));
        }
        summer.hash()
    }

    #[test]
    fn a_tables_hash_follows_its_values_and_not_its_batches() {
        let texts = [Some("ab"), Some("c"), None];
        let expected = hash(texts, [1, 2, 3], 3.0, 3);
        assert_eq!([1, 2].map(|rows| hash(texts, [1, 2, 3], 3.0, rows)), [expected; 2]);
        let others = [
            hash([Some("a"), Some("bc"), None], [1, 2, 3], 3.0, 3),
            hash([Some("ab"), Some("c"), Some("")], [1, 2, 3], 3.0, 3),
            hash(texts, [1, 2, 4], 3.0, 3),
            hash(texts, [1, 2, 3], 3.5, 3),
        ];
        assert!(!others.contains(&expected));
    }
}
