//! Flags that several commands share.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pipeline_operators::{Columns, Credentials, WorkerOptions, Workers};

/// Parses a count from 1 to `limit`.
pub(crate) fn count_up_to(limit: usize) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let count = text.trim().parse().ok().filter(|count| (1..=limit).contains(count));
        count.ok_or_else(|| format!("expected a whole number from 1 to {limit}"))
    }
}

/// It comes from the environment because other users can read a command line.
pub(crate) fn token() -> Option<String> {
    std::env::var(WorkerOptions::TOKEN_VARIABLE).ok().filter(|token| !token.is_empty())
}

#[derive(Args)]
#[command(next_help_heading = "Input")]
#[group(skip)]
pub(crate) struct ColumnFlags {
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
    /// The encoding of a manifest with no byte order mark, such as windows-1252 or shift_jis [default: utf-8]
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
    pub(crate) fn columns(self) -> Result<Columns> {
        let mut columns = Columns::default();
        (columns.audio, columns.text, columns.id) =
            (self.audio_column, self.text_column, self.id_column);
        let options = [
            ("--audio-root", self.audio_root),
            ("--encoding", self.encoding),
            ("--delimiter", self.delimiter),
            ("--literal-quotes", self.literal_quotes.then(String::new)),
            ("--plain", self.plain.then(String::new)),
            ("--segment", self.segment),
        ];
        for (flag, value) in options.into_iter().filter_map(|(flag, it)| Some((flag, it?))) {
            columns.options.set(flag, &value).map_err(anyhow::Error::msg)?;
        }
        Ok(columns)
    }
}

#[derive(Args)]
#[group(skip)]
pub(crate) struct ClusterFlags {
    /// Use these running workers; their secret, if any, goes in PIPELINE_TOKEN
    #[arg(
        long,
        value_name = "URL,…",
        value_delimiter = ',',
        conflicts_with = "workers",
        help_heading = "Placement"
    )]
    pub(crate) cluster: Vec<String>,
    /// The authority that signed https:// workers' certificates, as PEM [default: the system's]
    #[arg(long, value_name = "FILE", requires = "cluster", help_heading = "Placement")]
    pub(crate) tls_ca: Option<PathBuf>,
}

impl ClusterFlags {
    pub(crate) fn credentials(&self) -> Credentials {
        let mut credentials = Credentials::default();
        (credentials.token, credentials.authority) = (token(), self.tls_ca.clone());
        credentials
    }

    /// For a benchmark: these, or else so many on this machine.
    pub(crate) fn or_local(self, count: u16) -> pipeline_bench::Workers {
        pipeline_bench::Workers {
            count: count.into(),
            credentials: self.credentials(),
            urls: self.cluster,
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Placement")]
#[group(skip)]
pub(crate) struct PlacementFlags {
    /// Decode threads, which local workers divide among them [default: one for each core]
    #[arg(long, value_name = "N", value_parser = count_up_to(1024))]
    threads: Option<usize>,
    /// Decode in this many new worker processes [default: 0, in this process]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=256))]
    workers: Option<u16>,
    #[command(flatten)]
    running: ClusterFlags,
}

impl PlacementFlags {
    pub(crate) fn workers(self) -> Result<Workers> {
        if !self.running.cluster.is_empty() {
            return Ok(Workers::Running {
                credentials: self.running.credentials(),
                urls: self.running.cluster,
            });
        }
        let Some(count @ 1..) = self.workers.map(usize::from) else {
            return Ok(Workers::Threads(self.threads));
        };
        let threads =
            self.threads.unwrap_or(std::thread::available_parallelism().map_or(1, usize::from));
        Ok(Workers::Processes {
            program: pipeline_operators::launch::program()?,
            count,
            threads_each: threads.div_ceil(count),
        })
    }
}

pub(crate) fn parse_positive(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (1e-9..=1e15).contains(number));
    number.ok_or("expected a number above 0")
}

/// In seconds, which is also what a bare number is.
pub(crate) fn parse_time(text: &str) -> Result<f64, &'static str> {
    let units = [("ms", 1e-3), ("us", 1e-6), ("s", 1.0), ("min", 60.0), ("m", 60.0), ("h", 3600.0)];
    let split = |&(name, unit): &(&str, f64)| Some((text.trim().strip_suffix(name)?, unit));
    let (number, unit) = units.iter().find_map(split).unwrap_or((text, 1.0));
    let seconds = parse_positive(number).ok().map(|it| it * unit).filter(|&it| it <= 1e7);
    seconds.ok_or("expected a time such as 250ms, 60s, 5m or 1h")
}

/// In seconds. A bare number is milliseconds.
pub(crate) fn parse_latency(text: &str) -> Result<f64, &'static str> {
    parse_positive(text).map(|it| it * 1e-3).or_else(|_| parse_time(text))
}

pub(crate) fn parse_size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000.0), |prefix| (prefix, 1024f64));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number > 0.0 => Ok((number * base.powi(power as i32)) as u64),
        _ => Err("expected a size such as 500MB or 8GiB"),
    }
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        let sizes = ["500MB", "1.5 g", "2KiB", "77"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [500_000_000, 1_500_000_000, 2048, 77]);
        assert!(
            ["", "0", "-1GB", "1XB", "GB", "1e3", "NaN"]
                .iter()
                .all(|text| parse_size(text).is_err())
        );
    }
}
