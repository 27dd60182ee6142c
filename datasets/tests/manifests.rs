//! Manifests as people and their tools really write them.

use std::fs;
use std::path::{Path, PathBuf};

use arrow::array::{Array, AsArray};
use arrow::datatypes::{Float64Type, UInt64Type};
use pipeline_datasets::{Columns, Manifest, column};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/inputs/manifests").join(name)
}

fn strings(manifest: &Manifest, name: &str) -> Vec<String> {
    manifest.rows()[name]
        .as_string::<i64>()
        .iter()
        .map(|value| value.unwrap_or_default().into())
        .collect()
}

fn lines(manifest: &Manifest) -> Vec<u64> {
    manifest.rows()[column::LINE].as_primitive::<UInt64Type>().values().to_vec()
}

fn open_with(bytes: impl AsRef<[u8]>, columns: &Columns) -> Result<Manifest, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Manifest::open_with(&file, columns).map_err(|error| error.to_string())
}

fn open(bytes: impl AsRef<[u8]>) -> Result<Manifest, String> {
    open_with(bytes, &Columns::default())
}

#[test]
fn ids_and_text_stay_as_written() {
    let manifest = Manifest::open(fixture("ids_and_nulls.csv")).unwrap();
    assert_eq!(strings(&manifest, column::ID), ["007", "7", "1e5", "12345678901234567890123"]);
    assert_eq!(strings(&manifest, column::TEXT), ["null", "NA", "None", ""]);

    let manifest = Manifest::open(fixture("ragged.jsonl")).unwrap();
    assert_eq!(strings(&manifest, column::ID), ["9007199254740993", "b", "c", ""]);
    assert_eq!(strings(&manifest, column::TEXT), ["café 🎵", "keys reordered", "", ""]);
    assert_eq!(
        strings(&manifest, column::ERROR),
        ["", "", "", "bad JSON: EOF while parsing a string"]
    );
    assert_eq!(lines(&manifest), [1, 3, 4, 5]);
}

#[test]
fn every_way_of_saving_a_table_reads_the_same() {
    let clean = "id,path,text\n1,/a.wav,café\n2,/b.flac,two\n";
    let utf16 =
        |text: &str| -> Vec<u8> { text.encode_utf16().flat_map(u16::to_le_bytes).collect() };
    let variants: Vec<Vec<u8>> = vec![
        format!("\u{feff}{clean}").into(),
        clean.replace('\n', "\r\n").into(),
        clean.replace('\n', "\r").into(),
        clean.replace('\n', "\n\n,,\n").into(),
        clean.replace(',', "\t").into(),
        clean.replace(',', "|").into(),
        format!("sep=;\n{}", clean.replace(',', ";")).into(),
        format!("Audio\nexported on Monday, by hand\n\n{clean}").into(),
        clean.replace("id,path,text", " ID ,File Path,Transcript").into(),
        clean.replace("path", "recording").into(),
        clean.replace("two\n", "two,,\nid,path,text\n").into(),
        clean.replace(",/", ",\\").into(),
        format!("{}\u{feff}\"id\",path,text\n2,/b.flac,two", &clean[..clean.find('2').unwrap()]).into(),
        utf16(&format!("\u{feff}{clean}")),
        "{\"id\":1,\"path\":\"/a.wav\",\"text\":\"café\"}\n{\"text\":\"two\",\"id\":\"2\",\"path\":\"/b.flac\"}".into(),
        r#"[{"id":1,"audio":{"path":"/a.wav"},"text":"café","snr":NaN},
            {"id":2,"audio":{"path":"/b.flac"},"text":"two"}]"#.into(),
    ];
    for bytes in variants {
        let shown = String::from_utf8_lossy(&bytes);
        let manifest = open(&bytes).unwrap_or_else(|error| panic!("{shown}: {error}"));
        let table = [column::ID, column::PATH, column::TEXT, column::ERROR]
            .map(|name| strings(&manifest, name));
        assert_eq!(
            table,
            [["1", "2"], ["/a.wav", "/b.flac"], ["café", "two"], ["", ""]],
            "{shown}"
        );
    }
}

