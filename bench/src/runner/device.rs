//! The workers of a benchmark, and the one device that its model is to run on.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use pipeline_flow::{ModelPlacement, Placement, Workers};
use pipeline_operators::{Cluster, Device, Engine};
use pipeline_record::units::bytes;
use pipeline_runtime::models::host::Gpu;
use pipeline_runtime::process::available_memory;
use pipeline_stage::protocol::MemoryEstimate;

/// About half of an AVX2 core's peak in f32, which is what large matrix products reach.
const CORE_FLOPS: f64 = 40e9;
/// About what one core draws or converts.
const LOADED_BYTES_PER_S: f64 = 200e6;

/// The client, and the workers that all of a benchmark's placements share.
pub(crate) struct Hosts {
    /// As the flags have them.
    pub(crate) named: Workers,
    threads: Option<usize>,
    cluster: Option<Cluster>,
    /// Each process's host and GPUs: the client's, and then each worker's.
    pub(crate) gpus: Vec<(String, Vec<Gpu>)>,
}

impl Hosts {
    /// `threads` are the client's.
    pub(crate) async fn start(named: Workers, threads: Option<usize>) -> Result<Self> {
        let cluster = start_workers(&named).await?;
        let mut hosts = Self { named, threads, cluster, gpus: Vec::new() };
        hosts.gpus = Engine::new(hosts.placement())?.gpus().await?;
        Ok(hosts)
    }

    pub(crate) fn workers(&self) -> usize {
        self.gpus.len() - 1
    }

    /// On the client alone.
    pub(crate) fn local_placement(&self) -> Placement {
        Placement::new(Workers::Threads(self.threads))
    }

    /// On the workers, if there are any.
    pub(crate) fn placement(&self) -> Placement {
        let Some(cluster) = &self.cluster else { return self.local_placement() };
        let usual = Placement::new(cluster.workers());
        Placement { client_threads: self.threads, fails_fast: true, ..usual }
    }
}

/// Starts new workers, or checks that running ones can be reached.
pub(crate) async fn start_workers(workers: &Workers) -> Result<Option<Cluster>> {
    Ok(match workers {
        Workers::Processes { program, count, threads_each } => {
            Some(Cluster::spawn(program, *count, *threads_each).await?)
        }
        Workers::Running { urls, credentials } => {
            Some(Cluster::connect_with(urls, credentials).await?)
        }
        _ => None,
    })
}

/// One device, on the client or else on each worker. The first worker's host stands for all.
#[derive(Clone)]
pub(crate) struct DeviceUnderTest {
    pub(crate) device: Device,
    free_bytes: Option<u64>,
    /// The workers that share the host, each with its own copies of the model.
    neighbours: u64,
    cores: usize,
}

impl DeviceUnderTest {
    /// Unless one is named, it is the host's first GPU if there is one.
    pub(crate) fn choose(hosts: &Hosts, asked: Device) -> Result<Self> {
        let processes = &hosts.gpus[hosts.workers().min(1)..];
        let (host, gpus) = &processes[0];
        let index = if let Device::Cuda(Some(index)) = asked { index } else { 0 };
        let is_here = !matches!(hosts.named, Workers::Running { .. });
        let (device, free_bytes) = match gpus.get(index).filter(|_| asked != Device::Cpu) {
            // Some drivers don't say how much memory there is.
            Some(Gpu { total_bytes: 0, .. }) => (Device::Cuda(Some(index)), None),
            Some(gpu) => (Device::Cuda(Some(index)), gpu.total_bytes.checked_sub(gpu.used_bytes)),
            None if matches!(asked, Device::Cuda(_)) => {
                bail!("there is no cuda:{index} here; try --device cpu")
            }
            None => (Device::Cpu, is_here.then(available_memory)),
        };
        let neighbours = processes.iter().filter(|(other, _)| other == host).count() as u64;
        let cores = std::thread::available_parallelism()?.get();
        let cores = cores.min(hosts.threads.unwrap_or(cores));
        Ok(Self { device, free_bytes, neighbours, cores })
    }

    /// The GPU that is used on each host.
    pub(crate) fn gpus(&self, hosts: &Hosts) -> BTreeMap<String, Vec<Gpu>> {
        let Device::Cuda(Some(index)) = self.device else { return BTreeMap::new() };
        let processes = hosts.gpus.iter().skip(hosts.workers().min(1));
        let used = processes.filter_map(|(host, gpus)| Some((host.clone(), gpus.get(index)?)));
        used.map(|(host, gpu)| (host, vec![gpu.clone()])).collect()
    }

    /// Why a model can't be placed so, if it can't.
    pub(crate) fn shortfall(
        &self,
        needs: &MemoryEstimate,
        placed: &ModelPlacement,
    ) -> Option<String> {
        let [rows, streams, replicas] = [placed.batch_size, placed.streams, placed.replicas]
            .map(|count| count.unwrap_or(1) as u64);
        let stream = needs.stream_bytes + rows * needs.row_bytes;
        let wanted = self.neighbours * replicas * (needs.weight_bytes + streams * stream);
        let free = self.free_bytes.filter(|&free| wanted > free)?;
        Some(format!(
            "it needs about {} on {}, where {} is free",
            bytes(wanted),
            self.device,
            bytes(free)
        ))
    }

    /// A guess at the seconds to load a model on the CPU, and at those of one row.
    pub(crate) fn cpu_times_s(&self, needs: &MemoryEstimate) -> Option<(f64, f64)> {
        let row_s = needs.row_flops? / (CORE_FLOPS * self.cores as f64);
        Some((needs.weight_bytes as f64 / LOADED_BYTES_PER_S, row_s))
    }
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
        let placed = ModelPlacement {
            batch_size: Some(4),
            streams: Some(3),
            replicas: Some(2),
            ..ModelPlacement::default()
        };
        let fits = |free| {
            let free_bytes = Some(free);
            let device =
                DeviceUnderTest { device: Device::Cpu, free_bytes, neighbours: 1, cores: 1 };
            device.shortfall(&needs, &placed).is_none()
        };
        assert_eq!([2839, 2840].map(fits), [false, true]);
    }
}
