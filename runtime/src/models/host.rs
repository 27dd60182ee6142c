//! What this host has for running models.

use std::env;
use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::{MemoryEstimate, VERSION, cache_folder};
use serde::{Deserialize, Serialize};

use crate::launch;

const PROGRAM: &str = "pipeline-models";

/// One NVIDIA GPU, as its driver describes it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Gpu {
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// All of its memory.
    pub total_bytes: u64,
    /// The memory that all the processes on it use.
    pub used_bytes: u64,
}

/// The GPUs that this process may use. Asking takes a moment.
pub fn gpus() -> Vec<Gpu> {
    let query = ["--query-gpu=memory.total,memory.used,uuid,name", "--format=csv,noheader,nounits"];
    let output = Command::new("nvidia-smi").args(query).stdin(Stdio::null()).output();
    let output = output.ok().filter(|output| output.status.success());
    let listing = output.map(|output| output.stdout).unwrap_or_default();
    visible(&String::from_utf8_lossy(&listing), env::var("CUDA_VISIBLE_DEVICES").ok().as_deref())
}

/// As in CUDA, `chosen` holds indices or the starts of UUIDs, and ends at the first that is neither.
fn visible(listing: &str, chosen: Option<&str>) -> Vec<Gpu> {
    let parse = |line| {
        let [total, used, uuid, name] = *str::splitn(line, 4, ", ").collect::<Vec<_>>() else {
            return None;
        };
        let bytes = |mebibytes: &str| mebibytes.parse().map_or(0, |count: u64| count << 20);
        Some((uuid, Gpu { name: name.into(), total_bytes: bytes(total), used_bytes: bytes(used) }))
    };
    let all: Vec<(&str, Gpu)> = listing.lines().filter_map(parse).collect();
    let Some(chosen) = chosen else { return all.into_iter().map(|(_, gpu)| gpu).collect() };
    let find = |word: &str| match word.parse::<usize>() {
        Ok(index) => all.get(index),
        // The listing doesn't show which card a slice is of.
        Err(_) if word.starts_with("MIG-") => all.first(),
        Err(_) => all.iter().find(|(uuid, _)| !word.is_empty() && uuid.starts_with(word)),
    };
    chosen.split(',').map_while(|word| Some(find(word.trim())?.1.clone())).collect()
}

/// How many [`gpus`] there were when this was first asked.
pub fn gpu_count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| gpus().len());
    *COUNT
}

/// The program that runs the built-in models.
///
/// # Errors
/// Says how to get it.
pub fn models_program() -> Result<PathBuf, String> {
    if let Some(named) = env::var_os("PIPELINE_MODELS") {
        return Ok(named.into());
    }
    let mut paths = program_folders().into_iter().map(|folder| folder.join(PROGRAM));
    paths
        .find(|path| path.is_file())
        .ok_or_else(|| format!("{PROGRAM} is not installed; {}", models_set_up()))
}

/// Where the program may be. The nearest folder is first, since its program is likeliest to be of
/// this release.
fn program_folders() -> Vec<PathBuf> {
    let own = launch::program().ok();
    let beside = launch::python().or(own.as_deref()).and_then(Path::parent).map(PathBuf::from);
    let of_package = launch::python().and(own.as_deref()).and_then(scripts_folder);
    let cached = cache_folder().map(|cache| cache.join("pipeline/bin"));
    let path = env::var_os("PATH").unwrap_or_default();
    let searched = env::split_paths(&path).filter(|folder| folder.is_absolute());
    [of_package, beside, cached].into_iter().flatten().chain(searched).collect()
}

/// Where pip puts the commands of the package that holds `file`. With `--user` or a system's own
/// Python, that is not beside the interpreter.
fn scripts_folder(file: &Path) -> Option<PathBuf> {
    let is_packages =
        |path: &&Path| path.ends_with("site-packages") || path.ends_with("dist-packages");
    Some(file.ancestors().find(is_packages)?.ancestors().nth(3)?.join("bin"))
}

