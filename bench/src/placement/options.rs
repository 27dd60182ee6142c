//! What to sweep, and the list of placements that it comes to.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use pipeline_operators::inference::ModelInfo;
use pipeline_operators::{Channel, Columns, Device, ModelSpec};
use serde::Serialize;

use crate::inference::workers::Workers;

/// Where decoding and the model run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    /// Both on the client.
    Local,
    /// Workers decode, for a model on the client.
    Feed,
    /// Each worker decodes for a model of its own.
    Cluster,
    /// One worker has the model, and the others decode.
    Split,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mode {
    pub(super) layout: Layout,
    pub(super) is_eager: bool,
    /// The rows are in the model's process before the clock starts.
    pub(super) is_model_only: bool,
}

impl Mode {
    pub(super) const LAZY_LOCAL: Self =
        Self { layout: Layout::Local, is_eager: false, is_model_only: false };

    /// Those that can share a loaded model are next to each other.
    pub(super) fn all() -> Vec<Self> {
        let layouts = [Layout::Local, Layout::Feed, Layout::Cluster, Layout::Split];
        let both =
            |layout| [false, true].map(|is_eager| Self { layout, is_eager, is_model_only: false });
        [Self { is_model_only: true, ..Self::LAZY_LOCAL }]
            .into_iter()
            .chain(layouts.into_iter().flat_map(both))
            .collect()
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (decode, layout) = (if self.is_eager { "eager" } else { "lazy" }, self.layout);
        match self.is_model_only {
            true => f.write_str("model_only"),
            false => write!(f, "{decode}_{}", format!("{layout:?}").to_lowercase()),
        }
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let names = || Self::all().iter().map(Self::to_string).collect::<Vec<_>>().join(", ");
        let found = Self::all().into_iter().find(|mode| mode.to_string() == name.trim());
        found.ok_or_else(|| format!("the modes are {}", names()))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FeaturesOn {
    Cpu,
    Gpu,
}

/// The lists are crossed. If all are empty, every mode is run, and then one setting at a time is varied.
pub struct Options {
    pub input: PathBuf,
    pub columns: Columns,
    pub channel: Channel,
    pub voices: Vec<PathBuf>,
    pub models: Vec<ModelSpec>,
    pub seed: u64,
    pub modes: Vec<Mode>,
    pub devices: Vec<Device>,
    pub features_on: Vec<FeaturesOn>,
    pub batch_sizes: Vec<usize>,
    pub replicas: Vec<usize>,
    pub streams: Vec<usize>,
    pub n_samples: Option<usize>,
    pub epochs: Option<u64>,
    pub trials: Option<usize>,
    pub is_quick: bool,
    pub threads: Option<usize>,
    pub workers: Workers,
}

/// One row of the table. What is `None` is left to the model.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Placement {
    pub(super) mode: Mode,
    pub(super) device: Device,
    pub(super) features_on: FeaturesOn,
    pub(super) batch_size: Option<usize>,
    pub(super) replicas: Option<usize>,
    pub(super) streams: Option<usize>,
}

impl Placement {
    pub(super) fn specs(&self, models: &[ModelSpec]) -> Vec<ModelSpec> {
        let placed = |mut spec: ModelSpec| {
            (spec.device, spec.features_on_device) =
                (self.device, self.features_on == FeaturesOn::Gpu);
            (spec.batch_size, spec.replicas, spec.streams) =
                (self.batch_size, self.replicas, self.streams);
            spec.halves_batch = false;
            spec
        };
        models.iter().cloned().map(placed).collect()
    }

    /// Each differs from this one, whose models have these cards, in one way.
    pub(super) fn variations(self, infos: &[ModelInfo], is_quick: bool) -> Vec<Self> {
        let ModelInfo { batch_size, streams, .. } = infos[0];
        let is_on_cpu = self.device == Device::Cpu;
        let base = Self { mode: Mode::LAZY_LOCAL, ..self };
        let mut sizes = vec![1, batch_size / 4];
        sizes.truncate(if is_quick { 1 } else { 2 });
        sizes.dedup();
        sizes.retain(|&size| size > 0 && size != batch_size);
        let mut all: Vec<Self> =
            sizes.into_iter().map(|size| Self { batch_size: Some(size), ..base }).collect();
        if !is_quick {
            all.push(Self { streams: Some(if streams == 1 { 2 } else { 1 }), ..base });
        }
        all.push(Self { replicas: Some(2), ..base });
        all.push(Self { features_on: FeaturesOn::Gpu, device: Device::Cuda(None), ..base });
        // Speech on a CPU would take many times as long as all the rest.
        if is_on_cpu || infos.iter().all(|info| info.makes_audio.is_none()) {
            all.push(Self {
                device: if is_on_cpu { Device::Cuda(None) } else { Device::Cpu },
                ..base
            });
        }
        all
    }
}

impl Options {
    pub(super) fn varies_settings(&self) -> bool {
        let counts = [&self.batch_sizes, &self.replicas, &self.streams];
        self.modes.is_empty()
            && self.devices.len() < 2
            && self.features_on.is_empty()
            && counts.iter().all(|it| it.is_empty())
    }

    /// What it takes to fill the largest batches that were asked for, if any were.
    pub(super) fn rows_to_fill(&self, usual_streams: usize) -> usize {
        let most = |counts: &[usize], usual| counts.iter().copied().max().unwrap_or(usual);
        most(&self.batch_sizes, 0) * most(&self.streams, usual_streams) * most(&self.replicas, 1)
    }

    /// `best_device` stands for `auto`.
    pub(super) fn placements(&self, best_device: Device) -> Vec<Placement> {
        fn cross<T: Copy>(
            all: Vec<Placement>,
            values: &[T],
            set: impl Fn(&mut Placement, T),
        ) -> Vec<Placement> {
            let with = |mut placement: Placement, value: T| {
                set(&mut placement, value);
                placement
            };
            let crossed =
                all.iter().flat_map(|&it| values.iter().map(move |&value| with(it, value)));
            if values.is_empty() { all.clone() } else { crossed.collect() }
        }
        let (mode, features_on) = (Mode::LAZY_LOCAL, FeaturesOn::Cpu);
        let mut all = vec![Placement {
            mode,
            device: best_device,
            features_on,
            batch_size: None,
            replicas: None,
            streams: None,
        }];
        all = cross(all, &self.devices, |it, device| {
            it.device = if device == Device::Auto { best_device } else { device }
        });
        all = cross(all, &self.features_on, |it, place| it.features_on = place);
        all = cross(all, &self.batch_sizes, |it, size| it.batch_size = Some(size));
        all = cross(all, &self.replicas, |it, count| it.replicas = Some(count));
        all = cross(all, &self.streams, |it, count| it.streams = Some(count));
        let mut modes = Mode::all();
        modes.retain(|mode| match self.modes.is_empty() {
            true => !self.is_quick || !mode.is_eager || mode.layout == Layout::Local,
            false => self.modes.contains(mode),
        });
        cross(all, &modes, |it, mode| it.mode = mode)
    }
}
