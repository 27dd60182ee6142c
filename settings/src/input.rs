//! The flags that say how to read an input.

use anyhow::Result;
use clap::Args;
use pipeline_datasets::Columns;
use serde::Deserialize;

/// How to read the argument called `input`, where that should not be detected.
#[derive(Args, Deserialize, Debug, Clone, Default)]
#[command(next_help_heading = "Input")]
#[group(skip)]
pub struct ColumnFlags {
    /// The manifest's column of audio paths, or of prompts' voices [default: detected]
    #[arg(long, value_name = "NAME", requires = "input")]
    audio_column: Option<String>,
    /// The manifest's column of transcripts [default: detected]
    #[arg(long, value_name = "NAME", requires = "input")]
    text_column: Option<String>,
    /// The manifest's column of ids [default: detected]
    #[arg(long, value_name = "NAME", requires = "input")]
    id_column: Option<String>,
    /// The folder, or s3:// prefix, that relative paths start from [default: the manifest's]
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath, requires = "input")]
    audio_root: Option<String>,
    /// The manifest's encoding, such as windows-1251, shift_jis or gbk [default: UTF-8, or by its byte order mark]
    #[arg(long, value_name = "NAME", requires = "input")]
    encoding: Option<String>,
    /// What is between cells: a character, or tab, space or none [default: detected]
    #[arg(long, value_name = "CHAR", requires = "input")]
    delimiter: Option<String>,
    /// Take every quote in a CSV or TSV file as text
    #[arg(long, requires = "input")]
    literal_quotes: bool,
    /// Look for no corpus layout: a folder is its audio files, and lhotse's recordings are whole
    #[arg(long, requires = "input")]
    plain: bool,
    /// Cut longer recordings into rows of this length
    #[arg(long, value_name = "SECONDS", requires = "input")]
    segment: Option<String>,
}

impl ColumnFlags {
    /// Checks the flags, and gives what an input is opened with.
    pub fn columns(&self) -> Result<Columns> {
        let mut columns = Columns::default();
        columns.audio = self.audio_column.clone();
        columns.text = self.text_column.clone();
        columns.id = self.id_column.clone();
        let options = [
            ("--audio-root", self.audio_root.as_deref()),
            ("--encoding", self.encoding.as_deref()),
            ("--delimiter", self.delimiter.as_deref()),
            ("--literal-quotes", self.literal_quotes.then_some("")),
            ("--plain", self.plain.then_some("")),
            ("--segment", self.segment.as_deref()),
        ];
        for (flag, value) in options {
            if let Some(value) = value {
                columns.options.set(flag, value).map_err(anyhow::Error::msg)?;
            }
        }
        Ok(columns)
    }
}
