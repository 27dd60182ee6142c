//! Tells whether a Python stage's code is still the code that a job began with.

use std::collections::BTreeMap;

use pipeline_stage::protocol::Card;

/// A worker's error reaches the client as text, so these words are what marks it.
const CHANGED: &str = "its code has changed since the job began";

/// Checks a process's `card` against the `expected` digests, and names the files that differ.
pub(crate) fn check_code(card: &Card, expected: &BTreeMap<String, String>) -> Result<(), String> {
    match &card.changed_code(expected)[..] {
        [] => Ok(()),
        files => Err(code_changed(files)),
    }
}

pub(super) fn code_changed(files: &[String]) -> String {
    format!(
        "{CHANGED}, in {}; restore it, or run the job again with --accept-changes",
        files.join(", ")
    )
}

/// Whether an error's `text` is one from [`check_code`].
pub(crate) fn is_code_change(text: &str) -> bool {
    text.contains(CHANGED)
}
