//! The flags that say how to read an input.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::Args;
use pipeline_datasets::Columns;
use serde::Deserialize;

/// How to read an input, where that should not be detected.
#[derive(Args, Deserialize, Debug, Clone, Default, PartialEq)]
#[command(next_help_heading = "Input")]
#[group(skip)]
pub struct ColumnFlags {
    /// The manifest's column of audio paths, or of prompts' voices [default: detected]
    #[arg(long, value_name = "NAME")]
    audio_column: Option<String>,
    /// The manifest's column of transcripts [default: detected]
    #[arg(long, value_name = "NAME")]
    text_column: Option<String>,
    /// The manifest's column of ids [default: detected]
    #[arg(long, value_name = "NAME")]
    id_column: Option<String>,
    /// The folder, or s3:// prefix, that relative paths start from [default: the manifest's]
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    audio_root: Option<String>,
    /// The manifest's encoding, such as windows-1251, shift_jis or gbk [default: UTF-8, or by its byte order mark]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// What is between cells: a character, or tab, space or none [default: detected]
    #[arg(long, value_name = "CHAR")]
    delimiter: Option<String>,
    /// Take every quote in a CSV or TSV file as text
    #[arg(long)]
    literal_quotes: bool,
    /// Look for no corpus layout: a folder is its audio files, and lhotse's recordings are whole
    #[arg(long)]
    plain: bool,
    /// Cut longer recordings into rows of this length
    #[arg(long, value_name = "SECONDS")]
    segment: Option<String>,
}

impl ColumnFlags {
    /// As [`Self::columns`], for a command that may have no input.
    pub fn columns_of(&self, input: Option<&Path>) -> Result<Columns> {
        ensure!(
            input.is_some() || *self == Self::default(),
            "the flags that say how to read an input need an input"
        );
        self.columns()
    }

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
