//! Takes a Python stage's tracebacks from the process that serves it to the command that uses it.

use std::collections::HashSet;
use std::io::Write;

use parking_lot::Mutex;
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::Traceback;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// More causes than this would bury the first ones.
const MAX_CAUSES: usize = 20;

/// The causes that have been passed on already.
#[derive(Default)]
pub struct Causes(HashSet<String>);

impl Causes {
    fn is_new(&mut self, traceback: &Traceback) -> bool {
        self.0.len() < MAX_CAUSES && self.0.insert(traceback.origin.clone())
    }

    /// Writes it to standard error, unless one with the same origin has been written.
    pub fn print_once(&mut self, traceback: &Traceback) {
        if self.is_new(traceback) {
            // Its message may quote a row, whose text must not steer the terminal.
            let text = traceback.text.replace(|c: char| c.is_control() && c != '\n', " ");
            _ = writeln!(std::io::stderr(), "{}", text.trim_end());
        }
    }
}

struct Listener {
    specs: Vec<ModelSpec>,
    sent: Causes,
    sender: UnboundedSender<Traceback>,
}

/// The commands that are using this process's models.
#[derive(Default)]
pub struct Listeners(Mutex<Vec<Listener>>);

impl Listeners {
    /// One traceback for each cause that these models meet from now on.
    pub fn listen(&self, specs: &[ModelSpec]) -> UnboundedReceiver<Traceback> {
        let (sender, receiver) = unbounded_channel();
        let mut all = self.0.lock();
        all.retain(|listener| !listener.sender.is_closed());
        all.push(Listener { specs: specs.into(), sent: Causes::default(), sender });
        receiver
    }

    pub(super) fn tell(&self, spec: &ModelSpec, traceback: &Traceback) {
        for listener in self.0.lock().iter_mut() {
            if listener.specs.contains(spec) && listener.sent.is_new(traceback) {
                _ = listener.sender.send(traceback.clone());
            }
        }
    }
}
