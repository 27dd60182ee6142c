//! Python code that travels with a flow: a function or a class from the caller's own script.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// What the Python package makes of a function or a class. Its `digest` stands for its contents.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Code {
    /// How it is called.
    pub role: Role,
    /// This changes with the code and its captured values, and is otherwise the same in any process.
    pub digest: String,
    /// The Python that made it, such as `CPython 3.11`. No other can read its bytecode.
    pub python: String,
    /// The path of that interpreter.
    pub interpreter: PathBuf,
    /// Whether it may have a process for each core, unless its replicas are given.
    pub is_elastic: bool,
    /// These may be large or secret, so they are left out of plans, job files and records.
    #[serde(default, skip_serializing)]
    pub contents: Option<Arc<CodeContents>>,
}

/// The method of Python's `Flow` that was given the code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It returns a dict of columns for a row.
    Map,
    /// It returns any number of dicts for a row, and each becomes a part.
    FlatMap,
    /// It says whether a row stays.
    Filter,
    /// It returns a batch of columns for a batch of rows.
    MapBatches,
    /// It is a stage, like one that is named by its file.
    Infer,
}

/// The code itself, with the values that it captured.
#[derive(Serialize, Deserialize)]
pub struct CodeContents {
    /// What `runner/sent_code.py` reads, in base 64.
    pub pickle: String,
    /// The short strings that it captured, by name. Messages hide those that look like secrets.
    pub texts: BTreeMap<String, String>,
}

impl PartialEq for Code {
    fn eq(&self, other: &Self) -> bool {
        self.role == other.role && self.digest == other.digest && self.python == other.python
    }
}

impl fmt::Debug for CodeContents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CodeContents")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn contents_are_read_but_neither_serialised_nor_printed() {
        let given = json!({
            "role": "flat_map", "digest": "ab12", "python": "CPython 3.11",
            "interpreter": "/bin/python", "is_elastic": true,
            "contents": {"pickle": "hunter2", "texts": {"password": "hunter2"}},
        });
        let code = Code::deserialize(given).unwrap();
        assert_eq!(code.contents.as_ref().unwrap().pickle, "hunter2");
        let shown = format!("{code:?} {}", json!(code));
        assert!(shown.contains("ab12") && !shown.contains("hunter2"), "{shown}");
        assert_eq!(Code::deserialize(json!(code)).unwrap(), code);
    }
}
