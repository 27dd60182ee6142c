//! A fleet's workers: which are up, which are free, and how fast each has been.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use datafusion::error::{DataFusionError, Result as PlanResult};
use futures::future::join_all;
use parking_lot::Mutex;
use pipeline_datasets::storage::Storage;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::ModelInfo;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::patience::Patience;
use super::{Notices, Workers, loading};
use crate::cluster::{Children, Cluster, Credentials, Unusable};
use crate::error::{Error, LOST_WORKER, Result, plain};
use crate::job::OTHER_VERSION;
use crate::models::is_code_change;
use crate::nodes::control::Command;
use crate::nodes::{Node, Plan};
use crate::placement::Placement;
use crate::runtime::process::ProcessStatus;
use crate::runtime::{PREFETCH_BYTES_PER_THREAD, Resources};

const RECONNECT_INTERVAL: Duration = Duration::from_secs(2);
/// A worker that fails this many pieces in a row gets no more.
const MAX_STRIKES: usize = 4;
/// With two pieces, one is decoded while the other is finished. One writer keeps up with 4 threads.
const MIN_LANES: usize = 2;
/// Starting and committing a shard in a bucket is a dozen requests in a row.
const BUCKET_LANES_FACTOR: usize = 3;
const SAME_CODE_ADVICE: &str = "give every worker the same code, and run the command again; \
    if that is not the code that the job began with, add --accept-changes";
const THREADS_PER_LANE: usize = 4;
const MAX_MODEL_LANES: usize = 64;
/// A copy of a piece is started only if it should finish this much sooner.
const HEAD_START: f64 = 1.5;
const MIN_LATENESS_S: f64 = 0.25;
/// What a worker that has finished nothing is assumed to need for a piece.
const UNKNOWN_PIECE_S: f64 = 2.0;

struct Link {
    placement: Placement,
    threads: usize,
    lanes: usize,
}

impl Link {
    fn new(placement: Placement, threads: usize, writes_to_bucket: bool) -> Arc<Self> {
        let factor = if writes_to_bucket { BUCKET_LANES_FACTOR } else { 1 };
        let lanes = (threads / THREADS_PER_LANE).max(MIN_LANES * factor);
        Arc::new(Self { placement, threads, lanes })
    }
}

/// What it takes to reach a worker, now or later.
struct Dialer {
    credentials: Credentials,
    resources: Arc<Resources>,
    writes_to_bucket: bool,
}

struct Member {
    /// Empty for this process.
    url: String,
    /// Or why it is down.
    link: std::result::Result<Arc<Link>, String>,
    busy: usize,
    strikes: usize,
    /// When it first met an outage, if it has finished no piece since.
    outage_since: Option<Instant>,
    /// It has been reached again, and is loading its models.
    is_rejoining: bool,
    seconds_per_row: Option<f64>,
    /// How many rows its models want at once, and how many come in a piece.
    rows_wanted: usize,
    piece_rows: usize,
}

impl Member {
    fn free_link(&self) -> Option<&Arc<Link>> {
        self.link.as_ref().ok().filter(|link| self.busy < self.lanes(link))
    }

    /// Takes it out of use, for good unless it was only lost. Returns why.
    fn refuse(&mut self, error: &DataFusionError) -> String {
        let cause = plain(error);
        let message = format!("worker {}: {cause}", self.url);
        self.link = Err(message.clone());
        self.strikes = if cause == LOST_WORKER { self.strikes + 1 } else { MAX_STRIKES };
        message
    }

    fn lanes(&self, link: &Link) -> usize {
        link.lanes.max((self.rows_wanted.div_ceil(self.piece_rows) + 1).min(MAX_MODEL_LANES))
    }
}

pub(super) struct Members {
    all: Mutex<Vec<Member>>,
    /// Pieces that have no lane yet.
    waiting: AtomicUsize,
    changed: Notify,
    notices: Notices,
    _children: Option<Children>,
    loader: loading::Loader,
    /// What a worker must load before it joins.
    models: Mutex<Vec<ModelSpec>>,
    /// What each of those said of itself when it was first loaded.
    infos: Mutex<Vec<ModelInfo>>,
    /// Why no more work is given out, once some worker is found to have other code or other files.
    conflict: OnceLock<String>,
}

