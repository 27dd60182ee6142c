//! One model process, and the threads that write to it and read from it.
//!
//! It exits when its socket closes, which the system does however this process dies. A Python stage
//! runs under `runner/supervisor.py`, which sees to that for the stage and for all that it starts.

use std::collections::BTreeMap;
use std::io::{self, BufReader, BufWriter, Write, stderr};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use arrow::buffer::ScalarBuffer;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::{self, Reply, Request};
use pipeline_stage::secrets::Secrets;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};

use super::host;
use super::state::{Fault, FaultKind};

/// With these, glibc keeps a step's tensors for the next, instead of faulting fresh pages in.
const MALLOC_SETTINGS: [(&str, &str); 3] = [
    ("MALLOC_MMAP_THRESHOLD_", "33554432"),
    ("MALLOC_TRIM_THRESHOLD_", "268435456"),
    ("MALLOC_TOP_PAD_", "67108864"),
];

const EXIT_TIME: Duration = Duration::from_secs(5);
/// A killed process may take seconds to give back its memory.
const KILL_TIME: Duration = Duration::from_secs(30);

/// The modules that `runner/__init__.py` is sent, each after those that it imports.
const RUNNER: [(&str, &str); 23] = [
    ("link", include_str!("runner/link.py")),
    ("supervisor", include_str!("runner/supervisor.py")),
    ("imports", include_str!("runner/imports.py")),
    ("own_code", include_str!("runner/own_code.py")),
    ("libraries", include_str!("runner/libraries.py")),
    ("faults", include_str!("runner/faults.py")),
    ("inputs", include_str!("runner/inputs.py")),
    ("kinds", include_str!("runner/kinds.py")),
    ("values", include_str!("runner/values.py")),
    ("packing", include_str!("runner/packing.py")),
    ("awaiting", include_str!("runner/awaiting.py")),
    ("attributes", include_str!("runner/attributes.py")),
    ("adapters", include_str!("runner/adapters.py")),
    ("loading", include_str!("runner/loading.py")),
    ("results", include_str!("runner/results.py")),
    ("calls", include_str!("runner/calls.py")),
    ("observing", include_str!("runner/observing.py")),
    ("blocks", include_str!("runner/blocks.py")),
    ("sent_code", include_str!("runner/sent_code.py")),
    ("row_functions", include_str!("runner/row_functions.py")),
    ("batch_functions", include_str!("runner/batch_functions.py")),
    ("functions", include_str!("runner/functions.py")),
    ("serving", include_str!("runner/serving.py")),
];

type Outgoing = (Request, Vec<ScalarBuffer<f32>>);

