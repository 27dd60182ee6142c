use std::io::{self, ErrorKind};

use datafusion::error::DataFusionError;

use crate::job::Summary;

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
        match (error.find_root(), &error) {
            (DataFusionError::ResourcesExhausted(message), _) => Self::OutOfMemory(message.clone()),
            (cause, DataFusionError::Context(place, _)) if place.starts_with("worker ") => {
                Self::Cluster(format!("{place}: {}", plain(cause)))
            }
            (cause, _) => Self::Execution(cause.message().into()),
        }
    }
}

impl From<pipeline_datasets::Error> for Error {
    fn from(error: pipeline_datasets::Error) -> Self {
        Self::Storage(error.to_string())
    }
}

/// A storage error as a plan's.
pub(crate) fn engine(error: pipeline_datasets::Error) -> DataFusionError {
    io::Error::new(error.outage().unwrap_or(ErrorKind::Other), error.to_string()).into()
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

/// A worker's error, without the dump of gRPC's internals that the cluster library wraps it in.
pub(crate) fn plain(error: &DataFusionError) -> String {
    let text = error.find_root().message();
    // A worker's own trouble with S3 may quote the same words.
    if TRANSPORT_FAULTS.iter().any(|sign| text.contains(sign)) && !text.contains("S3 ") {
        return LOST_WORKER.into();
    }
    let quoted = text.split_once("message: \"").and_then(|(_, rest)| rest.split_once('"'));
    quoted.map_or(&*text, |(message, _)| message).into()
}
