//! A job file's paths are relative to the file, so that the job runs the same from anywhere.

use std::path::Path;

use toml_edit::{Item, TableLike, Value};

const PATHS: [&str; 7] = ["input", "output", "report", "trace", "audio-root", "voice", "tls-ca"];

/// Makes the paths that are relative to the file `origin` mean the same from the working folder.
pub(super) fn resolve_all(table: &mut dyn TableLike, origin: &Path) {
    fn mend(value: &mut Value, key: &str, origin: &Path) {
        let text = match value {
            Value::Array(items) => {
                return items.iter_mut().for_each(|item| mend(item, key, origin));
            }
            Value::InlineTable(step) if key == "model" || key == "step" => {
                return resolve_all(step, origin);
            }
            Value::String(text) => text.value().clone(),
            Value::Integer(number) => number.value().to_string(),
            _ => return,
        };
        if let Some(path) =
            resolve(origin, key, &text).filter(|path| *path != text && !text.is_empty())
        {
            replace(value, path.into());
        }
    }
    for (key, item) in table.iter_mut() {
        match item {
            Item::Value(value) => mend(value, &key.replace('_', "-"), origin),
            Item::ArrayOfTables(steps) => {
                steps.iter_mut().for_each(|step| resolve_all(step, origin));
            }
            _ => {}
        }
    }
}

/// Keeps the spaces and the comment around the value.
pub(super) fn replace(old: &mut Value, mut new: Value) {
    *new.decor_mut() = old.decor().clone();
    *old = new;
}

/// What `text`, the value of `key` in the file `job`, means from the working folder.
/// `None` if it is no path.
fn resolve(job: &Path, key: &str, text: &str) -> Option<String> {
    let beside = |relative: &str| job.with_file_name("").join(relative);
    if key != "model" {
        let is_path = PATHS.contains(&key) && !text.contains("://");
        return is_path.then(|| beside(text).display().to_string());
    }
    // A model's folder or Python file is sought beside the job's file first.
    match text.strip_prefix("python:").and_then(|rest| rest.rsplit_once(':')) {
        Some((file, class)) if file.ends_with(".py") => {
            Some(format!("python:{}:{class}", beside(file).display()))
        }
        None if beside(text).is_dir() => Some(beside(text).display().to_string()),
        _ => None,
    }
}
