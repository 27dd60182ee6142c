//! Audio8-TTS 0.6B: text, and perhaps a voice with its transcript, to speech, a frame at a time.

mod codec;
mod config;
mod frames;
mod mode;
mod network;
mod prompt;
pub(crate) mod sampler;
mod settings;
mod speaker;
mod stack;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use pipeline_stage::protocol::{MemoryEstimate, ModelInfo};
use pipeline_stage::serve::Model;
use pipeline_stage::{ModelSpec, Precision};
use tch::{Kind, Tensor};

use self::codec::Codec;
use self::config::{Config, FRAME_SAMPLES};
use self::mode::Mode;
use self::network::{FAST_EMBEDDINGS, Network};
use self::prompt::Prompter;
use self::settings::{Generation, Settings};
use self::speaker::Speaker;
use crate::backend::Backend;
use crate::family::{self, Family, Loaded, Names, Stored, VoiceInput};
use crate::generate::timing::Timing;
use crate::generate::{self, DecodeLoop, GPU_STEPS_BETWEEN_LOOKS, Pace};
use crate::options::Options;
use crate::tokenizer::Tokenizer;
use crate::weights::{self, Checkpoint, Files, Heartbeat, Weights};

const NAME: &str = "audio8";
const NAMES: Names =
    Names(&[(NAME, "Audio8/Audio8-TTS-Preview-0.6b"), ("warble", "scrappylabsai/warble")]);
const CPU_BATCH: usize = 8;
const GPU_BATCH: usize = 256;

pub(crate) const FAMILY: Family = Family {
    name: NAME,
    is_named: |name| NAMES.has(name),
    has_config: |_| Ok(false),
    tensor: FAST_EMBEDDINGS,
    check,
    estimate_memory,
    load,
};

/// What all streams share.
struct Audio8 {
    backend: Backend,
    config: Config,
    settings: Settings,
    /// Not with random weights, nor with a forced length.
    may_stop: bool,
    prompter: Prompter,
    network: Network,
    codec: Codec,
}

fn read_config(files: &Files) -> Result<Config> {
    Config::read(&files.config()?).context("config.json")
}

/// With no network for a published model.
fn sizes(name: &str, heartbeat: &Heartbeat) -> Result<Config> {
    if NAMES.has(name) { Ok(Config::default()) } else { read_config(&NAMES.open(name, heartbeat)?) }
}

/// Also corrects the two sizes that differ between releases, whatever the config says.
fn open_codec<'a>(files: &'a Files, config: &mut Config) -> Result<Checkpoint<'a>> {
    let archive = Checkpoint::open_archive(files, &config.codec_filename)?;
    let has_generator = archive.names().any(|name| name.contains("generator."));
    let codec = archive.renamed(|name| codec::plain_name(name, has_generator));
    let rows = |name| {
        codec.shape(&format!("quantizer.post_module.layers.0.{name}.weight"))?.first().copied()
    };
    if let Some((projected, hidden)) = rows("attention.wqkv").zip(rows("feed_forward.w1")) {
        config.codec_post_n_local_heads = (projected / 64 - config.codec_post_n_head) / 2;
        config.codec_post_intermediate_size = hidden;
    }
    config.validate().context(config.codec_filename.clone())?;
    Ok(codec)
}

fn check(name: &str) -> Result<(String, Option<String>)> {
    let files = NAMES.open(name, &weights::no_heartbeat())?;
    let (mut config, checkpoint) = (read_config(&files)?, Checkpoint::open(&files)?);
    let mut warning = checkpoint.check(|weights| Network::new(weights, &config, Mode::Eager))?;
    Prompter::new(Tokenizer::read(&files, config.vocab_size)?, config.max_seq_len)?;
    // An archive has no header to read by itself.
    if files.at_hand(&config.codec_filename).is_some() || !files.has(&config.codec_filename)? {
        let codec = open_codec(&files, &mut config)?;
        warning = warning.or(codec
            .check(|it| Codec::new(it, &config))
            .context(config.codec_filename.clone())?);
    }
    let (width, slow, fast, tensors) =
        (config.dim, config.slow().layers, config.fast().layers, checkpoint.len());
    Ok((format!("Audio8, {width} wide, {slow} + {fast} layers, {tensors} tensors"), warning))
}

fn estimate_memory(spec: &ModelSpec) -> Result<MemoryEstimate> {
    let (config, backend) =
        (sizes(&spec.name, &weights::no_heartbeat())?, Backend::planned(spec, Precision::Bf16));
    let mut options = spec.options.clone();
    options.remove("mode");
    let settings = Settings::new(&Options::new(options), &config, &Generation::default(), backend)?;
    let (bytes, slow) = (backend.kind.elt_size_in_bytes() as u64, config.slow());
    let transformers = weights::count(|weights| Network::new(weights, &config, Mode::Eager));
    let signal = Codec::longest_window(backend) * FRAME_SAMPLES * (config.codec_decoder_dim >> 4);
    let [slow_step, fast_pass] =
        [slow, config.fast()].map(|it| it.layers * it.width * (3 * it.hidden + 3 * it.width));
    // The decoder's four stages take about this many multiplications for each square of its width.
    let frame =
        slow_step + config.num_codebooks * fast_pass + 1300 * config.codec_decoder_dim.pow(2);
    Ok(MemoryEstimate {
        family: NAME.into(),
        weight_bytes: (transformers + weights::count(|weights| Codec::new(weights, &config)))
            * bytes,
        stream_bytes: 5 * signal as u64 * bytes,
        row_bytes: (config.max_seq_len * slow.layers * 2 * slow.heads[1] * slow.heads[2]) as u64
            * bytes,
        row_flops: Some(
            2.0 * frame as f64
                * settings.limit.min(if settings.is_forced { i64::MAX } else { 150 }) as f64,
        ),
        modes: Mode::ALL.map(|(name, mode)| (name.into(), mode.runs_on(backend))).into(),
    })
}

