//! wav2vec2 with a CTC head, in the layout that Hugging Face transformers saves.

mod config;
mod extractor;
mod first_layer;
mod greedy;
mod network;
mod pack;
mod positions;
mod recognizer;
mod stream;
#[cfg(test)]
mod tests;
mod vocabulary;
mod windows;

use std::sync::Arc;

use anyhow::Result;
use pipeline_stage::protocol::{AudioInput, MemoryEstimate, ModelInfo, Preset, ValueKind};
use pipeline_stage::serve::Model;
use pipeline_stage::{ModelSpec, Precision};

use self::config::{Config, Preprocessor};
use self::extractor::Extractor;
use self::network::Network;
use self::positions::Positions;
use self::recognizer::{Checked, MODEL_TYPE, Recognizer, read_config};
use self::stream::{Settings, Stream, TRANSCRIPT};
use self::windows::Windowing;
use crate::backend::Backend;
use crate::family::{self, Family, Loaded, Names, Stored};
use crate::options::Options;
use crate::weights::{self, Files, Heartbeat};
use crate::{generate, words};

const BASE: &str = "facebook/wav2vec2-base-960h";
const NAMES: Names = Names(&[("wav2vec2", BASE), ("wav2vec2-base-960h", BASE)]);

/// One clip nearly fills a core, so a CPU's batches are small, and its streams end together.
const CPU_BATCH: usize = 4;
const GPU_BATCH: usize = 128;
/// The most hops in a pass: 10 s and 11 minutes, at the usual 50 a second.
const CPU_PASS: i64 = 512;
const GPU_PASS: usize = 1 << 15;
/// One stream for each core is fastest on a CPU, but a lone row should still get many cores.
const CPU_STREAMS: usize = 4;
/// A second stream keeps a GPU busy while the host packs or decodes the other's rows.
const GPU_STREAMS: usize = 2;

pub(crate) const FAMILY: Family = Family {
    name: MODEL_TYPE,
    is_named: |name| NAMES.has(name),
    has_config,
    tensor: "wav2vec2.feature_projection.projection.weight",
    check,
    estimate_memory,
    load,
};

fn has_config(files: &Files) -> Result<bool> {
    let config: serde_json::Value = files.json("config.json")?.unwrap_or_default();
    Ok(config["model_type"] == MODEL_TYPE)
}

/// The published model's sizes are known with no download.
fn sizes(name: &str, heartbeat: &Heartbeat) -> Result<Config> {
    if NAMES.has(name) { Ok(Config::default()) } else { read_config(&NAMES.open(name, heartbeat)?) }
}

fn check(name: &str) -> Result<(String, Option<String>)> {
    let files = NAMES.open(name, &weights::no_heartbeat())?;
    let Checked { config, checkpoint, warning, .. } = Checked::new(&files)?;
    let Config { hidden_size, num_hidden_layers, .. } = config;
    let tensors = checkpoint.len();
    Ok((
        format!("wav2vec2, {hidden_size} wide, {num_hidden_layers} layers, {tensors} tensors"),
        warning,
    ))
}

/// About the most memory that each hop of a pass takes at one time.
fn hop_bytes(backend: Backend, config: &Config) -> usize {
    let positions = config.num_conv_pos_embeddings / Positions::block(backend) + 4;
    let values = config.hidden_size * positions + config.intermediate_size;
    values as usize * backend.kind.elt_size_in_bytes() + config.vocab_size as usize * 8
}

fn pass_hops(backend: Backend, config: &Config, streams: usize) -> i64 {
    let bytes = streams * hop_bytes(backend, config);
    backend.gpu.map_or(CPU_PASS, |gpu| generate::slots_that_fit(gpu, bytes, GPU_PASS) as i64)
}

fn estimate_memory(spec: &ModelSpec) -> Result<MemoryEstimate> {
    let config = sizes(&spec.name, &weights::no_heartbeat())?;
    let backend = Backend::planned(spec, Precision::F16);
    let value_bytes = backend.kind.elt_size_in_bytes() as u64;
    let framing = config.framing();
    let rate = Preprocessor::default().sampling_rate;
    let window = Windowing::new(&Options::new(spec.options.clone()), framing, rate)?.length;
    let positions = config.hidden_size.pow(2) / config.num_conv_pos_embedding_groups
        * config.num_conv_pos_embeddings
        * (Positions::block(backend) - 1);
    let values = weights::count(|weights| Network::new(weights, &config)) + positions as u64;
    // The first layer's result is held beside the second's, and a pass shrinks to what is free.
    let stretch = Extractor::stretch(backend) * framing.hop / config.conv_stride[0];
    Ok(MemoryEstimate {
        family: MODEL_TYPE.into(),
        weight_bytes: values * value_bytes,
        stream_bytes: (2 * stretch * config.conv_dim[0]) as u64 * value_bytes
            + window as u64 * hop_bytes(backend, &config) as u64,
        ..MemoryEstimate::default()
    })
}

fn load(spec: &ModelSpec, threads: usize, heartbeat: &Heartbeat) -> Result<Loaded> {
    let backend = Backend::new(spec.device, spec.precision, Precision::F16)?;
    let options = Options::new(spec.options.clone());
    let times_words = options.get(words::OPTION)?.unwrap_or(false);
    let Stored { model, revision, warnings } = match spec.random_weights {
        true => Recognizer::random(backend, sizes(&spec.name, heartbeat)?).into(),
        false => Checked::new(&NAMES.open(&spec.name, heartbeat)?)?.load(backend, heartbeat)?,
    };
    let sample_rate = model.preprocessor.sampling_rate;
    let usual_streams = backend.gpu.map_or(threads.min(CPU_STREAMS), |_| GPU_STREAMS);
    let streams = spec.streams.unwrap_or(usual_streams);
    let settings = Settings {
        windowing: Windowing::new(&options, model.config.framing(), sample_rate)?,
        times_words,
        batch_size: spec.batch_size.unwrap_or(backend.gpu.map_or(CPU_BATCH, |_| GPU_BATCH)),
        pass_hops: pass_hops(backend, &model.config, streams),
    };
    let transcript = (TRANSCRIPT.into(), ValueKind::Text);
    let info = ModelInfo {
        takes_audio: Some(AudioInput {
            features: Preset::Waveform,
            dim: 1,
            sample_rate,
            voice_samples: None,
            extra_voices: 0,
        }),
        outputs: [transcript].into_iter().chain(times_words.then(words::output)).collect(),
        streams,
        revision,
        used_options: options.used(),
        warnings,
        ..family::base_info(spec, backend, settings.batch_size)
    };
    let model = Arc::new(model);
    let new_stream =
        move || -> Box<dyn Model> { Box::new(Stream::new(Arc::clone(&model), settings)) };
    let runs_on_rayon = backend.simd().is_some();
    Ok(Loaded { info, backend, runs_on_rayon, new_stream: Box::new(new_stream) })
}
