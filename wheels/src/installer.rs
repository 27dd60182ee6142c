//! Has pip, or uv where there is no pip, unpack one wheel into a folder.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

/// With these, no other package comes, and no package's code runs.
const FLAGS: [&str; 4] = ["--no-deps", "--only-binary=:all:", "--require-hashes", "--quiet"];
/// pip's own defaults would keep a machine with no network waiting for minutes.
const PIP_FLAGS: [&str; 6] = [
    "--retries=2",
    "--timeout=20",
    "--no-user",
    "--no-compile",
    "--no-input",
    "--disable-pip-version-check",
];
const POLL: Duration = Duration::from_millis(20);

/// `requirement` is a line of a requirements file. `cache` may hold the set-up's own pip.
pub(crate) fn unpack(
    requirement: &str,
    folder: &Path,
    cache: &Path,
    heartbeat: &dyn Fn(),
) -> Result<(), String> {
    let (name, mut command) = find(folder, cache).ok_or("there is no pip to fetch them with")?;
    let requirements = folder.join("requirements.txt");
    let log = folder.join("errors.txt");
    command.args(FLAGS).arg("--target").arg(folder).arg("--requirement").arg(&requirements);
    command.env("PIP_REQUIRE_VIRTUALENV", "false").stdin(Stdio::null()).stdout(Stdio::null());
    let mut run = || -> std::io::Result<ExitStatus> {
        fs::write(&requirements, requirement)?;
        let mut child = command.stderr(File::create(&log)?).spawn()?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            heartbeat();
            std::thread::sleep(POLL);
        }
    };
    match run() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => {
            let errors = fs::read_to_string(&log).unwrap_or_default();
            let cause = cause(&errors).map_or(status.to_string(), String::from);
            Err(format!("{name} could not fetch them ({cause})"))
        }
        Err(error) => Err(format!("{name} could not be run: {error}")),
    }
}

/// The first installer that answers, with its name.
fn find(folder: &Path, cache: &Path) -> Option<(&'static str, Command)> {
    let answers = |program: &Path| {
        let mut command = Command::new(program);
        command.arg("--version").current_dir(folder).stdin(Stdio::null());
        command.output().is_ok_and(|output| output.status.success())
    };
    // `python -m pip` would import whatever the working folder has under that name.
    let set_up = cache.join("torch/bin/pip");
    if let Some(pip) = [Path::new("pip"), Path::new("pip3"), &set_up].iter().find(|it| answers(it))
    {
        let mut command = Command::new(pip);
        command.arg("install").args(PIP_FLAGS);
        return Some(("pip", command));
    }
    let mut command = Command::new("uv");
    command.args(["pip", "install"]);
    answers(Path::new("uv")).then_some(("uv", command))
}

/// The installer's first error. pip hides the passwords of its URLs itself.
fn cause(errors: &str) -> Option<&str> {
    if errors.contains("after connection broken") {
        return Some("it can't reach its index");
    }
    let first = errors.lines().find_map(|line| line.strip_prefix("ERROR: "));
    let line = first.or_else(|| errors.lines().find(|line| !line.trim().is_empty()))?;
    line.trim().split(". ").next()
}
