//! Irodori-TTS, first release: Japanese text to speech, by rectified flow over DACVAE's latent.

mod blocks;
mod codec;
mod config;
mod dit;
mod encoder;
mod guidance;
mod memory;
mod modulation;
mod network;
mod sampler;
mod settings;
mod stream;
mod tail;
#[cfg(test)]
mod tests;
mod text;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use pipeline_stage::protocol::{MemoryEstimate, ModelInfo};
use pipeline_stage::serve::Model;
use pipeline_stage::{ModelSpec, Precision};

use self::codec::Codec;
use self::config::{CodecConfig, Config};
use self::network::{EMBEDDING, Network};
use self::settings::Settings;
use self::stream::Stream;
use self::text::Vocabulary;
use crate::backend::Backend;
use crate::family::{self, Family, Loaded, Names, Stored, VoiceInput};
use crate::options::Options;
use crate::tokenizer;
use crate::weights::{self, Checkpoint, Files, Heartbeat, Weights};

const NAME: &str = "irodori";
const MODEL_ID: &str = "Aratako/Irodori-TTS-500M";
const NAMES: Names = Names(&[(NAME, MODEL_ID)]);
const CODEC_ID: &str = "facebook/dacvae-watermarked";
const CODEC: &str = "weights.pth";

/// On an H100, more rows or streams gain under 1%.
const GPU_BATCH: usize = 8;
/// About a minute on four cores, in which a job shows no progress.
const SLOW_FLOPS: f64 = 1e13;

pub(crate) const FAMILY: Family = Family {
    name: NAME,
    is_named: |name| NAMES.has(name),
    has_config: |_| Ok(false),
    tensor: EMBEDDING,
    check,
    estimate_memory,
    load,
};

/// What all streams share.
struct Irodori {
    backend: Backend,
    config: Config,
    codec_config: CodecConfig,
    settings: Settings,
    is_random: bool,
    times: Vec<f32>,
    vocabulary: Vocabulary,
    network: Network,
    codec: Codec,
}

fn companion(name: &str, file: &str, id: &str, heartbeat: &Heartbeat) -> Result<(Files, String)> {
    Files::companion(
        (id == "." || !NAMES.has(name)).then(|| NAMES.open(name, heartbeat)).transpose()?,
        file,
        id,
        heartbeat,
    )
}

/// The sizes, with no weights downloaded. A codec that is not at hand is the published one.
fn sizes(spec: &ModelSpec, heartbeat: &Heartbeat) -> Result<(Config, CodecConfig)> {
    if NAMES.has(&spec.name) {
        return Ok((Config::published(), CodecConfig::published()));
    }
    let files = NAMES.open(&spec.name, heartbeat)?;
    let codec = match files.at_hand(CODEC) {
        Some(_) => {
            CodecConfig::read(&Checkpoint::open_archive(&files, CODEC)?.metadata).context(CODEC)?
        }
        None => CodecConfig::published(),
    };
    let config = Config::read(&Checkpoint::open(&files)?.metadata)?;
    check_fit(&config, &codec).map(|()| (config, codec))
}

fn check_fit(config: &Config, codec: &CodecConfig) -> Result<()> {
    let (ours, theirs) = (config.latent_dim, codec.codebook_dim);
    ensure!(ours == theirs, "its latent is {ours} wide, and its codec's ({CODEC}) is {theirs}");
    Ok(())
}

fn read_vocabulary(name: &str, config: &Config, heartbeat: &Heartbeat) -> Result<Vocabulary> {
    let (files, place) = companion(name, tokenizer::FILE, &config.text_tokenizer_repo, heartbeat)?;
    Vocabulary::read(&files, config).with_context(|| format!("the tokenizer {place}"))
}

fn check(name: &str) -> Result<(String, Option<String>)> {
    let heartbeat = weights::no_heartbeat();
    let files = NAMES.open(name, &heartbeat)?;
    let checkpoint = Checkpoint::open(&files)?;
    let config = Config::read(&checkpoint.metadata)?;
    let mut warning = checkpoint.check(|weights| Network::new(weights, &config, 1, &[]))?;
    read_vocabulary(name, &config, &heartbeat)?;
    let (codec, place) = companion(name, CODEC, CODEC_ID, &heartbeat)?;
    let mut check_codec = || {
        if codec.at_hand(CODEC).is_none() {
            ensure!(codec.has(CODEC)?, "it has no {CODEC}");
            return check_fit(&config, &CodecConfig::published());
        }
        let checkpoint = Checkpoint::open_archive(&codec, CODEC)?;
        let sizes = CodecConfig::read(&checkpoint.metadata)?;
        warning = warning.take().or(checkpoint.check(|weights| Codec::new(weights, &sizes))?);
        check_fit(&config, &sizes)
    };
    check_codec().with_context(|| format!("the codec {place}"))?;
    let (dit, tensors) = (config.dit(), checkpoint.len());
    Ok((format!("Irodori, {} wide, {} layers, {tensors} tensors", dit.width, dit.layers), warning))
}

