//! What the benchmarks of models share, and above all those of one model on one device.

pub(crate) mod voice;
mod workload;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use pipeline_flow::{Flow, Input, ModelPlacement, Prompt, Sink, Source, StepSpec, Workers};
use pipeline_operators::{LoadedSteps, ModelSpec};
use pipeline_record::{Column, Description, Quantity, Record};
use pipeline_runtime::models::host;
use pipeline_settings::{ModelFlags, OneDeviceFlags, VoiceFlag};
use pipeline_stage::protocol::{MemoryEstimate, Values};
use serde::Deserialize;
use serde_json::json;

pub(crate) use self::workload::Workload;
use crate::runner::{Case, DeviceUnderTest, Hosts, Plan, Session};

pub(crate) const FRAME_CAP: &str = "max_new_tokens";
/// Quick runs force their length. Under a cap alone, a model might end before its first frame.
pub(crate) const FORCED_LENGTH: &str = "forced_length";

#[derive(Args, Deserialize)]
#[group(skip)]
pub(crate) struct OneModelFlags {
    #[command(flatten)]
    pub(crate) place: OneDeviceFlags,
    #[command(flatten)]
    pub(crate) models: ModelFlags,
    #[command(flatten)]
    pub(crate) voices: VoiceFlag,
}

impl OneModelFlags {
    pub(crate) fn threads(&self) -> Option<usize> {
        self.place.threads.map(usize::from)
    }
}

/// The one model of a benchmark, on its device.
pub(crate) struct ModelUnderTest {
    /// It has one process, one stream and a batch of one, which cases change.
    pub(crate) spec: ModelSpec,
    pub(crate) seed: u64,
    pub(crate) voices: Vec<PathBuf>,
    pub(crate) hosts: Hosts,
    pub(crate) device: DeviceUnderTest,
}

impl ModelUnderTest {
    /// The model that the flags name, or else `default`, in this process.
    pub(crate) async fn here(flags: &OneModelFlags, default: &str) -> Result<Self> {
        Self::on(Workers::Threads(flags.threads()), flags, default).await
    }

    /// The same, on each of `workers` if there are any.
    pub(crate) async fn on(workers: Workers, flags: &OneModelFlags, default: &str) -> Result<Self> {
        let mut spec = flags.models.one_or(default, flags.place.device)?;
        let hosts = Hosts::start(workers, flags.threads()).await?;
        let device = DeviceUnderTest::choose(&hosts, spec.device)?;
        spec.device = device.device;
        spec.batch_size = Some(1);
        spec.replicas = Some(1);
        spec.streams = Some(1);
        // A batch that is too large is then a finding, and not a smaller batch under its name.
        spec.halves_batch = false;
        let voices = flags.voices.voice.clone();
        Ok(Self { spec, seed: flags.models.seed(), voices, hosts, device })
    }

    /// Gives the model a length under the name `option`, unless the user has asked for any length.
    pub(crate) fn default_length(&mut self, option: &str, frames: usize) {
        if ![FRAME_CAP, FORCED_LENGTH].iter().any(|&name| self.spec.options.contains_key(name)) {
            self.spec.default_options.insert(option.into(), frames.to_string());
        }
    }

    pub(crate) fn workload(&self, input: Option<&Path>) -> Workload {
        Workload::new(input, std::slice::from_ref(&self.spec), self.seed, &self.voices)
    }

    /// A case in which the model is as `spec` has it.
    pub(crate) fn case(&self, mode: &str, spec: &ModelSpec, input: Input) -> Result<Case> {
        let source = Source { voices: self.voices.clone(), ..Source::new(input) };
        let flow =
            Flow { seed: self.seed, ..Flow::new(source, [StepSpec::from(spec)], Sink::Rows) };
        let mut placement = self.hosts.placement();
        placement.models = vec![ModelPlacement::from(spec)];
        let mut case = Case::new(mode, flow, placement)?;
        case.row.add(&json!({"device": spec.device}))?;
        Ok(case)
    }

    pub(crate) fn plan(&self, name: &str, description: Description, cases: VecDeque<Case>) -> Plan {
        let mut record = Record::new(name, description);
        record.description.conditions = vec!["dtype".into()];
        record.gpus = self.device.gpus(&self.hosts);
        Plan { record, cases, device: Some(self.device.clone()) }
    }

    /// Such as `on cpu in f32`.
    pub(crate) fn place(&self, record: &Record) -> String {
        let dtype = record.views().iter().find_map(|view| view.text("dtype"));
        let dtype = dtype.map(|dtype| format!(" in {dtype}")).unwrap_or_default();
        format!("on {}{dtype}", self.spec.device)
    }
}

/// Gives a model settings that it takes only if it knows them, and the user has not set them.
pub(crate) fn add_default_options(spec: &mut ModelSpec, options: &[(&str, &str)]) {
    spec.default_options.extend(options.iter().map(|&(name, value)| (name.into(), value.into())));
}

/// What a built-in model will need. A Python stage can't say.
pub(crate) fn needs(spec: &ModelSpec) -> Result<Option<MemoryEstimate>> {
    (!spec.is_python()).then(|| host::needs(spec)).transpose().map_err(anyhow::Error::msg)
}

/// One prompt. Its id is the one that it would have as the first line of a file.
pub(crate) fn one_text(text: &str) -> Input {
    Input::Prompts(Arc::new([Prompt { id: "1".into(), text: text.into(), columns: Values::new() }]))
}

/// Frames are not compared, so a benchmark that compares outputs could not vouch for them.
pub(crate) fn check_comparable(steps: &LoadedSteps) -> Result<()> {
    ensure!(
        steps.models().all(|(_, info)| !info.makes_frames),
        "a model that makes pictures or videos is measured by `pipeline bench throughput`"
    );
    Ok(())
}

pub(crate) fn check_speaks(steps: &LoadedSteps) -> Result<()> {
    for (spec, info) in steps.models() {
        ensure!(
            steps.columns().are_prompts && info.makes_audio.is_some(),
            "this benchmark is for a model that makes audio from text, and {} does not",
            spec.name
        );
    }
    Ok(())
}

/// A model may cap its batch or its streams, and the row would then be of another placement.
pub(crate) fn check_placed_as_asked(session: &Session) -> Result<()> {
    for (spec, info) in session.steps.models() {
        ensure!(
            spec.batch_size == Some(info.batch_size) && spec.streams == Some(info.streams),
            "the model chose a batch of {} and {} streams instead",
            info.batch_size,
            info.streams
        );
    }
    Ok(())
}

/// The columns that end the table of any model: its memory, and whether its outputs are the same.
pub(crate) fn closing_columns() -> [Column; 4] {
    [
        Column::new("host", "peak_memory_bytes", Quantity::Bytes),
        Column::new("GPU", "peak_gpu_memory_bytes", Quantity::Bytes),
        Column::new("driver", "gpu_driver_memory_bytes", Quantity::Bytes).minor(),
        Column::new("same", "same", Quantity::Text).minor(),
    ]
}
