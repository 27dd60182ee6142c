//! The ladder of ways to run a frame. All give the same result, up to rounding.

use std::str::FromStr;

use crate::backend::Backend;

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Mode {
    Stock,
    FastAr,
    Eager,
    Graph,
    Compile,
    Maxat,
}

impl Mode {
    /// From the slowest.
    pub(super) const ALL: [(&str, Self); 6] = [
        ("stock", Self::Stock),
        ("fast-ar", Self::FastAr),
        ("eager", Self::Eager),
        ("graph", Self::Graph),
        ("compile", Self::Compile),
        ("maxat", Self::Maxat),
    ];

    pub(super) fn runs_on(self, backend: Backend) -> bool {
        match self {
            Self::Stock | Self::Eager => true,
            Self::Graph => backend.gpu.is_some(),
            Self::FastAr | Self::Compile | Self::Maxat => backend.fused().is_some(),
        }
    }

    pub(super) fn best(backend: Backend) -> Self {
        [Self::Maxat, Self::Graph].into_iter().find(|it| it.runs_on(backend)).unwrap_or(Self::Eager)
    }

    /// The slow transformer's and the fast one's.
    pub(super) fn backends(self, backend: Backend) -> [Backend; 2] {
        let is_fused = self >= Self::Compile;
        [is_fused, is_fused || self == Self::FastAr]
            .map(|it| if it { backend } else { backend.plain() })
    }

    /// Whether it attends over just what is in the cache, and computes every token's logit.
    pub(super) fn is_like_upstream(self) -> bool {
        self <= Self::FastAr
    }

    pub(super) fn is_graphed(self) -> bool {
        matches!(self, Self::Graph | Self::Maxat)
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|(name, _)| *name == text).map(|(_, mode)| mode);
        found.ok_or_else(|| format!("expected {}", Self::ALL.map(|(name, _)| name).join(", ")))
    }
}
