//! The names of the usual placements, which `run --placement` and `bench placement` share.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// When audio is decoded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decoding {
    /// Just before it is needed, and again in each epoch.
    #[default]
    Lazy,
    /// Ahead of the later steps, into memory. Later epochs replay what the first one decoded.
    Eager,
}

/// Which processes decode, and which run the models.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// The client does both.
    Local,
    /// Workers decode, and the client runs the models.
    Feed,
    /// Each worker does both.
    Cluster,
    /// Some workers run the models, and the others decode for them.
    Split,
}

/// A way to decode and a layout, under a name such as `lazy_split`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Mode {
    /// When audio is decoded.
    pub decoding: Decoding,
    /// Where the work is done.
    pub layout: Layout,
}

impl Mode {
    /// Every mode, from the simplest to the least simple.
    pub fn all() -> impl Iterator<Item = Self> {
        let layouts = [Layout::Local, Layout::Feed, Layout::Cluster, Layout::Split];
        layouts.into_iter().flat_map(|layout| {
            [Decoding::Lazy, Decoding::Eager].map(|decoding| Self { decoding, layout })
        })
    }
}

impl Layout {
    /// The fewest workers that it can run on.
    pub fn least_workers(self) -> usize {
        match self {
            Self::Local => 0,
            Self::Feed | Self::Cluster => 1,
            Self::Split => 2,
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:?}_{:?}", self.decoding, self.layout).to_lowercase())
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::all().find(|mode| mode.to_string() == name).ok_or_else(|| {
            let names = Vec::from_iter(Self::all().map(|mode| mode.to_string()));
            format!("expected one of {}", names.join(", "))
        })
    }
}

impl From<Mode> for String {
    fn from(mode: Mode) -> Self {
        mode.to_string()
    }
}

impl TryFrom<String> for Mode {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mode_is_found_by_its_name() {
        assert!(Mode::all().all(|mode| mode.to_string().parse() == Ok(mode)));
        let mode = Mode { decoding: Decoding::Eager, layout: Layout::Split };
        assert_eq!("eager_split".parse(), Ok(mode));
        assert!("model_only".parse::<Mode>().unwrap_err().contains("lazy_local, eager_local"));
    }
}
