//! From a user's text to the tokens before and after a voice's frames.

use anyhow::Result;

use crate::tokenizer::{MAX_TOKEN_CHARS, Tokenizer, is_blank};

const TASK: &str = "convert the provided text to speech";
const SPEAKER: &str = "<|speaker:";

pub(super) struct Prompter {
    tokenizer: Tokenizer,
    start: i64,
    end: i64,
    voice: i64,
    /// No prompt may be this long.
    limit: usize,
}

#[derive(Debug)]
pub(super) struct Prompt {
    pub(super) head: Vec<i64>,
    pub(super) tail: Vec<i64>,
}

fn clean(text: &str) -> String {
    text.split(is_blank).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

fn names_a_speaker(text: &str) -> bool {
    text.split(SPEAKER).skip(1).any(|rest| {
        let after = rest.trim_start_matches(|c: char| c.is_ascii_digit());
        after.len() < rest.len() && after.starts_with("|>")
    })
}

impl Prompter {
    pub(super) fn new(tokenizer: Tokenizer, limit: i64) -> Result<Self> {
        Ok(Self {
            start: tokenizer.control("<|im_start|>", 151_644)?,
            end: tokenizer.control("<|im_end|>", 151_645)?,
            voice: tokenizer.control("<|voice|>", 151_673)?,
            tokenizer,
            limit: limit as usize,
        })
    }

    /// A voice is its transcript, and how many frames it has.
    pub(super) fn prompt(
        &self,
        text: &str,
        voice: Option<(&str, usize)>,
    ) -> Result<Prompt, String> {
        let (limit, frames) = (self.limit, voice.map_or(0, |(_, frames)| frames));
        let too_long = |count: String| {
            let of_voice = voice.map(|_| format!(", {frames} of them the voice's frames"));
            let of_voice = of_voice.unwrap_or_default();
            format!("the prompt has {count} tokens{of_voice}, and must have under {limit}")
        };
        // Each piece is tokenized by itself, as in training.
        let piece = |text: &str| match text.chars().nth(limit * MAX_TOKEN_CHARS) {
            Some(_) => Err(too_long(format!("over {limit}"))),
            None => self.tokenizer.encode(text),
        };
        let (text, start, end) =
            (clean(text), vec![self.start], [vec![self.end], piece("\n")?].concat());
        if text.is_empty() {
            return Err("the text is empty".into());
        }
        let mut head = [start.clone(), piece("system\n")?].concat();
        match voice.map(|(said, _)| clean(said)) {
            None => head.extend(piece(TASK)?),
            Some(said) if said.is_empty() => {
                return Err(
                    "a voice needs its transcript, in a voice_text column; that of --voice is --voice-text".into()
                );
            }
            Some(said) => {
                let said =
                    if names_a_speaker(&said) { said } else { format!("{SPEAKER}0|>{said}") };
                head.extend(piece(&format!("{TASK} reference to the following:\n\nText:\n"))?);
                head.extend([piece(&said)?, piece("\n\nSpeech:\n")?].concat());
            }
        }
        let request = [end.clone(), start.clone(), piece("user\n")?, piece(&text)?];
        let tail =
            [request, [end, start, piece("assistant\n")?, vec![self.voice]]].concat().concat();
        match head.len() + frames + tail.len() {
            count if count >= limit => Err(too_long(count.to_string())),
            _ => Ok(Prompt { head, tail }),
        }
    }
}
