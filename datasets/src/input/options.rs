//! How to read an input, where it should not be detected.

use std::path::Path;

use encoding_rs::{Encoding, WINDOWS_1252};
use serde::{Deserialize, Serialize};

use crate::storage::locate;

/// No manifest holds this character, so under it a line is one cell.
pub(super) const NO_DELIMITER: char = '\x1f';
const DELIMITER_NAMES: [(&str, char); 7] = [
    ("comma", ','),
    ("tab", '\t'),
    ("\\t", '\t'),
    ("semicolon", ';'),
    ("pipe", '|'),
    ("space", ' '),
    ("none", NO_DELIMITER),
];
const MIN_SEGMENT_S: f64 = 0.01;

/// Each field is the flag of the same name. Jobs store them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReadOptions {
    pub(super) audio_root: Option<String>,
    encoding: Option<String>,
    pub(super) delimiter: Option<char>,
    pub(super) literal_quotes: bool,
    pub(super) plain: bool,
    pub(crate) segment: Option<f64>,
}

impl ReadOptions {
    /// Checks and takes the value of a flag, such as `--segment`.
    pub fn set(&mut self, flag: &str, value: &str) -> Result<(), String> {
        let fault = |expected: &str| format!("{flag} {value:?}: expected {expected}");
        match flag {
            "--audio-root" => {
                let path = Path::new(value);
                let real = match path.canonicalize() {
                    Ok(real) if real.is_dir() => real,
                    _ if value.contains("://") => path.into(),
                    _ => return Err(fault("a folder that exists, or an s3:// prefix")),
                };
                self.audio_root = Some(locate(&real).map_err(|cause| format!("{flag}: {cause}"))?);
            }
            "--encoding" => {
                let label = match value.to_lowercase().replace('_', "-").as_str() {
                    "utf-8-sig" => "utf-8".into(),
                    "latin-1" => "latin1".into(),
                    "cp932" => "shift_jis".into(),
                    "cp936" => "gbk".into(),
                    "cp949" => "euc-kr".into(),
                    "mac-roman" => "macintosh".into(),
                    _ => value.to_string(),
                };
                let known = Encoding::for_label_no_replacement(label.as_bytes());
                let expected = "a name such as windows-1252, utf-16le, shift_jis or gbk";
                self.encoding = Some(known.ok_or_else(|| fault(expected))?.name().into());
            }
            "--delimiter" => {
                let named = DELIMITER_NAMES.iter().find(|(name, _)| *name == value).map(|it| it.1);
                let own =
                    value.parse().ok().filter(|it: &char| it.is_ascii() && !"\"\r\n".contains(*it));
                let expected = "one character, or comma, tab, semicolon, pipe, space or none";
                self.delimiter = Some(named.or(own).ok_or_else(|| fault(expected))?);
            }
            "--segment" => {
                let seconds = value.parse().ok().filter(|it| (MIN_SEGMENT_S..1e9).contains(it));
                let expected = format!("a number of seconds, {MIN_SEGMENT_S} or more");
                self.segment = Some(seconds.ok_or_else(|| fault(&expected))?);
            }
            "--literal-quotes" | "--plain" if !value.is_empty() => return Err(fault("no value")),
            "--literal-quotes" => self.literal_quotes = true,
            "--plain" => self.plain = true,
            _ => {
                let known = self.flags().map(|(flag, _)| flag).join(", ");
                return Err(format!("there is no option {flag:?}; the options are {known}"));
            }
        }
        Ok(())
    }

    /// The same, with `--plain`.
    pub fn as_plain(&self) -> Self {
        Self { plain: true, ..self.clone() }
    }

    /// Takes `--encoding windows-1252` from `current`, if these are a stored job's and name none.
    /// Earlier releases guessed that encoding. The job's digests show whether its rows are the same.
    pub fn adopt_encoding(&mut self, current: &Self) {
        if self.encoding.is_none() && current.encoding() == Some(WINDOWS_1252) {
            self.encoding.clone_from(&current.encoding);
        }
    }

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Each flag that differs from `earlier`, with both values.
    pub fn changes_from(&self, earlier: &Self) -> Vec<String> {
        let shown = |value: Option<String>| value.unwrap_or("not given".into());
        let changed = earlier.flags().into_iter().zip(self.flags()).filter(|(was, is)| was != is);
        changed
            .map(|((flag, was), (_, is))| {
                format!("{flag} was {}, and is now {}", shown(was), shown(is))
            })
            .collect()
    }

    fn flags(&self) -> [(&'static str, Option<String>); 6] {
        let switch = |is_on: bool| is_on.then(|| "given".into());
        [
            ("--audio-root", self.audio_root.clone()),
            ("--encoding", self.encoding.clone()),
            ("--delimiter", self.delimiter.map(delimiter_name)),
            ("--literal-quotes", switch(self.literal_quotes)),
            ("--plain", switch(self.plain)),
            ("--segment", self.segment.map(|seconds| seconds.to_string())),
        ]
    }

    pub(super) fn encoding(&self) -> Option<&'static Encoding> {
        Encoding::for_label(self.encoding.as_ref()?.as_bytes())
    }

    /// What relative paths start from, given the manifest's folder.
    pub(super) fn base(&self, folder: &str) -> String {
        self.audio_root.as_deref().unwrap_or(folder).into()
    }
}

pub(super) fn delimiter_name(delimiter: char) -> String {
    let named = DELIMITER_NAMES.iter().find(|(_, it)| *it == delimiter);
    named.map_or(delimiter.into(), |(name, _)| (*name).into())
}
