//! Where a flow's rows come from, in which order, and when.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pipeline_audio::Channel;
use pipeline_datasets::{Columns, Manifest, MemoryTable};
use pipeline_stage::protocol::Values;
use serde::{Deserialize, Serialize};

/// A flow's rows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Source {
    /// Where they are.
    pub input: Input,
    /// The input's columns, where they should not be detected.
    pub columns: Columns,
    /// For models that take a voice, those of the rows which name none, one for each speaker.
    pub voices: Vec<PathBuf>,
    /// What models and named steps hear of a file with several channels.
    pub channel: Channel,
    /// Only so many of the input's first rows count.
    pub limit: Option<u64>,
    /// So many of the flow's first steps have made the rows of [`Input::Rows`], and are not run again.
    /// The engine sets this where a flow has a limit among its steps.
    #[doc(hidden)]
    #[serde(skip)]
    pub steps_done: usize,
    /// Which rows are taken, and in which order.
    pub order: Order,
    /// When each enters the flow.
    pub arrivals: Arrivals,
}

impl Source {
    /// Every row of `input` once, in order, as fast as there is room.
    pub fn new(input: Input) -> Self {
        Self {
            input,
            columns: Columns::default(),
            voices: Vec::new(),
            channel: Channel::Mean,
            limit: None,
            steps_done: 0,
            order: Order::default(),
            arrivals: Arrivals::AsNeeded,
        }
    }
}

/// Where rows are.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// Anything that [`Manifest::open`] takes.
    Path(PathBuf),
    /// Several of those as one input, in this order. It has the columns of them all.
    Paths(Vec<PathBuf>),
    /// A table in this process. A flow over it can't be serialised.
    #[serde(skip)]
    Table(MemoryTable),
    /// Prompts that are given one by one. They can only be requests: see [`Arrivals`].
    Prompts(Arc<[Prompt]>),
    /// Rows that this process has read already. A flow over them can't be serialised.
    #[serde(skip)]
    Rows(Manifest),
}

impl Input {
    /// One path, or several as one input.
    pub fn of_paths(mut paths: Vec<PathBuf>) -> Self {
        if paths.len() == 1 { Self::Path(paths.remove(0)) } else { Self::Paths(paths) }
    }

    /// The paths that it is given by. Rows in this process have none.
    pub fn paths(&self) -> &[PathBuf] {
        match self {
            Self::Path(path) => std::slice::from_ref(path),
            Self::Paths(paths) => paths,
            Self::Table(_) | Self::Prompts(_) | Self::Rows(_) => &[],
        }
    }
}

/// A few words that name it, for messages.
impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Paths(paths) => match &paths[..] {
                [] => f.write_str("no inputs"),
                [only] => only.display().fmt(f),
                [first, others @ ..] => write!(f, "{} and {} more", first.display(), others.len()),
            },
            Self::Table(table) => table.fmt(f),
            Self::Prompts(prompts) => write!(f, "{} prompts", prompts.len()),
            Self::Rows(rows) => write!(f, "{} rows", rows.len()),
        }
    }
}

/// One row of [`Input::Prompts`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Prompt {
    /// The row's id, which decides its seed.
    pub id: String,
    /// What the model is to say or show.
    pub text: String,
    /// The row's other columns. Each value keeps its own type, so a bad one fails only its row.
    pub columns: Values,
}

/// Which of an input's rows are taken, and in which order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Every row once in each epoch.
    Epochs {
        /// The epochs' numbers.
        epochs: Range<u64>,
        /// With a seed, each epoch has its own order. With none, rows come as they are listed.
        shuffle_seed: Option<u64>,
    },
    /// These groups of rows, by their numbers from 0. Each group is one batch.
    ///
    /// Requests may be numbered past the last row. The rows then repeat, with new ids.
    Listed(Arc<[Vec<u32>]>),
}

impl Order {
    /// Every row as it is listed, so many times over.
    pub fn passes(count: u64) -> Self {
        Self::Epochs { epochs: 0..count, shuffle_seed: None }
    }
}

impl Default for Order {
    fn default() -> Self {
        Self::passes(1)
    }
}

/// When rows enter a flow.
///
/// With any kind but the first two, each row is a *request*. A request waits for no other row's
/// result, and meets the others only in a model's queue.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Arrivals {
    /// As fast as there is room for them.
    AsNeeded,
    /// All are decoded and in the process of the flow's one model before it starts on any. This gives
    /// the model's own rate, which is a bound that no job reaches.
    Preloaded,
    /// All at once. A model's batches are as full as they can be, whatever its `max_wait`.
    Burst,
    /// All at once, and dealt out evenly over a model's replicas and streams, to warm each up.
    Dealt {
        /// The rows that each is dealt at a time.
        batch_size: usize,
    },
    /// Each at its own time from the start.
    At(Vec<Duration>),
    /// One group of [`Order::Listed`] at a time, as the model ends the group before it.
    InTurn,
}
