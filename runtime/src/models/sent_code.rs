//! The code that clients have sent to this process. It comes once, and plans name it by its digest.

use std::collections::HashMap;
use std::io::{Error, Result};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pipeline_stage::{CodeContents, ModelSpec};
use serde::{Deserialize, Serialize};

/// The contents of some models' code by digest, which their specs leave out when serialised.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CodeBundle(HashMap<String, Arc<CodeContents>>);

impl CodeBundle {
    /// The contents that these specs hold.
    pub fn of(specs: &[ModelSpec]) -> Self {
        let all = specs.iter().filter_map(|spec| spec.code.as_ref());
        Self(all.filter_map(|code| Some((code.digest.clone(), code.contents.clone()?))).collect())
    }
}

/// It knows each digest for as long as some command or model holds its contents.
#[derive(Default)]
pub struct SentCode(Mutex<HashMap<String, Weak<CodeContents>>>);

impl SentCode {
    /// Returns the bundle that the caller must hold for as long as plans may name this code.
    #[must_use]
    pub fn keep(&self, mut bundle: CodeBundle) -> CodeBundle {
        let mut known = self.0.lock();
        known.retain(|_, contents| contents.strong_count() > 0);
        for (digest, contents) in &mut bundle.0 {
            match known.get(digest).and_then(Weak::upgrade) {
                Some(earlier) => *contents = earlier,
                None => _ = known.insert(digest.clone(), Arc::downgrade(contents)),
            }
        }
        bundle
    }

    /// `spec`, with the contents of any code that it names.
    pub(super) fn complete(&self, spec: &ModelSpec) -> Result<ModelSpec> {
        let mut whole = spec.clone();
        if let Some(code) = whole.code.as_mut().filter(|code| code.contents.is_none()) {
            let contents = self.0.lock().get(&code.digest).and_then(Weak::upgrade);
            let missing = || Error::other(format!("{}: its code has not been sent", spec.name));
            code.contents = Some(contents.ok_or_else(missing)?);
        }
        Ok(whole)
    }
}