#[test]
fn no_encoding_is_guessed() {
    let utf16 = "path,text\na.wav,schön\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases: [(&str, Vec<u8>, u64); 3] = [
        ("windows-1252", b"path,text\na.wav,sch\xf6n\n".into(), 2),
        ("macintosh", b"path,text\ra.wav,sch\x9an\r".into(), 2),
        ("utf-16le", utf16, 1),
    ];
    for (encoding, bytes, line) in cases {
        let error = open(&bytes).unwrap_err();
        assert!(error.contains(&format!("line {line} is not UTF-8")), "{error}");
        assert!(error.contains("--encoding"), "{error}");
        let mut columns = Columns::default();
        columns.options.set("--encoding", encoding).unwrap();
        assert_eq!(strings(&open_with(&bytes, &columns).unwrap(), column::TEXT), ["schön"]);
    }
}

#[test]
fn a_syntax_error_in_a_json_array_is_refused_with_its_line() {
    let error =
        open("[\n{\"path\":\"a.wav\",\"snr\":NaN},\n{\"path\":\n\"b.wav\",},\n{}]").unwrap_err();
    assert!(error.contains("line 4: bad JSON"), "{error}");
}

#[test]
fn paths_resolve_against_the_manifest() {
    for name in ["plain.csv", "excel_bom.csv", "utf16.tsv", "semicolon.csv", "nemo_segments.json"] {
        let paths = strings(&Manifest::open(fixture(name)).unwrap(), column::PATH);
        assert!(paths.iter().all(|path| Path::new(path).is_file()), "{name}: {paths:?}");
    }
    let paths = strings(&Manifest::open(fixture("windows_paths.csv")).unwrap(), column::PATH);
    assert_eq!(
        paths.iter().map(|path| Path::new(path).is_file()).collect::<Vec<_>>(),
        [true, true, false]
    );
}

#[test]
fn a_bad_row_costs_no_good_one() {
    let manifest = Manifest::open(fixture("some_bad_rows.csv")).unwrap();
    let errors = strings(&manifest, column::ERROR);
    assert_eq!(lines(&manifest), [2, 3, 4, 5, 6, 7]);
    assert!(
        errors[2].contains("path is empty") && errors[4].contains("4 fields, not 3"),
        "{errors:?}"
    );
    assert_eq!(manifest.rows()[column::ERROR].null_count(), 4);
}

#[test]
fn stray_quotes_stay_text_and_swallow_no_rows() {
    let texts = ["\"never closed", "plain", "ends with one\"", "\"Wait\" he said", "\"open again"];
    for delimiter in [',', '\t'] {
        let rows: Vec<String> =
            texts.iter().map(|text| format!("a.wav{delimiter}{text}\n")).collect();
        let manifest = open(format!("path{delimiter}text\n{}", rows.concat())).unwrap();
        assert_eq!(strings(&manifest, column::TEXT), texts);
        assert_eq!(lines(&manifest), [2, 3, 4, 5, 6]);
    }
}

#[test]
fn a_duration_is_a_span_only_in_a_manifest_with_offsets() {
    let durations = |text: &str| -> Vec<Option<f64>> {
        open(text).unwrap().rows()[column::DURATION].as_primitive::<Float64Type>().iter().collect()
    };
    assert_eq!(durations("path;offset;duration\na.wav;0;1,5\na.wav;;2\n"), [Some(1.5), Some(2.0)]);
    assert_eq!(durations("path,duration\na.wav,1.5\n"), [None]);
    let errors = strings(&open("path,offset\na.wav,soon\n").unwrap(), column::ERROR);
    assert_eq!(errors, ["the offset \"soon\" is not a number of seconds"]);
}

#[test]
fn a_comment_above_json_lines_is_one_bad_row() {
    let manifest = open("// exported\n{\"path\":\"/a.wav\"}\n{\"path\":\"/b.wav\"},\n").unwrap();
    assert_eq!(strings(&manifest, column::PATH), ["", "/a.wav", "/b.wav"]);
}

#[test]
fn a_plain_list_needs_no_header() {
    assert_eq!(strings(&open("/a.wav\n/b c.mp3\n").unwrap(), column::PATH), ["/a.wav", "/b c.mp3"]);
}

#[test]
fn named_columns_win() {
    let mut columns = Columns::default();
    (columns.audio, columns.text) = (Some("noisy".into()), Some("Words".into()));
    let manifest = open_with("path,noisy,text,words\n/a.wav,/b.wav,x,y\n", &columns).unwrap();
    assert_eq!(
        [column::PATH, column::TEXT].map(|name| strings(&manifest, name)),
        [["/b.wav"], ["y"]]
    );
    let error = open_with("path,text\n/a.wav,x\n", &columns).unwrap_err();
    assert!(
        error.ends_with("there is no column \"noisy\"; the columns are \"path\", \"text\""),
        "{error}"
    );
}

