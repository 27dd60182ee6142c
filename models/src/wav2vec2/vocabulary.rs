//! What each of the network's outputs spells, as transformers' `Wav2Vec2CTCTokenizer` has it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::weights::Files;

const TOKENS: &str = "vocab.json";
const SETTINGS: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";

/// What `clean_up_tokenization_spaces` replaces, in order.
const CLEAN_UPS: [(&str, &str); 10] = [
    (" .", "."),
    (" ?", "?"),
    (" !", "!"),
    (" ,", ","),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" 's", "'s"),
    (" 've", "'ve"),
    (" 're", "'re"),
];

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token must be text, or have text as its content")]
enum Token {
    Text(String),
    Described { content: String },
}

impl Token {
    fn into_text(self) -> String {
        let (Self::Text(text) | Self::Described { content: text }) = self;
        text
    }
}

#[derive(Default, Deserialize)]
struct SpecialTokens {
    pad_token: Option<Token>,
    unk_token: Option<Token>,
    word_delimiter_token: Option<Token>,
}

#[derive(Default, Deserialize)]
struct Settings {
    #[serde(flatten)]
    special: SpecialTokens,
    added_tokens_decoder: Option<BTreeMap<usize, Token>>,
    tokenizer_class: Option<String>,
    target_lang: Option<String>,
    replace_word_delimiter_char: Option<String>,
    do_lower_case: Option<bool>,
    clean_up_tokenization_spaces: Option<bool>,
}

pub(super) struct Vocabulary {
    /// There is one for each output.
    tokens: Vec<String>,
    /// CTC's blank is the padding token.
    blank: String,
    delimiter: String,
    /// What the delimiter is written as.
    space: String,
    is_lower_case: bool,
    cleans_up: bool,
}

impl Vocabulary {
    /// For random weights: a blank, a delimiter, and then the alphabet over and over.
    pub(super) fn alphabet(size: i64) -> Self {
        let tokens = ['_', '|'].into_iter().chain(('A'..='Z').cycle());
        Self {
            tokens: tokens.take(size as usize).map(String::from).collect(),
            blank: "_".into(),
            delimiter: "|".into(),
            space: " ".into(),
            is_lower_case: false,
            cleans_up: false,
        }
    }

    pub(super) fn read(files: &Files, size: i64) -> Result<Self> {
        let settings: Settings = files.json(SETTINGS)?.unwrap_or_default();
        match settings.tokenizer_class.as_deref() {
            None | Some("Wav2Vec2CTCTokenizer" | "Wav2Vec2Tokenizer") => {}
            Some(other) => bail!("{SETTINGS}: tokenizer_class is {other}, which is not built in"),
        }
        // Older checkpoints have two more files, which then win over the settings.
        let (mut named, older): (BTreeMap<usize, String>, SpecialTokens) =
            match settings.added_tokens_decoder {
                Some(added) => {
                    let added = added.into_iter().map(|(id, token)| (id, token.into_text()));
                    (added.collect(), SpecialTokens::default())
                }
                None => (
                    by_id(files.rare_json(ADDED_TOKENS)?.unwrap_or_default()),
                    files.rare_json(SPECIAL_TOKENS)?.unwrap_or_default(),
                ),
            };
        named.extend(own_tokens(files, settings.target_lang.as_deref())?);

        let text = |token: Option<Token>, usual: &str| token.map_or(usual.into(), Token::into_text);
        let special = settings.special;
        let blank = text(older.pad_token.or(special.pad_token), "<pad>");
        let unknown = text(older.unk_token.or(special.unk_token), "<unk>");
        let delimiter = text(older.word_delimiter_token.or(special.word_delimiter_token), "|");
        let token = |id| named.get(&id).unwrap_or(&unknown).clone();
        let tokens: Vec<String> = (0..size as usize).map(token).collect();
        ensure!(
            tokens.contains(&blank),
            "its pad_token {blank:?}, which is CTC's blank, is not among the first {size} tokens of {TOKENS}"
        );
        Ok(Self {
            tokens,
            blank,
            delimiter,
            space: settings.replace_word_delimiter_char.unwrap_or(" ".into()),
            is_lower_case: settings.do_lower_case.unwrap_or(false),
            cleans_up: settings.clean_up_tokenization_spaces.unwrap_or(false),
        })
    }

    /// What an output adds to the text, or `None` for the blank.
    pub(super) fn spelling(&self, id: usize) -> Option<&str> {
        let token = &self.tokens[id];
        (*token != self.blank).then_some(if *token == self.delimiter { &self.space } else { token })
    }

    /// Outputs that the files don't name are all the unknown token.
    pub(super) fn are_same(&self, one: usize, other: usize) -> bool {
        one == other || self.tokens[one] == self.tokens[other]
    }

    pub(super) fn is_space(&self, spelling: &str) -> bool {
        spelling == self.space
    }

    /// Makes the final text of spellings that have been joined.
    pub(super) fn finish(&self, joined: &str) -> String {
        let text = joined.trim();
        let text = if self.is_lower_case { text.to_lowercase() } else { text.into() };
        let clean_ups = CLEAN_UPS.iter().filter(|_| self.cleans_up);
        clean_ups.fold(text, |text, (from, to)| text.replace(from, to))
    }
}

fn by_id(ids: BTreeMap<String, usize>) -> BTreeMap<usize, String> {
    ids.into_iter().map(|(token, id)| (id, token)).collect()
}

/// The file holds either the tokens, or a table of them for each language.
fn own_tokens(files: &Files, language: Option<&str>) -> Result<BTreeMap<usize, String>> {
    let all: Value = files.json(TOKENS)?.with_context(|| format!("it has no {TOKENS}"))?;
    let table = match language {
        Some(code) => {
            all.get(code).with_context(|| format!("{TOKENS} lacks its target_lang, {code}"))?
        }
        None => &all,
    };
    let is_nested = table.as_object().is_some_and(|table| table.values().any(Value::is_object));
    ensure!(
        !is_nested,
        "{TOKENS} has a table for each language, and {SETTINGS} has no target_lang"
    );
    Ok(by_id(Deserialize::deserialize(table).context(TOKENS)?))
}
