//! The device and the precision that a model computes in.

pub(crate) mod cuda;
mod frozen;
mod graphs;

use std::time::Instant;

use anyhow::{Result, bail};
use fearless_simd::Level;
use pipeline_stage::{ModelSpec, Precision};
use tch::kind::Element;
use tch::{Cuda, Device, Kind, Tensor};

use self::cuda::{Event, Gpu};
pub(crate) use self::frozen::Frozen;
pub(crate) use self::graphs::Graphs;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Backend {
    pub(crate) gpu: Option<Gpu>,
    pub(crate) kind: Kind,
}

impl Backend {
    pub(crate) const CPU: Self = Self { gpu: None, kind: Kind::Float };

    /// `on_gpu` is the model's own choice of half precision.
    pub(crate) fn new(
        device: pipeline_stage::Device,
        precision: Option<Precision>,
        on_gpu: Precision,
    ) -> Result<Self> {
        let gpu = match device {
            pipeline_stage::Device::Cuda(index) => {
                let (index, count) = (index.unwrap_or(0), Cuda::device_count() as usize);
                if index >= count {
                    bail!(
                        "there is no cuda:{index}, since libtorch sees {count} GPUs; try `pipeline doctor`, or --device cpu"
                    );
                }
                Some(Gpu::describe(index))
            }
            _ => None,
        };
        Ok(Self::on(gpu, precision, on_gpu))
    }

    /// For estimates alone. It starts no GPU, and takes any to run our kernels.
    pub(crate) fn planned(spec: &ModelSpec, on_gpu: Precision) -> Self {
        let is_gpu = matches!(spec.device, pipeline_stage::Device::Cuda(_));
        Self::on(
            is_gpu.then_some(Gpu { has_kernels: true, ..Gpu::default() }),
            spec.precision,
            on_gpu,
        )
    }

    pub(crate) fn on(gpu: Option<Gpu>, precision: Option<Precision>, on_gpu: Precision) -> Self {
        let kind = match precision.or(gpu.map(|_| on_gpu)) {
            Some(Precision::F16) => Kind::Half,
            Some(Precision::Bf16) => Kind::BFloat16,
            _ => Kind::Float,
        };
        Self { gpu, kind }
    }

    pub(crate) fn device(self) -> Device {
        self.gpu.map_or(Device::Cpu, |gpu| Device::Cuda(gpu.index as usize))
    }

    pub(crate) fn precision(self) -> Precision {
        match self.kind {
            Kind::Half => Precision::F16,
            Kind::BFloat16 => Precision::Bf16,
            _ => Precision::F32,
        }
    }

    /// The GPU, if our own kernels can run on it in this precision.
    pub(crate) fn fused(self) -> Option<Gpu> {
        self.gpu.filter(|gpu| gpu.has_kernels && self.kind != Kind::Float)
    }

    /// The same device, without our own kernels.
    pub(crate) fn plain(self) -> Self {
        Self { gpu: self.gpu.map(|gpu| Gpu { has_kernels: false, ..gpu }), ..self }
    }

    /// The same device, in f32.
    pub(crate) fn exact(self) -> Self {
        Self { kind: Kind::Float, ..self }
    }

    /// The instruction set, if our own CPU kernels can run in this precision.
    pub(crate) fn simd(self) -> Option<Level> {
        (self.gpu.is_none() && self.kind == Kind::Float).then(Level::new)
    }

    pub(crate) fn zeros(self, shape: &[i64]) -> Tensor {
        Tensor::zeros(shape, (self.kind, self.device()))
    }

    pub(crate) fn empty(self, shape: &[i64]) -> Tensor {
        Tensor::empty(shape, (self.kind, self.device()))
    }

    /// Queues a copy to the device, and doesn't wait for the work that is ahead of it.
    pub(crate) fn upload(self, tensor: &Tensor) -> Tensor {
        let device = self.device();
        if tensor.device() == device {
            return tensor.shallow_clone();
        }
        tensor.internal_pin_memory(device).to_device_(device, tensor.kind(), true, false)
    }

    /// Queues a copy to the host, so that other work can be queued before it is waited for.
    pub(crate) fn download(self, tensor: &Tensor) -> Download {
        let tensor = tensor.to_device_(Device::Cpu, tensor.kind(), true, false);
        Download { tensor, copied: self.gpu.map(|_| Event::now()) }
    }

    pub(crate) fn upload_slice<T: Element>(self, values: &[T]) -> Tensor {
        self.upload(&Tensor::from_slice(values))
    }

    pub(crate) fn stamp(self) -> Stamp {
        Stamp(Instant::now(), self.gpu.map(|_| Event::record(true)))
    }

    /// Waits for all of this process's work on the device.
    pub(crate) fn synchronize(self) {
        self.gpu.inspect(|gpu| Cuda::synchronize(gpu.index.into()));
    }
}

/// A tensor that is on its way to the host.
pub(crate) struct Download {
    tensor: Tensor,
    copied: Option<Event>,
}

impl Download {
    pub(crate) fn wait_for_it(&self) {
        self.copied.as_ref().inspect(|copied| copied.wait());
    }

    pub(crate) fn wait(self) -> Tensor {
        self.wait_for_it();
        self.tensor
    }
}

/// When the device gets to a point in its work. Taking one holds nothing up.
pub(crate) struct Stamp(Instant, Option<Event>);

impl Stamp {
    pub(crate) fn seconds_since(&self, start: &Self) -> f64 {
        match (&self.1, &start.1) {
            (Some(end), Some(start)) => end.seconds_since(start),
            _ => (self.0 - start.0).as_secs_f64(),
        }
    }
}
