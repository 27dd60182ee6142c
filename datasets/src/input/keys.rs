//! A digest of each input row, by which an update knows the row again wherever it has moved.

use arrow::array::{Array, AsArray, RecordBatch};
use twox_hash::XxHash3_128;

use super::column::{CHECKSUM, STORED};
use super::packed::container;
use crate::column::{LINE, PATH};
use crate::values::encoder;

/// Among a billion rows, two different ones share 96 bits with a chance of one in 10^11.
pub type RowKey = [u8; 12];

/// Whether a row carries the checksum of its audio, which then identifies that audio anywhere.
pub fn has_checksum(rows: &RecordBatch, row: usize) -> bool {
    rows.column_by_name(CHECKSUM).is_some_and(|checksums| checksums.is_valid(row))
}

/// A key covers all that a row says, with its columns' names and types. It leaves out the row's
/// line and the folder of its file, since a file is told from another by its stamp.
///
/// Keys are stored, so a change to this form makes every row of every job count as changed.
pub fn row_keys(rows: &RecordBatch) -> Vec<RowKey> {
    let mut columns = Vec::new();
    let mut layout = String::new();
    for (field, values) in rows.schema_ref().fields().iter().zip(rows.columns()) {
        if ![LINE, PATH, STORED].contains(&field.name().as_str()) {
            layout.push_str(&format!("{:?}: {};", field.name(), field.data_type()));
            columns.push(encoder(values));
        }
    }
    let layout = XxHash3_128::oneshot(layout.as_bytes()).to_le_bytes();
    let paths = rows[PATH].as_string::<i64>();
    let stored_place = rows.column_by_name(STORED).map(|places| encoder(places));
    let mut bytes = Vec::new();
    let key_of = |row: usize| {
        bytes.clear();
        bytes.extend(layout);
        columns.iter().for_each(|append| append(row, &mut bytes));
        if paths.is_valid(row) && !has_checksum(rows, row) {
            let path = paths.value(row);
            let folder = container(path).rfind('/').unwrap_or(0);
            stored_place.iter().for_each(|append| append(row, &mut bytes));
            bytes.extend(&path.as_bytes()[folder..]);
        }
        let hash = XxHash3_128::oneshot(&bytes).to_le_bytes();
        std::array::from_fn(|index| hash[index])
    };
    (0..rows.num_rows()).map(key_of).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Arc;

    use arrow::array::{ArrayRef, LargeStringArray, ListArray, UInt64Array};
    use arrow::datatypes::Int64Type;

    use super::*;

    fn key(path: &str, line: u64, texts: [Option<&str>; 2], list: &[i64], name: &str) -> RowKey {
        let text = |text: Option<&str>| Arc::new(LargeStringArray::from(vec![text])) as ArrayRef;
        let lists = [Some(list.iter().copied().map(Some))];
        let columns = [
            (PATH, text(Some(path))),
            (LINE, Arc::new(UInt64Array::from(vec![line]))),
            ("first", text(texts[0])),
            ("second", text(texts[1])),
            (name, Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists))),
        ];
        row_keys(&RecordBatch::try_from_iter(columns).unwrap())[0]
    }

    #[test]
    fn a_key_follows_what_a_row_says_and_not_where_it_is() {
        let texts = [Some("ab"), Some("")];
        let usual = key("/a/x.wav", 2, texts, &[1, 2], "list");
        assert_eq!(key("/b/x.wav", 9, texts, &[1, 2], "list"), usual);
        let keys = [
            usual,
            key("/a/y.wav", 2, texts, &[1, 2], "list"),
            key("/a/x.wav", 2, [Some("a"), Some("b")], &[1, 2], "list"),
            key("/a/x.wav", 2, [Some("ab"), None], &[1, 2], "list"),
            key("/a/x.wav", 2, texts, &[1, 3], "list"),
            key("/a/x.wav", 2, texts, &[1], "list"),
            key("/a/x.wav", 2, texts, &[1, 2], "other"),
        ];
        assert_eq!(HashSet::from(keys).len(), keys.len());
    }
}
