//! A SQL step as a job stores it: without the secret of any URL in it, but able to tell if that changed.

use pipeline_stage::secrets::hide_urls;
use serde::{Deserialize, Serialize};

use super::options::Digest;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredSql {
    /// Its index among all of the job's steps.
    pub(crate) step: usize,
    /// As `--step` takes it, such as `where snr > 5`.
    pub(crate) sql: String,
    /// Only if `sql` is shown without a secret.
    #[serde(rename = "secret_digests", default, skip_serializing_if = "Option::is_none")]
    digest: Option<Digest>,
    /// The whole text, where it has a secret and that is known.
    #[serde(skip)]
    secret: Option<String>,
}

impl StoredSql {
    pub(super) fn new(step: usize, whole: String) -> Self {
        let sql = hide_urls(&whole);
        let secret = (sql != whole).then_some(whole);
        Self { step, sql, digest: secret.as_deref().map(Digest::of), secret }
    }

    pub(super) fn has_secret(&self) -> bool {
        self.digest.is_some()
    }

    fn may_have_secret_of(&self, other: &Self) -> bool {
        let both = self.digest.as_ref().zip(other.secret.as_ref());
        both.is_none_or(|(digest, secret)| digest.is_of(secret))
    }
}

impl PartialEq for StoredSql {
    fn eq(&self, other: &Self) -> bool {
        (self.step, &self.sql) == (other.step, &other.sql)
            && self.may_have_secret_of(other)
            && other.may_have_secret_of(self)
    }
}

impl std::fmt::Debug for StoredSql {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "step {} ({})", self.step, self.sql)
    }
}
