//! Whatever is done to a manifest or a shard, reading it gives rows or an error.

use std::fs;
use std::io::Read;
use std::path::Path;

use arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch};
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use pipeline_datasets::storage::Storage;
use pipeline_datasets::{Manifest, column};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

const CASES: usize = 150;

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/inputs/manifests").join(name))
        .unwrap()
}

fn arrow_files() -> [Vec<u8>; 2] {
    let files: ArrayRef = std::sync::Arc::new(BinaryArray::from_vec(vec![&[1; 90], &[2; 70]]));
    let rows = RecordBatch::try_from_iter([("audio", files)]).unwrap();
    let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME));
    let mut file =
        FileWriter::try_new_with_options(Vec::new(), &rows.schema(), options.unwrap()).unwrap();
    let mut stream = StreamWriter::try_new(Vec::new(), &rows.schema()).unwrap();
    file.write(&rows).and(stream.write(&rows)).unwrap();
    [file.into_inner().unwrap(), stream.into_inner().unwrap()]
}

fn damage(bytes: &[u8], random: &mut ChaCha8Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..=random.next_u32() % 3 {
        // What describes a file is mostly at its ends.
        let step = random.next_u32() as usize % bytes.len().clamp(1, 2500);
        let at = if random.next_u32().is_multiple_of(2) {
            step
        } else {
            bytes.len().saturating_sub(step + 1)
        };
        match (random.next_u32() % 8, at < bytes.len()) {
            (0, _) => bytes.truncate(at),
            (1, true) => _ = bytes.remove(at),
            (2, true) => bytes[at] = random.next_u32() as u8,
            (_, true) => bytes[at] = b" |\n\"'-19{}[,\0\x7f"[random.next_u32() as usize % 14],
            _ => {}
        }
    }
    bytes
}

/// Opens each row's file too.
fn is_read(path: &Path) -> bool {
    let Ok(manifest) = Manifest::open(path) else { return false };
    for location in manifest.rows()[column::PATH].as_string::<i64>().iter().flatten() {
        _ = Storage::default().open(location).and_then(|file| file.read_range(0..file.size()));
    }
    true
}

#[test]
fn damage_causes_no_panic() {
    let (mut cuts, [arrow, stream]) = (Vec::new(), arrow_files());
    flate2::read::GzDecoder::new(&fixture("lhotse_cuts.jsonl.gz")[..])
        .read_to_end(&mut cuts)
        .unwrap();
    let fixtures = [
        "kaldi_pipes/wav.scp",
        "kaldi/segments",
        "ljspeech/metadata.csv",
        "common_voice/validated.tsv",
        "lhotse_cuts.jsonl.gz",
        "paths.parquet",
        "hf_audio.parquet",
        "shard-000.tar",
    ];
    let made = [("cuts.jsonl", cuts), ("a.arrow", arrow), ("a.arrows", stream)];
    let mut random = ChaCha8Rng::seed_from_u64(8);
    let mut opened = 0;
    for (name, whole) in fixtures.map(|name| (name, fixture(name))).into_iter().chain(made) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("wav.scp"), fixture("kaldi/wav.scp")).unwrap();
        let path = folder.path().join(Path::new(name).file_name().unwrap());
        fs::write(&path, &whole).unwrap();
        assert!(is_read(&path), "{name}");
        for _ in 0..CASES {
            fs::write(&path, damage(&whole, &mut random)).unwrap();
            opened += usize::from(is_read(&path));
        }
    }
    assert!((3 * CASES..10 * CASES).contains(&opened), "{opened}");
}
