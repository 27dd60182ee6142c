//! Why work stopped, and how to read that from a plan's error.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use datafusion::error::DataFusionError;

use crate::summary::Summary;

/// Why a pipeline stopped. A bad file never stops one: see [`Row::error`](crate::Row::error).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range.
    #[error("{0}")]
    Settings(String),
    /// The eager cache, or one batch, would not fit in memory.
    #[error("{0}")]
    OutOfMemory(String),
    /// A worker could not be started, reached or used.
    #[error("{0}")]
    Cluster(String),
    /// An input can't be read, or an output folder can't be written or holds another job.
    #[error("{0}")]
    Storage(String),
    /// Storage stayed out of reach. No row was failed for it, and the work can be run again.
    #[error("{0}")]
    Outage(String),
    /// A job's sources, its code or its own files are not as they were in an earlier run.
    #[error("{0}")]
    Changed(String),
    /// A job has written all that it can, but no row succeeded, or damage to its input hid rows.
    #[error("{cause}")]
    Incomplete {
        /// Which of those it is.
        cause: String,
        /// What the job wrote.
        summary: Box<Summary>,
    },
    /// More of a job's rows failed than it allows.
    #[error("{0}")]
    TooManyErrors(String),
    /// Anything else that failed while a plan ran.
    #[error("{0}")]
    Execution(String),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Not a `From`, which would tie our interface to a version of DataFusion.
    pub(crate) fn from_engine(error: DataFusionError) -> Self {
        let error = match error {
            DataFusionError::External(cause) => match cause.downcast::<Self>() {
                Ok(own) => return *own,
                Err(other) => DataFusionError::External(other),
            },
            other => other,
        };
        match blamed_worker(&error) {
            _ if is_out_of_memory(&error) => Self::OutOfMemory(error.find_root().message().into()),
            Some(worker) => Self::Cluster(format!("{WORKER_PREFIX}{worker}: {}", plain(&error))),
            None => Self::Execution(error.find_root().message().into()),
        }
    }

    /// Lets it pass through a plan. [`Self::from_engine`] gives it back.
    pub(crate) fn through_plan(self) -> DataFusionError {
        DataFusionError::External(Box::new(self))
    }
}

pub(crate) fn is_out_of_memory(error: &DataFusionError) -> bool {
    match error.find_root() {
        DataFusionError::IoError(cause) => cause.kind() == ErrorKind::OutOfMemory,
        root => matches!(root, DataFusionError::ResourcesExhausted(_)),
    }
}

/// Whether a worker died, hung or was cut off, from its client or from a worker that reads its rows.
pub(crate) fn is_lost_worker(error: &DataFusionError) -> bool {
    let cause = plain(error);
    cause == LOST_WORKER || cause.starts_with(UNREACHABLE_PEER)
}

const WORKER_PREFIX: &str = "worker ";

/// Notes that an error came from the worker at `address`, or by way of it.
pub(crate) fn from_worker(error: DataFusionError, address: &str) -> DataFusionError {
    error.context(format!("{WORKER_PREFIX}{address}"))
}

/// The address of the worker where an error began, if it began on one.
pub(crate) fn blamed_worker(error: &DataFusionError) -> Option<&str> {
    let error: &(dyn std::error::Error + 'static) = error;
    let causes = std::iter::successors(Some(error), |error| error.source());
    let worker = |cause| match as_plan_error(cause)? {
        DataFusionError::Context(place, _) => place.strip_prefix(WORKER_PREFIX),
        _ => None,
    };
    causes.filter_map(worker).last()
}

fn as_plan_error<'a>(cause: &'a (dyn std::error::Error + 'static)) -> Option<&'a DataFusionError> {
    cause.downcast_ref().or_else(|| cause.downcast_ref::<Arc<DataFusionError>>().map(Arc::as_ref))
}

impl From<pipeline_datasets::Error> for Error {
    fn from(error: pipeline_datasets::Error) -> Self {
        Self::Storage(error.to_string())
    }
}

/// A storage error as a plan's.
pub(crate) fn engine(error: pipeline_datasets::Error) -> DataFusionError {
    io::Error::from(error).into()
}

const TRANSPORT_FAULTS: [&str; 7] = [
    "h2 protocol error",
    "transport error",
    "tcp connect error",
    "http2 error",
    "operation was canceled",
    "connection closed",
    "connection error",
];
pub(crate) const LOST_WORKER: &str = "it died, hung or was cut off";
/// How the cause starts when a worker can't connect to the one whose rows it is to read.
pub(crate) const UNREACHABLE_PEER: &str = "the worker that reads its rows can't reach it";

/// A worker's error, without the dump of gRPC's internals that the cluster library wraps it in.
pub(crate) fn plain(error: &DataFusionError) -> String {
    let text = error.find_root().message();
    if text.starts_with(UNREACHABLE_PEER) {
        return text.into();
    }
    // A worker's own trouble with S3 may quote the same words.
    if TRANSPORT_FAULTS.iter().any(|sign| text.contains(sign)) && !text.contains("S3 ") {
        return LOST_WORKER.into();
    }
    let quoted = text.split_once("message: \"").and_then(|(_, rest)| rest.split_once('"'));
    quoted.map_or(&*text, |(message, _)| message).into()
}