impl Members {
    pub(super) async fn start(
        workers: &Workers,
        writes_to_bucket: bool,
        notices: Notices,
    ) -> Result<Arc<Self>> {
        let new = |links: Vec<(String, _)>, children| {
            let member = |(url, link)| Member {
                url,
                link,
                busy: 0,
                strikes: 0,
                outage_since: None,
                is_rejoining: false,
                seconds_per_row: None,
                rows_wanted: 0,
                piece_rows: usize::MAX,
            };
            let (all, notices) =
                (Mutex::new(links.into_iter().map(member).collect()), notices.clone());
            Arc::new(Self {
                all,
                waiting: 0.into(),
                changed: Notify::new(),
                notices,
                _children: children,
                loader: Default::default(),
                models: Mutex::default(),
                infos: Mutex::default(),
                conflict: OnceLock::new(),
            })
        };
        let (mut urls, credentials, children) = match workers {
            Workers::Threads(threads) => {
                let resources = Resources::new(*threads, Storage::default())?;
                let threads = resources.threads();
                let link = Link::new(Placement::new(None, resources), threads, writes_to_bucket);
                return Ok(new(vec![(String::new(), Ok(link))], None));
            }
            Workers::Processes { program, count, threads_each } => {
                let (children, urls, credentials) =
                    Children::start(program, *count, *threads_each).await?;
                (urls, credentials, Some(children))
            }
            Workers::Running { urls, credentials } => (urls.clone(), credentials.clone(), None),
        };
        let mut seen = std::collections::HashSet::new();
        urls.retain(|url| seen.insert(url.clone()));
        let resources = Resources::new(Some(1), Storage::default())?;
        let dialer = Arc::new(Dialer { credentials, resources, writes_to_bucket });
        let attempts = join_all(urls.iter().map(|url| connect(url, &dialer))).await;
        let links = attempts.into_iter().map(|attempt| match attempt {
            Err(Unusable::Refused(error)) => Err(error),
            Err(Unusable::Unreachable(error)) => Ok(Err(error.to_string())),
            Ok(link) => Ok(Ok(link)),
        });
        let links = links.collect::<Result<Vec<_>>>()?;
        let members = new(urls.into_iter().zip(links).collect(), children);
        members.check_any_is_up()?;
        for cause in members.all.lock().iter().filter_map(|member| member.link.as_ref().err()) {
            notices(format!("{cause}; going on without it"));
        }
        for member in 0..members.len() {
            let members = Arc::downgrade(&members);
            tokio::spawn(reconnect(members, member, Arc::clone(&dialer)));
        }
        Ok(members)
    }

    pub(super) fn len(&self) -> usize {
        self.all.lock().len()
    }

    pub(super) fn is_local(&self) -> bool {
        self.all.lock().iter().all(|member| member.url.is_empty())
    }

    pub(super) fn capacity(&self) -> usize {
        let lanes =
            |member: &Member| member.link.as_ref().map_or(MIN_LANES, |link| member.lanes(link));
        self.all.lock().iter().map(lanes).sum()
    }

    pub(super) async fn load(&self, specs: &mut [ModelSpec]) -> Result<Vec<ModelInfo>> {
        let links: Vec<_> = self.all.lock().iter().map(|member| member.link.clone().ok()).collect();
        loading::choose_devices(specs, links.iter().flatten().map(|link| &link.placement)).await;
        self.models.lock().extend_from_slice(specs);
        let load = async |link: &Option<Arc<Link>>| {
            Some(self.loader.load(&link.as_ref()?.placement, specs).await)
        };
        let results = join_all(links.iter().map(load)).await;
        let mut first: Option<(String, Vec<ModelInfo>)> = None;
        let mut refusals = Vec::new();
        for (member, result) in self.all.lock().iter_mut().zip(results) {
            match result {
                Some(Ok(loaded)) => {
                    member.rows_wanted = loaded.rows_wanted;
                    let url = &member.url;
                    let (first_url, infos) =
                        first.get_or_insert_with(|| (url.clone(), loaded.infos.clone()));
                    if let Some(files) = loading::code_difference(specs, infos, &loaded.infos) {
                        return Err(Error::Cluster(format!(
                            "workers {first_url} and {url} have different code for {files}; {SAME_CODE_ADVICE}"
                        )));
                    }
                }
                Some(Err(error)) if member.url.is_empty() => return Err(Error::from_engine(error)),
                Some(Err(error)) => refusals.push(member.refuse(&error)),
                None => {}
            }
        }
        self.check_any_is_up()?;
        refusals
            .into_iter()
            .for_each(|cause| (self.notices)(format!("{cause}; going on without it")));
        let (_, infos) =
            first.ok_or_else(|| Error::Cluster("no worker has loaded the models".into()))?;
        self.infos.lock().extend_from_slice(&infos);
        Ok(infos)
    }

    fn halt(&self, conflict: String) {
        _ = self.conflict.set(conflict);
        self.changed.notify_waiters();
    }

