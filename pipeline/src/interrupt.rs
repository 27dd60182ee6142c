//! Runs a command's work so that Ctrl-C and `kill` let it tidy up.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

/// For writers to remove what they had begun.
const TIDYING_TIME: Duration = Duration::from_secs(3);
/// Ctrl-C also kills our workers, and the error that follows may come before our own signal.
const SIGNAL_DELAY: Duration = Duration::from_millis(50);

/// The work's result, or if it was stopped, the exit status that a shell would report.
pub(crate) fn until_stopped<T>(
    threads: usize,
    work: impl Future<Output = Result<T>>,
) -> Result<std::result::Result<T, ExitCode>> {
    let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let finished = runtime.block_on(async {
        // Not SIGHUP: a handler for it would undo `nohup`.
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let work = async {
            let result = work.await;
            if result.is_err() {
                tokio::time::sleep(SIGNAL_DELAY).await;
            }
            result
        };
        // Leaving the `select` drops the work, which stops its children and removes its files.
        tokio::select! {
            biased;
            _ = interrupt.recv() => Ok(Err(ExitCode::from(130))),
            _ = terminate.recv() => Ok(Err(ExitCode::from(143))),
            result = work => result.map(Ok),
        }
    });
    // The cluster library panics in tasks that see their siblings cancelled by the shutdown.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| ()));
    runtime.shutdown_timeout(TIDYING_TIME);
    std::panic::set_hook(report);
    finished
}
