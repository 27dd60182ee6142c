use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use pipeline_operators::{Columns, Features, Manifest};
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
}

impl Mode {
    /// The rows of `--lazy`.
    pub const PLACEMENTS: [Self; 4] =
        [Self::EagerLocal, Self::LazyLocal, Self::EagerCluster, Self::LazyCluster];

    const NAMES: [(Self, &str); 5] = [
        (Self::EagerLocal, "eager_local"),
        (Self::LazyLocal, "lazy_local"),
        (Self::EagerCluster, "eager_cluster"),
        (Self::LazyCluster, "lazy_cluster"),
        (Self::BareLoop, "bare_loop"),
    ];

    /// Whether it replays a cache.
    pub fn is_eager(self) -> bool {
        matches!(self, Self::EagerLocal | Self::EagerCluster)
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
    pub n_samples: Option<usize>,
    pub features: Features,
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
    pub explain: bool,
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
            n_samples: None,
            features,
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
            explain: false,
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
        let manifest =
            Manifest::open_with(self.input.as_ref().context("there is no input")?, &columns)?;
        Ok(manifest.head(self.n_samples.unwrap_or(usize::MAX)))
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
