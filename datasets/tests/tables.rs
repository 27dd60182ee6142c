//! However a table is batched, its pieces and its identity are the same.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BinaryViewArray, DictionaryArray, LargeListArray, RecordBatch,
};
use arrow::compute::concat_batches;
use arrow::datatypes::{Int8Type, Int32Type};
use pipeline_datasets::input::column::INPUT_COLUMNS;
use pipeline_datasets::input::{Input, as_declared};
use pipeline_datasets::storage::Storage;
use pipeline_datasets::{Columns, MemoryTable};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

const ROWS: usize = 60;
const LARGEST_FILE: usize = 3 << 20;

fn random_table(random: &mut ChaCha8Rng) -> RecordBatch {
    let mut numbers = || Vec::from_iter((0..ROWS).map(|_| random.next_u32() as usize)).into_iter();
    let files = numbers().map(|n| (n % 9 > 0).then(|| vec![n as u8; n % LARGEST_FILE]));
    let lists = numbers().map(|n| (n % 5 > 0).then(|| vec![Some(n as i32); n % 4]));
    let labels = numbers().map(|n| [None, Some("cat"), Some("dog")][n % 3]);
    let columns: [(&str, ArrayRef); 3] = [
        ("file", Arc::new(BinaryViewArray::from_iter(files))),
        ("list", Arc::new(LargeListArray::from_iter_primitive::<Int32Type, _, _>(lists))),
        ("label", Arc::new(DictionaryArray::<Int8Type>::from_iter(labels))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

fn open(rows: &RecordBatch, batch_rows: usize) -> Input {
    let starts = (0..rows.num_rows()).step_by(batch_rows);
    let batches = starts.map(|start| rows.slice(start, batch_rows.min(rows.num_rows() - start)));
    let table = MemoryTable::new(rows.schema(), batches.collect()).unwrap();
    Input::of_table(&Storage::default(), &table, &Columns::default().for_any_table()).unwrap()
}

#[test]
fn pieces_are_cut_by_their_bytes_and_keep_every_value() {
    let table = random_table(&mut ChaCha8Rng::seed_from_u64(21));
    let pieces_of = |batch_rows| Vec::from_iter(open(&table, batch_rows).pieces(50).flatten());
    let digests = |batch_rows| Vec::from_iter(pieces_of(batch_rows).iter().map(|it| it.digest()));
    assert_eq!(digests(1), digests(ROWS));

    let pieces = Vec::from_iter(pieces_of(7).iter().map(|piece| piece.rows()));
    for rows in &pieces {
        let files = rows[INPUT_COLUMNS].as_struct()["file"].as_binary::<i64>();
        let bytes: usize = files.iter().flatten().map(<[u8]>::len).sum();
        assert!(bytes < (32 << 20) + LARGEST_FILE);
    }
    let all = concat_batches(pieces[0].schema_ref(), &pieces).unwrap();
    let own = all[INPUT_COLUMNS].as_struct();
    for (field, values) in own.fields().iter().zip(own.columns()) {
        assert!(*as_declared(field, values).unwrap() == *table[field.name()], "{}", field.name());
    }

    let identity = |rows: &RecordBatch, batch_rows| open(rows, batch_rows).identity().unwrap();
    assert_eq!(identity(&table.slice(0, 9), 2), identity(&table.slice(0, 9), 9));
    assert_ne!(identity(&table.slice(0, 9), 9), identity(&table.slice(1, 9), 9));
}
