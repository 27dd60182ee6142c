//! wav2vec2's sizes, and how its audio is prepared.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::options::within;
use crate::weights::Files;

/// Every norm has this epsilon.
pub(super) const EPSILON: f64 = 1e-5;
/// The most samples from one frame to the next, and the most that a frame hears.
const MAX_HOP: i64 = 4096;
const MAX_FIELD: i64 = 4 * MAX_HOP;

/// `config.json`. A key that it lacks has transformers' default, which is the base model's value.
#[derive(Debug, Clone, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    pub(super) vocab_size: i64,
    pub(super) hidden_size: i64,
    pub(super) num_hidden_layers: i64,
    pub(super) num_attention_heads: i64,
    pub(super) intermediate_size: i64,
    pub(super) conv_dim: Vec<i64>,
    pub(super) conv_kernel: Vec<i64>,
    pub(super) conv_stride: Vec<i64>,
    pub(super) conv_bias: bool,
    pub(super) num_conv_pos_embeddings: i64,
    pub(super) num_conv_pos_embedding_groups: i64,
    pub(super) do_stable_layer_norm: bool,
    feat_extract_norm: String,
    feat_extract_activation: String,
    hidden_act: String,
    layer_norm_eps: f64,
    add_adapter: bool,
    adapter_attn_dim: Option<i64>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 32,
            hidden_size: 768,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            intermediate_size: 3072,
            conv_dim: vec![512; 7],
            conv_kernel: vec![10, 3, 3, 3, 3, 2, 2],
            conv_stride: vec![5, 2, 2, 2, 2, 2, 2],
            conv_bias: false,
            num_conv_pos_embeddings: 128,
            num_conv_pos_embedding_groups: 16,
            do_stable_layer_norm: false,
            feat_extract_norm: "group".into(),
            feat_extract_activation: "gelu".into(),
            hidden_act: "gelu".into(),
            layer_norm_eps: EPSILON,
            add_adapter: false,
            adapter_attn_dim: None,
        }
    }
}

impl Config {
    pub(super) fn parse(json: Value) -> Result<Self> {
        let config: Self = serde_json::from_value(json)?;
        config.check_sizes()?;
        config.check_variant()?;
        Ok(config)
    }

    /// Otherwise every convolution has a layer norm.
    pub(super) fn has_group_norm(&self) -> bool {
        self.feat_extract_norm == "group"
    }

    pub(super) fn framing(&self) -> Framing {
        let mut framing = Framing { hop: 1, field: 1 };
        for (taps, &stride) in self.conv_kernel.iter().zip(&self.conv_stride) {
            framing.field = framing.field.saturating_add(framing.hop.saturating_mul(taps - 1));
            framing.hop = framing.hop.saturating_mul(stride);
        }
        framing
    }

    fn check_sizes(&self) -> Result<()> {
        let width = within("hidden_size", self.hidden_size, 1..=1 << 14)?;
        within("vocab_size", self.vocab_size, 1..=1 << 20)?;
        within("num_hidden_layers", self.num_hidden_layers, 1..=1024)?;
        within("intermediate_size", self.intermediate_size, 1..=1 << 16)?;
        within("num_conv_pos_embeddings", self.num_conv_pos_embeddings, 1..=1024)?;
        for (name, parts) in [
            ("num_attention_heads", self.num_attention_heads),
            ("num_conv_pos_embedding_groups", self.num_conv_pos_embedding_groups),
        ] {
            ensure!(parts > 0 && width % parts == 0, "{name} doesn't divide hidden_size");
        }
        let layers = within("the length of conv_dim", self.conv_dim.len(), 1..=64)?;
        for (name, sizes, most) in [
            ("conv_dim", &self.conv_dim, 1 << 14),
            ("conv_kernel", &self.conv_kernel, 64),
            ("conv_stride", &self.conv_stride, 64),
        ] {
            ensure!(sizes.len() == layers, "{name} and conv_dim differ in length");
            sizes.iter().try_for_each(|&size| within(name, size, 1..=most).map(drop))?;
        }
        let Framing { hop, field } = self.framing();
        within("the product of conv_stride", hop, 1..=MAX_HOP)?;
        within("the samples that conv_kernel spans", field, 1..=MAX_FIELD).map(drop)
    }

