//! What the benchmark asks of the model, from its flags and files.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, ValueHint};
use pipeline_flow::Prompt;
use pipeline_operators::ModelSpec;
use pipeline_stage::protocol::Values;
use serde::Deserialize;

use super::settings::{IMAGE, SETTINGS};
use super::{manifest, profiles, text_file, vbench};
use crate::progress::say;

#[derive(Clone, Copy, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Dataset {
    Random,
    Vbench,
}

#[derive(Args, Deserialize)]
#[command(next_help_heading = "Workload")]
#[group(skip)]
pub(super) struct RequestFlags {
    /// Numbered prompts, or VBench's
    #[arg(long, value_name = "NAME", default_value = "random")]
    dataset: Dataset,
    /// For vbench, a prompt on each line, or VBench's JSON [default: its public list, downloaded once]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    dataset_path: Option<String>,
    /// Kinds of request to draw from, such as '[{"weight": 3, "width": 64}, {"weight": 1, "width": 256}]'
    #[arg(long, value_name = "JSON")]
    random_request_config: Option<String>,
    /// Seeds that draw
    #[arg(long, value_name = "N", default_value = "42")]
    random_request_seed: i64,
    /// A request on each line, as JSON, in place of the dataset
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    request_manifest: Option<String>,
}

/// As in SGLang, an empty path is none, and `~` is the home folder.
pub(super) fn path(typed: &Option<String>) -> Option<PathBuf> {
    let path = PathBuf::from(typed.as_ref().filter(|path| !path.is_empty())?);
    let at_home = || Some(std::env::home_dir()?.join(path.strip_prefix("~").ok()?));
    Some(at_home().unwrap_or(path))
}

pub(super) struct Requests {
    /// Each one's columns are all its settings.
    pub(super) all: Arc<[Prompt]>,
    /// What the prompts were read from.
    pub(super) file: Option<PathBuf>,
    /// It is there only if that file is a manifest.
    pub(super) manifest_sha256: Option<String>,
}

impl RequestFlags {
    pub(super) fn dataset_name(&self) -> &'static str {
        if self.dataset == Dataset::Random { "random" } else { "vbench" }
    }

    /// So many requests, unless a manifest lists them. They have `settings` where they give none.
    pub(super) async fn read(
        &self,
        count: usize,
        settings: &Values,
        model: &ModelSpec,
    ) -> Result<Requests> {
        let manifest = path(&self.request_manifest);
        let dataset_path = path(&self.dataset_path);
        let profiles = self.random_request_config.as_ref().filter(|json| !json.is_empty());
        ensure!(
            profiles.is_none() || manifest.is_none() && self.dataset == Dataset::Random,
            "--random-request-config is for --dataset random, with no --request-manifest"
        );
        let prompt = |index: usize, text, columns| Prompt {
            id: format!("request-{index:05}"),
            text,
            columns,
        };
        let mut file = None;
        let mut manifest_sha256 = None;
        let mut all: Vec<Prompt> = match (manifest, self.dataset) {
            (Some(path), _) => {
                let named = || path.display().to_string();
                let bytes = text_file::read(&path).with_context(named)?;
                manifest_sha256 = Some(text_file::sha256(&bytes));
                file = Some(path.canonicalize().unwrap_or(path.clone()));
                manifest::parse(&bytes).with_context(named)?
            }
            (None, Dataset::Vbench) => {
                let (texts, path) = vbench::prompts(dataset_path.as_deref()).await?;
                file = Some(path);
                let texts = texts.into_iter().cycle().take(count).enumerate();
                texts.map(|(index, text)| prompt(index, text, Values::new())).collect()
            }
            (None, Dataset::Random) => {
                if dataset_path.is_some() {
                    say("warning: --dataset-path is read only with --dataset vbench");
                }
                let drawn = match profiles {
                    Some(json) => profiles::draw(json, self.random_request_seed, count)
                        .context("--random-request-config")?,
                    None => vec![Values::new(); count],
                };
                let text =
                    |index| format!("Random prompt {index} for benchmarking diffusion models");
                let drawn = drawn.into_iter().enumerate();
                drawn.map(|(index, own)| prompt(index, text(index), own)).collect()
            }
        };
        let names = all.iter().flat_map(|request| request.columns.keys().map(String::as_str));
        let unknown: BTreeSet<_> =
            names.filter(|name| !SETTINGS.contains(name) && *name != IMAGE).collect();
        if !unknown.is_empty() && !model.is_python() {
            say(&format!(
                "warning: the model is given these settings, and may not know them: {unknown:?}"
            ));
        }
        for request in &mut all {
            // Null is the flag's value, and not the model's own default.
            let own = std::mem::replace(&mut request.columns, settings.clone());
            request.columns.extend(own.into_iter().filter(|(_, value)| !value.is_null()));
            // To a model, an empty cell is its default.
            if let Some(text) =
                request.columns.get_mut("negative_prompt").filter(|text| *text == "")
            {
                *text = " ".into();
            }
        }
        Ok(Requests { all: all.into(), file, manifest_sha256 })
    }
}
