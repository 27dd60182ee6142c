//! How this program was started, and how to start it again.
//!
//! In the Python package the executable is an interpreter, and the program is a script.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// The Python that this library was loaded into.
#[derive(Debug)]
pub struct Interpreter {
    /// As it was named, since a link into a virtual environment must not be followed.
    pub python: PathBuf,
    /// The package's script that runs the command.
    pub script: PathBuf,
    /// Python's `sys.argv`.
    pub arguments: Vec<OsString>,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// Says that this process is Python. Only the first call counts.
pub fn set_interpreter(interpreter: Interpreter) {
    _ = INTERPRETER.set(interpreter);
}

pub(crate) fn python() -> Option<&'static Path> {
    INTERPRETER.get().map(|it| it.python.as_path())
}

/// The `pipeline` command, for [`command`].
///
/// # Errors
/// If the system can't say which executable this is.
pub fn program() -> io::Result<PathBuf> {
    INTERPRETER.get().map_or_else(std::env::current_exe, |it| Ok(it.script.clone()))
}

/// A command that starts `program`.
pub fn command(program: &Path) -> Command {
    let interpreter = INTERPRETER.get().filter(|it| it.script == program);
    let mut command = Command::new(interpreter.map_or(program, |it| &it.python));
    command.args(interpreter.map(|it| &it.script));
    crate::trace::pass_on(&mut command);
    command
}

/// The command line as it may be stored, without its secrets.
pub fn recorded_arguments() -> Vec<String> {
    let words: Vec<String> = arguments().iter().map(|word| word.to_string_lossy().into()).collect();
    pipeline_stage::secrets::hide_command(&words)
}

/// The command line, from the program's name on.
pub fn arguments() -> Vec<OsString> {
    INTERPRETER.get().map_or_else(|| std::env::args_os().collect(), |it| it.arguments.clone())
}
