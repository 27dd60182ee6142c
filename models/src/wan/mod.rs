//! Wan 2.1: text to pictures and video, by flow matching over a causal VAE's latent.

mod conditions;
mod config;
mod decoding;
mod dit;
mod memory;
mod prompt;
mod sampler;
mod settings;
mod stream;
#[cfg(test)]
mod tests;
mod text_encoder;
mod unipc;
mod vae;

use std::sync::Arc;

use anyhow::{Context, Result};
use pipeline_stage::protocol::{MemoryEstimate, ModelInfo, OWN_BATCH_SIZE, ValueKind};
use pipeline_stage::serve::Model;
use pipeline_stage::{ModelSpec, Precision};
use tch::Kind;

use self::config::Config;
use self::dit::{Dit, PATCH_EMBEDDING};
use self::prompt::Vocabulary;
use self::settings::{SHAPE_COLUMNS, Settings};
use self::stream::{Stream, TIMINGS};
use self::text_encoder::TextEncoder;
use self::vae::Vae;
use crate::backend::Backend;
use crate::family::{self, Family, Loaded, Names, Stored};
use crate::layers::span_attention::Memory;
use crate::layers::volume::Arithmetic;
use crate::options::Options;
use crate::weights::{self, Checkpoint, Files, Heartbeat};

const NAME: &str = "wan";
const MODEL_ID: &str = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers";
const NAMES: Names = Names(&[(NAME, MODEL_ID)]);
/// What a pipeline of diffusers has in place of a config.
const INDEX: &str = "model_index.json";

/// The tokens that fill a GPU. Unless a batch size is given, a batch has no more, or else one row.
const GPU_TOKENS: i64 = 4096;
/// The fewest leave room for rows that are smaller than the job's own size.
const GPU_BATCH: (usize, usize) = (4, 64);
/// Of prompts. Each takes half a megabyte while its keys are made.
const TOKENS_AT_ONCE: usize = 2048;
const SLOW_FLOPS: f64 = 2e15;
/// At the native size, the allocator's gaps come to more than a 24 GB card has to spare.
const ROOMY_BYTES: usize = 32 << 30;

pub(crate) const FAMILY: Family = Family {
    name: NAME,
    is_named: |name| NAMES.has(name),
    has_config,
    tensor: PATCH_EMBEDDING,
    check,
    estimate_memory,
    load,
};

/// What all streams share.
struct Wan {
    backend: Backend,
    config: Config,
    settings: Settings,
    vocabulary: Vocabulary,
    text_encoder: TextEncoder,
    dit: Dit,
    vae: Vae,
    /// On a CPU, one step can outlast the engine's patience.
    heartbeat: Heartbeat,
}

/// Any pipeline of diffusers, or one part of one, is taken for Wan, which then says what differs.
fn has_config(files: &Files) -> Result<bool> {
    if files.at_hand(INDEX).is_some() {
        return Ok(true);
    }
    match files.json::<serde_json::Value>("config.json")? {
        Some(config) => Ok(config["_class_name"].is_string()),
        None => Ok(!Checkpoint::has_safetensors(files)? && files.has(INDEX)?),
    }
}

/// With no weights downloaded.
fn sizes(name: &str, heartbeat: &Heartbeat) -> Result<Config> {
    Ok(if NAMES.has(name) {
        Config::default()
    } else {
        Config::read(&NAMES.open(name, heartbeat)?)?.0
    })
}

/// Beside a transformer in half precision, f32 means what it does by default in PyTorch.
fn vae_arithmetic(backend: Backend, settings: &Settings) -> Arithmetic {
    let own = Backend::on(backend.gpu, Some(settings.vae_precision), Precision::F32);
    Arithmetic { backend: own, allows_tf32: backend.kind != Kind::Float }
}

