//! Workers and other children: how they are used, and that they leave nothing behind.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::{pipeline, record, results, text};

const ENDLESS: &str = "bench --trials 100000 --epochs 1000";

/// Killed when it is dropped, so that a failing test leaks nothing.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap())
    }

    fn worker() -> (Self, String) {
        let mut worker = Self::start(&mut pipeline("worker --listen 127.0.0.1:0 --threads 1"));
        let line = BufReader::new(worker.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        (worker, line.strip_prefix("listening on ").unwrap().into())
    }

    /// A number from one of the process's files in /proc.
    fn number(&self, file: &str, name: &str) -> u64 {
        let lines = fs::read_to_string(format!("/proc/{}/{file}", self.0.id())).unwrap();
        lines
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse()
            .unwrap()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn finish(&mut self) -> (Option<i32>, String) {
        wait_until("it exits", || self.0.try_wait().unwrap().is_some());
        let mut output = Vec::new();
        self.0.stdout.take().unwrap().read_to_end(&mut output).unwrap();
        (self.0.wait().unwrap().code(), text(&output).into())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The deadline only turns a hang into a failure.
fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !is_done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The live processes that use this temporary folder, however they have been re-parented.
fn processes_using(folder: &TempDir) -> usize {
    let mark = format!("TMPDIR={}", folder.path().display());
    let environments = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| fs::read(entry.ok()?.path().join("environ")).ok());
    environments
        .filter(|variables| {
            variables.split(|&byte| byte == 0).any(|variable| variable == mark.as_bytes())
        })
        .count()
}

#[test]
fn nothing_is_left_behind_however_the_benchmark_is_stopped() {
    let cases = [
        (Signal::INT, true, Some(130)),
        (Signal::INT, false, Some(130)),
        (Signal::TERM, false, Some(143)),
        (Signal::KILL, false, None),
    ];
    for (signal, whole_group, status) in cases {
        let folder = TempDir::new().unwrap();
        let mut command = pipeline(&format!("{ENDLESS} --modes lazy_cluster"));
        let mut bench = Running::start(command.env("TMPDIR", folder.path()).process_group(0));
        wait_until("the benchmark, its child and two workers run", || {
            processes_using(&folder) == 4
        });
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        if whole_group {
            kill_process_group(Pid::from_child(&bench.0), signal).unwrap();
        } else {
            bench.signal(signal);
        }
        assert_eq!(bench.finish(), (status, String::new()), "{signal:?}");
        wait_until("no process is left", || processes_using(&folder) == 0);
        wait_until("no file is left", || fs::read_dir(&folder).unwrap().count() == 0);
    }
}

#[test]
fn running_workers_are_used_and_left_running() {
    let [(mut first, first_url), (second, second_url)] = [Running::worker(), Running::worker()];
    let record = record(&mut pipeline(&format!(
        "bench --lazy --trials 1 --cluster {first_url},{second_url}"
    )));
    assert_eq!(record["agreement"], "bit_for_bit");
    for (row, worker) in
        results(&record)[2..].iter().flat_map(|row| [(row, &first), (row, &second)])
    {
        assert!(row["stages"].to_string().contains(&format!("/{}\"", worker.0.id())));
    }
    assert!(first.0.try_wait().unwrap().is_none());

    drop(second);
    let output =
        pipeline(&format!("bench --lazy --cluster {first_url},{second_url}")).output().unwrap();
    assert!(
        text(&output.stderr).contains(&format!("worker {second_url}: can't connect")),
        "{}",
        text(&output.stderr)
    );
}

#[test]
fn a_worker_that_dies_or_hangs_fails_its_row_by_name() {
    for signal in [Signal::KILL, Signal::STOP] {
        let [(_healthy, first_url), (victim, url)] = [Running::worker(), Running::worker()];
        let mut bench = Running::start(&mut pipeline(&format!(
            "{ENDLESS} --modes lazy_cluster --cluster {first_url},{url}"
        )));
        wait_until("the worker is busy", || victim.number("io", "rchar:") > 20_000_000);
        victim.signal(signal);
        let (status, output) = bench.finish();
        assert_eq!(status, Some(1));
        assert!(
            output.contains(&format!("lazy_cluster: error: worker {url}: it died, hung")),
            "{output}"
        );
    }
}

#[test]
fn a_worker_frees_the_cache_when_its_client_is_killed() {
    let (worker, url) = Running::worker();
    let flags = "--modes eager_cluster --features waveform --sample-rate 96000 --n-samples 1500";
    let bench = Running::start(&mut pipeline(&format!("{ENDLESS} {flags} --cluster {url}")));
    wait_until("the 288 MB cache is filled", || worker.number("status", "RssAnon:") > 280_000);
    drop(bench);
    wait_until("the cache is freed", || worker.number("status", "RssAnon:") < 140_000);
}

#[test]
fn cold_epochs_read_from_storage() {
    // Not the usual temporary folder, which may be in memory.
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (worker, url) = Running::worker();
    let bytes_read = |flags: &str| {
        let before = worker.number("io", "read_bytes:");
        let mut command =
            pipeline(&format!("bench --modes lazy_cluster --trials 2 --cluster {url} {flags}"));
        record(command.env("TMPDIR", folder.path()));
        worker.number("io", "read_bytes:") - before
    };
    // The first epoch and two trials of three, each over 200 files of 16 kB.
    let all_epochs = 7 * 200 * 16_000;
    assert!(
        bytes_read("--cold") >= all_epochs,
        "this test needs cargo's target folder to be on a disk"
    );
    assert!(bytes_read("") < all_epochs / 2);
}
