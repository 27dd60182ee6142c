//! Measures how much of the machine other processes take while a benchmark runs.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(250);
/// The kernel counts in ticks of 10 ms, so fewer than this many give too coarse a share.
const MIN_TICKS: u64 = 50;

/// Watches the CPUs that this process may use, until it is stopped or dropped.
pub struct LoadMeter {
    stop: Sender<()>,
    watcher: JoinHandle<Option<f64>>,
}

impl LoadMeter {
    /// Starts watching, on a thread of its own.
    pub fn start() -> Self {
        let (stop, stopped) = mpsc::channel();
        let watcher = thread::spawn(move || {
            let mut strangers = HashSet::new();
            let mut tally = Tally::default();
            let mut earlier = Reading::take(&mut strangers)?;
            loop {
                let is_last = stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
                let later = Reading::take(&mut strangers)?;
                tally.add(&earlier, &later);
                earlier = later;
                if is_last {
                    return tally.share();
                }
            }
        });
        Self { stop, watcher }
    }

    /// The share of the CPUs' time that went to processes other than this one and its descendants,
    /// or to other virtual machines. `None` if the time was too short, or the system doesn't say.
    pub fn stop(self) -> Option<f64> {
        drop(self.stop);
        self.watcher.join().ok()?
    }
}

/// The kernel's counters, in ticks.
struct Reading {
    all: u64,
    busy: u64,
    /// By the id of each of our processes, its time and that of the children it has waited for.
    ours: BTreeMap<u32, u64>,
}

impl Reading {
    /// `strangers` remembers the processes that are not ours, so that each is read only once.
    fn take(strangers: &mut HashSet<u32>) -> Option<Self> {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
        let (all, busy) = cpu_ticks(&fs::read_to_string("/proc/stat").ok()?, allowed.trim());
        let id_of = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
        let ids: HashSet<u32> = fs::read_dir("/proc").ok()?.flatten().filter_map(id_of).collect();
        strangers.retain(|id| ids.contains(id));
        let read = |&id: &u32| {
            Some((id, parent_and_ticks(&fs::read_to_string(format!("/proc/{id}/stat")).ok()?)?))
        };
        let mut unplaced: BTreeMap<_, _> = ids.difference(strangers).filter_map(read).collect();
        let mut ours = BTreeMap::new();
        while let Some((&id, &(_, ticks))) = (unplaced.iter())
            .find(|(id, (parent, _))| **id == std::process::id() || ours.contains_key(parent))
        {
            unplaced.remove(&id);
            ours.insert(id, ticks);
        }
        strangers.extend(unplaced.into_keys());
        Some(Self { all, busy, ours })
    }
}

/// All the ticks and the busy ticks in `/proc/stat`, for the CPUs in a list such as `0-3,8`.
fn cpu_ticks(stat: &str, allowed: &str) -> (u64, u64) {
    let is_allowed = |cpu: u32| {
        allowed.split(',').any(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            first.parse().is_ok_and(|first: u32| first <= cpu)
                && last.parse().is_ok_and(|last: u32| cpu <= last)
        })
    };
    let of_line = |line: &str| {
        let (cpu, counters) = line.strip_prefix("cpu")?.split_once(' ')?;
        let ticks: Vec<u64> = counters.split(' ').map_while(|word| word.parse().ok()).collect();
        let &[user, nice, system, idle, iowait, irq, softirq, steal] = ticks.first_chunk()?;
        // Interrupts are mostly our own reads and transfers, so they count as nobody's load.
        let busy = user + nice + system + steal;
        is_allowed(cpu.parse().ok()?).then_some((busy + idle + iowait + irq + softirq, busy))
    };
    stat.lines().filter_map(of_line).fold((0, 0), |sum, cpu| (sum.0 + cpu.0, sum.1 + cpu.1))
}

/// Reads `/proc/PID/stat`, in which the name comes first and may hold anything.
fn parent_and_ticks(stat: &str) -> Option<(u32, u64)> {
    let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let ticks = fields.get(11..15)?.iter().map(|field| field.parse::<u64>().ok());
    Some((fields[1].parse().ok()?, ticks.sum::<Option<u64>>()?))
}

#[derive(Default)]
struct Tally {
    all: u64,
    busy: u64,
    ours: u64,
}

impl Tally {
    fn add(&mut self, earlier: &Reading, later: &Reading) {
        // A process that ended as an orphan took its time with it, which would pass for another's.
        if earlier.ours.keys().all(|id| later.ours.contains_key(id)) {
            let ours = |reading: &Reading| reading.ours.values().sum::<u64>();
            self.all += later.all.saturating_sub(earlier.all);
            self.busy += later.busy.saturating_sub(earlier.busy);
            self.ours += ours(later).saturating_sub(ours(earlier));
        }
    }

    fn share(&self) -> Option<f64> {
        (self.all >= MIN_TICKS)
            .then(|| self.busy.saturating_sub(self.ours) as f64 / self.all as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_allowed_cpus_count_and_stolen_time_is_load() {
        let stat = "cpu  9 9 9 9 9 9 9 9 0 0\ncpu0 1 2 3 40 5 6 7 8 0 0\ncpu1 500 0 0 0 0 0 0 0 0 0\n\
            cpu2 10 0 0 10 0 0 0 0 0 0\nintr 1 2";
        assert_eq!(cpu_ticks(stat, "0,2-3"), (92, 24));
        let process = "7 (a) b) R 3 7 7 0 -1 4 101 0 0 0 1 20 300 4000 20 0";
        assert_eq!(parent_and_ticks(process), Some((3, 4321)));
    }

    #[test]
    fn our_own_time_is_no_load_even_when_a_process_vanishes_with_it() {
        let reading = |all, busy, ours: &[(u32, u64)]| Reading {
            all,
            busy,
            ours: ours.iter().copied().collect(),
        };
        let readings = [
            reading(0, 0, &[(1, 0)]),
            reading(100, 100, &[(1, 10), (2, 65)]),
            reading(200, 200, &[(1, 20)]),
            reading(300, 250, &[(1, 45)]),
        ];
        let mut tally = Tally::default();
        assert_eq!(tally.share(), None);
        readings.windows(2).for_each(|pair| tally.add(&pair[0], &pair[1]));
        assert_eq!(tally.share(), Some(0.25));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_child_is_ours_and_our_parent_is_not() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let reading = Reading::take(&mut HashSet::new());
        child.kill().unwrap();
        child.wait().unwrap();
        let Reading { all, busy, ours } = reading.unwrap();
        assert!(ours.contains_key(&child.id()) && ours.contains_key(&std::process::id()));
        assert!(!ours.contains_key(&std::os::unix::process::parent_id()) && busy < all);
    }
}
