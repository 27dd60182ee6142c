//! An engine's workers: starting them, reaching them, and bringing back those that were lost.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use pipeline_flow::{Credentials, Layout, Placement, Site, Workers};
use pipeline_runtime::Notices;
use pipeline_runtime::process::ProcessStatus;
use pipeline_runtime::scheduler::{self, Scheduler, Worker};
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::ModelInfo;

use super::link::Link;
use super::loading::{Loader, SAME_CODE_ADVICE, code_difference};
use super::warm::{StartedWorkers, WarmPool};
use crate::cluster::{Connection, Unusable, address_of};
use crate::error::{Error, Result, is_lost_worker, plain};
use crate::resources::Resources;
use crate::steps::control::Command;

const RECONNECT_INTERVAL: Duration = Duration::from_secs(2);

/// The workers that a placement uses, before any is reached. They are numbered from 0, and the
/// client has the number after the last.
pub(super) enum Addresses {
    /// So many that are yet to be started.
    Children(usize),
    Running(Vec<String>),
}

impl Addresses {
    pub(super) fn of(placement: &Placement) -> Result<Self> {
        let layout = placement.mode.layout;
        let is_named = placement.models.iter().any(|model| matches!(model.site, Site::Workers(_)));
        let addresses = match &placement.workers {
            _ if layout == Layout::Local && !is_named => Self::Children(0),
            Workers::Running { urls, .. } => {
                let mut distinct = Vec::new();
                for url in urls {
                    let address = address_of(url)?;
                    if !distinct.contains(&address) {
                        distinct.push(address);
                    }
                }
                Self::Running(distinct)
            }
            workers => Self::Children(workers.count()),
        };
        match layout.least_workers() {
            least if addresses.count() >= least => Ok(addresses),
            1 => Err(Error::Settings("a cluster needs at least one worker".into())),
            least => {
                Err(Error::Settings(format!("{} needs at least {least} workers", placement.mode)))
            }
        }
    }

    pub(super) fn count(&self) -> usize {
        match self {
            Self::Children(count) => *count,
            Self::Running(addresses) => addresses.len(),
        }
    }

    pub(super) fn client(&self) -> usize {
        self.count()
    }

    /// The number of the worker that a user has named, by its address or by that number.
    pub(super) fn find(&self, name: &str) -> Result<usize> {
        let number = match (name.parse::<usize>(), self) {
            (Ok(number), _) => Some(number).filter(|&number| number < self.count()),
            (Err(_), Self::Running(all)) => {
                let address = address_of(name)?;
                all.iter().position(|known| *known == address)
            }
            (Err(_), Self::Children(_)) => None,
        };
        number.ok_or_else(|| {
            Error::Settings(format!(
                "a model is to run on worker {name}, which is not among the {} workers; they are numbered from 0",
                self.count()
            ))
        })
    }
}

pub(super) struct Pool {
    pub(super) scheduler: Arc<Scheduler<Link>>,
    pub(super) loader: Loader,
    /// For each worker, the models that it is to have, and what each said of itself when first loaded.
    pub(super) models: Mutex<Vec<Vec<(ModelSpec, ModelInfo)>>>,
    resources: Arc<Resources>,
    credentials: Credentials,
    notices: Notices,
    _children: Option<Arc<StartedWorkers>>,
}

