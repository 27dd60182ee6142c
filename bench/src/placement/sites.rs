//! The client and the workers, and which of them a placement would use.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use pipeline_operators::inference::{Gpu, Site};
use pipeline_operators::{Cluster, Device};

use super::options::{Layout, Options, Placement};

pub(super) struct Sites {
    pub(super) client: Site,
    cluster: Option<Cluster>,
    /// How many each worker has, and then the client.
    gpu_counts: Vec<usize>,
    pub(super) gpus: BTreeMap<String, Vec<Gpu>>,
}

/// Workers, by index. With none, it is the client.
#[derive(Clone, PartialEq)]
pub(super) struct Hosts(Vec<usize>);

impl Sites {
    pub(super) async fn start(program: &Path, options: &Options) -> Result<Self> {
        let uses_workers =
            options.modes.is_empty() || options.modes.iter().any(|it| it.layout != Layout::Local);
        let cluster = if uses_workers {
            options.workers.start(program, options.threads).await?
        } else {
            None
        };
        let client = Site::new(None, options.threads)?;
        let mut sites = Self { client, cluster, gpu_counts: Vec::new(), gpus: BTreeMap::new() };
        let workers = (0..sites.workers()).map(|index| Hosts(vec![index]));
        for hosts in workers.chain([Hosts(Vec::new())]) {
            let (host, gpus) = sites.site(&hosts)?.gpus().await?.swap_remove(0);
            sites.gpu_counts.push(gpus.len());
            sites.gpus.extend((!gpus.is_empty()).then_some((host, gpus)));
        }
        Ok(sites)
    }

    fn workers(&self) -> usize {
        self.cluster.as_ref().map_or(0, Cluster::worker_count)
    }

    pub(super) fn cluster(&self, hosts: &Hosts) -> Result<Option<Cluster>> {
        let cluster = self.cluster.as_ref().filter(|_| !hosts.0.is_empty());
        Ok(cluster.map(|cluster| cluster.only(&hosts.0)).transpose()?)
    }

    pub(super) fn site(&self, hosts: &Hosts) -> Result<Site> {
        Ok(match self.cluster(hosts)? {
            None => self.client.clone(),
            cluster => Site::new(cluster, Some(1))?,
        })
    }

    /// Who decodes and who runs the model, or why the placement can't be had.
    pub(super) fn choose(&self, placement: &Placement) -> Result<[Hosts; 2], &'static str> {
        let can_run = |&host: &usize| match placement.device {
            Device::Cuda(index) => self.gpu_counts[host] > index.unwrap_or(0),
            _ => true,
        };
        let all: Vec<usize> = (0..self.workers()).collect();
        let able: Vec<usize> = all.iter().copied().filter(can_run).collect();
        let hosts = match placement.mode.layout {
            Layout::Local | Layout::Feed if !can_run(&self.workers()) => {
                return Err("this machine has no such GPU");
            }
            Layout::Local => [Vec::new(), Vec::new()],
            _ if all.is_empty() => return Err("there are no workers"),
            Layout::Feed => [all, Vec::new()],
            _ if able.is_empty() => return Err("no worker has such a GPU"),
            Layout::Cluster => [able.clone(), able],
            Layout::Split if all.len() < 2 => return Err("it takes two workers"),
            Layout::Split => [all.into_iter().filter(|&it| it != able[0]).collect(), vec![able[0]]],
        };
        Ok(hosts.map(Hosts))
    }
}
