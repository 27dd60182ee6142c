//! A checkpoint's network, vocabulary and settings, which all streams share.

use anyhow::{Context, Result, ensure};

use super::config::{Config, Preprocessor};
use super::network::Network;
use super::pack::Pack;
use super::vocabulary::Vocabulary;
use crate::backend::Backend;
use crate::family::{self, Stored};
use crate::limits;
use crate::weights::{self, Checkpoint, Files, Heartbeat, Weights};

pub(super) const MODEL_TYPE: &str = "wav2vec2";

pub(super) struct Recognizer {
    pub(super) backend: Backend,
    pub(super) config: Config,
    pub(super) preprocessor: Preprocessor,
    pub(super) vocabulary: Vocabulary,
    network: Network,
}

impl Recognizer {
    pub(super) fn random(backend: Backend, config: Config) -> Self {
        Self {
            backend,
            preprocessor: Preprocessor::default(),
            vocabulary: Vocabulary::alphabet(config.vocab_size),
            network: weights::random(backend, |weights| Network::new(weights, &config)),
            config,
        }
    }

    /// The clips' frames, one after another × tokens, in f32 on the device. Each clip must be long
    /// enough for a frame, and is heard as if it were alone.
    pub(super) fn log_probabilities(&self, clips: &[&[f32]]) -> tch::Tensor {
        let pack = Pack::new(self.backend, self.config.framing(), &self.preprocessor, clips);
        self.network.log_probabilities(&pack)
    }

    pub(super) fn frames_per_s(&self) -> f64 {
        f64::from(self.preprocessor.sampling_rate) / self.config.framing().hop as f64
    }
}

pub(super) fn read_config(files: &Files) -> Result<Config> {
    let json = files.config()?;
    if json["model_type"].as_str().is_some_and(|kind| kind != MODEL_TYPE) {
        return Err(family::not_built_in(&json));
    }
    Config::parse(json).context("config.json")
}

/// A checkpoint that is known to be whole, though its weights have not been read.
pub(super) struct Checked<'a> {
    pub(super) config: Config,
    pub(super) preprocessor: Preprocessor,
    vocabulary: Vocabulary,
    pub(super) checkpoint: Checkpoint<'a>,
    pub(super) warning: Option<String>,
}

impl<'a> Checked<'a> {
    pub(super) fn new(files: &'a Files) -> Result<Self> {
        let config = read_config(files)?;
        let checkpoint = Checkpoint::open(files)?;
        let checkpoint = checkpoint.renamed(|name| Some(with_older_weight_norm(name)));
        ensure!(
            checkpoint.shape("lm_head.weight").is_some(),
            "it has no CTC head (lm_head), so it can't transcribe; use a checkpoint of Wav2Vec2ForCTC"
        );
        let unused = checkpoint.check(|weights| Network::new(weights, &config))?;
        let preprocessor = Preprocessor::read(files)?;
        let vocabulary = Vocabulary::read(files, config.vocab_size)?;
        let warning = limits::joined([unused, preprocessor.warning()]);
        Ok(Self { config, preprocessor, vocabulary, checkpoint, warning })
    }

    pub(super) fn load(
        self,
        backend: Backend,
        heartbeat: &Heartbeat,
    ) -> Result<Stored<Recognizer>> {
        let Self { config, preprocessor, vocabulary, checkpoint, warning } = self;
        let build = |weights: &Weights<'_>| Network::new(weights, &config);
        let (network, revision) = checkpoint.load(backend, heartbeat, build)?;
        Ok(Stored {
            model: Recognizer { backend, config, preprocessor, vocabulary, network },
            revision: Some(revision),
            warnings: warning.into_iter().collect(),
        })
    }
}

/// PyTorch has two ways to name a weight norm's tensors.
fn with_older_weight_norm(name: &str) -> String {
    name.replace("parametrizations.weight.original0", "weight_g")
        .replace("parametrizations.weight.original1", "weight_v")
}
