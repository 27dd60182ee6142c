//! VibeVoice 1.5B: a script for up to four speakers, and perhaps their voices, to a stream of speech.

mod codec;
mod config;
mod frames;
mod head;
mod network;
mod pool;
mod script;
mod settings;
mod solver;
mod speaker;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use pipeline_stage::protocol::{MemoryEstimate, ModelInfo, Row};
use pipeline_stage::serve::Model;
use pipeline_stage::{ModelSpec, Precision};

use self::config::{Config, Language};
use self::frames::USUAL_ENTRIES;
use self::network::{Network, SCALE};
use self::script::{MAX_SPEAKERS, Prompter};
use self::settings::Settings;
use self::speaker::Speaker;
use crate::backend::Backend;
use crate::family::{self, Family, Loaded, Names, Stored, VoiceInput};
use crate::generate::timing::Timing;
use crate::generate::{self, DecodeLoop, Pace};
use crate::options::Options;
use crate::tokenizer::{self, Tokenizer};
use crate::weights::{self, Checkpoint, Files, Heartbeat, Weights};

const NAME: &str = "vibevoice";
const MODEL_ID: &str = "microsoft/VibeVoice-1.5B";
const NAMES: Names = Names(&[(NAME, MODEL_ID)]);
const TOKENIZER_ID: &str = "Qwen/Qwen2.5-1.5B";
const RATE: u32 = 24_000;
const VOICE_SAMPLES: usize = 120 * RATE as usize;
const CPU_BATCH: usize = 4;
const GPU_BATCH: usize = 128;

pub(crate) const FAMILY: Family = Family {
    name: NAME,
    is_named: |name| NAMES.has(name),
    has_config: |_| Ok(false),
    tensor: SCALE,
    check,
    estimate_memory,
    load,
};

/// What all streams share.
struct VibeVoice {
    backend: Backend,
    config: Config,
    settings: Settings,
    /// Not with random weights, nor with a forced length.
    may_stop: bool,
    prompter: Prompter,
    network: Network,
}

fn read_config(files: &Files) -> Result<Config> {
    Config::read(&files.config()?).context("config.json")
}

/// With no network for the published model.
fn sizes(name: &str, heartbeat: &Heartbeat) -> Result<Config> {
    if NAMES.has(name) {
        Ok(Config::published())
    } else {
        read_config(&NAMES.open(name, heartbeat)?)
    }
}

fn read_prompter(name: &str, config: &Config, heartbeat: &Heartbeat) -> Result<Prompter> {
    let own = (!NAMES.has(name)).then(|| NAMES.open(name, heartbeat)).transpose()?;
    let (files, place) = Files::companion(own, tokenizer::FILE, TOKENIZER_ID, heartbeat)?;
    let Language { vocab_size, max_position_embeddings, .. } = config.language;
    let prompter = Tokenizer::read(&files, vocab_size)
        .and_then(|it| Prompter::new(it, max_position_embeddings));
    prompter.with_context(|| format!("the tokenizer {place}"))
}

fn check(name: &str) -> Result<(String, Option<String>)> {
    let files = NAMES.open(name, &weights::no_heartbeat())?;
    let (config, checkpoint) = (read_config(&files)?, Checkpoint::open(&files)?);
    let settings = Settings::new(&Options::default(), &config, Backend::CPU)?;
    let warning = checkpoint.check(|weights| Network::new(weights, &config, &settings, [0; 4]))?;
    read_prompter(name, &config, &weights::no_heartbeat())?;
    let (Language { hidden_size, num_hidden_layers, .. }, tensors) =
        (config.language, checkpoint.len());
    Ok((
        format!("VibeVoice, {hidden_size} wide, {num_hidden_layers} layers, {tensors} tensors"),
        warning,
    ))
}

/// Its cache, and the codecs' signals for a frame.
fn slot_bytes(config: &Config, backend: Backend) -> usize {
    let [_, key_heads, head_width] = config.heads();
    let cache = USUAL_ENTRIES * config.language.num_hidden_layers * 2 * key_heads * head_width;
    (cache + 24 * config.hop() * config.acoustic.decoder_filters()) as usize
        * backend.kind.elt_size_in_bytes()
}

