//! Starts the replicas' processes, notices those that die or hang, and starts them again.

use std::time::{Duration, Instant};

use pipeline_stage::protocol::{Chunk, Reply};
use pipeline_stage::{Device, ModelSpec};

use super::{Dispatcher, Event, TICK};
use crate::backlog::Backlog;
use crate::models::replica::Replica;
use crate::models::state::Fault;
use crate::models::trial::Trial;
use crate::models::{clock, host};

/// A Python stage that works on for this long after all its rows were cancelled is restarted.
const CANCEL_PATIENCE: Duration = Duration::from_secs(5);
/// A process waits once it is this far ahead of the dispatcher, as when a disk is slower than it.
const UNHEARD_BYTES: usize = 16 << 20;
/// It also waits once so many of its pixels are yet to be encoded.
const UNENCODED_BYTES: usize = 256 << 20;
/// It may always be this many replies ahead, whatever their size.
const REPLIES_AHEAD: usize = 2;

/// A replica that is between processes.
pub(super) struct Restart {
    at: Instant,
    device: Device,
    pub(super) trial: Option<Trial>,
}

/// Each replica's device.
fn devices(spec: &ModelSpec) -> Result<Vec<Device>, String> {
    let gpus = if spec.device == Device::Cpu { 0 } else { host::gpu_count() };
    let all: Vec<Device> = match spec.device {
        Device::Cuda(_) if gpus == 0 => return Err("there is no GPU here; try --device cpu".into()),
        Device::Cuda(Some(index)) if index >= gpus => {
            return Err(format!(
                "there is no cuda:{index}; the last GPU here is cuda:{}",
                gpus - 1
            ));
        }
        one @ Device::Cuda(Some(_)) => vec![one],
        _ if gpus == 0 => vec![Device::Cpu],
        _ => (0..gpus).map(|index| Device::Cuda(Some(index))).collect(),
    };
    Ok(all.iter().cycle().take(spec.replicas.unwrap_or(all.len())).copied().collect())
}

impl Dispatcher {
    /// Starts one replica. The others start once it has loaded.
    pub(super) fn start_first(&mut self) -> Result<(), Fault> {
        self.unstarted = devices(&self.spec)?;
        self.threads_each = (self.threads / (self.unstarted.len() + self.spares.count)).max(1);
        let first = self.unstarted.remove(0);
        self.start(first, None)
    }

    pub(super) fn start(&mut self, device: Device, trial: Option<Trial>) -> Result<(), Fault> {
        let mut spec = self.spec.clone();
        spec.device = device;
        let serial = self.serials.next().unwrap_or_default();
        let events = self.events.clone();
        let unheard = Backlog::new(UNHEARD_BYTES, REPLIES_AHEAD);
        let unencoded = Backlog::new(UNENCODED_BYTES, REPLIES_AHEAD);
        let on_reply = move |reply: Option<Reply>| {
            let chunks = reply.as_ref().map_or(&[][..], Reply::chunks);
            let has_frames = chunks.iter().any(|chunk| chunk.frames.is_some());
            let backlog = if has_frames { &unencoded } else { &unheard };
            let permit = backlog.enter(chunks.iter().map(Chunk::bytes).sum());
            _ = events.send(Event::Reply(serial, reply.into(), permit));
        };
        let process = self.backend.start(spec, self.threads_each, Box::new(on_reply))?;
        self.replicas.push(Replica::new(process, serial, device, self.spec.batch_size, trial));
        Ok(())
    }

    /// Ends a replica's process, and starts another after `pause`. Its rows go back in line.
    pub(super) fn restart(&mut self, index: usize, trial: Option<Trial>, pause: Duration) {
        let mut replica = self.replicas.remove(index);
        self.requeue(replica.recall_all());
        self.requeue(replica.trial.take().map(|trial| trial.rows).unwrap_or_default());
        self.restarts.push(Restart { at: clock::now() + pause, device: replica.device, trial });
    }

    /// Starts the replicas whose pause is over.
    pub(super) fn start_due(&mut self) -> Result<(), Fault> {
        let due =
            Vec::from_iter(self.restarts.extract_if(.., |restart| restart.at <= clock::now()));
        due.into_iter().try_for_each(|restart| self.start(restart.device, restart.trial))
    }

    /// A check that is this `late` follows a pause of this process, in which no model could be heard.
    pub(super) fn excuse_pause(&mut self, late: Duration) {
        if late > TICK {
            for replica in &mut self.replicas {
                replica.last_heard = clock::now().min(replica.last_heard + late);
            }
            let running = self.replicas.iter_mut().flat_map(|replica| &mut replica.trial);
            let resting = self.restarts.iter_mut().flat_map(|restart| &mut restart.trial);
            running.chain(resting).for_each(|trial| trial.excuse_pause(late));
        }
    }

    pub(super) fn check_processes(&mut self) -> Result<(), Fault> {
        for index in (0..self.replicas.len()).rev() {
            let replica = &self.replicas[index];
            if replica.process.has_exited() {
                replica.process.hang_up();
            } else if let Some(allowed) =
                replica.overdue(self.spec.timeout).filter(|_| !self.is_held)
            {
                let cause = format!("it made no progress for {allowed:?} (see --model-timeout)");
                self.process_failed(index, cause.into())?;
            } else if self.spec.is_python()
                && replica.cancelled_at.is_some_and(|at| clock::since(at) > CANCEL_PATIENCE)
            {
                self.restart(index, None, Duration::ZERO);
            }
        }
        Ok(())
    }
}
