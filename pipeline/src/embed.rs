//! For the Python package, whose keyword arguments are the command's flags and are checked as those.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Args, Command, FromArgMatches};
use pipeline_operators::{Columns, Features, Results, Workers};

use crate::features::FeatureFlags;
use crate::flags::{ColumnFlags, PlacementFlags};
use crate::sql;

#[derive(Args)]
struct LoaderFlags {
    input: PathBuf,
    #[arg(long, value_parser = crate::flags::parse_size)]
    max_cache: Option<u64>,
    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    features: FeatureFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

/// What a loader has in common with `pipeline bench --lazy`.
pub struct Reading {
    pub input: PathBuf,
    pub columns: Columns,
    pub features: Option<Features>,
    pub cache_limit: Option<u64>,
    pub workers: Workers,
}

pub fn reading(words: Vec<OsString>) -> Result<Reading> {
    let LoaderFlags { input, max_cache, columns, features, placement } = parse(words)?;
    Ok(Reading {
        input,
        columns: columns.columns()?,
        features: features.are_given().then(|| features.for_benchmark(true)).transpose()?,
        cache_limit: max_cache,
        workers: placement.workers()?,
    })
}

pub fn features(words: Vec<OsString>) -> Result<Features> {
    let features = parse::<FeatureFlags>(words)?.for_benchmark(true)?;
    features.validate()?;
    Ok(features)
}

/// `pipeline sql`, parsed and not yet started.
pub struct Query(sql::Arguments);

impl Query {
    pub fn parse(words: Vec<OsString>) -> Result<Self> {
        parse(words).map(Self)
    }

    pub async fn start(
        self,
        on_notice: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<Results> {
        self.0.start(on_notice).await
    }
}

/// Checks a whole command line, without the program's name.
pub fn check(words: Vec<OsString>) -> Result<()> {
    parse::<crate::Cli>(words).map(drop)
}

pub fn hide_codec_panics() {
    crate::hide_codec_panics();
}

fn parse<T: Args + FromArgMatches>(words: Vec<OsString>) -> Result<T> {
    let command = T::augment_args(Command::new("pipeline")).no_binary_name(true);
    let matches = command.try_get_matches_from(words).map_err(|error| {
        let message = error.to_string();
        let parts = message.trim_start_matches("error: ").split("\n\n").map(str::trim);
        let is_kept = |&(index, part): &(usize, &str)| index == 0 || part.contains("a similar");
        let kept = parts.enumerate().filter(is_kept).map(|(index, part)| match index {
            0 => part,
            _ => part.lines().next().unwrap_or_default(),
        });
        anyhow!("{}", kept.collect::<Vec<_>>().join("; "))
    })?;
    Ok(T::from_arg_matches(&matches)?)
}
