//! Worker processes that this one starts.
//!
//! Each exits when its standard input closes. We hold the other end of that pipe, and the system
//! closes it however we die, so no worker outlives us.

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

use uuid::Uuid;

use super::options::WorkerOptions;
use super::worker::Worker;
use crate::error::{Error, Result};
use crate::step::Steps;
use pipeline_flow::Credentials;
use pipeline_runtime::awake;

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// A child's arguments, which end with its number of threads.
const ARGUMENTS: [&str; 6] =
    ["worker", "--listen", "127.0.0.1:0", "--allow-code", "--exit-with-stdin", "--threads"];

pub(crate) struct Children(Vec<Child>);

impl Children {
    pub(crate) async fn start(
        program: &Path,
        workers: usize,
        threads: usize,
    ) -> Result<(Self, Vec<String>, Credentials)> {
        // Other users of this host can reach loopback too.
        let token = Uuid::new_v4().to_string();
        let failed = |cause: &dyn std::fmt::Display| {
            Error::Cluster(format!("can't start `{} worker`: {cause}", program.display()))
        };
        let mut children = Self(Vec::new());
        for _ in 0..workers {
            let child = pipeline_runtime::launch::command(program)
                .args(ARGUMENTS)
                .arg(threads.to_string())
                .env(WorkerOptions::TOKEN_VARIABLE, &token)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn();
            children.0.push(child.map_err(|error| failed(&error))?);
        }
        let outputs: Vec<_> =
            children.0.iter_mut().filter_map(|child| child.stdout.take()).collect();
        // A worker's first line ends with its URL.
        let read_urls = tokio::task::spawn_blocking(|| {
            let url = |output| {
                BufReader::new(output).lines().next()?.ok()?.rsplit(' ').next().map(String::from)
            };
            outputs.into_iter().map(url).collect::<Option<Vec<_>>>()
        });
        match awake::timeout(START_TIMEOUT, read_urls).await {
            Some(Ok(Some(urls))) => Ok((children, urls, Credentials::with_token(Some(token)))),
            _ => Err(failed(&"it gave no address")),
        }
    }

    pub(crate) fn are_running(&mut self) -> bool {
        self.0.iter_mut().all(|child| matches!(child.try_wait(), Ok(None)))
    }
}

impl Worker {
    /// Lets a program with steps of its own be the `program` of [`Workers::Processes`]. Call it first
    /// in `main`. If a client started this process as a worker, it serves until that client is gone,
    /// and then ends the process. Otherwise it returns at once.
    ///
    /// # Errors
    /// If the worker can't listen.
    ///
    /// [`Workers::Processes`]: pipeline_flow::Workers::Processes
    pub async fn serve_if_child(steps: &Steps) -> Result<()> {
        let words = Vec::from_iter(std::env::args_os().skip(1));
        let Some((threads, _)) = words.split_last().filter(|(_, start)| *start == ARGUMENTS) else {
            return Ok(());
        };
        let options = WorkerOptions {
            threads: threads.to_str().and_then(|count| count.parse().ok()),
            token: std::env::var(WorkerOptions::TOKEN_VARIABLE).ok(),
            allows_code: true,
            steps: steps.clone(),
            ..WorkerOptions::default()
        };
        let worker = Self::bind(([127, 0, 0, 1], 0).into(), options).await?;
        println!("listening on {}", worker.url());
        std::thread::spawn(|| {
            _ = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(0);
        });
        worker.serve().await
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            _ = child.kill();
            _ = child.wait();
        }
    }
}