fn estimate_memory(spec: &ModelSpec) -> Result<MemoryEstimate> {
    let (config, backend) =
        (sizes(&spec.name, &weights::no_heartbeat())?, Backend::planned(spec, Precision::Bf16));
    let settings = Settings::new(&Options::new(spec.options.clone()), &config, backend)?;
    let values = weights::count(|weights| Network::new(weights, &config, &settings, [0; 4]));
    let (bytes, width) = (backend.kind.elt_size_in_bytes() as u64, config.language.hidden_size);
    let head = settings.solver_steps
        * config.head.head_layers
        * 3
        * width
        * (config.head.hidden() + width);
    // A step's two branches in the language model and the codecs come to about twice the weights.
    let frame = 4.0 * (values as f64 + head as f64);
    Ok(MemoryEstimate {
        family: NAME.into(),
        weight_bytes: values * bytes,
        stream_bytes: 8 * 10 * u64::from(RATE) * config.acoustic.encoder_n_filters as u64 * bytes,
        row_bytes: slot_bytes(&config, backend) as u64,
        row_flops: Some(
            frame * settings.forced_frames.or(settings.most_steps).unwrap_or(60) as f64,
        ),
        modes: Vec::new(),
    })
}

impl VibeVoice {
    fn random(
        name: &str,
        backend: Backend,
        options: &Options,
        heartbeat: &Heartbeat,
    ) -> Result<Self> {
        let config = sizes(name, heartbeat)?;
        let (settings, language) = (Settings::new(options, &config, backend)?, &config.language);
        let prompter = Prompter::new(
            Tokenizer::qwen_like(language.vocab_size),
            language.max_position_embeddings,
        )?;
        let network = weights::random(backend, |weights| {
            Network::new(weights, &config, &settings, prompter.ids)
        });
        Ok(Self { backend, config, settings, may_stop: false, prompter, network })
    }

    fn stored(
        name: &str,
        backend: Backend,
        settings: impl FnOnce(&Config) -> Result<Settings>,
        heartbeat: &Heartbeat,
    ) -> Result<Stored<Self>> {
        let files = NAMES.open(name, heartbeat)?;
        let config = read_config(&files)?;
        let (settings, checkpoint) = (settings(&config)?, Checkpoint::open(&files)?);
        let prompter = read_prompter(name, &config, heartbeat)?;
        let build = |weights: &Weights<'_>| Network::new(weights, &config, &settings, prompter.ids);
        let (warning, (network, revision)) =
            (checkpoint.check(build)?, checkpoint.load(backend, heartbeat, build)?);
        let model = Self {
            backend,
            config,
            may_stop: settings.forced_frames.is_none(),
            settings,
            prompter,
            network,
        };
        Ok(Stored { model, revision: Some(revision), warnings: warning.into_iter().collect() })
    }

    fn stream(self: &Arc<Self>, slots: usize) -> DecodeLoop<Speaker> {
        // The attention's twin waits for the device, and so can't be part of a graph.
        let (start, is_graphed) = (Instant::now(), self.network.language.is_fused());
        let pace = Pace {
            slots,
            steps_between_looks: 1,
            is_graphed,
            is_tuned: is_graphed,
            is_continuous: true,
        };
        let mut stream = DecodeLoop::new(Speaker::new(Arc::clone(self), slots), pace);
        // No row should wait for a kernel to be compiled.
        if self.backend.gpu.is_some() {
            let columns = [("text".into(), "Hello.".into())].into_iter().collect();
            stream.admit(vec![Row {
                columns,
                audio: vec![0.1; 10 * RATE as usize],
                ..Row::default()
            }]);
            stream.cancel(0);
        }
        stream.generator.prepare = start.elapsed();
        stream
    }
}

fn load(spec: &ModelSpec, _threads: usize, heartbeat: &Heartbeat) -> Result<Loaded> {
    let backend = Backend::new(spec.device, spec.precision, Precision::Bf16)?;
    let options = Options::new(spec.options.clone());
    let Stored { model, revision, warnings } = match spec.random_weights {
        true => VibeVoice::random(&spec.name, backend, &options, heartbeat)?.into(),
        false => VibeVoice::stored(
            &spec.name,
            backend,
            |it| Settings::new(&options, it, backend),
            heartbeat,
        )?,
    };
    let bytes = spec.streams.unwrap_or(1) * slot_bytes(&model.config, backend);
    let usual =
        backend.gpu.map_or(CPU_BATCH, |gpu| generate::slots_that_fit(gpu, bytes, GPU_BATCH));
    let voices =
        VoiceInput { samples: model.settings.voice_limit.samples_to_send(), count: MAX_SPEAKERS };
    let info = ModelInfo {
        outputs: Timing::outputs(model.settings.is_timed, backend),
        is_continuous: true,
        revision,
        used_options: options.used(),
        warnings,
        ..family::speech_info(spec, backend, RATE, voices, usual)
    };
    let (model, slots) = (Arc::new(model), info.batch_size);
    let new_stream = move || -> Box<dyn Model> { Box::new(model.stream(slots)) };
    Ok(Loaded { info, backend, runs_on_rayon: false, new_stream: Box::new(new_stream) })
}
