//! The flags that benchmarks share, so that one idea has one name.

use clap::Args;
use pipeline_settings::{ClusterFlags, Count, Size, WorkerCount};
use serde::Deserialize;

const USUAL_TRIALS: usize = 3;

/// The value of `--n-samples`.
pub(crate) type RowCount = Count<{ u32::MAX as usize }>;

#[derive(Args, Deserialize)]
#[group(skip)]
pub(crate) struct TrialFlags {
    /// A short run, with less work and one trial
    #[arg(long)]
    pub(crate) quick: bool,
    /// Timed trials of each placement [default: 3]
    #[arg(long, value_name = "N", help_heading = "Workload")]
    trials: Option<Count<100_000>>,
}

impl TrialFlags {
    /// The trials that the flags ask for, if they do.
    pub(crate) fn asked(&self) -> Option<usize> {
        self.trials.map(usize::from).or(self.quick.then_some(1))
    }

    pub(crate) fn count(&self) -> usize {
        self.asked().unwrap_or(USUAL_TRIALS)
    }

    pub(crate) fn usual_or_quick<T>(&self, usual: T, quick: T) -> T {
        if self.quick { quick } else { usual }
    }

    /// The values of a list flag, or its default if none is given.
    pub(crate) fn sweep<const MAX: usize>(
        &self,
        given: &[Count<MAX>],
        usual: &[usize],
        quick: &[usize],
    ) -> Vec<usize> {
        match given {
            [] => self.usual_or_quick(usual, quick).into(),
            _ => given.iter().map(|count| count.0).collect(),
        }
    }
}

// These are for a benchmark that has modes on workers, and eager ones.
#[derive(Args, Deserialize)]
#[group(skip)]
pub(crate) struct ModeFlags {
    /// Worker processes to start on loopback; 0 skips the modes that need them
    #[arg(long, value_name = "N", default_value = "2", help_heading = "Placement")]
    pub(crate) workers: WorkerCount,
    #[command(flatten)]
    pub(crate) running: ClusterFlags,
    /// The most memory for an eager cache, such as 500MB or 8GiB [default: 80% of what is free]
    #[arg(long, value_name = "SIZE", help_heading = "Placement")]
    pub(crate) max_cache: Option<Size>,
}

/// The one of a benchmark's modes that `text` names.
pub(crate) fn mode_named(modes: &[&'static str], text: &str) -> Result<&'static str, String> {
    let found = modes.iter().find(|mode| mode.eq_ignore_ascii_case(text.trim()));
    found.copied().ok_or_else(|| format!("the modes are {}", modes.join(", ")))
}