    fn check_variant(&self) -> Result<()> {
        let norm = &self.feat_extract_norm;
        ensure!(
            norm == "group" || norm == "layer",
            "feat_extract_norm must be group or layer, not {norm}"
        );
        for (name, activation) in [
            ("hidden_act", &self.hidden_act),
            ("feat_extract_activation", &self.feat_extract_activation),
        ] {
            let is_gelu = activation == "gelu" || activation == "gelu_python";
            ensure!(is_gelu, "{name} must be gelu, not {activation}");
        }
        let epsilon = self.layer_norm_eps;
        ensure!(epsilon == EPSILON, "layer_norm_eps must be {EPSILON:e}, not {epsilon:e}");
        ensure!(!self.add_adapter, "add_adapter is set, and adapters are not built in");
        ensure!(
            self.adapter_attn_dim.is_none(),
            "adapter_attn_dim is set, and MMS's language adapters are not built in"
        );
        Ok(())
    }
}

/// Where the frames lie among the samples.
#[derive(Debug, Clone, Copy)]
pub(super) struct Framing {
    /// The samples from one frame's start to the next.
    pub(super) hop: i64,
    /// The samples that one frame hears.
    pub(super) field: i64,
}

impl Framing {
    pub(super) fn frames(self, samples: i64) -> i64 {
        if samples < self.field { 0 } else { (samples - self.field) / self.hop + 1 }
    }

    /// The hops that it takes to hold so many samples.
    pub(super) fn hops(self, samples: i64) -> i64 {
        (samples + self.hop - 1) / self.hop
    }

    /// The hops after its own into which a frame reaches.
    pub(super) fn overhang(self) -> i64 {
        self.hops(self.field) - 1
    }
}

/// The settings of transformers' `Wav2Vec2FeatureExtractor`. Those for padding don't apply, since
/// every clip is heard as if it were alone.
#[derive(Debug, Clone, Deserialize)]
#[serde(default)]
pub(super) struct Preprocessor {
    pub(super) sampling_rate: u32,
    pub(super) do_normalize: bool,
    feature_size: i64,
    feature_extractor_type: Option<String>,
    processor_class: Option<String>,
}

impl Default for Preprocessor {
    fn default() -> Self {
        Self {
            sampling_rate: 16_000,
            do_normalize: true,
            feature_size: 1,
            feature_extractor_type: None,
            processor_class: None,
        }
    }
}

impl Preprocessor {
    /// Since version 5, transformers saves these inside the processor's file, and looks there first.
    pub(super) fn read(files: &Files) -> Result<Self> {
        const NESTED: &str = "processor_config.json";
        const OWN: &str = "preprocessor_config.json";
        let processor: Value = files.rare_json(NESTED)?.unwrap_or_default();
        let nested = processor.get("feature_extractor").or(processor.get("audio_processor"));
        let (file, json) = match nested {
            Some(json) => (NESTED, json.clone()),
            None => (OWN, files.json(OWN)?.with_context(|| format!("it has no {OWN}"))?),
        };
        let own = Self::parse(json).context(file)?;
        let class = processor["processor_class"].as_str().map(String::from);
        Ok(Self { processor_class: class.or(own.processor_class), ..own })
    }

    fn parse(json: Value) -> Result<Self> {
        let settings: Self = serde_json::from_value(json)?;
        within("sampling_rate", settings.sampling_rate, 1000..=192_000)?;
        ensure!(
            settings.feature_size == 1,
            "feature_size must be 1, not {}",
            settings.feature_size
        );
        match settings.feature_extractor_type.as_deref() {
            None | Some("Wav2Vec2FeatureExtractor") => Ok(settings),
            Some(other) => bail!("feature_extractor_type is {other}, which is not built in"),
        }
    }

    pub(super) fn warning(&self) -> Option<String> {
        let has_language_model = self.processor_class.as_deref() == Some("Wav2Vec2ProcessorWithLM");
        has_language_model.then(|| {
            "the language model of its Wav2Vec2ProcessorWithLM is not used; decoding is greedy"
                .into()
        })
    }
}
