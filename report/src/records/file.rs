//! A file of records, however it was saved.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pipeline_datasets::text;
use serde_json::{Deserializer, Value};

use super::saved::Saved;

const MAX_BYTES: usize = 64 << 20;
const MAX_RECORDS: usize = 1000;

/// The records in a file: one, or a list, or several one after another. There is at least one.
///
/// # Errors
/// If any is unreadable. The message names the file and the line.
pub fn read(path: &Path) -> Result<Vec<Saved>> {
    let name = path.display().to_string();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("can't read {name}"))?;
    parse(&name, &bytes)
}

/// As [`read`], for the bytes of the file `name`.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Vec<Saved>> {
    let values = values(bytes).with_context(|| name.to_string())?;
    let is_alone = values.len() == 1;
    let record = |(line, value)| {
        let source: String = if is_alone { name.into() } else { format!("{name}, line {line}") };
        Saved::new(&source, value).context(source)
    };
    values.into_iter().map(record).collect()
}

/// Each with the line that it starts on.
fn values(bytes: &[u8]) -> Result<Vec<(usize, Value)>> {
    ensure!(bytes.len() <= MAX_BYTES, "it is over {} MiB", MAX_BYTES >> 20);
    // Files that were joined have a byte order mark at each seam.
    let text = text::read(bytes)?.replace(text::MARK, "");
    let mut stream = Deserializer::from_str(&text).into_iter::<Value>();
    let mut values = Vec::new();
    let mut line = 1;
    let mut counted = 0;
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        match stream.next() {
            None => break,
            Some(Ok(Value::Array(list))) => {
                values.extend(list.into_iter().map(|value| (line, value)))
            }
            Some(Ok(value)) => values.push((line, value)),
            Some(Err(error)) if error.is_eof() => bail!("the record on line {line} is cut short"),
            Some(Err(error)) => bail!("it is not JSON, as `--json` prints it: {error}"),
        }
        ensure!(values.len() <= MAX_RECORDS, "it holds over {MAX_RECORDS} records");
    }
    ensure!(!values.is_empty(), "it holds no record");
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD: &str = r#"{"schema": 1, "benchmark": "placement", "results": [{"mode": "lazy_local",
        "status": "ok", "rows": 5, "errors": 1, "epochs": 3, "trials_s": [2, 4], "samples_per_s": 4}]}"#;

    #[test]
    fn marks_encodings_and_joining_make_no_difference() {
        let text = format!("\u{feff}{RECORD}\r\n\r\n\u{feff}{RECORD}\r\n");
        let wide = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
        for bytes in [Vec::from(&*text), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
            let records = parse("a", &bytes).unwrap();
            assert!(records.iter().map(|saved| &saved.source).eq(["a, line 1", "a, line 4"]));
            assert_eq!(records[1].record.views()[0].trial_rates(), [6.0, 3.0]);
        }
    }

    #[test]
    fn what_is_no_record_is_refused_with_its_cause() {
        let cases = [
            (" ".into(), "a: it holds no record"),
            ("{}".into(), "not the record of a benchmark"),
            ("mode  samples/s".into(), "it is not JSON"),
            (format!("{RECORD}\n{}", &RECORD[..30]), "line 3 is cut short"),
            (RECORD.replace(": 1, \"b", ": 2, \"b"), "from a later release"),
            (RECORD.replace("mode", "other"), "a: result 1 has no mode"),
            (
                RECORD.replace("[2, 4]", "[2, \"4\"]"),
                "a: it is damaged: results[0].trials[1].wall_s: ",
            ),
        ];
        for (text, cause) in cases {
            let error = format!("{:#}", parse("a", text.as_bytes()).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