impl Audio8 {
    fn random(
        name: &str,
        backend: Backend,
        options: &Options,
        heartbeat: &Heartbeat,
    ) -> Result<Self> {
        let config = sizes(name, heartbeat)?;
        let settings = Settings::new(options, &config, &Generation::default(), backend)?;
        let prompter = Prompter::new(Tokenizer::qwen_like(config.vocab_size), config.max_seq_len)?;
        let (network, codec) = weights::random(backend, |weights| {
            (Network::new(weights, &config, settings.mode), Codec::new(weights, &config))
        });
        Ok(Self { backend, config, settings, may_stop: false, prompter, network, codec })
    }

    fn stored(
        name: &str,
        backend: Backend,
        options: &Options,
        heartbeat: &Heartbeat,
    ) -> Result<Stored<Self>> {
        let files = NAMES.open(name, heartbeat)?;
        let (mut config, checkpoint) = (read_config(&files)?, Checkpoint::open(&files)?);
        let usual = Generation::read(files.json("generation_config.json")?.unwrap_or_default())
            .context("generation_config.json")?;
        let settings = Settings::new(options, &config, &usual, backend)?;
        let warning = checkpoint.check(|weights| Network::new(weights, &config, settings.mode))?;
        let prompter =
            Prompter::new(Tokenizer::read(&files, config.vocab_size)?, config.max_seq_len)?;

        let archive = open_codec(&files, &mut config)?;
        let build = |weights: &Weights<'_>| Codec::new(weights, &config);
        let codec_warning = archive.check(build).context(config.codec_filename.clone())?;
        let (codec, codec_revision) = archive.load(backend, heartbeat, build)?;
        let (network, revision) = checkpoint
            .load(backend, heartbeat, |weights| Network::new(weights, &config, settings.mode))?;
        let model = Self {
            backend,
            config,
            may_stop: !settings.is_forced,
            settings,
            prompter,
            network,
            codec,
        };
        let warnings = warning.into_iter().chain(codec_warning).collect();
        Ok(Stored { model, revision: Some(revision + &codec_revision), warnings })
    }

    /// How much of a row's cache a step reads, when `filled` entries are in use.
    fn entries_read(&self, filled: i64) -> usize {
        let is_whole =
            matches!(self.settings.mode, Mode::Eager | Mode::Graph) && self.backend.gpu.is_some();
        (if is_whole { self.config.max_seq_len } else { filled }) as usize
    }

    fn stream(self: &Arc<Self>, slots: usize) -> DecodeLoop<Speaker> {
        let (start, Self { backend, settings, codec, .. }) = (Instant::now(), &**self);
        let pace = Pace {
            slots,
            steps_between_looks: backend.gpu.map_or(1, |_| GPU_STEPS_BETWEEN_LOOKS),
            is_graphed: settings.mode.is_graphed(),
            is_tuned: settings.mode == Mode::Maxat,
            is_continuous: settings.is_continuous,
        };
        let mut stream = DecodeLoop::new(Speaker::new(Arc::clone(self), slots), pace);
        // No row should wait for a kernel to be compiled, or for cuDNN to plan.
        if backend.gpu.is_some() {
            stream.generator.slots.warm_up();
            for frames in
                codec.lengths(settings.limit).map(|it| it.min(self.config.max_seq_len)).chain([1])
            {
                let codes = Tensor::zeros(
                    [frames, self.config.num_codebooks],
                    (Kind::Int64, backend.device()),
                );
                backend.download(&codec.decode(&mut codec.decoding(), &codes)).wait_for_it();
            }
        }
        stream.generator.prepare = start.elapsed();
        stream
    }
}

fn load(spec: &ModelSpec, _threads: usize, heartbeat: &Heartbeat) -> Result<Loaded> {
    let backend = Backend::new(spec.device, spec.precision, Precision::Bf16)?;
    let options = Options::new(spec.options.clone());
    let Stored { model, revision, warnings } = match spec.random_weights {
        true => Audio8::random(&spec.name, backend, &options, heartbeat)?.into(),
        false => Audio8::stored(&spec.name, backend, &options, heartbeat)?,
    };
    let (Audio8 { config, settings, network, .. }, streams) = (&model, spec.streams.unwrap_or(1));
    let slot_bytes = streams * config.max_seq_len as usize * network.slow.entry_bytes();
    let usual =
        backend.gpu.map_or(CPU_BATCH, |gpu| generate::slots_that_fit(gpu, slot_bytes, GPU_BATCH));
    // A voice can't be cut short of its transcript, so one that is too long must be seen to be.
    let voices = VoiceInput { samples: (config.max_seq_len * FRAME_SAMPLES) as usize, count: 1 };
    let info = ModelInfo {
        outputs: Timing::outputs(settings.is_timed, backend),
        is_continuous: settings.is_continuous,
        revision,
        used_options: options.used(),
        warnings,
        ..family::speech_info(spec, backend, config.codec_sample_rate, voices, usual)
    };
    let (model, batch_size) = (Arc::new(model), info.batch_size);
    let new_stream = move || -> Box<dyn Model> { Box::new(model.stream(batch_size)) };
    Ok(Loaded { info, backend, runs_on_rayon: false, new_stream: Box::new(new_stream) })
}