/// The text encoder's, the transformer's and the VAE's, each checked from its headers alone.
fn checkpoints<'a>(
    files: &'a Files,
    config: &Config,
) -> Result<([Checkpoint<'a>; 3], Vec<String>)> {
    let text = Checkpoint::open_in(files, "text_encoder/", "model.safetensors")?;
    // The two are one tensor, of which some files keep only this name.
    let has_shared = text.shape("shared.weight").is_some();
    let text = text.renamed(|name| match name {
        "encoder.embed_tokens.weight" => (!has_shared).then(|| "shared.weight".into()),
        _ => Some(name.into()),
    });
    let open = |folder| Checkpoint::open_in(files, folder, "diffusion_pytorch_model.safetensors");
    let (dit, vae) = (open("transformer/")?, open("vae/")?);
    let on_cpu = Arithmetic { backend: Backend::CPU, allows_tf32: false };
    let warnings = [
        text.check(|weights| TextEncoder::new(weights, &config.text)).context("text_encoder")?,
        dit.check(|weights| Dit::new(weights, &config.dit)).context("transformer")?,
        vae.check(|weights| Vae::new(weights, &config.vae, on_cpu)).context("vae")?,
    ];
    Ok(([text, dit, vae], warnings.into_iter().flatten().collect()))
}

fn check(name: &str) -> Result<(String, Option<String>)> {
    let files = NAMES.open(name, &weights::no_heartbeat())?;
    let (config, warning) = Config::read(&files)?;
    let (checkpoints, mut warnings) = checkpoints(&files, &config)?;
    Vocabulary::read(&files, &config.text)?;
    warnings.extend(warning);
    let (width, layers) = (config.dit.width(), config.dit.num_layers);
    let tensors: usize = checkpoints.iter().map(Checkpoint::len).sum();
    let what = format!("Wan, {width} wide, {layers} layers, {tensors} tensors");
    Ok((what, (!warnings.is_empty()).then(|| warnings.join("; "))))
}

fn estimate_memory(spec: &ModelSpec) -> Result<MemoryEstimate> {
    let config = sizes(&spec.name, &weights::no_heartbeat())?;
    let settings = Settings::new(&Options::new(spec.options.clone()), &config)?;
    let (shape, _) = settings.shape(&settings.usual, &config)?;
    Ok(memory::estimate(Backend::planned(spec, Precision::Bf16), &config, &settings, shape))
}

impl Wan {
    fn random(
        config: Config,
        backend: Backend,
        options: &Options,
        heartbeat: &Heartbeat,
    ) -> Result<Self> {
        let (settings, vocabulary) =
            (Settings::new(options, &config)?, Vocabulary::blank(&config.text)?);
        let (text_encoder, dit, vae) = weights::random(backend, |weights| {
            let vae = Vae::new(weights, &config.vae, vae_arithmetic(backend, &settings));
            (TextEncoder::new(weights, &config.text), Dit::new(weights, &config.dit), vae)
        });
        Ok(Self {
            backend,
            config,
            settings,
            vocabulary,
            text_encoder,
            dit,
            vae,
            heartbeat: Arc::clone(heartbeat),
        })
    }

    fn stored(
        name: &str,
        backend: Backend,
        options: &Options,
        heartbeat: &Heartbeat,
    ) -> Result<Stored<Self>> {
        let files = NAMES.open(name, heartbeat)?;
        let (config, warning) = Config::read(&files)?;
        let settings = Settings::new(options, &config)?;
        let ([text, dit, vae], mut warnings) = checkpoints(&files, &config)?;
        warnings.extend(warning);
        let (vocabulary, arithmetic) =
            (Vocabulary::read(&files, &config.text)?, vae_arithmetic(backend, &settings));
        let (text_encoder, first) =
            text.load(backend, heartbeat, |weights| TextEncoder::new(weights, &config.text))?;
        let (dit, second) =
            dit.load(backend, heartbeat, |weights| Dit::new(weights, &config.dit))?;
        let (vae, third) =
            vae.load(backend, heartbeat, |weights| Vae::new(weights, &config.vae, arithmetic))?;
        let model = Self {
            backend,
            config,
            settings,
            vocabulary,
            text_encoder,
            dit,
            vae,
            heartbeat: Arc::clone(heartbeat),
        };
        Ok(Stored { model, revision: Some([first, second, third].concat()), warnings })
    }

    fn remember(&self, prompts: &[&[i64]]) -> Vec<Memory> {
        let mut tokens = 0;
        let is_together = |last: &&[i64], next: &&[i64]| {
            tokens += last.len();
            let fits = tokens + next.len() <= TOKENS_AT_ONCE;
            tokens *= usize::from(fits);
            fits
        };
        let remember = |prompts: &[&[i64]]| {
            let lengths: Vec<i64> = prompts.iter().map(|ids| ids.len() as i64).collect();
            (self.heartbeat)();
            self.dit.text.remember(&self.text_encoder.encode(prompts), &lengths)
        };
        prompts.chunk_by(is_together).flat_map(remember).collect()
    }
}

/// Before the download, since the defaults are a GPU's.
fn warn_if_slow(spec: &ModelSpec) -> Result<()> {
    if let Some(flops) = estimate_memory(spec)?.row_flops.filter(|&flops| flops > SLOW_FLOPS) {
        eprintln!(
            "warning: each row is {:.0} TFLOP, which takes a CPU hours or days; try fewer --num-frames or --steps, or a smaller size",
            flops / 1e12
        );
    }
    Ok(())
}

fn load(spec: &ModelSpec, _threads: usize, heartbeat: &Heartbeat) -> Result<Loaded> {
    let backend = Backend::new(spec.device, spec.precision, Precision::Bf16)?;
    let options = Options::new(spec.options.clone());
    match backend.gpu {
        Some(gpu) if gpu.free_bytes < ROOMY_BYTES => gpu.leave_no_gaps(),
        Some(_) => {}
        None => warn_if_slow(spec)?,
    }
    let Stored { model, revision, mut warnings } = match spec.random_weights {
        true => Wan::random(sizes(&spec.name, heartbeat)?, backend, &options, heartbeat)?.into(),
        false => Wan::stored(&spec.name, backend, &options, heartbeat)?,
    };
    let (shape, rounded) = model.settings.shape(&model.settings.usual, &model.config)?;
    warnings.extend(rounded);
    let filling = ((GPU_TOKENS / shape.tokens()) as usize).clamp(GPU_BATCH.0, GPU_BATCH.1);
    let kinds = [ValueKind::Float, ValueKind::Float, ValueKind::Float, ValueKind::Integer];
    let timings = TIMINGS.map(String::from).into_iter().zip(kinds);
    let info = ModelInfo {
        outputs: timings.filter(|_| model.settings.is_timed).collect(),
        makes_frames: true,
        shape_columns: SHAPE_COLUMNS.map(String::from).into(),
        revision,
        used_options: options.used(),
        warnings,
        ..family::base_info(spec, backend, backend.gpu.map_or(1, |_| filling))
    };
    let is_given = spec.batch_size.is_some() && !spec.options.contains_key(OWN_BATCH_SIZE);
    let most_tokens = if is_given { i64::MAX } else { GPU_TOKENS };
    let (model, batch_size) = (Arc::new(model), info.batch_size);
    let new_stream = move || -> Box<dyn Model> {
        Box::new(Stream::new(Arc::clone(&model), batch_size, most_tokens))
    };
    Ok(Loaded { info, backend, runs_on_rayon: false, new_stream: Box::new(new_stream) })
}