#[test]
fn an_unusable_input_says_why() {
    let error = |name: &str| Manifest::open(fixture(name)).unwrap_err().to_string();
    assert!(error("header_only.csv").ends_with("header_only.csv: the manifest has no rows"));
    assert!(error("no_path_column.csv").contains("\"speaker\""));
    assert!(error("absent.csv").contains("No such file"));
    assert!(error("folder/cover.png").contains("binary"));
    assert!(open("").unwrap_err().contains("empty"));
    assert!(open(b"path,text\na.wav,\xc3\xa9\nb.wav,\xe9\n").unwrap_err().contains("line 3"));
}

#[test]
fn a_folder_lists_its_audio_in_order() {
    let ids = strings(&Manifest::open(fixture("folder")).unwrap(), column::ID);
    assert_eq!(
        ids,
        ["a/take.flac", "b/LOUD.WAV", "b/take.flac", "take [1] #2 100%.flac", "日本語.mp3"]
    );
}

#[cfg(unix)]
#[test]
fn a_link_loop_is_skipped_and_a_dead_link_is_a_row_error() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.wav"), "").unwrap();
    std::os::unix::fs::symlink(".", folder.path().join("again")).unwrap();
    std::os::unix::fs::symlink("gone", folder.path().join("dead.wav")).unwrap();
    let manifest = Manifest::open(&folder).unwrap();
    assert_eq!(strings(&manifest, column::ID), ["a.wav", "dead.wav"]);
    assert_eq!(manifest.rows()[column::ERROR].null_count(), 1);
}

fn random_text(random: &mut ChaCha8Rng, longest: u32) -> String {
    let pieces = [
        "a", "é", "\"", ",", ";", "\t", "\n", "\r\n", " ", "\\", "{", "}", "[", ":", "NaN", "path",
        "\u{feff}",
    ];
    (0..random.next_u32() % longest)
        .map(|_| pieces[random.next_u32() as usize % pieces.len()])
        .collect()
}

#[test]
fn any_text_survives_a_csv_or_json_writer() {
    let mut random = ChaCha8Rng::seed_from_u64(4);
    for case in 0..300 {
        // A mark at the start of a row is the seam of two files, and no part of a text.
        let text = |_| random_text(&mut random, 12).trim_start_matches('\u{feff}').to_string();
        let texts: Vec<String> = (0..4).map(text).collect();
        let delimiter = b",;\t"[case % 3];
        let mut csv = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        csv.write_record(["text", "path"]).unwrap();
        texts.iter().for_each(|text| csv.write_record([text, "a.wav"]).unwrap());
        let json: Vec<String> = texts
            .iter()
            .map(|text| serde_json::json!({"path": "a.wav", "text": text}).to_string())
            .collect();
        for bytes in [csv.into_inner().unwrap(), json.join("\n").into()] {
            assert_eq!(
                strings(&open(&bytes).unwrap(), column::TEXT),
                texts,
                "{:?}",
                String::from_utf8_lossy(&bytes)
            );
        }
    }
}

#[test]
fn noise_gives_rows_or_an_error_but_no_panic() {
    let mut random = ChaCha8Rng::seed_from_u64(5);
    let opened = (0..3000).filter(|case| {
        let start = ["", "path,text\n", "{\"path\":\"a.wav\"}\n"][case % 3];
        open(start.to_string() + &random_text(&mut random, 30)).is_ok()
    });
    assert!((1000..3000).contains(&opened.count()));
}

#[test]
fn look_alikes_are_not_mistaken() {
    let texts = |bytes: &[u8]| strings(&open(bytes).unwrap(), column::TEXT);
    assert_eq!(texts(b"path,text\na.wav,\"see\nintro.mp3\"\n"), ["see\nintro.mp3"]);
    let bare_returns = open("path,text\ra.wav,\"x\ny\"\rb.wav,z\r").unwrap();
    assert_eq!(
        (strings(&bare_returns, column::TEXT), lines(&bare_returns)),
        (vec!["x\ny".into(), "z".into()], vec![2, 4])
    );
}
