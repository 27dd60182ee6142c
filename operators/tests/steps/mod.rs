//! Steps of a program's own, in jobs and in flows whose rows come back.

mod columns;
mod parts;
mod sql;
mod tables;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use pipeline_operators::arrow::array::{ArrayRef, AsArray, RecordBatch};
use pipeline_operators::arrow::compute::{
    cast, concat_batches, sort_to_indices, take_record_batch,
};
use pipeline_operators::arrow::datatypes::DataType;
use pipeline_operators::datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use pipeline_operators::flow::{Flow, Input, Output, Placement, Sink, Source, StepSpec, Workers};
use pipeline_operators::{
    AudioFormat, Bytes, Engine, EngineOptions, Error, Features, InputRow, Part, RowError, RowStep,
    Steps, Summary, WorkerOptions, WriteOptions, outputs,
};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

const RATE: u32 = 16_000;

/// The ids for which [`Describe`] panics for now. Each test has ids of its own.
static BROKEN: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Cuts a row into as many whole stretches of `seconds` as it has.
#[derive(Debug, Serialize, Deserialize)]
struct Cut {
    seconds: f64,
}

outputs! {
    struct Place { number: u32 }
}

impl RowStep for Cut {
    const NAME: &'static str = "cut";
    type Output = Vec<Part<Place>>;

    fn hears(&self) -> Option<Features> {
        Some(Features::waveform())
    }

    fn check(&self) -> Result<(), RowError> {
        if self.seconds > 0.0 { Ok(()) } else { Err("seconds must be over 0".into()) }
    }

    fn apply(&self, row: &InputRow<'_>) -> Result<Self::Output, RowError> {
        let count = row.audio().len() / (self.seconds * f64::from(row.sample_rate())) as usize;
        let part = |number: u32| Part {
            seconds: Some(f64::from(number) * self.seconds..f64::from(number + 1) * self.seconds),
            outputs: Place { number },
        };
        Ok((0..count as u32).map(part).collect())
    }
}

/// Says what it heard, in columns of many types.
#[derive(Debug, Serialize, Deserialize)]
struct Describe {}

