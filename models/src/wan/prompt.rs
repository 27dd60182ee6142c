//! A prompt's token ids.

use anyhow::Result;

use super::config::TextConfig;
use crate::tokenizer::{MAX_TOKEN_CHARS, Tokenizer};
use crate::weights::Files;

/// With its end.
pub(super) const MAX_TOKENS: i64 = 512;
const FILE: &str = "tokenizer/tokenizer.json";

/// As the model's authors do, without their optional repair of mojibake.
pub(super) fn clean(text: &str) -> String {
    htmlize::unescape(htmlize::unescape(text)).split_whitespace().collect::<Vec<_>>().join(" ")
}

pub(super) struct Vocabulary {
    tokenizer: Tokenizer,
    end: i64,
}

impl Vocabulary {
    pub(super) fn blank(config: &TextConfig) -> Result<Self> {
        Self::new(Tokenizer::blank(config.vocab_size, 1.0))
    }

    pub(super) fn read(files: &Files, config: &TextConfig) -> Result<Self> {
        Self::new(Tokenizer::read_from(files, FILE, config.vocab_size)?)
    }

    fn new(tokenizer: Tokenizer) -> Result<Self> {
        Ok(Self { end: tokenizer.control("</s>", 1)?, tokenizer })
    }

    /// Also returns a warning, which names it as `what`, if the text was too long.
    pub(super) fn encode(
        &self,
        text: &str,
        what: &str,
    ) -> Result<(Vec<i64>, Option<String>), String> {
        let (text, room) = (clean(text), MAX_TOKENS as usize - 1);
        let mut ids =
            self.tokenizer.encode(&text[..text.floor_char_boundary(room * MAX_TOKEN_CHARS)])?;
        let is_cut = ids.len() > room || text.len() > room * MAX_TOKEN_CHARS;
        ids.truncate(room);
        ids.push(self.end);
        Ok((
            ids,
            is_cut.then(|| format!("the {what} was cut off at the limit of {MAX_TOKENS} tokens")),
        ))
    }
}