/// How many processes Linux has killed for want of memory.
fn oom_kills() -> Option<u64> {
    let counters = std::fs::read_to_string("/proc/vmstat").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// Takes a process's replies, and then `None` when no more will come.
pub(super) type OnReply = Box<dyn Fn(Option<Reply>) + Send>;

/// What a dispatcher needs of the world outside it. Tests put a simulation here.
pub(super) trait Backend: Send {
    /// Starts a process, and has it load the model.
    fn start(
        &self,
        spec: ModelSpec,
        threads: usize,
        on_reply: OnReply,
    ) -> Result<Box<dyn Process>, String>;
    /// Tells the user of a failure that the work survives.
    fn warn(&self, line: &str);
}

/// A process that runs a model. Dropping it ends it.
pub(super) trait Process: Send {
    fn id(&self) -> u32;
    /// It doesn't wait. A process that has gone is noticed by the reader.
    fn send(&self, request: Request, arrays: Vec<ScalarBuffer<f32>>);
    /// Its socket may outlive it, in a process that it forked.
    fn has_exited(&self) -> bool;
    /// Makes the reader end once it has read what was sent.
    fn hang_up(&self);
    /// Ends it if it has not ended, and says how it did.
    fn stop(&mut self) -> Fault;
}

/// Real processes, and standard error.
pub(super) struct System;

impl Backend for System {
    fn start(
        &self,
        mut spec: ModelSpec,
        threads: usize,
        on_reply: OnReply,
    ) -> Result<Box<dyn Process>, String> {
        let mut command;
        if spec.is_python() {
            command = Command::new(host::python_for(&spec));
            command.args(["-u", "-c", include_str!("runner/__init__.py")]);
        } else {
            command = Command::new(host::models_program()?);
            command.arg("serve").envs(MALLOC_SETTINGS);
            spec = spec.with_default_options();
        }
        let program = command.get_program().display().to_string();
        let process = ChildProcess::spawn(command, &spec, on_reply)
            .map_err(|error| format!("can't start {program}: {error}; try `pipeline doctor`"))?;
        crate::trace::name_process(process.id(), format_args!("{} on {}", spec.name, spec.device));
        let spec = Box::new(spec);
        process.send(Request::Load { protocol: protocol::VERSION, spec, threads }, Vec::new());
        Ok(Box::new(process))
    }

    fn warn(&self, line: &str) {
        _ = writeln!(stderr(), "{line}");
    }
}

struct ChildProcess {
    child: Child,
    is_supervisor: bool,
    socket: UnixStream,
    outbox: mpsc::Sender<Outgoing>,
    /// How it ended, once it has been waited for.
    ending: Option<Fault>,
    oom_kills_before: Option<u64>,
}

impl ChildProcess {
    fn spawn(mut command: Command, spec: &ModelSpec, on_reply: OnReply) -> io::Result<Self> {
        let is_python = spec.is_python();
        let secrets = Secrets::of_model(spec);
        let contents = spec.code.as_ref().and_then(|code| code.contents.clone());
        let (socket, theirs) = UnixStream::pair()?;
        let mut writer = BufWriter::new(socket.try_clone()?);
        let mut reader = BufReader::new(socket.try_clone()?);
        // Its own group keeps Ctrl-C for us to handle, and lets us stop whatever it starts.
        command.stdin(OwnedFd::from(theirs)).stdout(stderr()).process_group(0);
        let (outbox, outgoing) = mpsc::channel::<Outgoing>();
        let process = Self {
            child: command.spawn()?,
            is_supervisor: is_python,
            socket,
            outbox,
            ending: None,
            oom_kills_before: oom_kills(),
        };
        // The command holds the child's end of the socket, which must close when the child dies.
        drop(command);
        thread::Builder::new().name("model-writer".into()).spawn(move || {
            if is_python {
                protocol::send(&mut writer, &RUNNER, &[])?;
                // The runner reads any code of the user's before its first request.
                let pickle = contents.as_ref().map(|code| &code.pickle);
                protocol::send(&mut writer, &BTreeMap::from([("pickle", pickle)]), &[])?;
            }
            outgoing.iter().try_for_each(|(request, arrays)| {
                let arrays = Vec::from_iter(arrays.iter().map(|array| &array[..]));
                protocol::send_request(&mut writer, &request, &arrays)?;
                writer.flush()
            })
        })?;
        thread::Builder::new().name("model-reader".into()).spawn(move || {
            while let Ok(mut reply) = protocol::receive_reply(&mut reader) {
                secrets.hide_in_reply(&mut reply);
                on_reply(Some(reply));
            }
            on_reply(None);
        })?;
        Ok(process)
    }
}

impl Process for ChildProcess {
    fn id(&self) -> u32 {
        self.child.id()
    }

    fn send(&self, request: Request, arrays: Vec<ScalarBuffer<f32>>) {
        _ = self.outbox.send((request, arrays));
    }

    fn has_exited(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        matches!(waitid(WaitId::Pid(Pid::from_child(&self.child)), options), Ok(Some(_)))
    }

    fn hang_up(&self) {
        _ = self.socket.shutdown(Shutdown::Both);
    }

    fn stop(&mut self) -> Fault {
        if self.ending.is_none() {
            if self.is_supervisor {
                // It kills the stage, and also the processes that have left their group.
                _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
                wait_for_exit(self, Instant::now() + KILL_TIME);
            }
            _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            _ = self.child.kill();
            self.hang_up();
        }
        let describe = || match self.child.wait() {
            Ok(status)
                if status.signal() == Some(Signal::KILL.as_raw())
                    && oom_kills() != self.oom_kills_before =>
            {
                Fault {
                    cause: "the system ran out of memory, and killed its process".into(),
                    kind: FaultKind::OutOfMemory,
                }
            }
            Ok(status) => format!("its process ended with {status}").into(),
            Err(error) => format!("its process was lost: {error}").into(),
        };
        self.ending.get_or_insert_with(describe).clone()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.stop();
    }
}

fn wait_for_exit(process: &dyn Process, deadline: Instant) {
    while !process.has_exited() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Gives processes a moment to exit by themselves, so that Python stages close their files.
pub(super) fn let_exit(processes: &[&dyn Process]) {
    processes.iter().for_each(|process| process.hang_up());
    let deadline = Instant::now() + EXIT_TIME;
    processes.iter().for_each(|&process| wait_for_exit(process, deadline));
}
