//! What the dispatcher does with each reply from a process.

use std::sync::Arc;

use pipeline_stage::protocol::{Chunk, ModelInfo, OWN_BATCH_SIZE, Reply};

use super::Dispatcher;
use crate::backlog::Permit;
use crate::models::clock;
use crate::models::code::{check_code, code_changed};
use crate::models::encoders::{Encoders, Encoding};
use crate::models::state::{Fault, FaultKind, State};
use crate::models::trial::Control;

impl Dispatcher {
    /// Acts on a reply from the replica at `index`. `None` is the end of its process.
    pub(super) fn hear(
        &mut self,
        index: usize,
        reply: Option<Reply>,
        permit: &Arc<Permit>,
    ) -> Result<(), Fault> {
        let replica = &mut self.replicas[index];
        if !matches!(reply, Some(Reply::Usage { .. })) {
            replica.last_heard = clock::now();
        }
        match reply {
            Some(Reply::Alive) => {}
            Some(Reply::Idle) => replica.cancelled_at = None,
            Some(Reply::Forked { pid }) => replica.model_process = pid,
            Some(Reply::Usage { usage }) => replica.answer_usage(usage),
            Some(Reply::Traceback { traceback }) => {
                self.listeners.tell(&self.asked_spec, &traceback);
            }
            Some(Reply::Imported { name, digest, path }) => {
                self.sources.watch(path);
                if *self.late_imports.entry(name.clone()).or_insert(digest.clone()) != digest {
                    return Err(code_changed(&[name]).into());
                }
            }
            Some(Reply::Chunks { chunks }) => self.take_chunks(index, chunks, permit),
            Some(Reply::Ready { info }) => self.loaded(index, info)?,
            Some(Reply::Failed { keys, cause, is_out_of_memory, unreachable }) => {
                let mut fault = Fault::reported(cause, is_out_of_memory);
                if let (FaultKind::Other, Some(what)) = (fault.kind, unreachable) {
                    fault.kind = FaultKind::Unreachable(what);
                }
                self.rows_failed(index, &keys, fault)?;
            }
            Some(Reply::Outage { keys, cause }) => {
                self.rows_failed(index, &keys, Fault { cause, kind: FaultKind::Outage })?;
            }
            Some(Reply::Fatal { cause, is_out_of_memory }) => {
                self.process_failed(index, Fault::reported(cause, is_out_of_memory))?;
            }
            None => {
                let ending = replica.process.stop();
                self.process_failed(index, ending)?;
            }
        }
        Ok(())
    }

    fn take_chunks(&mut self, index: usize, chunks: Vec<Chunk>, permit: &Arc<Permit>) {
        let replica = &mut self.replicas[index];
        let encoding = self.encoders.as_ref().map(|encoders| Encoding { encoders, permit });
        let mut latest_success = None;
        for chunk in chunks {
            if chunk.is_last {
                self.early_deaths = None;
                if let (Some((row, sent)), None) = (replica.row(chunk.key), &chunk.error) {
                    Control::keep_smaller(&mut self.control, row);
                    latest_success = latest_success.max(Some(sent));
                }
            }
            replica.deliver(chunk, encoding);
        }
        if let Some(sent) = latest_success {
            self.retry_doubted_before(sent);
        }
    }

    fn loaded(&mut self, index: usize, mut info: ModelInfo) -> Result<(), Fault> {
        if let Some(first) = &self.info {
            check_code(&info, &first.code)?;
            if info.revision != first.revision {
                return Err(String::from("its weights have changed since the job began").into());
            }
        } else if info.makes_frames {
            Encoders::add_outputs(&mut info);
            self.encoders = Some(Encoders::new(self.threads)?);
        }
        info.sources.iter().for_each(|path| self.sources.watch(path.clone()));
        let replica = &mut self.replicas[index];
        replica.loading = None;
        replica.is_ready = true;
        replica.batch_size = Some(info.batch_size);
        self.failed_loads = 0;
        // Later replicas would choose by the memory that earlier ones have left.
        if self.spec.batch_size.is_none() {
            self.spec.batch_size = Some(info.batch_size);
            self.spec.default_options.insert(OWN_BATCH_SIZE.into(), "true".into());
        }
        self.spec.streams.get_or_insert(info.streams);
        let info = self.info.get_or_insert(info).clone();
        for device in std::mem::take(&mut self.unstarted) {
            self.start(device, None)?;
        }
        if self.restarts.is_empty() && self.replicas.iter().all(|replica| replica.is_ready) {
            self.state.send_replace(State::Ready {
                info: info.into(),
                replicas: self.replicas.len(),
                is_halved: self.is_halved(),
            });
        }
        Ok(())
    }
}
