//! Whisper's special tokens, and the way from tokens back to text.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokenizers::Decoder;
use tokenizers::decoders::byte_level::ByteLevel;

use crate::weights::Files;

const TIMESTAMPS: i64 = 1501;

pub(super) struct Vocabulary {
    /// Each text token as byte-level BPE spells it. There are none with random weights.
    pieces: Vec<String>,
    pub(super) end_of_text: i64,
    pub(super) start_of_transcript: i64,
    pub(super) translate: i64,
    pub(super) transcribe: i64,
    /// The timestamps follow it.
    pub(super) no_timestamps: i64,
    /// By code, such as `en`.
    pub(super) languages: BTreeMap<String, i64>,
}

impl Vocabulary {
    pub(super) fn read(files: &Files, size: i64) -> Result<Self> {
        #[derive(Deserialize)]
        struct Tokenizer {
            model: Pieces,
            added_tokens: Vec<Added>,
        }
        #[derive(Deserialize)]
        struct Pieces {
            vocab: HashMap<String, i64>,
        }
        #[derive(Deserialize)]
        struct Added {
            id: i64,
            content: String,
        }
        let ids = match files.json::<Tokenizer>("tokenizer.json")? {
            Some(Tokenizer { model: Pieces { mut vocab }, added_tokens }) => {
                vocab.extend(added_tokens.into_iter().map(|token| (token.content, token.id)));
                vocab
            }
            None => {
                let mut vocab: HashMap<String, i64> =
                    files.json("vocab.json")?.context("it has no tokenizer.json or vocab.json")?;
                vocab.extend(files.json::<HashMap<_, _>>("added_tokens.json")?.unwrap_or_default());
                vocab
            }
        };
        let special = |name: &str| {
            let id = *ids
                .get(&format!("<|{name}|>"))
                .with_context(|| format!("its tokenizer has no <|{name}|>"))?;
            ensure!(
                (0..size).contains(&id),
                "its tokenizer is for a vocabulary of over {size} tokens"
            );
            Ok(id)
        };
        let end_of_text = special("endoftext")?;
        let start_of_transcript = special("startoftranscript")?;
        let translate = special("translate")?;
        let transcribe = special("transcribe")?;
        let mut pieces = vec![String::new(); end_of_text as usize];
        let mut languages = BTreeMap::new();
        for (token, &id) in &ids {
            if (0..end_of_text).contains(&id) {
                pieces[id as usize].clone_from(token);
            } else if (start_of_transcript + 1..translate).contains(&id) {
                languages.insert(token.trim_matches(['<', '|', '>']).into(), id);
            }
        }
        let no_timestamps = special("notimestamps")?;
        ensure!(
            start_of_transcript < translate && translate + 2 < no_timestamps,
            "its tokenizer's special tokens are not in Whisper's order"
        );
        Ok(Self {
            pieces,
            end_of_text,
            start_of_transcript,
            translate,
            transcribe,
            no_timestamps,
            languages,
        })
    }

    /// The published models' layout, with no text and only English.
    pub(super) fn blank(size: i64) -> Self {
        let no_timestamps = size - TIMESTAMPS - 1;
        let end_of_text = 50257.min(size - TIMESTAMPS - 107);
        Self {
            pieces: Vec::new(),
            end_of_text,
            start_of_transcript: end_of_text + 1,
            translate: no_timestamps - 5,
            transcribe: no_timestamps - 4,
            no_timestamps,
            languages: [("en".into(), end_of_text + 2)].into(),
        }
    }

    /// Special tokens are left out. With no text to give, it gives the ids.
    pub(super) fn text(&self, tokens: &[i64]) -> String {
        if self.pieces.is_empty() {
            return tokens.iter().map(|token| format!(" {token}")).collect();
        }
        let pieces = tokens.iter().filter_map(|&token| self.pieces.get(token as usize));
        ByteLevel::default().decode(pieces.cloned().collect()).expect("it decodes any tokens")
    }

    /// The tokens that stand for languages. There is at least one.
    pub(super) fn language_tokens(&self) -> Range<i64> {
        let first = self.start_of_transcript + 1;
        first..self.languages.values().copied().fold(first, i64::max) + 1
    }

    /// It opens the text that Whisper takes to have come before the audio.
    pub(super) fn start_of_previous(&self) -> i64 {
        self.no_timestamps - 2
    }

    pub(super) fn first_timestamp(&self) -> i64 {
        self.no_timestamps + 1
    }

    pub(super) fn language_code(&self, token: i64) -> Option<&str> {
        self.languages.iter().find(|(_, id)| **id == token).map(|(code, _)| code.as_str())
    }
}
