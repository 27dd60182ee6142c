//! `pipeline sql`.

mod output;

use std::io::{self, BufWriter, ErrorKind};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use futures::TryStreamExt;
use pipeline_datasets::text;
use pipeline_operators::flow::{Model, Placement};
use pipeline_operators::{Engine, EngineOptions, Failures, LocalTable, Results};
use pipeline_record::units::{count, counted, printable};
use pipeline_settings::{BatchSize, ModelFlags, ModelPlacementFlags, WorkerFlags};
use serde::Deserialize;

use self::output::{Format, Printer};
use crate::interrupt::until_stopped;
use crate::say;

/// Parts of DataFusion's messages, and what to do about them.
const HINTS: [(&str, &str); 4] = [
    ("Nested type", "CSV can't hold `audio` or features; write SELECT * EXCLUDE (audio)"),
    ("duplicate qualified field", "name each table: FROM read_manifest('a.csv') AS a"),
    (
        "no registered file format",
        "add STORED AS CSV, JSON or PARQUET; JSON is one object on each line",
    ),
    ("table 'datafusion.public.", "a manifest or a folder is read with read_manifest('…')"),
];

/// Query manifests and audio in SQL
#[derive(Args, Deserialize)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "\
Tables:    read_manifest('INPUT'), read_prompts('INPUT'), and Parquet, CSV or JSON files by name:
           FROM 'out/*.parquet'
Functions: audio_info(audio), decode(audio [, rate [, channel]]), fbank(audio [, preset [, bands]]),
           decode_error(audio), clip(path [, offset [, duration]]),
           transcribe(audio [, 'model']), infer(audio | text [, 'model']),
           vad(audio [, min_seconds [, max_seconds]]),
           wer(reference, hypothesis [, 'english']), and cer; normalize_text(text [, 'english']),
           corpus_wer, corpus_cer, word_errors and character_errors, which are aggregates,
           hash_fraction(value [, seed]), xxhash64(value [, seed]), sha256(value),
           json_get_str(json, key), and _int, _float and _bool, json_extract(json, '$.a[0]'), to_json(value)

Examples:
  pipeline sql \"SELECT sum(audio_info(audio).duration) / 3600 AS hours FROM read_manifest('clips/')\"
  pipeline sql \"SELECT id, fbank(audio) FROM read_manifest('train.csv') WHERE speaker = 'a' LIMIT 5\"")]
pub struct Arguments {
    /// One or more statements in DataFusion's SQL, of which the last is printed; - reads standard input
    #[arg(allow_hyphen_values = true)]
    query: String,
    /// How to print the rows
    #[arg(long, value_name = "NAME", default_value = "table")]
    format: Format,
    /// The same as --format json: one record, with the rows in `results`
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// The most rows in a model's batch [default: the model's]
    #[arg(long, value_name = "N", help_heading = "Model")]
    batch_size: Option<BatchSize>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    model_placement: ModelPlacementFlags,
    #[command(flatten)]
    workers: WorkerFlags,
}

impl Arguments {
    /// Starts the query, whose rows the caller reads.
    pub async fn start(self, options: EngineOptions, tables: Vec<LocalTable>) -> Result<Results> {
        let query = self.query.trim_start_matches(text::MARK);
        let workers = self.workers.workers()?;
        let batch_size = self.batch_size.map(usize::from);
        let chain =
            self.model.chain_or("whisper", |spec| self.model_placement.apply(spec, batch_size))?;
        let placement = Placement { models: chain.placements(), ..Placement::new(workers) };
        let models = Vec::from_iter(chain.specs.iter().map(Model::from));
        let engine = Engine::with_options(placement, options)?;
        Ok(engine.query(query, &models, self.model.seed(), tables).await?)
    }
}

pub(crate) fn run(mut arguments: Arguments) -> Result<ExitCode> {
    if arguments.query == "-" {
        arguments.query = text::read(io::stdin()).context("standard input")?;
    }
    let cores = std::thread::available_parallelism()?;
    let failures = match until_stopped(cores.get(), print_rows(arguments)) {
        Ok(Ok(failures)) => failures,
        Ok(Err(code)) => return Ok(code),
        // A reader that has left, as `head` does, is no error.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|io: &io::Error| io.kind() == ErrorKind::BrokenPipe) =>
        {
            return Ok(ExitCode::SUCCESS);
        }
        Err(error) => {
            let message = format!("{error:#}");
            let hint = HINTS.iter().find(|(sign, _)| message.contains(sign));
            return Err(hint.map_or(error, |(_, hint)| anyhow!("{message}\nhint: {hint}")));
        }
    };
    if failures.count > 0 {
        say(&format!("warning: {} failed, and gave null:", counted(failures.count, "read")));
        failures.first.iter().for_each(|failure| say(&format!("  {}", printable(failure))));
        if let more @ 1.. = failures.count - failures.first.len() as u64 {
            say(&format!(
                "  and {} more; decode_error(audio) or infer(…).error gives each row's",
                count(more)
            ));
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn print_rows(arguments: Arguments) -> Result<Failures> {
    let format = if arguments.json { Format::Json } else { arguments.format };
    let mut options = EngineOptions::default();
    options.on_notice = Arc::new(|notice| say(&format!("warning: {}", printable(&notice))));
    let mut results = arguments.start(options, Vec::new()).await?;
    let mut printer = Printer::new(format, results.schema(), BufWriter::new(io::stdout()));
    while let Some(rows) = results.try_next().await? {
        printer.print(&rows)?;
    }
    printer.finish()?;
    Ok(results.failures())
}
