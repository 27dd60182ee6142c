//! CPU time, by stage.

use std::time::{Duration, Instant};

use datafusion::physical_plan::metrics::Time;
use rustix::time::{ClockId, clock_gettime};

/// The names of the metrics behind [`StageTimes`](crate::StageTimes).
pub(crate) mod metric {
    pub(crate) const READ: &str = "read_cpu";
    pub(crate) const READ_WALL: &str = "read_wall";
    pub(crate) const DECODE: &str = "decode_cpu";
    pub(crate) const RESAMPLE: &str = "resample_cpu";
    pub(crate) const FEATURES: &str = "features_cpu";
    pub(crate) const BATCH: &str = "batch_cpu";
    /// What a step does on threads other than the one that asks it for rows.
    pub(crate) const BUSY_TIME: &str = "busy_time";
    /// Those that add up to a step's time in a summary.
    pub(crate) const BUSY: [&str; 7] =
        [READ, DECODE, RESAMPLE, FEATURES, BATCH, BUSY_TIME, "apply_time"];
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Times a run of work on one thread.
///
/// Threads outnumber cores, so wall time would count each stage's wait for a core. But the CPU
/// clock is a system call, too dear for every stage of a short clip. So it is read once for the
/// whole run, and split among the stages by their wall times.
pub(crate) struct Stopwatch {
    wall: Instant,
    cpu: Duration,
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self { wall: Instant::now(), cpu: thread_cpu_time() }
    }

    /// Gives each of `parts` its share, and `rest` what is left. Returns the wall time.
    pub(crate) fn stop(self, parts: &[(&Time, Duration)], rest: &Time) -> Duration {
        let cpu = thread_cpu_time().saturating_sub(self.cpu);
        let wall = self.wall.elapsed().max(Duration::from_nanos(1));
        let mut left = cpu;
        for (metric, part) in parts.iter().filter(|(_, part)| !part.is_zero()) {
            let share = cpu.mul_f64(part.div_duration_f64(wall)).min(left);
            metric.add_duration(share);
            left -= share;
        }
        rest.add_duration(left);
        wall
    }
}
