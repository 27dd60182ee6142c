//! `pipeline doctor`.

use std::ffi::OsStr;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Result, anyhow};
use clap::Args;
use pipeline_flow::{Flow, Input, Placement, Sink, Source, StepSpec};
use pipeline_operators::{Engine, ModelSpec};
use pipeline_record::units::{bytes, counted};
use pipeline_runtime::models::host;
use pipeline_stage::protocol::VERSION as PROTOCOL_VERSION;
use serde_json::{Value, json};

use crate::interrupt::until_stopped;
use crate::{fit, print};

const AMPERE: u64 = 80;
const PYTHON_CHECK: &str = "\
import importlib.util, json, platform
found = [name for name in ('numpy', 'torch', 'transformers') if importlib.util.find_spec(name)]
print(json.dumps({'version': platform.python_version(), 'packages': found}))";

/// Say what this machine has for running models, and what to do about the rest
#[derive(Args)]
#[command(after_help = "\
Examples:
  pipeline doctor
  pipeline doctor --model checkpoints/whisper --json")]
pub(crate) struct Arguments {
    /// Also check this model: its tensors against its config, from the files' headers alone
    #[arg(long, value_name = "MODEL")]
    model: Option<String>,
    /// Print one JSON record instead of the table
    #[arg(long)]
    json: bool,
}

/// What a program prints as JSON, or else its complaint.
fn ask(program: impl AsRef<OsStr>, arguments: &[&str]) -> Result<Value, String> {
    let output = Command::new(&program).args(arguments).stdin(Stdio::null()).output();
    let output =
        output.map_err(|error| format!("can't start {}: {error}", program.as_ref().display()))?;
    serde_json::from_slice(&output.stdout).map_err(|_| {
        match String::from_utf8_lossy(&output.stderr).trim() {
            "" => format!("{} ended with {}", program.as_ref().display(), output.status),
            complaint => complaint.into(),
        }
    })
}

fn models(gpus: usize) -> Result<String, String> {
    let program = host::models_program()?;
    let set_up = host::models_set_up();
    // The wheel's launcher knows better what to do about the wrong PyTorch.
    let advise = |cause: String| match cause.contains("pip install") {
        true => cause,
        false => format!("{cause}; {set_up}"),
    };
    let info = ask(&program, &["info"]).map_err(advise)?;
    let capabilities: Vec<u64> =
        info["gpus"].as_array().into_iter().flatten().filter_map(Value::as_u64).collect();
    let state = match capabilities.iter().min() {
        _ if info["protocol"] != PROTOCOL_VERSION => {
            return Err(format!("{} is from another release; {set_up}", program.display()));
        }
        None if gpus == 0 => "for the CPU".into(),
        None if info["has_cuda"] == true => {
            return Err("libtorch can't use the GPU; it needs NVIDIA's driver 580 or later, or give --device cpu".into());
        }
        None => return Err("its libtorch has no CUDA; give --device cpu".into()),
        Some(&(..AMPERE)) => {
            "with plain libtorch operations, since a GPU is older than Ampere".into()
        }
        Some(_) => format!("for {}", counted(capabilities.len() as u64, "GPU")),
    };
    Ok(format!("{}, {state}", program.display()))
}

fn python() -> Result<String, String> {
    let program = host::python();
    let hint = "PIPELINE_PYTHON names another interpreter";
    let info = ask(&program, &["-c", PYTHON_CHECK]).map_err(|cause| format!("{cause}; {hint}"))?;
    let packages: Vec<&str> =
        info["packages"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let found = format!("{} {}", program.display(), info["version"].as_str().unwrap_or_default());
    match packages.contains(&"numpy") {
        true => Ok(format!("{found}, with {}", packages.join(", "))),
        false => Err(format!(
            "{found} has no numpy, which stages that read or make audio need; install it, or {hint}"
        )),
    }
}

/// A Python class has no headers, so it is built.
fn check_model(spec: ModelSpec) -> Result<String> {
    if spec.is_python() {
        let no_rows = Source::new(Input::Prompts([].into()));
        let flow = Flow::new(no_rows, [StepSpec::from(&spec)], Sink::Rows);
        let load = async { Ok(Engine::new(Placement::default())?.load(&flow).await?) };
        let steps = until_stopped(1, load)?.map_err(|_| anyhow!("stopped"))?;
        let outputs = steps.models().flat_map(|(_, info)| {
            info.outputs
                .iter()
                .map(|(name, _)| name.as_str())
                .chain(info.makes_audio.map(|_| "audio"))
        });
        return Ok(format!("it loads, and gives {}", outputs.collect::<Vec<_>>().join(", ")));
    }
    let found = host::models_program().and_then(|program| ask(program, &["check", &spec.name]));
    let found = found.map_err(|cause| anyhow!("{}: {cause}", spec.name))?;
    let warning = found["warning"].as_str().map(|warning| format!("; warning: {warning}"));
    Ok(format!("{}{}", found["what"].as_str().unwrap_or_default(), warning.unwrap_or_default()))
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut results = Vec::new();
    let mut line = |name: &str, finding: Result<String, String>| {
        let (state, text) = finding.map_or_else(|text| ("missing", text), |text| ("ok", text));
        if arguments.json {
            results.push(json!({"name": name, "status": state, "message": text}));
            return Ok(());
        }
        print(&fit::labelled(&format!("{name:<15}{state:<9}"), &text))
    };
    let version = env!("CARGO_PKG_VERSION");
    let cores = counted(std::thread::available_parallelism()?.get() as u64, "core");
    line(
        "pipeline",
        Ok(format!("{version}, {cores}; decoding, features and SQL need nothing else")),
    )?;
    let gpus = host::gpus();
    for gpu in &gpus {
        let memory = format!("{} of {}", bytes(gpu.used_bytes), bytes(gpu.total_bytes));
        line("GPU", Ok(format!("{}, {memory} in use", gpu.name)))?;
    }
    if gpus.is_empty() {
        line("GPU", Err("nvidia-smi shows none that we may use, so models run on the CPU".into()))?;
    }
    line("models", models(gpus.len()))?;
    line("Python stages", python())?;
    if let Some(name) = arguments.model {
        line("model", Ok(format!("{name}: {}", check_model(ModelSpec::new(&name))?)))?;
    }
    if arguments.json {
        print(&json!({"schema": 1, "version": version, "results": results}).to_string())?;
    }
    Ok(ExitCode::SUCCESS)
}
