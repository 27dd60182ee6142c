//! Measures a case in a fresh process.
//!
//! Then its time to first batch starts from nothing, its peak memory is its own, and running out
//! of memory costs one row. The child's standard input has a line for its flags and a line of JSON
//! for the request, and the reply is its standard output.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use pipeline_record::Status;
use pipeline_runtime::launch;
use rustix::process::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::runtime::Builder;

use super::case::Failure;

/// Ends this process when standard input closes, as it does when the parent dies in any way.
pub fn exit_when_stdin_closes(clean_up: impl FnOnce() + Send + 'static) {
    std::thread::spawn(|| {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        clean_up();
        std::process::exit(0);
    });
}

/// Starts this program with `arguments`, and returns its reply. Dropping the future kills it.
pub(crate) async fn ask<T: DeserializeOwned>(
    arguments: &[impl AsRef<OsStr>],
    request: &impl Serialize,
) -> Result<T, Failure> {
    let killed = "the process was killed, most likely for lack of memory";
    run_child(arguments, request).await?.ok_or_else(|| Failure::new(Status::Oom, killed))
}

/// Returns `None` if the child was killed outright, as the kernel does when memory runs out.
async fn run_child<T: DeserializeOwned>(
    arguments: &[impl AsRef<OsStr>],
    request: &impl Serialize,
) -> Result<Option<T>> {
    let program = &launch::program()?;
    let (subcommand, flags) = arguments.split_first().context("the child has no subcommand")?;
    let mut child = (Command::from(launch::command(program))
        .arg(subcommand)
        .arg(launch::PRIVATE_WORDS_FLAG)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped()))
    .kill_on_drop(true)
    .spawn()
    .with_context(|| format!("can't start {}", program.display()))?;
    let mut lifeline = child.stdin.take().context("the child has no standard input")?;
    let lines = launch::private_line(flags) + &serde_json::to_string(request)? + "\n";
    lifeline.write_all(lines.as_bytes()).await?;
    let output = child.wait_with_output().await?;
    if output.status.signal() == Some(Signal::KILL.as_raw()) {
        return Ok(None);
    }
    if !output.status.success() {
        // Ctrl-C reaches the child too, and its death may be seen before our own signal is.
        if output.status.signal().is_some() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        bail!("the measuring process ended with {}", output.status);
    }
    Ok(Some(serde_json::from_slice(&output.stdout)?))
}

/// The child's side of [`ask`].
pub(crate) fn receive<R: DeserializeOwned>() -> Result<R> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    serde_json::from_str(&line).context("this command is only for `pipeline` itself to call")
}

/// Does the child's `work` on a runtime of so many threads, and replies with its result.
pub(crate) fn reply(threads: usize, work: impl Future<Output = impl Serialize>) -> Result<()> {
    let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let answer = runtime.block_on(work);
    // The cluster library panics in tasks that see their siblings cancelled by the shutdown.
    std::panic::set_hook(Box::new(|_| ()));
    runtime.shutdown_background();
    Ok(io::stdout().write_all(&serde_json::to_vec(&answer)?)?)
}