impl Pool {
    pub(super) async fn start(
        placement: &Placement,
        addresses: &Addresses,
        resources: &Arc<Resources>,
        notices: &Notices,
        warm: &WarmPool,
    ) -> Result<Arc<Self>> {
        let (children, addresses, credentials) = match (&placement.workers, addresses) {
            (Workers::Running { credentials, .. }, Addresses::Running(all)) => {
                (None, all.clone(), credentials.clone())
            }
            (
                Workers::Processes { program, threads_each, .. },
                &Addresses::Children(count @ 1..),
            ) => {
                let started = warm.workers(program, count, *threads_each).await?;
                (Some(Arc::clone(&started)), started.addresses.clone(), started.credentials.clone())
            }
            _ => (None, Vec::new(), Credentials::default()),
        };
        let reached =
            join_all(addresses.iter().map(|address| reach(address, &credentials, resources)));
        let mut workers = Vec::new();
        for (address, reached) in addresses.iter().zip(reached.await) {
            let address = Some(address.clone());
            workers.push(match reached {
                Ok((link, threads)) => Worker::up(address, link, threads),
                Err(Unusable::Unreachable(error)) if !placement.fails_fast => {
                    Worker::down(address, error.to_string())
                }
                Err(unusable) => return Err(unusable.into()),
            });
        }
        let client = Link::new(None, Arc::clone(resources));
        workers.push(Worker::up(None, client, resources.threads()));

        let pool = Arc::new(Self {
            models: Mutex::new(vec![Vec::new(); workers.len()]),
            scheduler: Scheduler::new(workers, placement.outage_wait, Arc::clone(notices)),
            loader: Loader::default(),
            resources: Arc::clone(resources),
            credentials,
            notices: Arc::clone(notices),
            _children: children,
        });
        if !addresses.is_empty() {
            pool.scheduler
                .check_sites(&[scheduler::Site::of(0..addresses.len())])
                .map_err(Error::Cluster)?;
        }
        for (worker, address) in addresses.into_iter().enumerate() {
            if let Err(cause) = pool.link(worker) {
                notices(format!("{cause}; going on without it"));
            }
            tokio::spawn(keep_connected(Arc::downgrade(&pool), worker, address));
        }
        Ok(pool)
    }

    /// Or why the worker is down.
    pub(super) fn link(&self, worker: usize) -> std::result::Result<Arc<Link>, String> {
        self.scheduler.read(|all| all[worker].link().cloned().map_err(String::from))
    }

    /// Those of `workers` that are up, with their numbers.
    pub(super) fn links(
        &self,
        workers: impl IntoIterator<Item = usize>,
    ) -> Vec<(usize, Arc<Link>)> {
        workers.into_iter().filter_map(|worker| Some((worker, self.link(worker).ok()?))).collect()
    }

    /// Whether a worker has been given all these models before, for another flow.
    pub(super) fn has_models(&self, worker: usize, specs: &[ModelSpec]) -> bool {
        let given = &self.models.lock()[worker];
        specs.iter().all(|spec| given.iter().any(|(known, _)| known == spec))
    }

    /// Reaches a worker again, and has it load its models before it gets work.
    async fn rejoin(&self, worker: usize, address: &str) {
        let Ok((link, threads)) = reach(address, &self.credentials, &self.resources).await else {
            return;
        };
        let (specs, infos): (Vec<_>, Vec<_>) = self.models.lock()[worker].iter().cloned().unzip();
        self.scheduler.update(|all| all[worker].is_rejoining = true);
        let loaded = self.loader.load(&link, &specs).await;
        if let Ok(loaded) = &loaded
            && let Some(files) = code_difference(&specs, &infos, &loaded.infos)
        {
            let conflict = format!(
                "worker {address} has joined with different code for {files}; {SAME_CODE_ADVICE}"
            );
            self.scheduler.update(|all| all[worker].dismiss(&conflict));
            return self.scheduler.halt(conflict);
        }
        self.scheduler.update(|all| {
            let worker = &mut all[worker];
            worker.is_rejoining = false;
            match &loaded {
                Ok(loaded) => {
                    worker.rows_wanted = loaded.rows_wanted;
                    worker.join(link, threads);
                }
                Err(error) if is_lost_worker(error) => worker.lose(&plain(error)),
                Err(error) => worker.dismiss(&plain(error)),
            }
        });
        if loaded.is_ok() {
            (self.notices)(format!("worker {address} has joined"));
        }
    }
}

/// Returns the link and the worker's threads.
async fn reach(
    address: &str,
    credentials: &Credentials,
    resources: &Arc<Resources>,
) -> std::result::Result<(Arc<Link>, usize), Unusable> {
    let link =
        Link::new(Some(Connection::open(address, credentials).await?), Arc::clone(resources));
    let status: ProcessStatus = link.ask(Command::Status).await.map_err(Unusable::Unreachable)?;
    Ok((link, status.threads))
}

/// Brings one worker back whenever it is down, for as long as the pool lives.
async fn keep_connected(pool: Weak<Pool>, worker: usize, address: String) {
    loop {
        tokio::time::sleep(RECONNECT_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        if pool.scheduler.read(|all| !all[worker].is_up() && all[worker].may_return()) {
            pool.rejoin(worker, &address).await;
        }
    }
}
