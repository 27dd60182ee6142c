//! A model and its placement, as plain data.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::code::{Code, Role};

/// Where a model computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Device {
    /// Every GPU if there is one, and otherwise the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// One GPU, counted from 0, or all of them.
    Cuda(Option<usize>),
}

/// The floats that a model computes in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names are the usual ones")]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

/// One model stage. The fields are the model flags, which `docs/models.md` describes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelSpec {
    /// A model's name, a hub id, a folder's whole path, or `python:MODULE:NAME`.
    pub name: String,
    /// The function or class that it is, if that came from the caller's own script.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
    /// Draws the weights from a seed, for timing only.
    pub random_weights: bool,
    /// The model's own settings, such as `language`.
    pub options: BTreeMap<String, String>,
    /// A benchmark's settings. They give way to `options`, and a model need not know them.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub default_options: BTreeMap<String, String>,
    /// `None` is half precision on a GPU, and `F32` on a CPU.
    pub precision: Option<Precision>,
    /// Where it computes.
    pub device: Device,
    /// Sends it waveforms, so that it computes its features on its own device.
    pub features_on_device: bool,
    /// The most rows in a batch. `None` leaves it to the model.
    pub batch_size: Option<usize>,
    /// The most audio in a batch, with every row counted as its longest.
    pub batch_seconds: Option<f64>,
    /// The most text in a batch, counted in the same way, at four bytes to a token.
    pub batch_tokens: Option<usize>,
    /// How long a row waits for its batch to fill while the model is idle.
    pub max_wait: Duration,
    /// Processes, each with its own weights. `None` is one, or one for each GPU.
    pub replicas: Option<usize>,
    /// Batches that each process works on at once. `None` leaves it to the model.
    pub streams: Option<usize>,
    /// A process that has rows and shows no progress for this long is restarted.
    pub timeout: Duration,
    /// Halves the batch when memory runs out, instead of failing.
    pub halves_batch: bool,
    /// How long a model that is out of disk or memory is restarted with no success, before it fails.
    #[serde(default = "default_outage_wait_s")]
    pub outage_wait_s: f64,
}

fn default_outage_wait_s() -> f64 {
    15.0
}

impl ModelSpec {
    /// The model with its real weights and every default. A path in its name is made whole.
    pub fn new(name: &str) -> Self {
        Self {
            name: with_whole_path(name),
            code: None,
            random_weights: false,
            options: BTreeMap::new(),
            default_options: BTreeMap::new(),
            precision: None,
            device: Device::Auto,
            features_on_device: false,
            batch_size: None,
            batch_seconds: None,
            batch_tokens: None,
            max_wait: Duration::from_millis(50),
            replicas: None,
            streams: None,
            timeout: Duration::from_secs(300),
            halves_batch: true,
            outage_wait_s: default_outage_wait_s(),
        }
    }

    /// The spec with its default options among its options.
    #[doc(hidden)]
    #[must_use]
    pub fn with_default_options(mut self) -> Self {
        self.default_options.append(&mut self.options);
        std::mem::swap(&mut self.default_options, &mut self.options);
        self
    }

    /// Whether it is a Python class or function.
    pub fn is_python(&self) -> bool {
        self.name.starts_with("python:") || self.code.is_some()
    }

    /// How its code is called, if it has any.
    #[doc(hidden)]
    pub fn role(&self) -> Option<Role> {
        self.code.as_ref().map(|code| code.role)
    }

    /// Whether it is a function and not a stage. Its process then takes whole blocks of rows.
    #[doc(hidden)]
    pub fn is_function(&self) -> bool {
        self.role().is_some_and(|role| role != Role::Infer)
    }

    /// Whether it is a function of one row, to which a batch size means nothing.
    #[doc(hidden)]
    pub fn is_row_function(&self) -> bool {
        matches!(self.role(), Some(Role::Map | Role::FlatMap | Role::Filter))
    }

    /// Whether it is given more processes while it is the limit, up to one for each thread.
    #[doc(hidden)]
    pub fn is_elastic(&self) -> bool {
        let is_unplaced = self.replicas.is_none() && self.device == Device::Cpu;
        is_unplaced && self.code.as_ref().is_some_and(|code| code.is_elastic)
    }
}

/// Makes a path in a name whole, so that it means the same on a worker, and to a job that resumes
/// from another folder.
fn with_whole_path(name: &str) -> String {
    let whole = |path: &str| std::fs::canonicalize(path).ok()?.into_os_string().into_string().ok();
    let found = match name.strip_prefix("python:").and_then(|rest| rest.rsplit_once(':')) {
        Some((file, class)) if file.ends_with(".py") => {
            whole(file).map(|file| format!("python:{file}:{class}"))
        }
        Some(_) => None,
        None => whole(name).filter(|path| std::path::Path::new(path).is_dir()),
    };
    found.unwrap_or(name.into())
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(None) => f.write_str("cuda"),
            Self::Cuda(Some(index)) => write!(f, "cuda:{index}"),
        }
    }
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" | "gpu" => Ok(Self::Cuda(None)),
            _ => (text.strip_prefix("cuda:").and_then(|index| index.parse().ok()))
                .map(|index| Self::Cuda(Some(index)))
                .ok_or("expected auto, cpu, cuda or cuda:N"),
        }
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        device.to_string()
    }
}

impl TryFrom<String> for Device {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Precision {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "f32" | "fp32" | "float32" => Ok(Self::F32),
            "f16" | "fp16" | "float16" => Ok(Self::F16),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            _ => Err("expected f32, f16 or bf16"),
        }
    }
}
