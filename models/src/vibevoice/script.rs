//! From a script and its voices' lengths to a prompt.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::tokenizer::{MAX_TOKEN_CHARS, Tokenizer, is_blank};

pub(super) const MAX_SPEAKERS: usize = 4;
const TASK: &str = " Transform the text provided by various speakers into speech output, utilizing the distinct voice of each respective speaker.\n";

/// The four tokens that the model chooses among, in the order that breaks ties.
#[derive(Clone, Copy)]
pub(super) enum Token {
    Stop,
    TurnStart,
    TurnEnd,
    Frame,
}

/// Each line's speaker as the model numbers them, and its text.
#[derive(Debug, PartialEq)]
pub(super) struct Script<'a> {
    pub(super) lines: Vec<(u32, &'a str)>,
    /// What the user calls speaker 0.
    first: u32,
}

fn labelled(line: &str) -> Option<(u32, &str)> {
    let (label, text) = line.split_once(':')?;
    let (word, number) = label.split_at_checked("speaker".len())?;
    let digits = number.strip_prefix(is_blank)?.trim_matches(is_blank);
    let is_label =
        word.eq_ignore_ascii_case("speaker") && digits.bytes().all(|byte| byte.is_ascii_digit());
    Some((digits.parse().ok().filter(|_| is_label)?, text.trim_matches(is_blank)))
}

/// Such as `Speaker1:` or `**Speaker 1**:`.
fn holds_a_label(text: &str) -> bool {
    text.to_ascii_lowercase().split("speaker").skip(1).any(|rest| {
        let number = rest.trim_start_matches([' ', '_']);
        let after = number.trim_start_matches(char::is_numeric);
        after.len() < number.len() && after.trim_start_matches([' ', '*']).starts_with([':', '：'])
    })
}

impl<'a> Script<'a> {
    /// A line with no label is the last speaker's, or else speaker 1's. Also returns any warning.
    pub(super) fn parse(text: &'a str) -> Result<(Self, Option<String>), String> {
        let (mut lines, mut speaker, mut unlabelled) = (Vec::new(), 1, Vec::new());
        for (number, line) in (1..).zip(text.split('\n').map(|line| line.trim_matches(is_blank))) {
            if let Some(said) = labelled(line) {
                speaker = said.0;
                lines.push(said);
            } else if !line.is_empty() {
                unlabelled.push((number, speaker));
                lines.push((speaker, line));
            }
        }
        if lines.iter().all(|(_, text)| text.is_empty()) {
            return Err("the text is empty".into());
        }
        let is_mixed = unlabelled.len() < lines.len();
        let warning = unlabelled.first().filter(|_| is_mixed).map(|(number, speaker)| {
            let more = unlabelled.len() - 1;
            let others = if more > 0 { format!(" (nor do {more} more)") } else { String::new() };
            format!(
                "line {number} has no \"Speaker N:\"{others}, so speaker {speaker} says all of it"
            )
        });
        let stray = lines.iter().any(|(_, text)| holds_a_label(text)).then(|| {
            "a label is read aloud, since it is not \"Speaker N:\" at the start of a line".into()
        });
        let lowest = u32::from(lines.iter().all(|&(speaker, _)| speaker > 0));
        let script = Self {
            lines: lines.into_iter().map(|(speaker, text)| (speaker - lowest, text)).collect(),
            first: lowest,
        };
        match script.speakers() {
            ..=MAX_SPEAKERS => Ok((script, stray.or(warning))),
            count => {
                Err(format!("the script has {count} speakers, and {MAX_SPEAKERS} is the most"))
            }
        }
    }

    /// The first voice is speaker 0's, and so on, whether or not each of them has a line.
    pub(super) fn voices_wanted(&self) -> usize {
        self.lines.iter().map(|&(speaker, _)| speaker as usize + 1).max().unwrap_or(0)
    }

    /// A warning, if there are some `voices` but too few, or more than one for a script of many
    /// lines that all go to one speaker.
    pub(super) fn unmatched(&self, voices: usize) -> Option<String> {
        let without =
            self.lines.iter().find(|&&(speaker, _)| voices > 0 && speaker as usize >= voices);
        let is_lone = voices > 1 && self.voices_wanted() == 1 && self.lines.len() > 1;
        (without.map(|(speaker, _)| format!("speaker {} has no voice", speaker + self.first)))
            .or(is_lone
                .then(|| "one speaker has every line, so only the first voice is used".into()))
    }

    pub(super) fn speakers(&self) -> usize {
        BTreeSet::from_iter(self.lines.iter().map(|&(speaker, _)| speaker)).len()
    }
}

pub(super) struct Prompter {
    tokenizer: Tokenizer,
    /// Of each [`Token`].
    pub(super) ids: [i64; 4],
    limit: usize,
}

pub(super) struct Prompt {
    pub(super) ids: Vec<i64>,
    /// Where each voice's frames start.
    pub(super) voice_starts: Vec<i64>,
}

impl Prompter {
    pub(super) fn new(tokenizer: Tokenizer, limit: i64) -> Result<Self> {
        let ids = [
            tokenizer.control("<|endoftext|>", 151_643)?,
            tokenizer.control("<|vision_start|>", 151_652)?,
            tokenizer.control("<|vision_end|>", 151_653)?,
            tokenizer.control("<|vision_pad|>", 151_654)?,
        ];
        Ok(Self { tokenizer, ids, limit: limit as usize })
    }

    /// `voices` is the frames of each.
    pub(super) fn prompt(&self, script: &Script<'_>, voices: &[usize]) -> Result<Prompt, String> {
        let too_long =
            || format!("the prompt must have under {} tokens; split the script", self.limit);
        // Each piece is tokenized by itself, as in training.
        let add = |ids: &mut Vec<i64>, text: &str| {
            let room = self.limit.saturating_sub(ids.len());
            text.chars().nth(room * MAX_TOKEN_CHARS).map_or(Ok(()), |_| Err(too_long()))?;
            self.tokenizer.encode(text).map(|more| ids.extend(more))
        };
        let (id, mut ids, mut voice_starts) =
            (|token: Token| self.ids[token as usize], Vec::new(), Vec::new());
        add(&mut ids, TASK)?;
        for (speaker, &frames) in voices.iter().enumerate() {
            if speaker == 0 {
                add(&mut ids, " Voice input:\n")?;
            }
            add(&mut ids, &format!(" Speaker {speaker}:"))?;
            ids.push(id(Token::TurnStart));
            voice_starts.push(ids.len() as i64);
            ids.extend(std::iter::repeat_n(id(Token::Frame), frames).chain([id(Token::TurnEnd)]));
            add(&mut ids, "\n")?;
        }
        add(&mut ids, " Text input:\n")?;
        for (speaker, text) in &script.lines {
            add(&mut ids, &format!(" Speaker {speaker}: {text}\n"))?;
        }
        add(&mut ids, " Speech output:\n")?;
        ids.push(id(Token::TurnStart));
        if ids.len() < self.limit { Ok(Prompt { ids, voice_starts }) } else { Err(too_long()) }
    }
}