    pub(super) async fn ask<T: DeserializeOwned>(&self, command: &Plan) -> PlanResult<Vec<T>> {
        let links: Vec<_> = self.all.lock().iter().filter_map(|it| it.link.clone().ok()).collect();
        let mut replies = Vec::new();
        for link in links {
            // A lone worker answers twice.
            let (values, _) = link.placement.ask(Arc::clone(command)).await?.finish().await?;
            replies.extend(values.into_iter().take(1));
        }
        Ok(replies)
    }

    pub(super) fn expect_pieces_of(&self, rows: usize) {
        self.all.lock().iter_mut().for_each(|member| member.piece_rows = rows);
    }

    fn check_any_is_up(&self) -> Result<()> {
        let causes: Option<Vec<_>> =
            self.all.lock().iter().map(|it| it.link.clone().err()).collect();
        causes.map_or(Ok(()), |causes| {
            Err(Error::Cluster(format!("no worker is usable: {}", causes.join("; "))))
        })
    }

    pub(super) fn is_any_up_but(&self, shunned: &[usize]) -> bool {
        let is_other =
            |(index, member): (usize, &Member)| member.link.is_ok() && !shunned.contains(&index);
        self.all.lock().iter().enumerate().any(is_other)
    }

    /// Whether some worker is still being reconnected to, and would be given work.
    pub(super) fn may_any_return(&self) -> bool {
        self.conflict.get().is_none()
            && self.all.lock().iter().any(|member| member.strikes < MAX_STRIKES)
    }

    pub(super) fn is_any_rejoining(&self) -> bool {
        self.all.lock().iter().any(|member| member.is_rejoining)
    }

    /// Waits for a lane: on none of `shunned`, unless only those are up.
    pub(super) async fn acquire(self: &Arc<Self>, shunned: &[usize]) -> Result<Lane> {
        let _waiting = Waiting::new(&self.waiting);
        loop {
            let changed = self.changed.notified();
            if let Some(conflict) = self.conflict.get() {
                return Err(Error::Cluster(conflict.clone()));
            }
            self.check_any_is_up()?;
            let shunned = if self.is_any_up_but(shunned) { shunned } else { &[] };
            match self.take_lane(shunned, |_| true) {
                Some(lane) => return Ok(lane),
                None => changed.await,
            }
        }
    }

    /// A lane that nothing is waiting for, and that should do `rows` well within `seconds`.
    pub(super) fn idle_and_sooner(
        self: &Arc<Self>,
        rows: usize,
        seconds: f64,
        shunned: &[usize],
    ) -> Option<Lane> {
        let is_sooner = |member: &Member| {
            let needs = member.seconds_per_row.map_or(UNKNOWN_PIECE_S, |each| each * rows as f64);
            seconds > MIN_LATENESS_S.max(HEAD_START * needs)
        };
        (self.waiting.load(Ordering::Relaxed) == 0).then(|| self.take_lane(shunned, is_sooner))?
    }

    fn take_lane(
        self: &Arc<Self>,
        shunned: &[usize],
        is_fit: impl Fn(&Member) -> bool,
    ) -> Option<Lane> {
        let mut all = self.all.lock();
        // Untried workers come first, so that each gets a pace.
        let cost =
            |member: &Member| (member.busy + 1) as f64 * member.seconds_per_row.unwrap_or(1e-9);
        let (index, member) = (all.iter_mut().enumerate())
            .filter(|(index, member)| {
                member.free_link().is_some() && !shunned.contains(index) && is_fit(member)
            })
            .min_by(|(_, a), (_, b)| cost(a).total_cmp(&cost(b)))?;
        let link = Arc::clone(member.free_link()?);
        member.busy += 1;
        Some(Lane { members: Arc::clone(self), member: index, link, url: member.url.clone() })
    }
}

struct Waiting<'a>(&'a AtomicUsize);

impl<'a> Waiting<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

async fn connect(url: &str, dialer: &Dialer) -> std::result::Result<Arc<Link>, Unusable> {
    let cluster = Cluster::open(&[url], &dialer.credentials, None).await?;
    let placement = Placement::new(Some(cluster), Arc::clone(&dialer.resources));
    let ask = async {
        placement.ask::<ProcessStatus>(Node::<Command>::plan(Command::Status, None)?).await
    };
    let status = ask.await.map_err(|error| Unusable::Unreachable(Error::from_engine(error)))?;
    let threads = status.values.first().map_or(1, |status| status.threads);
    Ok(Link::new(placement, threads, dialer.writes_to_bucket))
}

