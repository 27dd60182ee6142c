//! What to sweep, and the rows of the table that it comes to.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use pipeline_operators::{Columns, ModelSpec};
use serde::Serialize;

/// Irodori's options, as usual and with `--quick`.
const IRODORI_OPTIONS: [(&str, [&str; 2]); 4] = [
    ("steps", ["30", "4"]),
    ("seconds", ["30", "2"]),
    ("text_guidance", ["3", "3"]),
    ("speaker_guidance", ["0", "0"]),
];

/// A strategy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
pub enum Mode {
    Serial,
    Batch,
    Instances,
    InstancesBatch,
    Streams,
}

impl Mode {
    const ALL: [Self; 5] =
        [Self::Serial, Self::Batch, Self::Instances, Self::InstancesBatch, Self::Streams];

    pub(super) fn letter(self) -> char {
        char::from(b'A' + self as u8)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["serial", "batch", "instances", "instances_batch", "streams"][*self as usize])
    }
}

impl From<Mode> for String {
    fn from(mode: Mode) -> Self {
        mode.to_string()
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let is_named = |mode: &Self| {
            [mode.to_string(), mode.letter().into()]
                .iter()
                .any(|it| it.eq_ignore_ascii_case(name.trim()))
        };
        let names = || Self::ALL.map(String::from).join(", ");
        Self::ALL
            .into_iter()
            .find(is_named)
            .ok_or_else(|| format!("the modes are {}, or A to E", names()))
    }
}

/// A sweep that is empty has its default.
pub struct Options {
    /// Its batch size, replicas and streams are set for each row.
    pub model: ModelSpec,
    pub prompts: Option<PathBuf>,
    pub columns: Columns,
    pub voices: Vec<PathBuf>,
    pub seed: u64,
    pub modes: Vec<Mode>,
    pub batch_sizes: Vec<usize>,
    pub replicas: Vec<usize>,
    /// Replicas, and the batch size of each.
    pub replicas_and_batch_sizes: Vec<(usize, usize)>,
    pub streams: Vec<usize>,
    pub requests: Option<usize>,
    pub trials: Option<usize>,
    /// Requests a second. `None` is one burst.
    pub rate: Option<f64>,
    pub max_p99_s: Option<f64>,
    pub is_quick: bool,
    pub threads: Option<usize>,
}

/// One row of the table.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(super) struct Strategy {
    pub(super) mode: Mode,
    pub(super) replicas: usize,
    pub(super) streams: usize,
    pub(super) batch_size: usize,
}

impl Strategy {
    /// The batches that it works on at once.
    pub(super) fn lanes(self) -> usize {
        self.replicas * self.streams
    }

    /// The requests that it takes to fill them.
    pub(super) fn width(self) -> usize {
        self.lanes() * self.batch_size
    }

    pub(super) fn place(self, mut spec: ModelSpec) -> ModelSpec {
        (spec.replicas, spec.streams) = (Some(self.replicas), Some(self.streams));
        (spec.batch_size, spec.halves_batch) = (Some(self.batch_size), false);
        spec
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mode, replicas, streams, batch_size } = self;
        match mode {
            Mode::Serial => write!(f, "{mode}"),
            Mode::Batch => write!(f, "{mode} {batch_size}"),
            Mode::Instances => write!(f, "{mode} {replicas}"),
            Mode::InstancesBatch => write!(f, "{mode} {replicas}x{batch_size}"),
            Mode::Streams => write!(f, "{mode} {streams}"),
        }
    }
}

impl Options {
    fn sweep<T: Clone>(
        &self,
        given: &[T],
        usual: &[T],
        quick: &[T],
    ) -> impl Iterator<Item = T> + use<T> {
        let default = if self.is_quick { quick } else { usual };
        Vec::from(if given.is_empty() { default } else { given }).into_iter()
    }

    /// A sweep that no chosen mode uses would be dropped in silence.
    pub(super) fn check_sweeps(&self) -> anyhow::Result<()> {
        let sweeps = [
            (Mode::Batch, "--batch-size", self.batch_sizes.len()),
            (Mode::Instances, "--instances", self.replicas.len()),
            (Mode::InstancesBatch, "--instances-batch", self.replicas_and_batch_sizes.len()),
            (Mode::Streams, "--streams", self.streams.len()),
        ];
        for (mode, flag, given) in sweeps {
            let is_run = self.modes.is_empty() || self.modes.contains(&mode);
            anyhow::ensure!(
                is_run || given == 0,
                "{flag} is for the mode {mode}, which --modes leaves out"
            );
        }
        Ok(())
    }

    pub(super) fn strategies(&self) -> Vec<Strategy> {
        let of =
            |mode, replicas, streams, batch_size| Strategy { mode, replicas, streams, batch_size };
        let batches = self.sweep(&self.batch_sizes, &[1, 2, 4, 8, 16], &[2, 4]);
        let instances = self.sweep(&self.replicas, &[1, 2, 4], &[2]);
        let both = self.sweep(&self.replicas_and_batch_sizes, &[(2, 4), (2, 8), (4, 4)], &[(2, 2)]);
        let streams = self.sweep(&self.streams, &[2, 4], &[2]);
        std::iter::once(of(Mode::Serial, 1, 1, 1))
            .chain(batches.map(|size| of(Mode::Batch, 1, 1, size)))
            .chain(instances.map(|count| of(Mode::Instances, count, 1, 1)))
            .chain(both.map(|(count, size)| of(Mode::InstancesBatch, count, 1, size)))
            .chain(streams.map(|count| of(Mode::Streams, 1, count, 1)))
            .filter(|it| self.modes.is_empty() || self.modes.contains(&it.mode))
            .collect()
    }

    /// By default every prompt is used, and the widest row is filled a whole number of times.
    pub(super) fn request_count(&self, prompts: usize) -> usize {
        let widest = self.strategies().into_iter().map(Strategy::width).max().unwrap_or(1);
        let least = match self.is_quick {
            true if self.prompts.is_none() => 1,
            true => prompts.min(16),
            false => prompts.max(2 * widest),
        };
        self.requests.unwrap_or(least.next_multiple_of(widest))
    }

    pub(super) fn trial_count(&self) -> usize {
        self.trials.unwrap_or(if self.is_quick { 1 } else { 3 })
    }

    /// Puts the benchmark's own options for that family of models under the user's.
    pub(super) fn add_default_options(&mut self, family: &str) {
        for (name, values) in IRODORI_OPTIONS.into_iter().filter(|_| family == "irodori") {
            let value = values[usize::from(self.is_quick)];
            self.model.options.entry(name.into()).or_insert(value.into());
        }
    }
}
