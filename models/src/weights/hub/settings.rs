//! What the environment says of the Hub, read as huggingface_hub reads it.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use pipeline_stage::protocol::cache_folder;

/// huggingface_hub's default for both of its timeouts.
const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Settings {
    pub(super) cache: PathBuf,
    /// It has no slash at its end.
    pub(super) endpoint: String,
    pub(super) token: Option<String>,
    pub(super) is_offline: bool,
    /// How long the Hub may be silent when it is asked about a file.
    pub(super) lookup_timeout: Duration,
    /// How long it may be silent when it is asked for a file's bytes.
    pub(super) download_timeout: Duration,
}

impl Settings {
    pub(super) fn from_environment() -> Self {
        let home = path("HF_HOME")
            .unwrap_or_else(|| cache_folder().unwrap_or_default().join("huggingface"));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = variable("HF_TOKEN")
            .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| trimmed(&fs::read_to_string(token_file).ok()?));
        let offline = variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE"));
        Self {
            cache: cache.unwrap_or_else(|| home.join("hub")),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|_| !is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))),
            is_offline: is_true(offline),
            lookup_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim().to_string()).filter(|text| !text.is_empty())
}

fn variable(name: &str) -> Option<String> {
    trimmed(&std::env::var(name).ok()?)
}

/// Expands `~` and `$NAME`, which no shell does for a Dockerfile or a service's unit.
fn path(name: &str) -> Option<PathBuf> {
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(&variable(name)?, home, variable).as_ref().into())
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn timeout(name: &str) -> Duration {
    let seconds = variable(name).and_then(|value| value.parse::<u32>().ok());
    seconds
        .filter(|&seconds| seconds > 0)
        .map_or(TIMEOUT, |seconds| Duration::from_secs(seconds.into()))
}