fn estimate_memory(spec: &ModelSpec) -> Result<MemoryEstimate> {
    let (config, codec) = sizes(spec, &weights::no_heartbeat())?;
    let settings = Settings::new(&Options::new(spec.options.clone()), &codec)?;
    Ok(memory::estimate(Backend::planned(spec, Precision::Bf16), &config, &codec, &settings))
}

impl Irodori {
    fn random(
        spec: &ModelSpec,
        backend: Backend,
        options: &Options,
        heartbeat: &Heartbeat,
    ) -> Result<Self> {
        let (config, codec_config) = sizes(spec, heartbeat)?;
        let settings = Settings::new(options, &codec_config)?;
        let (times, vocabulary) = (settings.times(), Vocabulary::blank(&config)?);
        let (network, codec) = weights::random(backend, |weights| {
            let network = Network::new(weights, &config, settings.frames, &times);
            (network, Codec::new(weights, &codec_config))
        });
        Ok(Self {
            backend,
            config,
            codec_config,
            settings,
            is_random: true,
            times,
            vocabulary,
            network,
            codec,
        })
    }

    fn stored(
        name: &str,
        backend: Backend,
        options: &Options,
        heartbeat: &Heartbeat,
    ) -> Result<Stored<Self>> {
        // A slip in an option should not cost a download.
        Settings::new(options, &CodecConfig::published())?;
        let files = NAMES.open(name, heartbeat)?;
        let checkpoint = Checkpoint::open(&files)?;
        let config = Config::read(&checkpoint.metadata)?;
        let warning = checkpoint.check(|weights| Network::new(weights, &config, 1, &[]))?;
        let mut vocabulary = read_vocabulary(name, &config, heartbeat)?;

        let (codec_files, place) = companion(name, CODEC, CODEC_ID, heartbeat)?;
        let load_codec = || -> Result<_> {
            let checkpoint = Checkpoint::open_archive(&codec_files, CODEC)?;
            let sizes = CodecConfig::read(&checkpoint.metadata)?;
            check_fit(&config, &sizes)?;
            let build = |weights: &Weights<'_>| Codec::new(weights, &sizes);
            Ok((checkpoint.check(build)?, checkpoint.load(backend, heartbeat, build)?, sizes))
        };
        let (codec_warning, (codec, codec_revision), codec_config) =
            load_codec().with_context(|| format!("the codec {place}"))?;

        let settings = Settings::new(options, &codec_config)?;
        vocabulary.may_cut = settings.is_forced;
        let times = settings.times();
        let build = |weights: &Weights<'_>| Network::new(weights, &config, settings.frames, &times);
        let (network, revision) = checkpoint.load(backend, heartbeat, build)?;
        let model = Self {
            backend,
            config,
            codec_config,
            settings,
            is_random: false,
            times,
            vocabulary,
            network,
            codec,
        };
        let warnings = warning.into_iter().chain(codec_warning).collect();
        Ok(Stored { model, revision: Some(revision + &codec_revision), warnings })
    }
}

fn load(spec: &ModelSpec, _threads: usize, heartbeat: &Heartbeat) -> Result<Loaded> {
    let backend = Backend::new(spec.device, spec.precision, Precision::Bf16)?;
    let options = Options::new(spec.options.clone());
    let Stored { model, revision, mut warnings } = match spec.random_weights {
        true => Irodori::random(spec, backend, &options, heartbeat)?.into(),
        false => Irodori::stored(&spec.name, backend, &options, heartbeat)?,
    };
    let (frames, trained) = (model.settings.frames, model.config.fixed_target_latent_steps);
    warnings.extend(trained.filter(|&trained| frames > trained).map(|trained| {
        format!("it was trained on {trained} frames, and {frames} may sound worse")
    }));
    let estimate = memory::estimate(backend, &model.config, &model.codec_config, &model.settings);
    if let Some(flops) =
        estimate.row_flops.filter(|&flops| backend.gpu.is_none() && flops > SLOW_FLOPS)
    {
        warnings.push(format!(
            "each row is {:.0} TFLOP, which can take a CPU minutes; try fewer --steps, or a GPU",
            flops / 1e12
        ));
    }

    let sample_rate = model.codec_config.sample_rate;
    let voices = VoiceInput { samples: model.settings.voice_limit.samples_to_send(), count: 1 };
    let usual = backend.gpu.map_or(1, |_| GPU_BATCH);
    let info = ModelInfo {
        revision,
        used_options: options.used(),
        warnings,
        ..family::speech_info(spec, backend, sample_rate, voices, usual)
    };
    let (model, batch_size) = (Arc::new(model), info.batch_size);
    let new_stream =
        move || -> Box<dyn Model> { Box::new(Stream::new(Arc::clone(&model), batch_size)) };
    Ok(Loaded { info, backend, runs_on_rayon: false, new_stream: Box::new(new_stream) })
}
