//! The processes that a flow may run in, besides the client.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The workers of a job, a query or a benchmark.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Workers {
    /// None but this process, on so many threads; one for each core if `None`.
    Threads(Option<usize>),
    /// New processes on this machine.
    Processes {
        /// The `pipeline` command.
        program: PathBuf,
        /// How many to start.
        count: usize,
        /// Decode threads in each.
        threads_each: usize,
    },
    /// Running `pipeline worker` processes. One that can't be reached is used once it can be.
    Running {
        /// Their addresses, as `http://host:port`, `https://host:port` or `host:port`.
        urls: Vec<String>,
        /// What they are reached with.
        credentials: Credentials,
    },
}

impl Workers {
    /// How many there are, not counting this process.
    pub fn count(&self) -> usize {
        match self {
            Self::Threads(_) => 0,
            Self::Processes { count, .. } => *count,
            Self::Running { urls, .. } => urls.len(),
        }
    }
}

impl Default for Workers {
    fn default() -> Self {
        Self::Threads(None)
    }
}

/// What a client needs to reach its workers.
#[derive(Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Credentials {
    /// The secret that the workers were started with. It is never serialised or printed.
    #[serde(skip)]
    pub token: Option<String>,
    /// A PEM file with the authority that signed `https://` workers' certificates.
    /// With none, the system's authorities are trusted.
    pub authority: Option<PathBuf>,
}

impl Credentials {
    /// The environment variable that holds the secret, for clients and for workers.
    pub const TOKEN_VARIABLE: &str = "PIPELINE_TOKEN";

    /// With the system's authorities.
    pub fn with_token(token: Option<String>) -> Self {
        Self { token, authority: None }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("authority", &self.authority).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_neither_serialised_nor_printed() {
        let credentials = Credentials::with_token(Some("hunter2".into()));
        let workers = Workers::Running { urls: vec!["host:1".into()], credentials };
        let shown = format!("{workers:?} {}", serde_json::json!(workers));
        assert!(shown.contains("host:1") && !shown.contains("hunter2"), "{shown}");
    }
}
