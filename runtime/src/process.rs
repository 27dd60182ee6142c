//! What a process can say about its own cost.

use std::fs;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use sysinfo::System;

/// A reading of one process.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessStatus {
    /// `host/pid`.
    pub name: String,
    /// Its decode threads.
    pub threads: usize,
    /// CPU time since it started, over all its threads.
    pub cpu_time: Duration,
    /// Its highest resident memory, since it started or its peak was reset. Known on Linux only.
    pub peak_memory_bytes: Option<u64>,
}

impl ProcessStatus {
    /// A reading of this process, which has so many decode `threads`.
    pub fn read(threads: usize) -> Self {
        let cpu_time = clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default();
        Self { name: name(), threads, cpu_time, peak_memory_bytes: peak_memory(std::process::id()) }
    }
}

/// Nanoseconds on the wall clock, which is the only one that hosts share.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

/// This machine's name.
pub fn host() -> &'static str {
    static HOST: LazyLock<String> =
        LazyLock::new(|| System::host_name().unwrap_or("unknown".into()));
    &HOST
}

/// This process, as `host/pid`.
pub fn name() -> String {
    format!("{}/{}", host(), std::process::id())
}

/// The highest resident memory of the process with this id. It is known on Linux only.
pub fn peak_memory(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

/// Makes the present resident memory the peak. Where that can't be done, the old peak stands.
pub fn reset_peak_memory(process: u32) {
    _ = fs::write(format!("/proc/{process}/clear_refs"), "5");
}

/// Memory that this process could still take, within its container's limit if it has one.
pub fn available_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    // A cgroup's own "free" counts the page cache as used, though it gives way.
    let in_container =
        system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(in_container.unwrap_or(u64::MAX))
}
