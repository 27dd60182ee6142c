//! How this program was started, and how to start it again.
//!
//! In the Python package the executable is an interpreter, and the program is a script.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// The Python that this library was loaded into.
#[derive(Debug)]
pub struct Interpreter {
    /// Its path as it was named, since a link into a virtual environment must not be followed.
    pub python: PathBuf,
    /// The package's script that runs the command.
    pub script: PathBuf,
    /// Python's `sys.argv`.
    pub arguments: Vec<OsString>,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();
static RECORDED: OnceLock<Vec<String>> = OnceLock::new();

/// Follows the subcommand, and stands for the words on the first line of standard input. Any user
/// can read a command line, so a child gets words that may hold secrets this way.
pub const PRIVATE_WORDS_FLAG: &str = "--words-on-stdin";

/// Says that this process is Python. Only the first call counts.
pub fn set_interpreter(mut interpreter: Interpreter) {
    interpreter.arguments = with_private_words(interpreter.arguments);
    _ = INTERPRETER.set(interpreter);
}

/// The interpreter, if this process is Python.
pub fn python() -> Option<&'static Path> {
    INTERPRETER.get().map(|interpreter| interpreter.python.as_path())
}

/// The `pipeline` command, for [`command`].
///
/// # Errors
/// If the system can't say which executable this is.
pub fn program() -> io::Result<PathBuf> {
    INTERPRETER
        .get()
        .map_or_else(std::env::current_exe, |interpreter| Ok(interpreter.script.clone()))
}

/// A command that starts `program`.
pub fn command(program: &Path) -> Command {
    let interpreter = INTERPRETER.get().filter(|interpreter| interpreter.script == program);
    let mut command = Command::new(interpreter.map_or(program, |interpreter| &interpreter.python));
    command.args(interpreter.map(|interpreter| &interpreter.script));
    crate::trace::pass_on(&mut command);
    command
}

/// Says what to record, for a process that got its settings in another way than as flags.
pub fn record_as(words: Vec<String>) {
    _ = RECORDED.set(words);
}

/// Whether Python gave this process its settings, as keywords.
pub fn was_given_keywords() -> bool {
    RECORDED.get().is_some()
}

/// The command line as it may be stored, without its secrets.
pub fn recorded_arguments() -> Vec<String> {
    let typed = || arguments().iter().map(|word| word.to_string_lossy().into()).collect();
    pipeline_stage::secrets::hide_command(&RECORDED.get().cloned().unwrap_or_else(typed))
}

/// The command line, from the program's name on.
pub fn arguments() -> Vec<OsString> {
    static OWN: OnceLock<Vec<OsString>> = OnceLock::new();
    match INTERPRETER.get() {
        Some(interpreter) => interpreter.arguments.clone(),
        None => OWN.get_or_init(|| with_private_words(std::env::args_os().collect())).clone(),
    }
}

/// The line for a child that was given [`PRIVATE_WORDS_FLAG`]: JSON, with each word as its bytes.
pub fn private_line(words: &[impl AsRef<OsStr>]) -> String {
    let words = words.iter().map(|word| word.as_ref().as_bytes());
    format!("{}\n", serde_json::Value::from_iter(words))
}

/// If the line can't be read, the flag stays, and is refused as any unknown flag is.
fn with_private_words(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if matches!(&arguments[..], [_, _, flag] if flag == PRIVATE_WORDS_FLAG)
        && let Some(Ok(line)) = io::stdin().lines().next()
        && let Ok(words) = serde_json::from_str::<Vec<Vec<u8>>>(&line)
    {
        arguments.pop();
        arguments.extend(words.into_iter().map(OsString::from_vec));
    }
    arguments
}
