//! The flags that say which processes do the work.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use pipeline_flow::{Credentials, Layout, Mode, Workers};
use pipeline_runtime::launch;
use serde::Deserialize;

use crate::setting;
use crate::values::{Threads, WorkerCount};

/// The workers that are started for a placement that needs some, unless a flag says how many.
const USUAL_WORKERS: usize = 2;

setting!(
    /// A mode of `bench placement` that a job can run.
    #[derive(Copy)]
    pub JobMode(Mode) = parse_mode
);

fn parse_mode(name: &str) -> Result<Mode, String> {
    if name == "model_only" {
        let reason = "model_only is the benchmark's bound: it replays inputs to the model and writes nothing, so no job can run it";
        return Err(reason.into());
    }
    name.parse()
}

/// The workers' secret. It comes from the environment because other users can read a command line.
pub fn token() -> Option<String> {
    std::env::var(Credentials::TOKEN_VARIABLE).ok().filter(|token| !token.is_empty())
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Workers that are running already. The command must also have a flag called `workers`.
#[derive(Args, Deserialize, Debug, Clone, Default)]
#[group(skip)]
pub struct ClusterFlags {
    /// Use these running workers; their secret, if any, goes in PIPELINE_TOKEN
    #[arg(long, value_name = "URL,…", value_delimiter = ',')]
    #[arg(conflicts_with = "workers", help_heading = "Placement")]
    pub cluster: Vec<String>,
    /// The authority that signed https:// workers' certificates, as PEM [default: the system's]
    #[arg(long, value_name = "FILE", help_heading = "Placement")]
    pub tls_ca: Option<PathBuf>,
}

impl ClusterFlags {
    /// These workers, or else `count` new ones that divide `threads` among them.
    pub fn or_local(&self, count: usize, threads: Option<usize>) -> Result<Workers> {
        if !self.cluster.is_empty() {
            let mut credentials = Credentials::with_token(token());
            credentials.authority = self.tls_ca.clone();
            return Ok(Workers::Running { urls: self.cluster.clone(), credentials });
        }
        ensure!(self.tls_ca.is_none(), "--tls-ca is for --cluster");
        if count == 0 {
            return Ok(Workers::Threads(threads));
        }
        let threads_each = threads.unwrap_or_else(cores).div_ceil(count);
        Ok(Workers::Processes { program: launch::program()?, count, threads_each })
    }
}

/// Threads, new workers or running ones.
#[derive(Args, Deserialize, Debug, Clone, Default)]
#[command(next_help_heading = "Placement")]
#[group(skip)]
pub struct WorkerFlags {
    /// Decode threads, which local workers divide among them [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<Threads>,
    /// Decode in this many new worker processes [default: 0, in this process]
    #[arg(long, value_name = "N")]
    workers: Option<WorkerCount>,
    #[command(flatten)]
    running: ClusterFlags,
}

impl WorkerFlags {
    /// The workers that the flags name, or else none.
    pub fn workers(&self) -> Result<Workers> {
        self.or_new(0)
    }

    /// The workers that the flags name, which must suit `mode`, or else as many as it needs.
    pub fn for_mode(&self, mode: Mode) -> Result<Workers> {
        if mode.layout == Layout::Local {
            let workers = self.workers()?;
            ensure!(
                workers.count() == 0,
                "--placement {mode} runs in this process alone, so it takes no --workers or --cluster"
            );
            return Ok(workers);
        }
        let workers = self.or_new(USUAL_WORKERS)?;
        let least = mode.layout.least_workers();
        ensure!(
            workers.count() >= least,
            "--placement {mode} needs {least} or more workers, and --workers or --cluster gives {}",
            workers.count()
        );
        Ok(workers)
    }

    fn or_new(&self, count: usize) -> Result<Workers> {
        let threads = self.threads.map(usize::from);
        self.running.or_local(self.workers.map_or(count, usize::from), threads)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::tests::typed;

    fn count(mode: &str, flags: &str) -> Result<usize, String> {
        let flags: WorkerFlags = typed::<WorkerFlags>(flags).read().unwrap();
        let workers = flags.for_mode(mode.parse::<JobMode>()?.0);
        workers.map(|workers| workers.count()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_mode_gets_the_workers_that_it_needs_and_refuses_others() {
        assert_eq!(count("eager_local", ""), Ok(0));
        assert_eq!(count("lazy_split", ""), Ok(USUAL_WORKERS));
        assert_eq!(count("lazy_feed", "--workers 1"), Ok(1));
        assert_eq!(count("eager_split", "--cluster a:1,b:1,c:1"), Ok(3));
        let refusals = [
            ("lazy_local", "--workers 1", "takes no --workers"),
            ("eager_local", "--cluster a:1", "takes no --workers"),
            ("lazy_split", "--cluster a:1", "needs 2 or more"),
            ("lazy_cluster", "--workers 0", "needs 1 or more"),
            ("lazy_cluster", "--tls-ca a.pem", "is for --cluster"),
            ("model_only", "", "writes nothing"),
        ];
        for (mode, flags, cause) in refusals {
            assert!(count(mode, flags).unwrap_err().contains(cause), "{mode} {flags}");
        }
    }
}
