//! OpenAI's Whisper, in the layout that Hugging Face transformers saves.

mod config;
mod languages;
mod log_mel;
mod network;
mod rules;
mod segments;
mod settings;
mod transcriber;
mod vocabulary;

use std::sync::Arc;

use anyhow::{Context, Result};
use pipeline_stage::protocol::{AudioInput, MemoryEstimate, ModelInfo, Preset, ValueKind};
use pipeline_stage::{ModelSpec, Precision};

use self::config::{Config, Generation, POSITIONS};
use self::log_mel::{LogMel, RATE};
use self::network::{Decoder, Network};
use self::rules::Rules;
use self::settings::{LONGEST_PROMPT, Settings};
use self::transcriber::Transcriber;
use self::vocabulary::Vocabulary;

use crate::backend::Backend;
use crate::family::{self, Family, Loaded};
use crate::generate::{self, DecodeLoop, GPU_STEPS_BETWEEN_LOOKS, Pace, Sampler, Tokens};
use crate::options::Options;
use crate::weights::{self, Checkpoint, Files, Heartbeat};

const NAME: &str = "whisper";

const TRANSCRIPT: &str = "transcript";
const LANGUAGE: &str = "language";
const SEGMENTS: &str = "segments";

/// Random weights never choose to stop. A clip of 10 s has about this many tokens.
const RANDOM_LENGTH: usize = 32;
const CPU_BATCH: usize = 16;
const GPU_BATCH: usize = 512;
/// From this size, a second stream keeps a GPU busy while the host stages the other's rows.
const TWO_STREAM_BATCH: usize = 64;
/// One stream for each core is fastest on a CPU, but a lone row should still get many cores.
const CPU_STREAMS: usize = 4;

pub(crate) const FAMILY: Family = Family {
    name: NAME,
    is_named,
    has_config,
    tensor: "model.encoder.conv1.weight",
    check,
    estimate_memory,
    load,
};

/// What all streams share.
struct Whisper {
    backend: Backend,
    config: Config,
    network: Network,
    vocabulary: Vocabulary,
    settings: Settings,
    rules: Rules,
    /// If rows come as waveforms.
    log_mel: Option<LogMel>,
}

impl Whisper {
    /// The longest sequence.
    fn capacity(&self) -> i64 {
        self.config.max_target_positions.min((LONGEST_PROMPT + self.settings.limit) as i64)
    }

    fn default_batch_size(&self, streams: usize) -> usize {
        let Some(gpu) = self.backend.gpu else { return CPU_BATCH };
        let vectors = POSITIONS + 2 * self.config.decoder_layers * self.capacity();
        let bytes =
            (vectors * self.config.d_model) as usize * self.backend.kind.elt_size_in_bytes();
        generate::slots_that_fit(gpu, bytes * streams, GPU_BATCH)
    }
}

/// `whisper` and `whisper-tiny` stand for hub ids.
fn full_name(name: &str) -> String {
    let id = if name == NAME { "openai/whisper-small".into() } else { format!("openai/{name}") };
    Config::published(&id).map_or(name.into(), |_| id)
}

fn is_named(name: &str) -> bool {
    Config::published(&full_name(name)).is_some()
}

/// A fine-tune's config may lack its `model_type`, but not Whisper's own sizes.
fn has_config(files: &Files) -> Result<bool> {
    let config: serde_json::Value = files.json("config.json")?.unwrap_or_default();
    let has_sizes =
        ["num_mel_bins", "max_source_positions"].iter().all(|key| config[key].is_number());
    Ok(config["model_type"].as_str().map_or(has_sizes, |kind| kind == NAME))
}

fn read_config(files: &Files) -> Result<Config> {
    let json = files.config()?;
    if json["model_type"].as_str().is_some_and(|kind| kind != NAME) {
        return Err(family::not_built_in(&json));
    }
    let config: Config = serde_json::from_value(json).context("config.json is not Whisper's")?;
    config.validate().context("config.json")?;
    Ok(config)
}

fn check(name: &str) -> Result<(String, Option<String>)> {
    let files = Files::open(&full_name(name), weights::no_heartbeat())?;
    let (config, checkpoint) = (read_config(&files)?, Checkpoint::open(&files)?);
    let warning = checkpoint.check(|weights| Network::new(weights, &config))?;
    Vocabulary::read(&files, config.vocab_size)?;
    let Config { d_model, encoder_layers, decoder_layers, .. } = config;
    let tensors = checkpoint.len();
    Ok((
        format!(
            "Whisper, {d_model} wide, {encoder_layers} + {decoder_layers} layers, {tensors} tensors"
        ),
        warning,
    ))
}

