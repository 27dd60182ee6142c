//! OpenAI's Whisper, in the layout that Hugging Face transformers saves.

mod alignment;
mod attempts;
mod config;
mod decoding;
mod generation;
mod grouping;
mod languages;
mod log_mel;
mod memory;
mod network;
mod quality;
mod recording;
mod rules;
mod segments;
mod settings;
mod speech;
mod transcriber;
mod transcript;
mod vocabulary;
mod window;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use pipeline_stage::protocol::{AudioInput, MemoryEstimate, ModelInfo, Preset};
use pipeline_stage::{ModelSpec, Precision};
use pipeline_vad::Detector;

use self::config::{Config, POSITIONS};
use self::generation::Generation;
use self::log_mel::{LogMel, RATE};
use self::network::{Decoder, Network};
use self::rules::Rules;
use self::settings::{Abilities, Settings};
use self::transcriber::Transcriber;
use self::vocabulary::Vocabulary;

use crate::backend::Backend;
use crate::family::{self, Family, Loaded};
use crate::options::Options;
use crate::tokenizer::Tokenizer;
use crate::weights::{self, Checkpoint, Files, Heartbeat};
use crate::{generate, limits};

const NAME: &str = "whisper";
const TURBO: &str = "openai/whisper-large-v3-turbo";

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
    detector: Option<Detector>,
}

impl Whisper {
    /// The longest sequence.
    fn capacity(&self) -> i64 {
        self.config.max_target_positions.min(self.settings.longest() as i64)
    }

    fn default_batch_size(&self, streams: usize) -> usize {
        let Some(gpu) = self.backend.gpu else { return CPU_BATCH };
        let vectors = POSITIONS + 2 * self.config.decoder_layers * self.capacity();
        let bytes =
            (vectors * self.config.d_model) as usize * self.backend.kind.elt_size_in_bytes();
        generate::slots_that_fit(
            gpu,
            bytes * self.settings.search.beams as usize * streams,
            GPU_BATCH,
        )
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
    let refusal = Generation::read(&files, "").err().map(|error| format!("{error:#}"));
    let Config { d_model, encoder_layers, decoder_layers, .. } = config;
    let tensors = checkpoint.len();
    Ok((
        format!(
            "Whisper, {d_model} wide, {encoder_layers} + {decoder_layers} layers, {tensors} tensors"
        ),
        limits::joined([warning, refusal]),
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

/// Refuses the published turbo, and returns a warning for a fine-tune of it.
fn check_translation(name: &str, is_turbo_translating: bool) -> Result<Option<String>> {
    let cause = "large-v3-turbo was not trained to translate, and answers in the spoken language";
    let is_published = name.split('@').next() == Some(TURBO);
    ensure!(
        !(is_turbo_translating && is_published),
        "{cause}; use whisper-large-v3 or a smaller one"
    );
    Ok(is_turbo_translating.then(|| format!("{cause}, unless this fine-tune has taught it")))
}

fn load_detector(heartbeat: &Heartbeat) -> Result<Detector> {
    Detector::load(&|| heartbeat()).map_err(|error| {
        anyhow!("{error}. To go on without the detector, give --option vad=false; Whisper may then make up words for silence and music")
    })
}

fn load(spec: &ModelSpec, threads: usize, heartbeat: &Heartbeat) -> Result<Loaded> {
    let (name, options) = (full_name(&spec.name), Options::new(spec.options.clone()));
    let files = Files::open(&name, Arc::clone(heartbeat))?;
    let backend = Backend::new(spec.device, spec.precision, Precision::F16)?;
    let config = match (&files, spec.random_weights) {
        (Files::Hub(_), true) => Config::published(&name)
            .context("random weights need a folder, or a name such as whisper-small")?,
        _ => read_config(&files)?,
    };
    let ignored: String = options.get(generation::IGNORE)?.unwrap_or_default();
    let (vocabulary, generation) = match spec.random_weights {
        true => (Vocabulary::blank(config.vocab_size), Generation::default()),
        false => {
            (Vocabulary::read(&files, config.vocab_size)?, Generation::read(&files, &ignored)?)
        }
    };
    let tokenizer = || match spec.random_weights {
        true => Ok(Tokenizer::blank(vocabulary.end_of_text, 1.0)),
        false => Tokenizer::read_byte_level(&files, config.vocab_size),
    };
    let abilities = Abilities {
        config: &config,
        generation: &generation,
        vocabulary: &vocabulary,
        tokenizer: &tokenizer,
        has_random_weights: spec.random_weights,
    };
    let settings = Settings::new(&options, &abilities)?;
    let translates = settings.task == Some(vocabulary.translate);
    let doubt = check_translation(&name, translates && config.is_turbo())?;
    let detector = settings.uses_detector.then(|| load_detector(heartbeat)).transpose()?;
    let build = |weights: &weights::Weights<'_>| Network::new(weights, &config);
    let (network, revision, warning) = if spec.random_weights {
        (weights::random(backend, build), None, None)
    } else {
        let checkpoint = Checkpoint::open(&files)?;
        let warning = checkpoint.check(build)?;
        let (network, revision) = checkpoint.load(backend, heartbeat, build)?;
        (network, Some(revision), warning)
    };

    let (sizes, bands) = ([config.vocab_size, Decoder::logits(&config)], config.num_mel_bins);
    let rules = Rules::new(backend, &vocabulary, &generation, sizes, settings.may_end);
    let takes_samples = spec.features_on_device || detector.is_some();
    let log_mel = takes_samples.then(|| LogMel::new(backend, bands));
    let model = Arc::new(Whisper {
        backend,
        config,
        network,
        vocabulary,
        settings,
        rules,
        log_mel,
        detector,
    });
    let on_gpu = if spec.batch_size.is_some_and(|size| size < TWO_STREAM_BATCH) { 1 } else { 2 };
    let streams = spec.streams.unwrap_or(backend.gpu.map_or(threads.min(CPU_STREAMS), |_| on_gpu));
    let batch_size = spec.batch_size.unwrap_or_else(|| model.default_batch_size(streams));
    let (features, dim) = match model.log_mel {
        Some(_) => (Preset::Waveform, 1),
        None => (Preset::WhisperUnpadded, bands as usize),
    };
    let info = ModelInfo {
        takes_audio: Some(AudioInput {
            features,
            dim,
            sample_rate: RATE,
            voice_samples: None,
            extra_voices: 0,
        }),
        outputs: transcript::outputs(&model.settings),
        streams,
        is_continuous: true,
        // The detector needs samples, which leaves no choice of where to make features.
        can_make_features: model.detector.is_none(),
        revision,
        used_options: options.used(),
        warnings: warning.into_iter().chain(doubt).collect(),
        ..family::base_info(spec, backend, batch_size)
    };
    let new_stream = move || -> Box<dyn pipeline_stage::serve::Model> {
        Box::new(Transcriber::new(Arc::clone(&model), batch_size))
    };
    let runs_on_rayon = backend.simd().is_some();
    Ok(Loaded { info, backend, runs_on_rayon, new_stream: Box::new(new_stream) })
}
