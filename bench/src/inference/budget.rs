//! What can be told before a model is fetched or loaded: whether it fits, and how slow a CPU will be.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use indicatif::HumanDuration;
use pipeline_operators::inference::{self, Gpu, MemoryEstimate};
use pipeline_operators::{Device, ModelSpec};

use crate::progress::say;
use crate::units::bytes;

/// About half of an AVX2 core's peak in f32, which is what large matrix products reach.
const CORE_FLOPS: f64 = 40e9;
/// About what one core draws or converts.
const LOADED_BYTES_PER_S: f64 = 200e6;

/// The one device that a benchmark's model runs on.
#[derive(Debug)]
pub(crate) struct Budget {
    pub(crate) device: Device,
    pub(crate) gpu: Option<Gpu>,
    free_bytes: Option<u64>,
}

impl Budget {
    /// Unless one is named, it is the first of the host's `gpus` if there is one.
    pub(crate) fn of(asked: Device, gpus: Vec<Gpu>, free_host_bytes: Option<u64>) -> Result<Self> {
        let index = if let Device::Cuda(Some(index)) = asked { index } else { 0 };
        let gpu = gpus.into_iter().nth(index).filter(|_| asked != Device::Cpu);
        let (device, free_bytes) = match &gpu {
            // Some drivers don't say.
            Some(Gpu { total_bytes: 0, .. }) => (Device::Cuda(Some(index)), None),
            Some(gpu) => (Device::Cuda(Some(index)), gpu.total_bytes.checked_sub(gpu.used_bytes)),
            None if matches!(asked, Device::Cuda(_)) => {
                bail!("there is no cuda:{index} here; try --device cpu")
            }
            None => (Device::Cpu, free_host_bytes),
        };
        Ok(Self { device, gpu, free_bytes })
    }

    /// `None` for a Python stage, which can't say.
    pub(crate) fn needs(spec: &ModelSpec) -> Result<Option<MemoryEstimate>> {
        (!spec.is_python())
            .then(|| inference::needs(spec))
            .transpose()
            .map_err(|cause| anyhow!(cause))
    }

    /// Why the model can't be placed as `spec` has it, if it can't.
    pub(crate) fn shortfall(&self, needs: &MemoryEstimate, spec: &ModelSpec) -> Option<String> {
        let [rows, streams, replicas] =
            [spec.batch_size, spec.streams, spec.replicas].map(|it| it.unwrap_or(1) as u64);
        let stream = needs.stream_bytes + rows * needs.row_bytes;
        let (wanted, free) = (replicas * (needs.weight_bytes + streams * stream), self.free_bytes?);
        (wanted > free).then(|| {
            format!(
                "it needs about {} on {}, where {} is free",
                bytes(wanted),
                self.device,
                bytes(free)
            )
        })
    }
}

/// A guess at one row's time on so many cores, and at the time to load.
pub(crate) fn cpu_times_s(needs: &MemoryEstimate, cores: usize) -> Option<(f64, f64)> {
    let row_s = needs.row_flops? / (CORE_FLOPS * cores as f64);
    Some((row_s, needs.weight_bytes as f64 / LOADED_BYTES_PER_S))
}

pub(crate) fn announce_cpu_time(seconds: f64, is_quick: bool) {
    let total = HumanDuration(Duration::from_secs_f64(seconds.clamp(1.0, 1e12)));
    let hint = if is_quick { "" } else { " --quick is shorter." };
    say(&format!("With no GPU, this will take about {total}.{hint}"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_share_weights_and_replicas_do_not() {
        let needs = MemoryEstimate {
            weight_bytes: 1000,
            stream_bytes: 100,
            row_bytes: 10,
            ..MemoryEstimate::default()
        };
        let mut spec = ModelSpec::new("any");
        (spec.batch_size, spec.streams, spec.replicas) = (Some(4), Some(3), Some(2));
        let fits = |free| {
            let budget = Budget { device: Device::Cpu, gpu: None, free_bytes: Some(free) };
            budget.shortfall(&needs, &spec).is_none()
        };
        assert_eq!([2839, 2840].map(fits), [false, true]);
    }
}
