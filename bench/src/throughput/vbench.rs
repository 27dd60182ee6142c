//! VBench's prompts: a user's file, or the public list.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pipeline_datasets::text;
use pipeline_stage::protocol::cache_folder;
use serde_json::Value;

use super::text_file;
use crate::progress::say;

const URL: &str = "https://raw.githubusercontent.com/Vchitect/VBench/master/prompts/prompts_per_dimension/subject_consistency.txt";
/// Names a mirror.
const URL_VARIABLE: &str = "PIPELINE_VBENCH_URL";
const FILE_NAME: &str = "vbench_subject_consistency.txt";
const TIMEOUT: Duration = Duration::from_secs(30);

/// Also returns the file that they came from. There is at least one.
pub(super) async fn prompts(path: Option<&Path>) -> Result<(Vec<String>, PathBuf)> {
    let path = match path {
        Some(path) => path.into(),
        None => public_list().await?,
    };
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let prompts = text_file::read(&path).and_then(|bytes| parse(&bytes, is_json));
    Ok((prompts.with_context(|| path.display().to_string())?, path))
}

fn parse(bytes: &[u8], is_json: bool) -> Result<Vec<String>> {
    let text = text::read(bytes)?;
    // A prompt too may start with a bracket.
    let start: String = text.chars().filter(|c| !c.is_whitespace()).take(2).collect();
    ensure!(
        start != "{\"",
        "expected a prompt on each line, or a JSON list; JSON Lines go to --request-manifest"
    );
    let prompts: Vec<String> = if is_json || ["[{", "[\"", "[]"].contains(&start.as_str()) {
        let entries: Vec<Value> = serde_json::from_str(&text).context("expected a JSON list")?;
        let prompt = |(number, entry): (usize, &Value)| {
            let prompt = [&entry["prompt_en"], &entry["prompt"], entry].into_iter();
            let prompt =
                prompt.filter_map(Value::as_str).map(str::trim).find(|prompt| !prompt.is_empty());
            prompt.map(String::from).with_context(|| format!("entry {number} has no prompt_en"))
        };
        (1..).zip(&entries).map(prompt).collect::<Result<_>>()?
    } else {
        text::lines(&text, 1).map(|(_, line)| line.trim().into()).collect()
    };
    ensure!(!prompts.is_empty(), "it has no prompts");
    Ok(prompts)
}

/// Our copy, or SGLang's, or else a new one.
async fn public_list() -> Result<PathBuf> {
    let folder = cache_folder().context("there is no home folder to keep VBench's prompts in")?;
    let ours = folder.join("pipeline").join(FILE_NAME);
    let theirs = std::env::home_dir().map(|home| home.join(".cache/sglang").join(FILE_NAME));
    if let Some(kept) = [ours.clone()].into_iter().chain(theirs).find(|path| path.is_file()) {
        return Ok(kept);
    }
    let url = std::env::var(URL_VARIABLE).unwrap_or(URL.into());
    say(&format!("Downloading VBench's prompts to {}", ours.display()));
    let bytes = download(&url).await.with_context(|| {
        format!("name a file of prompts with --dataset-path, since {url} can't be downloaded")
    })?;
    let keep = || {
        std::fs::create_dir_all(folder.join("pipeline"))?;
        let mut draft = tempfile::NamedTempFile::new_in(folder.join("pipeline"))?;
        draft.write_all(&bytes)?;
        anyhow::Ok(draft.persist(&ours)?)
    };
    keep().with_context(|| ours.display().to_string())?;
    Ok(ours)
}

async fn download(url: &str) -> Result<Vec<u8>> {
    let client = reqwest::Client::builder().timeout(TIMEOUT).build()?;
    let mut response = client.get(url).send().await?.error_for_status()?;
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend(chunk);
        ensure!(bytes.len() <= text_file::MAX_BYTES, "it is too large to be the list");
    }
    // A proxy or a network's sign-in page may answer in the host's place.
    ensure!(!parse(&bytes, false)?[0].starts_with('<'), "a web page came instead of the list");
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_and_json_give_the_same_prompts_and_damaged_json_is_not_text() {
        let json = r#" [ {"prompt_en": "[wide] a kite", "dimension": []}, " a boat"]"#;
        for text in ["[wide] a kite\n\n a boat \n", json] {
            assert_eq!(parse(text.as_bytes(), false).unwrap(), ["[wide] a kite", "a boat"]);
        }
        assert!((4..json.len()).all(|len| parse(&json.as_bytes()[..len], false).is_err()));
        for text in ["", " \n", "[]", r#"[{"id": 1}]"#, r#"{"prompt": "a kite"}"#] {
            assert!(parse(text.as_bytes(), false).is_err(), "{text}");
        }
    }
}
