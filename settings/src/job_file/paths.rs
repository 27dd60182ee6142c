//! A job file's paths are relative to the file, so that the job runs the same from anywhere.

use std::path::Path;

const PATHS: [&str; 7] = ["input", "output", "report", "trace", "audio-root", "voice", "tls-ca"];

/// What `text`, the value of `key` in the file `job`, means from the working folder.
/// `None` if it is no path.
pub(super) fn resolve(job: &Path, key: &str, text: &str) -> Option<String> {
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
