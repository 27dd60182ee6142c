//! What to sweep.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use pipeline_operators::ModelSpec;
use serde::Serialize;

use crate::inference::workers::Workers;

/// Whether the model may keep what it made of a voice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Uncached,
    Cached,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found =
            [Self::Uncached, Self::Cached].into_iter().find(|it| it.to_string() == name.trim());
        found.ok_or("the modes are uncached and cached")
    }
}

/// What is `None` or empty has its default.
pub struct Options {
    pub model: ModelSpec,
    pub text: Option<String>,
    /// An empty list is no voice.
    pub voices: Option<Vec<PathBuf>>,
    pub seed: u64,
    pub modes: Vec<Mode>,
    pub batch_sizes: Vec<usize>,
    pub trials: Option<usize>,
    pub is_quick: bool,
    pub threads: Option<usize>,
    pub workers: Workers,
}

impl Options {
    /// The rows of the table: each mode, from its smallest batch up.
    pub(super) fn sweep(&self) -> Vec<(Mode, usize)> {
        let sizes: &[usize] = match self.is_quick {
            _ if !self.batch_sizes.is_empty() => &self.batch_sizes,
            true => &[1, 2, 4],
            false => &[1, 2, 4, 8, 12, 16, 24, 32],
        };
        let modes = if self.modes.is_empty() { &[Mode::Uncached] } else { &self.modes[..] };
        let mut all: Vec<_> =
            modes.iter().flat_map(|&mode| sizes.iter().map(move |&it| (mode, it))).collect();
        all.sort_unstable();
        all.dedup();
        all
    }

    pub(super) fn trial_count(&self) -> usize {
        self.trials.unwrap_or(if self.is_quick { 1 } else { 3 })
    }
}