outputs! {
    struct Description {
        heard: Heard,
        ends: [f32; 2],
        letters: Vec<Letter>,
        raw: Bytes,
    }

    struct Heard { first: i32, samples: u64, text: Option<String> }

    struct Letter { r#type: String, is_digit: bool }
}

impl RowStep for Describe {
    const NAME: &'static str = "describe";
    type Output = Description;

    fn hears(&self) -> Option<Features> {
        Some(Features::waveform())
    }

    fn apply(&self, row: &InputRow<'_>) -> Result<Description, RowError> {
        assert!(!BROKEN.lock().iter().any(|id| id == row.id()), "{} is broken", row.id());
        let audio = row.audio();
        let letter = |letter: char| Letter { r#type: letter.into(), is_digit: letter.is_numeric() };
        Ok(Description {
            heard: Heard {
                first: (audio[0] * 32768.0).round() as i32,
                samples: audio.len() as u64,
                text: row.text().map(String::from),
            },
            ends: [audio[0], audio[audio.len() - 1]],
            letters: row.id().chars().map(letter).collect(),
            raw: row.id().bytes().chain([0, 255]).collect(),
        })
    }
}

fn steps() -> Steps {
    Steps::default().with_row_step::<Cut>().with_row_step::<Describe>()
}

fn engine_with(steps: Steps, workers: Workers) -> Engine {
    let mut options = EngineOptions::default();
    options.steps = steps;
    Engine::with_options(Placement { batch_size: 2, ..Placement::new(workers) }, options).unwrap()
}

fn local() -> Engine {
    engine_with(steps(), Workers::default())
}

async fn on_workers() -> Engine {
    engine_with(steps(), two_workers().await)
}

async fn two_workers() -> Workers {
    let mut options = WorkerOptions::default();
    options.steps = steps();
    let urls = vec![super::worker(options.clone()).await, super::worker(options).await];
    Workers::Running { urls, credentials: Default::default() }
}

/// Each sample's level is the millisecond that it lies in, so a clip tells where it was cut from.
fn write_clock(path: &Path, milliseconds: u32) {
    let levels =
        (0..milliseconds * RATE / 1000).map(|sample| (sample * 1000 / RATE) as f32 / 32768.0);
    let file = AudioFormat::Wav24.encode(&Vec::from_iter(levels), RATE).unwrap();
    fs::write(path, file.bytes).unwrap();
}

/// Recordings, and a manifest of them.
struct Corpus(TempDir);

impl Corpus {
    /// The rows' ids are `prefix` and their numbers. A length of 0 is a file that is missing.
    fn new(prefix: &str, milliseconds: &[u32]) -> Self {
        let corpus = Self(TempDir::new().unwrap());
        let mut manifest = "id,path,text,speaker\n".to_string();
        for (row, &length) in milliseconds.iter().enumerate() {
            manifest += &format!("{prefix}{row},{row}.wav,said {row},s{}\n", row % 2);
            if length > 0 {
                write_clock(&corpus.path(&format!("{row}.wav")), length);
            }
        }
        fs::write(corpus.path("list.csv"), manifest).unwrap();
        corpus
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn flow(&self, steps: impl IntoIterator<Item = StepSpec>, sink: Sink) -> Flow {
        Flow::new(Source::new(Input::Path(self.path("list.csv"))), steps, sink)
    }

    /// A job in shards of three input rows.
    fn job(&self, steps: impl IntoIterator<Item = StepSpec>, output: Output) -> Flow {
        self.flow(steps, Sink::Shards(Output { shard_rows: Some(3), ..output }.into()))
    }
}

async fn write(engine: &Engine, flow: &Flow) -> Result<Summary, Error> {
    engine.write(flow, WriteOptions::default(), drop).await
}

/// In the order of their ids, since pieces come back as they finish.
async fn rows(engine: &Engine, flow: &Flow) -> RecordBatch {
    let mut run = engine.run(flow).await.unwrap();
    let mut batches = Vec::new();
    while let Some(batch) = run.next_batch().await.unwrap() {
        batches.push(batch);
    }
    let all = concat_batches(batches[0].schema_ref(), &batches).unwrap();
    take_record_batch(&all, &sort_to_indices(&all["id"], None, None).unwrap()).unwrap()
}

/// All of a job's files but its own records, by their names in its folder.
fn files(folder: &Path) -> BTreeMap<String, PathBuf> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        match path.file_name().unwrap().to_str().unwrap() {
            "__job" | "_summary.json" => {}
            name if path.is_dir() => {
                found.extend(
                    files(&path).into_iter().map(|(below, path)| (format!("{name}/{below}"), path)),
                );
            }
            name => _ = found.insert(name.into(), path.clone()),
        }
    }
    found
}

/// The rows of a job's Parquet files.
fn table(folder: &Path) -> RecordBatch {
    let shards = files(folder).into_iter().filter(|(name, _)| name.ends_with(".parquet"));
    let read = |(_, path)| {
        ParquetRecordBatchReader::try_new(File::open::<PathBuf>(path).unwrap(), 99).unwrap()
    };
    let batches = Vec::from_iter(shards.flat_map(read).map(Result::unwrap));
    concat_batches(batches[0].schema_ref(), &batches).unwrap()
}

/// A column's values with spaces between them, and `-` for null.
fn shown(values: &ArrayRef) -> String {
    let texts = cast(values, &DataType::Utf8).unwrap();
    Vec::from_iter(texts.as_string::<i32>().iter().map(|text| text.unwrap_or("-"))).join(" ")
}

fn heard(rows: &RecordBatch, column: &str, field: &str) -> String {
    shown(&rows[column].as_struct()[field])
}
