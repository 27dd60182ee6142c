//! Steps by their names, so that a flow or a plan can be plain data.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{AnyStep, Step};

/// Every engine has these two steps for SQL's sake. They are none for a flow, since they leave out the rows.
pub(crate) const AUDIO_INFO: &str = "AudioInfoExec";
pub(crate) const SPEECH_SPANS: &str = "VadExec";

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

    /// Checks a flow's `use` of the step called `name`.
    pub(crate) fn check_use(&self, name: &str, settings: &Value) -> Result<(), String> {
        let is_for_flows = |name: &&str| ![AUDIO_INFO, SPEECH_SPANS].contains(name);
        let known = Vec::from_iter(self.0.keys().copied().filter(is_for_flows));
        if !known.contains(&name) {
            let listing = known.join(", ");
            return Err(format!(
                "no step is registered as {name:?}; the steps are {listing}. A step may also be a model, where, set or select"
            ));
        }
        // Serde passes over a key that it doesn't know, so a slip would silently give the default.
        let taken = self.read(name, &settings.to_string())?.to_json();
        let taken: Option<Value> = taken.and_then(|json| serde_json::from_str(&json)).ok();
        let (Value::Object(given), Some(Value::Object(taken))) = (settings, taken) else {
            return Ok(());
        };
        let is_unknown =
            |(key, value): &(&String, &Value)| !value.is_null() && !taken.contains_key(*key);
        let Some((key, _)) = given.iter().find(is_unknown) else { return Ok(()) };
        let keys = Vec::from_iter(taken.keys().map(|key| key.replace('_', "-")));
        let listing = if keys.is_empty() { "none".into() } else { keys.join(", ") };
        Err(format!("{:?} is no setting of {name}, which has {listing}", key.replace('_', "-")))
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
