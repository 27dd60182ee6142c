//! However a manifest is cut into blocks and pieces, its rows are the same.

use std::fs;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::concat_batches;
use pipeline_datasets::input::Input;
use pipeline_datasets::storage::Storage;
use pipeline_datasets::{Columns, column};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

fn read(bytes: &[u8], piece_rows: usize) -> Result<RecordBatch, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("manifest");
    fs::write(&path, bytes).unwrap();
    let input =
        Input::open(&Storage::default(), &path, &Columns::default()).map_err(|_| "refused")?;
    let pieces: Result<Vec<_>, _> =
        input.pieces(piece_rows).map(|piece| piece.map(|it| it.rows())).collect();
    let mut rows = concat_batches(&input.schema(), &pieces.map_err(|_| "refused")?).unwrap();
    // It holds the temporary folder's name.
    rows.remove_column(rows.schema_ref().index_of(column::PATH).unwrap());
    Ok(rows)
}

fn random_text(random: &mut ChaCha8Rng, pieces: &[&str], count: u32) -> String {
    (0..count).map(|_| pieces[random.next_u32() as usize % pieces.len()]).collect()
}

#[test]
fn the_piece_size_changes_nothing_even_in_a_broken_manifest() {
    let mut random = ChaCha8Rng::seed_from_u64(6);
    let csv =
        ["a.wav,", "a.wav,x\n", "\"", "\"\"", ",", "\n", "\r\n", "é", "\u{feff}", "\"x\ny\"\n"];
    let json = [
        "{\"path\":\"a.wav\"}",
        "{\"path\":\"}\\\"\"}",
        "\n",
        "\n",
        ",",
        "{",
        "}",
        "\"",
        "NaN",
        " ",
    ];
    // A syntax error refuses a whole array, so these pieces make none.
    let array = [
        json[0],
        json[1],
        "\n",
        ",",
        " ",
        "{\"path\":\n\"a.wav\",\"n\":-Infinity}",
        "NaN\n",
        "[",
        "]",
        "7,",
    ];
    let forms = [
        ("path,text\nb.wav,first\n", &csv, ""),
        ("{\"path\":\"b.wav\"}\n", &json, ""),
        ("[{\"path\":\"b.wav\"},", &array, "]"),
        ("[{\"path\":\"b.wav\"},", &json, "]"),
    ];
    let mut opened = 0;
    for (start, pieces, end) in forms.into_iter().cycle().take(1200) {
        let text = format!("{start}{}{end}", random_text(&mut random, pieces, 25));
        let whole = read(text.as_bytes(), 1000);
        opened += usize::from(whole.is_ok());
        for piece_rows in [1, 2, 3] {
            assert_eq!(
                read(text.as_bytes(), piece_rows),
                whole,
                "{text:?} in pieces of {piece_rows}"
            );
        }
    }
    assert!(opened > 800);
}

#[test]
fn rows_are_whole_across_blocks_in_every_encoding() {
    let mut random = ChaCha8Rng::seed_from_u64(7);
    let words = ["🎵🎵🎵🎵🎵🎵🎵🎵", "naïve and plain ", "\"", ",", "\n"];
    let texts: Vec<String> = (0..12_000).map(|_| random_text(&mut random, &words, 80)).collect();
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(["path", "text"]).unwrap();
    texts.iter().for_each(|text| csv.write_record(["a.wav", text]).unwrap());
    let csv = String::from_utf8(csv.into_inner().unwrap()).unwrap();
    let objects: Vec<_> =
        texts.iter().map(|text| serde_json::json!({"path": "a.wav", "text": text})).collect();
    let lines: String = objects.iter().map(|object| format!("{object}\r")).collect();
    let saved = [
        format!("\u{feff}{csv}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        csv.into_bytes(),
        lines.into_bytes(),
        serde_json::to_vec(&objects).unwrap(),
    ];
    for (form, bytes) in saved.iter().enumerate() {
        assert!(bytes.len() > 9 << 20);
        let rows = read(bytes, 5000).unwrap();
        let read = rows[column::TEXT].as_string::<i64>().iter().flatten();
        assert!(read.eq(texts.iter().map(String::as_str)), "form {form}");
    }
}

#[test]
fn bad_bytes_deep_in_a_manifest_fail_only_their_row() {
    let rows = format!("a.wav,{}\n", "é".repeat(500)).repeat(5000);
    let bytes = [b"path,text\n", rows.as_bytes(), b"b.wav,caf\xe9\nc.wav,fine\n"].concat();
    let rows = read(&bytes, 1000).unwrap();
    let errors = rows[column::ERROR].as_string::<i64>().iter().enumerate();
    assert_eq!(errors.filter_map(|(row, error)| error.map(|_| row)).collect::<Vec<_>>(), [5000]);
    assert!(rows[column::ERROR].as_string::<i64>().value(5000).contains("--encoding"));
    assert_eq!(rows.num_rows(), 5002);
}
