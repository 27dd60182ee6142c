//! Whether a model is loading, ready or has failed, and the kinds of failure.

use std::sync::Arc;
use std::time::Instant;

use pipeline_stage::protocol::{ModelInfo, Unreachable};

/// What a dispatcher tells the users of its model.
#[derive(Clone)]
pub(super) enum State {
    Loading,
    Ready { info: Arc<ModelInfo>, replicas: usize, is_halved: bool },
    Failed { fault: Fault, at: Instant },
}

/// Why a batch, a process or the whole model failed.
#[derive(Debug, Clone)]
pub(super) struct Fault {
    pub(super) cause: String,
    pub(super) kind: FaultKind,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum FaultKind {
    OutOfMemory,
    /// The machine is at fault, as when a disk is full.
    Outage,
    /// The machine is at fault if other rows fail too, and otherwise the row is.
    Unreachable(Unreachable),
    Other,
}

impl Fault {
    pub(super) fn reported(cause: String, is_out_of_memory: bool) -> Self {
        Self {
            cause,
            kind: if is_out_of_memory { FaultKind::OutOfMemory } else { FaultKind::Other },
        }
    }
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self { cause, kind: FaultKind::Other }
    }
}