/// How to get this release's program, for the way that `pipeline` was installed.
pub fn models_set_up() -> &'static str {
    match launch::python() {
        Some(_) => {
            "install this release's pipeline_models wheel with pip, or with pipx to keep your own \
             version of torch; scripts/build-wheels in pipeline's source makes it"
        }
        None => "run scripts/setup-models in pipeline's source",
    }
}

/// What a built-in model will need on the CPU or on one GPU. No weights are fetched or read.
///
/// # Errors
/// If there is no such model, or an option is wrong.
pub fn needs(spec: &ModelSpec) -> Result<MemoryEstimate, String> {
    let ask = || -> Result<MemoryEstimate, Box<dyn std::error::Error>> {
        let mut command = Command::new(models_program()?);
        let spec = serde_json::to_string(&spec.clone().with_default_options())?;
        command.arg("needs").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .map_err(|error| format!("can't start {PROGRAM}: {error}; try `pipeline doctor`"))?;
        // Options may be secrets, and any user can read a command line. If the program has ended
        // without reading, its output says why.
        _ = child.stdin.take().map(|mut stdin| stdin.write_all(spec.as_bytes()));
        let output = child.wait_with_output()?;
        match String::from_utf8_lossy(&output.stderr).trim() {
            _ if output.status.success() => Ok(serde_json::from_slice(&output.stdout)?),
            _ if is_of_another_release() => {
                Err(format!("{PROGRAM} is from another release; {}", models_set_up()).into())
            }
            "" => Err(format!("{PROGRAM} ended with {}", output.status).into()),
            cause => Err(cause.trim_start_matches("error: ").into()),
        }
    };
    ask().map_err(|cause| format!("{}: {cause}", spec.name))
}

fn is_of_another_release() -> bool {
    let protocol = || {
        let info = Command::new(models_program().ok()?).arg("info").stdin(Stdio::null()).output();
        serde_json::from_slice::<serde_json::Value>(&info.ok()?.stdout).ok()?["protocol"].as_u64()
    };
    protocol().is_some_and(|theirs| theirs != u64::from(VERSION))
}

/// The interpreter for Python stages.
pub fn python() -> OsString {
    let own = launch::python().map(OsString::from);
    env::var_os("PIPELINE_PYTHON").or(own).unwrap_or("python3".into())
}

/// The interpreter for this model. Code from a script runs in the script's own, if this process is
/// that too, as the caller and the workers that it starts are.
pub(super) fn python_for(spec: &ModelSpec) -> OsString {
    let callers = spec.code.as_ref().map(|code| code.interpreter.as_path());
    callers.filter(|&path| launch::python() == Some(path)).map_or_else(python, OsString::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_are_sought_under_the_prefix_of_a_package() {
        let folder = |file| scripts_folder(Path::new(file));
        let user = folder("/home/a/.local/lib/python3.12/site-packages/pipeline/cli.py");
        assert_eq!(user, Some("/home/a/.local/bin".into()));
        let system = folder("/usr/local/lib/python3.11/dist-packages/pipeline/cli.py");
        assert_eq!(system, Some("/usr/local/bin".into()));
        assert_eq!(folder("/home/a/source/python/pipeline/cli.py"), None);
    }

    #[test]
    fn only_the_chosen_gpus_are_seen() {
        let listing = "100, 1, GPU-aa, One, big\n200, [N/A], GPU-bb, Two\n";
        let names =
            |chosen| visible(listing, chosen).into_iter().map(|gpu| gpu.name).collect::<Vec<_>>();
        assert_eq!(names(None), ["One, big", "Two"]);
        assert_eq!(names(Some("1, GPU-a")), ["Two", "One, big"]);
        assert_eq!(names(Some("1,-1,0")), ["Two"]);
        assert!(names(Some("")).is_empty());
    }
}