fn estimate_memory(spec: &ModelSpec) -> Result<MemoryEstimate> {
    let (name, backend) = (full_name(&spec.name), Backend::planned(spec, Precision::F16));
    let stored = || read_config(&Files::open(&name, weights::no_heartbeat())?);
    let config = Config::published(&name).map_or_else(stored, Ok)?;
    let (values, bytes) = (
        weights::count(|weights| Network::new(weights, &config)),
        backend.kind.elt_size_in_bytes(),
    );
    Ok(MemoryEstimate {
        family: NAME.into(),
        weight_bytes: values * bytes as u64,
        row_bytes: (POSITIONS * config.d_model) as u64 * bytes as u64,
        ..MemoryEstimate::default()
    })
}

fn load(spec: &ModelSpec, threads: usize, heartbeat: &Heartbeat) -> Result<Loaded> {
    let (name, options) = (full_name(&spec.name), Options::new(spec.options.clone()));
    let (files, sampler) = (Files::open(&name, Arc::clone(heartbeat))?, Sampler::new(&options)?);
    let backend = Backend::new(spec.device, spec.precision, Precision::F16)?;
    let config = match (&files, spec.random_weights) {
        (Files::Hub(_), true) => Config::published(&name)
            .context("random weights need a folder, or a name such as whisper-small")?,
        _ => read_config(&files)?,
    };
    let (vocabulary, generation) = if spec.random_weights {
        (Vocabulary::blank(config.vocab_size), Generation::default())
    } else {
        let generation = files.json("generation_config.json").transpose();
        let generation =
            generation.or_else(|| files.json("config.json").transpose()).transpose()?;
        (Vocabulary::read(&files, config.vocab_size)?, generation.unwrap_or_default())
    };
    let mut settings = Settings::new(&options, &config, &generation, &vocabulary)?;
    let build = |weights: &weights::Weights<'_>| Network::new(weights, &config);
    let (network, revision, warning) = if spec.random_weights {
        if std::mem::take(&mut settings.may_end) {
            settings.limit = settings.limit.min(RANDOM_LENGTH);
        }
        (weights::random(backend, build), None, None)
    } else {
        let checkpoint = Checkpoint::open(&files)?;
        let warning = checkpoint.check(build)?;
        let (network, revision) = checkpoint.load(backend, heartbeat, build)?;
        (network, Some(revision), warning)
    };

    let (sizes, bands) = ([config.vocab_size, Decoder::logits(&config)], config.num_mel_bins);
    let rules = Rules::new(backend, &vocabulary, &generation, sizes, settings.may_end);
    let log_mel = spec.features_on_device.then(|| LogMel::new(backend, bands));
    let model =
        Arc::new(Whisper { backend, config, network, vocabulary, settings, rules, log_mel });
    let on_gpu = if spec.batch_size.is_some_and(|size| size < TWO_STREAM_BATCH) { 1 } else { 2 };
    let streams = spec.streams.unwrap_or(backend.gpu.map_or(threads.min(CPU_STREAMS), |_| on_gpu));
    let batch_size = spec.batch_size.unwrap_or_else(|| model.default_batch_size(streams));
    let (features, dim) = match model.log_mel {
        Some(_) => (Preset::Waveform, 1),
        None => (Preset::WhisperUnpadded, bands as usize),
    };
    let outputs =
        [TRANSCRIPT, LANGUAGE].into_iter().chain(model.settings.timestamps.then_some(SEGMENTS));
    let info = ModelInfo {
        takes_audio: Some(AudioInput {
            features,
            dim,
            sample_rate: RATE,
            voice_samples: None,
            extra_voices: 0,
        }),
        outputs: outputs.map(|name| (name.into(), ValueKind::Text)).collect(),
        streams,
        is_continuous: true,
        can_make_features: true,
        revision,
        used_options: options.used(),
        warnings: warning.into_iter().collect(),
        ..family::base_info(spec, backend, batch_size)
    };
    let new_stream = move || -> Box<dyn pipeline_stage::serve::Model> {
        let transcriber = Transcriber::new(Arc::clone(&model), batch_size as i64);
        let tokens = Tokens::new(transcriber, backend, sampler, batch_size, model.capacity());
        let pace = Pace {
            slots: batch_size,
            steps_between_looks: backend.gpu.map_or(1, |_| GPU_STEPS_BETWEEN_LOOKS),
            is_graphed: backend.gpu.is_some(),
            is_tuned: false,
            is_continuous: true,
        };
        Box::new(DecodeLoop::new(tokens, pace))
    };
    let runs_on_rayon = backend.simd().is_some();
    Ok(Loaded { info, backend, runs_on_rayon, new_stream: Box::new(new_stream) })
}