/// Brings one worker back whenever it is down, for as long as the fleet lives.
async fn reconnect(members: Weak<Members>, index: usize, dialer: Arc<Dialer>) {
    loop {
        tokio::time::sleep(RECONNECT_INTERVAL).await;
        let down = members.upgrade().map(|members| {
            let member = &members.all.lock()[index];
            (member.link.is_err() && member.strikes < MAX_STRIKES).then(|| member.url.clone())
        });
        let Some(down) = down else { return };
        if let Some(url) = down
            && let Ok(link) = connect(&url, &dialer).await
            && let Some(members) = members.upgrade()
        {
            members.all.lock()[index].is_rejoining = true;
            let specs = members.models.lock().clone();
            let loaded = if specs.is_empty() {
                Ok(Default::default())
            } else {
                members.loader.load(&link.placement, &specs).await
            };
            if let Ok(loaded) = &loaded
                && let Some(files) =
                    loading::code_difference(&specs, &members.infos.lock(), &loaded.infos)
            {
                return members.halt(format!(
                    "worker {url} has joined with different code for {files}; {SAME_CODE_ADVICE}"
                ));
            }
            let member = &mut members.all.lock()[index];
            member.is_rejoining = false;
            match loaded {
                Ok(loaded) => (member.link, member.rows_wanted) = (Ok(link), loaded.rows_wanted),
                Err(error) => {
                    member.refuse(&error);
                    continue;
                }
            }
            members.changed.notify_waiters();
            (members.notices)(format!("worker {url} has joined"));
        }
    }
}

/// Room for one piece on one worker, until it is dropped.
pub(crate) struct Lane {
    members: Arc<Members>,
    pub(super) member: usize,
    link: Arc<Link>,
    /// Empty for this process.
    pub(crate) url: String,
}

impl Lane {
    pub(crate) fn placement(&self) -> &Placement {
        &self.link.placement
    }

    pub(crate) fn is_local(&self) -> bool {
        self.placement().is_local()
    }

    /// A lane's part of its worker's budget. Lanes are seldom all full at once.
    pub(crate) fn prefetch_bytes(&self) -> usize {
        MIN_LANES * self.link.threads * PREFETCH_BYTES_PER_THREAD / self.link.lanes
    }

    pub(super) fn succeeded(&self, seconds_per_row: f64) {
        let member = &mut self.members.all.lock()[self.member];
        (member.strikes, member.seconds_per_row) = (0, Some(seconds_per_row));
        member.outage_since = None;
    }

    /// Notes that storage failed this worker, and returns the cause as a user should read it. A
    /// worker for which that lasts longer than `wait`, while another does well, gets no more work.
    pub(super) fn met_outage(&self, error: &DataFusionError, wait: Duration) -> String {
        let cause = plain(error);
        let message = if self.is_local() { cause } else { format!("worker {}: {cause}", self.url) };
        let mut all = self.members.all.lock();
        let does_well = |member: &Member| {
            member.link.is_ok() && member.outage_since.is_none() && member.seconds_per_row.is_some()
        };
        let does_another_well = all.iter().any(does_well);
        let member = &mut all[self.member];
        match member.outage_since {
            None => {
                member.outage_since = Some(Instant::now());
                (self.members.notices)(Patience::new(wait).notice(&message));
            }
            Some(since) if since.elapsed() > wait && does_another_well && member.link.is_ok() => {
                member.link = Err(message.clone());
                member.strikes = MAX_STRIKES;
                (self.members.notices)(format!("{message}; going on without it"));
            }
            Some(_) => {}
        }
        message
    }

    pub(super) fn was_overtaken(&self, seconds_per_row: f64) {
        self.members.all.lock()[self.member].seconds_per_row = Some(seconds_per_row);
    }

    /// Holds the failure against the worker, and returns it as a user should read it.
    pub(super) fn failed(&self, error: DataFusionError) -> Error {
        if self.is_local() {
            return Error::from_engine(error);
        }
        let cause = plain(&error);
        let message = format!("worker {}: {cause}", self.url);
        if is_code_change(&cause) || cause.starts_with(OTHER_VERSION) {
            self.members.halt(message.clone());
        }
        let mut all = self.members.all.lock();
        let member = &mut all[self.member];
        // Its other lanes fail with it, perhaps after it is back.
        if member.link.as_ref().is_ok_and(|link| Arc::ptr_eq(link, &self.link)) {
            member.strikes += 1;
            if cause == LOST_WORKER || member.strikes >= MAX_STRIKES {
                member.link = Err(message.clone());
                if all.iter().any(|member| member.link.is_ok()) {
                    (self.members.notices)(format!("{message}; going on without it"));
                }
            }
        }
        Error::Cluster(message)
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.members.all.lock()[self.member].busy -= 1;
        self.members.changed.notify_waiters();
    }
}
