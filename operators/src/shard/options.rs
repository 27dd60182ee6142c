//! A model's options as a job stores them: without their secrets, but able to tell if one changed.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine};
use pipeline_stage::secrets::hide_option;
use ring::{digest, pbkdf2};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Each start of a job pays for a few digests, and whoever guesses a secret pays for one a guess.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();

/// Two of these are equal if they differ only in their secrets.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Stored")]
pub(crate) struct Options {
    #[serde(rename = "options")]
    shown: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    secret_digests: BTreeMap<String, Digest>,
    /// The whole values of the options that hold secrets, where they are known.
    #[serde(skip)]
    secrets: BTreeMap<String, String>,
}

/// What a job file holds. Those of release 0.1.0 have their secrets in the clear, and no digests.
#[derive(Deserialize)]
struct Stored {
    options: BTreeMap<String, String>,
    #[serde(default)]
    secret_digests: BTreeMap<String, Digest>,
}

impl From<Stored> for Options {
    fn from(stored: Stored) -> Self {
        let mut options = Self::new(&stored.options);
        options.secret_digests.extend(stored.secret_digests);
        options
    }
}

impl Options {
    pub(crate) fn new(given: &BTreeMap<String, String>) -> Self {
        let mut options = Self {
            shown: BTreeMap::new(),
            secret_digests: BTreeMap::new(),
            secrets: BTreeMap::new(),
        };
        for (name, value) in given {
            let shown = hide_option(name, value);
            if shown != *value {
                options.secret_digests.insert(name.clone(), Digest::of(value));
                options.secrets.insert(name.clone(), value.clone());
            }
            options.shown.insert(name.clone(), shown);
        }
        options
    }

    /// Each option's value, with its secrets hidden.
    pub(crate) fn shown(&self) -> &BTreeMap<String, String> {
        &self.shown
    }

    /// The names of the options whose secrets are not those that `earlier` had.
    pub(crate) fn changed_secrets(&self, earlier: &Self) -> impl Iterator<Item = &String> {
        let has_changed = |(name, value): &(&String, &String)| {
            earlier.secret_digests.get(*name).is_some_and(|digest| !digest.is_of(value))
        };
        self.secrets.iter().filter(has_changed).map(|(name, _)| name)
    }
}

impl PartialEq for Options {
    fn eq(&self, other: &Self) -> bool {
        self.shown == other.shown
    }
}

impl std::fmt::Debug for Options {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.shown.fmt(f)
    }
}

/// A salted, slow hash of a secret. The name of its last field stands for its algorithm and cost.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Digest {
    salt: String,
    pbkdf2_sha256_100k: String,
}

impl Digest {
    pub(crate) fn of(secret: &str) -> Self {
        let salt = Uuid::new_v4().simple().to_string();
        Self { pbkdf2_sha256_100k: hash(secret, &salt), salt }
    }

    pub(crate) fn is_of(&self, secret: &str) -> bool {
        hash(secret, &self.salt) == self.pbkdf2_sha256_100k
    }
}

fn hash(secret: &str, salt: &str) -> String {
    let mut hash = [0; digest::SHA256_OUTPUT_LEN];
    let algorithm = pbkdf2::PBKDF2_HMAC_SHA256;
    pbkdf2::derive(algorithm, ITERATIONS, salt.as_bytes(), secret.as_bytes(), &mut hash);
    BASE64_STANDARD.encode(hash)
}
