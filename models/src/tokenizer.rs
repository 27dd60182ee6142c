//! Text to token ids, by a model's `tokenizer.json`, or for random weights by chance.

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use twox_hash::XxHash3_128;

use crate::weights::Files;

pub(crate) const FILE: &str = "tokenizer.json";
/// No token is longer, so text past this many for each id needn't be looked at.
pub(crate) const MAX_TOKEN_CHARS: usize = 64;
/// Of English, with a large vocabulary.
const TOKENS_PER_ASCII_CHAR: f64 = 0.26;

pub(crate) struct Tokenizer {
    source: Source,
    /// The model's, which may be more than the tokenizer's.
    size: i64,
}

enum Source {
    /// With its added tokens, which it no longer knows itself.
    File(Box<tokenizers::Tokenizer>, Vec<Added>),
    /// How many tokens each character beyond ASCII makes.
    Synthetic(f64),
}

#[derive(Deserialize)]
struct Added {
    id: i64,
    content: String,
}

impl Tokenizer {
    /// It gives lifelike numbers of ids, and the same ones for the same text.
    pub(crate) fn blank(size: i64, tokens_per_other_char: f64) -> Self {
        Self { source: Source::Synthetic(tokens_per_other_char), size }
    }

    /// The same for Qwen's vocabulary, which has about a token for each character of Hindi.
    pub(crate) fn qwen_like(size: i64) -> Self {
        Self::blank(size, 1.05)
    }

    /// Control tokens that are typed in a text stay text.
    pub(crate) fn read(files: &Files, size: i64) -> Result<Self> {
        Self::read_from(files, FILE, size)
    }

    pub(crate) fn read_from(files: &Files, name: &'static str, size: i64) -> Result<Self> {
        let mut json: Value = files.json(name)?.with_context(|| format!("it has no {name}"))?;
        let added =
            json.get_mut("added_tokens").map(|it| std::mem::replace(it, Value::Array(Vec::new())));
        let added =
            added.map(Vec::<Added>::deserialize).transpose().context(name)?.unwrap_or_default();
        // The library borrows from the text.
        let mut inner: tokenizers::Tokenizer =
            serde_json::from_str(&json.to_string()).context(name)?;
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let tokenizer = Self { source: Source::File(inner.into(), added), size };
        let own = tokenizer.len();
        ensure!(own <= size, "{name} has {own} tokens, and the model {size}");
        Ok(tokenizer)
    }

    /// The same for a byte-level BPE, which older checkpoints hold as `vocab.json` and `merges.txt`.
    pub(crate) fn read_byte_level(files: &Files, size: i64) -> Result<Self> {
        if files.has(FILE)? {
            return Self::read(files, size);
        }
        let path = |name: &str| -> Result<String> {
            let path = files.get(name)?.with_context(|| format!("it has no {FILE} or {name}"))?;
            Ok(path.to_string_lossy().into())
        };
        let pairs = BPE::from_file(&path("vocab.json")?, &path("merges.txt")?).build();
        let mut inner =
            tokenizers::Tokenizer::new(pairs.map_err(|error| anyhow!("merges.txt: {error}"))?);
        inner.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(false)));
        Ok(Self { source: Source::File(inner.into(), Vec::new()), size })
    }

    pub(crate) fn len(&self) -> i64 {
        match &self.source {
            Source::File(inner, added) => added
                .iter()
                .map(|it| it.id.saturating_add(1))
                .fold(inner.get_vocab_size(false) as i64, i64::max),
            Source::Synthetic(_) => self.size,
        }
    }

    /// `usual` is its id in the published vocabulary.
    pub(crate) fn control(&self, name: &str, usual: i64) -> Result<i64> {
        let id = match &self.source {
            Source::File(inner, added) => {
                (added.iter().find(|it| it.content == name).map(|it| it.id))
                    .or_else(|| inner.token_to_id(name).map(i64::from))
            }
            Source::Synthetic(_) => Some(usual % self.size),
        };
        id.filter(|id| (0..self.size).contains(id)).with_context(|| format!("{FILE} has no {name}"))
    }

    pub(crate) fn encode(&self, text: &str) -> Result<Vec<i64>, String> {
        let ids: Vec<i64> = match &self.source {
            Source::File(inner, _) => {
                let encoded = inner.encode_fast(text, false).map_err(|error| error.to_string())?;
                encoded.get_ids().iter().map(|&id| id.into()).collect()
            }
            Source::Synthetic(other) => {
                let share = |c: char| if c.is_ascii() { TOKENS_PER_ASCII_CHAR } else { *other };
                let count = text.chars().map(share).sum::<f64>().ceil() as u128;
                let hash = XxHash3_128::oneshot(text.as_bytes());
                (1..=count).map(|index| (hash / index % self.size as u128) as i64).collect()
            }
        };
        match ids.iter().find(|&&id| id >= self.size) {
            Some(id) => Err(format!("{FILE} gave the id {id}, which the model doesn't know")),
            None => Ok(ids),
        }
    }
}

/// As Python's `str.strip` has it.
pub(crate) fn is_blank(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}
