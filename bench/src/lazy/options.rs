use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use pipeline_operators::input::ReadOptions;
use pipeline_operators::{Cluster, Columns, Credentials, Features, Manifest};
use serde::{Deserialize, Serialize};

/// 16 GB of clips.
const MAX_GENERATED_CLIPS: usize = 1_000_000;

/// One row of the table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mode {
    /// Decode once in this process, then replay.
    EagerLocal,
    /// Decode each epoch in this process.
    LazyLocal,
    /// Decode once on the workers, which keep the features.
    EagerCluster,
    /// Decode each epoch on the workers.
    LazyCluster,
    /// The same decode function in a plain rayon loop, with no engine and no batches.
    BareLoop,
    /// Decode once into a job's Parquet shards, then replay those.
    EagerDisk,
}

impl Mode {
    /// The rows of `--lazy`.
    pub const PLACEMENTS: [Self; 4] =
        [Self::EagerLocal, Self::LazyLocal, Self::EagerCluster, Self::LazyCluster];

    const NAMES: [(Self, &str); 6] = [
        (Self::EagerLocal, "eager_local"),
        (Self::LazyLocal, "lazy_local"),
        (Self::EagerCluster, "eager_cluster"),
        (Self::LazyCluster, "lazy_cluster"),
        (Self::EagerDisk, "eager_disk"),
        (Self::BareLoop, "bare_loop"),
    ];

    /// Whether it replays a cache.
    pub fn is_eager(self) -> bool {
        matches!(self, Self::EagerLocal | Self::EagerCluster | Self::EagerDisk)
    }

    pub(super) fn is_cluster(self) -> bool {
        matches!(self, Self::EagerCluster | Self::LazyCluster)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Self::NAMES
            .iter()
            .filter(|(mode, _)| mode == self)
            .try_for_each(|(_, name)| f.write_str(name))
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = Self::NAMES.iter().find(|(_, name)| *name == text.trim());
        known.map(|(mode, _)| *mode).ok_or_else(|| {
            format!("the modes are {}", Self::NAMES.map(|(_, name)| name).join(", "))
        })
    }
}

/// The flags of `pipeline bench --lazy`, whose `--help` describes them.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each field is the flag of the same name")]
pub struct Options {
    pub input: Option<PathBuf>,
    pub audio_column: Option<String>,
    pub text_column: Option<String>,
    pub id_column: Option<String>,
    #[doc(hidden)]
    #[serde(default)]
    pub reading: ReadOptions,
    pub n_samples: Option<usize>,
    pub features: Features,
    /// If not, an input that a job wrote brings its own.
    pub features_are_given: bool,
    pub modes: Vec<Mode>,
    /// Empty means one for each core.
    pub threads: Vec<usize>,
    pub batch_sizes: Vec<usize>,
    pub epochs: u64,
    pub trials: Option<usize>,
    pub shuffle: bool,
    pub seed: u64,
    pub cold: bool,
    pub max_cache: Option<u64>,
    pub workers: usize,
    pub cluster: Vec<String>,
    pub token: Option<String>,
    pub tls_ca: Option<PathBuf>,
    pub disk_dir: Option<PathBuf>,
    pub explain: bool,
    /// Adds the bare loop, if it can read the input.
    #[doc(hidden)]
    #[serde(default)]
    pub seeks_floor: bool,
}

impl Options {
    pub(super) const GENERATED_CLIPS: usize = 200;

    /// The defaults, with these features.
    pub fn new(features: Features) -> Self {
        Self {
            input: None,
            audio_column: None,
            text_column: None,
            id_column: None,
            reading: ReadOptions::default(),
            n_samples: None,
            features,
            features_are_given: true,
            modes: Mode::PLACEMENTS.into(),
            threads: Vec::new(),
            batch_sizes: vec![32],
            epochs: 3,
            trials: None,
            shuffle: false,
            seed: 42,
            cold: false,
            max_cache: None,
            workers: 2,
            cluster: Vec::new(),
            token: None,
            tls_ca: None,
            disk_dir: None,
            explain: false,
            seeks_floor: false,
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.features.validate()?;
        ensure!(self.epochs > 0, "there must be at least one epoch");
        let too_many = self.input.is_none() && self.n_samples > Some(MAX_GENERATED_CLIPS);
        ensure!(!too_many, "--n-samples can generate at most {MAX_GENERATED_CLIPS} clips");
        ensure!(!self.cold || cfg!(target_os = "linux"), "--cold needs Linux");
        Ok(())
    }

    pub(super) fn manifest(&self) -> Result<Manifest> {
        let mut columns = Columns::default();
        columns.audio.clone_from(&self.audio_column);
        columns.text.clone_from(&self.text_column);
        columns.id.clone_from(&self.id_column);
        columns.options.clone_from(&self.reading);
        let input = self.input.as_ref().context("there is no input")?;
        Ok(Manifest::open_head(input, &columns, self.n_samples.unwrap_or(usize::MAX))?)
    }

    pub(super) async fn connect(&self) -> Result<Cluster> {
        let mut credentials = Credentials::default();
        (credentials.token, credentials.authority) = (self.token.clone(), self.tls_ca.clone());
        Ok(Cluster::connect_with(&self.cluster, &credentials).await?)
    }

    /// Threads, batch size and mode, in the table's order.
    pub(super) fn placements(&self) -> impl Iterator<Item = (usize, usize, Mode)> {
        self.threads.iter().flat_map(move |&threads| {
            self.batch_sizes
                .iter()
                .flat_map(move |&size| self.modes.iter().map(move |&mode| (threads, size, mode)))
        })
    }
}
