//! From a user's text to token ids.

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::Tokenizer;
use twox_hash::XxHash3_128;
use unicode_normalization::UnicodeNormalization;

use super::config::Config;
use crate::weights::Files;

pub(super) const TOKENIZER: &str = "tokenizer.json";
const BRACKETS: [(char, char); 5] =
    [('「', '」'), ('『', '』'), ('（', '）'), ('【', '】'), ('(', ')')];
/// No token is longer, so text past this many for each id is cut off in any case.
const MAX_TOKEN_CHARS: usize = 64;
/// Of Japanese, with the published vocabulary.
const CHARS_PER_TOKEN: f64 = 2.5;

fn replacement(c: char) -> Option<char> {
    match c {
        ' ' | '\u{3000}' | ';' | '▼' | '♀' | '♂' | '《' | '》' | '≪' | '≫' | '①'..='⑥' => {
            None
        }
        '\u{e63e}' | '\u{2d7}' | '\u{2010}'..='\u{2015}' | '\u{2043}' | '\u{2212}' => None,
        '\u{23af}' | '\u{23e4}' | '\u{2500}' | '\u{2501}' | '\u{2e3a}' | '\u{2e3b}' => None,
        '\u{ff5e}' | '\u{301c}' => Some('ー'),
        '\u{25cf}' | '\u{25ef}' | '\u{3007}' => Some('\u{25cb}'),
        '\u{2665}' => Some('\u{2661}'),
        '？' | '！' | 'Ａ'..='Ｚ' | 'ａ'..='ｚ' | '０'..='９' | '\u{ff66}'..='\u{ff9d}' => {
            std::iter::once(c).nfkc().next()
        }
        _ => Some(c),
    }
}

/// As the model's training text was.
pub(super) fn normalize(text: &str) -> String {
    let mut plain = String::new();
    for c in text.replace('\t', "").replace("[n]", "").chars().filter_map(replacement) {
        if c != '…' || !plain.ends_with("……") {
            plain.push(c);
        }
    }
    let bare = BRACKETS.iter().fold(plain.as_str(), |text, &(open, close)| {
        text.strip_prefix(open).and_then(|rest| rest.strip_suffix(close)).unwrap_or(text)
    });
    let is_blank = |c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c);
    bare.trim_end_matches(['。', '、']).trim_matches(is_blank).into()
}

pub(super) struct Vocabulary {
    /// Random weights have none.
    tokenizer: Option<Tokenizer>,
    size: i64,
    start: Option<i64>,
    limit: usize,
}

impl Vocabulary {
    pub(super) fn blank(config: &Config) -> Self {
        let (size, limit) = (config.text_vocab_size, config.max_text_len as usize);
        Self { tokenizer: None, size, start: config.text_add_bos.then_some(0), limit }
    }

    pub(super) fn read(files: &Files, config: &Config) -> Result<Self> {
        let mut tokenizer: Tokenizer =
            files.json(TOKENIZER)?.with_context(|| format!("it has no {TOKENIZER}"))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let (size, wanted) = (tokenizer.get_vocab_size(true), config.text_vocab_size);
        ensure!(size as i64 == wanted, "{TOKENIZER} has {size} tokens, and the model {wanted}");
        let start =
            || tokenizer.token_to_id("<s>").with_context(|| format!("{TOKENIZER} has no <s>"));
        let start = config.text_add_bos.then(start).transpose()?.map(i64::from);
        Ok(Self { tokenizer: Some(tokenizer), start, ..Self::blank(config) })
    }

    /// Also returns a warning if the text was too long.
    pub(super) fn encode(&self, text: &str) -> Result<(Vec<i64>, Option<String>), String> {
        let plain = normalize(text);
        if plain.is_empty() {
            return Err(match text.trim() {
                "" => "the text is empty".into(),
                _ => "the text is empty, apart from marks that are not spoken".into(),
            });
        }
        let end = plain.char_indices().nth(self.limit * MAX_TOKEN_CHARS);
        let plain = &plain[..end.map_or(plain.len(), |(end, _)| end)];
        let mut ids = Vec::from_iter(self.start);
        match &self.tokenizer {
            Some(tokenizer) => {
                let encoded = tokenizer.encode_fast(plain, false).map_err(|it| it.to_string())?;
                ids.extend(encoded.get_ids().iter().map(|&id| i64::from(id)));
            }
            None => {
                let count = (plain.chars().count() as f64 / CHARS_PER_TOKEN).ceil() as u128;
                let hash = XxHash3_128::oneshot(plain.as_bytes()) >> 1;
                ids.extend((1..=count).map(|index| (hash / index % self.size as u128) as i64));
            }
        }
        if ids.is_empty() || ids.iter().any(|&id| id >= self.size) {
            return Err("the tokenizer gave no ids that the model knows".into());
        }
        let warning = (ids.len() > self.limit)
            .then(|| format!("the text was cut off at the limit of {} tokens", self.limit));
        ids.truncate(self.limit);
        Ok((ids, warning))
    }
}
