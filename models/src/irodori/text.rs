//! From a user's text to token ids.

use anyhow::{Result, ensure};
use unicode_normalization::UnicodeNormalization;

use super::config::Config;
use crate::limits;
use crate::tokenizer::{FILE, MAX_TOKEN_CHARS, Tokenizer, is_blank};
use crate::weights::Files;

const BRACKETS: [(char, char); 5] =
    [('「', '」'), ('『', '』'), ('（', '）'), ('【', '】'), ('(', ')')];
/// Of Japanese, with the published vocabulary.
const TOKENS_PER_CHAR: f64 = 0.4;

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
    bare.trim_end_matches(['。', '、']).trim_matches(is_blank).into()
}

pub(super) struct Vocabulary {
    tokenizer: Tokenizer,
    start: Option<i64>,
    limit: usize,
    /// Only for random weights or a forced length, with which no text is said whole anyway.
    pub(super) may_cut: bool,
}

impl Vocabulary {
    pub(super) fn blank(config: &Config) -> Result<Self> {
        let tokenizer = Tokenizer::blank(config.text_vocab_size, TOKENS_PER_CHAR);
        Ok(Self { may_cut: true, ..Self::new(tokenizer, config)? })
    }

    pub(super) fn read(files: &Files, config: &Config) -> Result<Self> {
        Self::new(Tokenizer::read(files, config.text_vocab_size)?, config)
    }

    fn new(tokenizer: Tokenizer, config: &Config) -> Result<Self> {
        let (size, wanted) = (tokenizer.len(), config.text_vocab_size);
        ensure!(size == wanted, "{FILE} has {size} tokens, and the model {wanted}");
        let start = config.text_add_bos.then(|| tokenizer.control("<s>", 1)).transpose()?;
        Ok(Self { tokenizer, start, limit: config.max_text_len as usize, may_cut: false })
    }

    /// A text that is too long is an error, or for random weights is cut and has a warning.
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
        ids.extend(self.tokenizer.encode(plain)?);
        if ids.is_empty() {
            return Err("the text has no tokens".into());
        }
        let too_long = || {
            let what = format!("the text is over the limit of {} tokens", self.limit);
            limits::cut_short(self.may_cut, what, "split it into shorter rows")
        };
        let warning = (ids.len() > self.limit || end.is_some()).then(too_long).transpose()?;
        ids.truncate(self.limit);
        Ok((ids, warning))
    }
}
