//! What is wrong with a setting, under the name that its user knows it by.

use std::fmt;

/// How a setting's name is written.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Spelling {
    /// `--batch-size`, on the command line.
    Flag,
    /// `batch-size`, in a job file.
    Key,
    /// `batch_size`, in Python.
    Keyword,
}

impl Spelling {
    pub(crate) fn of(self, key: &str) -> String {
        match self {
            Self::Flag => format!("--{key}"),
            Self::Key => key.into(),
            Self::Keyword => key.replace('-', "_"),
        }
    }
}

/// Why settings were refused. No message repeats a model's option, which may be a secret.
#[derive(Debug)]
pub enum KeyError {
    /// There is no setting of that name.
    Unknown(String),
    /// A setting is wrong, and the message names it.
    Invalid(String),
    /// A value is wrong, and its setting is not yet known.
    Value(String),
}

impl KeyError {
    pub(super) fn unknown(name: &str, known: &[String]) -> Self {
        /// Clap suggests a flag from the same likeness.
        const MIN_LIKENESS: f64 = 0.7;
        let alike = known.iter().map(|key| (strsim::jaro(name, key), key));
        let nearest = alike.max_by(|a, b| a.0.total_cmp(&b.0));
        Self::Unknown(match nearest.filter(|(likeness, _)| *likeness > MIN_LIKENESS) {
            Some((_, key)) => format!("{name:?} is no setting; did you mean {key:?}?"),
            None => format!("{name:?} is no setting; the settings are {}", known.join(", ")),
        })
    }

    /// An error with all its context. One about an unknown setting stays that.
    pub fn of_any(error: anyhow::Error) -> Self {
        let message = format!("{error:#}");
        match error.downcast_ref() {
            Some(Self::Unknown(_)) => Self::Unknown(message),
            _ => Self::Invalid(message),
        }
    }

    pub(super) fn named(self, name: &str) -> Self {
        match self {
            Self::Value(cause) => Self::Invalid(format!("{name}: {cause}")),
            named => named,
        }
    }
}

impl fmt::Display for KeyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Unknown(message) | Self::Invalid(message) | Self::Value(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for KeyError {}

impl serde::de::Error for KeyError {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::Value(cause.to_string())
    }
}
