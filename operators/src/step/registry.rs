//! Steps by their names, so that a flow or a plan can be plain data.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::{AnyStep, Step};

type Reader = fn(&str) -> serde_json::Result<AnyStep>;

/// The steps that a flow may name. A client and its workers must register the same ones.
#[derive(Clone, Default)]
pub struct Steps(BTreeMap<&'static str, Reader>);

impl Steps {
    /// Registers `S` under its [name](Step::NAME). Its settings are what it is deserialised from.
    #[must_use]
    pub fn with<S: Step + DeserializeOwned>(mut self) -> Self {
        self.0.insert(S::NAME, |json| Ok(Arc::new(serde_json::from_str::<S>(json)?)));
        self
    }

    /// The step called `name`, with these `settings` in JSON.
    pub(crate) fn read(&self, name: &str, settings: &str) -> Result<AnyStep, String> {
        let reader =
            self.0.get(name).ok_or_else(|| format!("no step is registered as {name:?}"))?;
        reader(settings).map_err(|error| format!("the settings of step {name}: {error}"))
    }
}

impl fmt::Debug for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
