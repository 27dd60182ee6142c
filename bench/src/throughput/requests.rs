//! What the benchmark asks of the model, from its flags and files.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use pipeline_operators::inference::{Prompt, Values};
use serde_json::Value;

use super::{Dataset, Options, manifest, profiles, text_file, vbench};
use crate::progress::say;

pub(super) const STEPS: &str = "num_inference_steps";
pub(super) const SIZE: [&str; 3] = ["width", "height", "num_frames"];
pub(super) const IMAGE: &str = "image_path";
const OUTPUTS: &str = "num_outputs_per_prompt";
/// What a request may set.
pub(super) const SETTINGS: [&str; 9] =
    [SIZE[0], SIZE[1], SIZE[2], "fps", "seed", "guidance_scale", STEPS, "negative_prompt", OUTPUTS];

/// SGLang's defaults, each by its name as a model's option, and as a request's setting.
const DEFAULTS: [(&str, &str, &str); 6] = [
    ("steps", STEPS, "20"),
    ("guidance_scale", "guidance_scale", "7.5"),
    ("width", "width", "32"),
    ("height", "height", "32"),
    ("num_frames", "num_frames", "1"),
    ("fps", "fps", "24"),
];
/// As usual, and with `--quick`.
const COUNTS: [usize; 2] = [10, 2];
const QUICK_STEPS: &str = "2";

pub(super) struct Requests {
    /// Each one's columns are all its settings.
    pub(super) all: Vec<Prompt>,
    /// Those of a request that gives none.
    pub(super) settings: Values,
    /// What the prompts were read from.
    pub(super) file: Option<PathBuf>,
    pub(super) manifest_sha256: Option<String>,
}

impl Requests {
    /// The flags that requests carry become mere default options to the model, which may read them in the rows.
    pub(super) async fn of(options: &mut Options) -> Result<Self> {
        let settings = take_settings(options)?;
        let count = COUNTS[usize::from(options.is_quick)];
        let count = if options.is_quick { count.max(options.batch_size) } else { count };
        let count = options.num_prompts.unwrap_or(count);
        let prompt = |index: usize, text, columns| Prompt {
            id: format!("request-{index:05}"),
            text,
            columns,
        };
        ensure!(
            options.profiles.is_none()
                || options.manifest.is_none() && options.dataset == Dataset::Random,
            "--random-request-config is for --dataset random, with no --request-manifest"
        );
        let (mut file, mut manifest_sha256) = (None, None);
        let mut all: Vec<Prompt> = match (&options.manifest, options.dataset) {
            (Some(path), _) => {
                let mut read = || {
                    let bytes = text_file::read(path)?;
                    manifest_sha256 = Some(text_file::sha256(&bytes));
                    file = Some(path.canonicalize().unwrap_or(path.clone()));
                    manifest::parse(&bytes)
                };
                read().with_context(|| path.display().to_string())?
            }
            (None, Dataset::Vbench) => {
                let (texts, path) = vbench::prompts(options.dataset_path.as_deref()).await?;
                file = Some(path);
                let texts = texts.into_iter().cycle().take(count).enumerate();
                texts.map(|(index, text)| prompt(index, text, Values::new())).collect()
            }
            (None, Dataset::Random) => {
                if options.dataset_path.is_some() {
                    say("warning: --dataset-path is read only with --dataset vbench");
                }
                let drawn = match &options.profiles {
                    Some(json) => profiles::draw(json, options.profile_seed, count)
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
            names.filter(|it| !SETTINGS.contains(it) && *it != IMAGE).collect();
        if !unknown.is_empty() && !options.model.is_python() {
            say(&format!(
                "warning: the model is given these settings, and may not know them: {unknown:?}"
            ));
        }
        for request in &mut all {
            // Null is the flag's value, and not the model's own default.
            let own = std::mem::replace(&mut request.columns, settings.clone());
            request.columns.extend(own.into_iter().filter(|(_, value)| !value.is_null()));
            // To a model, an empty cell is its default.
            if let Some(text) = request.columns.get_mut("negative_prompt").filter(|it| *it == "") {
                *text = " ".into();
            }
        }
        Ok(Self { all, settings, file, manifest_sha256 })
    }
}

fn take_settings(Options { model, seed, is_quick, .. }: &mut Options) -> Result<Values> {
    let mut settings =
        Values::from_iter([("seed".into(), (*seed).into()), (OUTPUTS.into(), 1.into())]);
    for (option, setting, default) in DEFAULTS {
        let default = if *is_quick && setting == STEPS { QUICK_STEPS } else { default };
        let by_setting = model.options.remove(setting);
        let text = model.options.remove(option).or(by_setting).unwrap_or(default.into());
        let number: serde_json::Number = text
            .parse()
            .ok()
            .with_context(|| format!("{option} must be a number, not {text:?}"))?;
        let is_float = setting == "guidance_scale";
        settings
            .insert(setting.into(), if is_float { number.as_f64().into() } else { number.into() });
        model.default_options.insert(option.into(), text);
    }
    if let Some((name, text)) = model.options.remove_entry("negative_prompt") {
        settings.insert(name.clone(), text.clone().into());
        model.default_options.insert(name, text);
    }
    Ok(settings)
}

/// The width, height and frames that it asks for, if they are whole numbers.
pub(super) fn size(request: &Prompt) -> Option<[u64; 3]> {
    let whole = |value: &Value| {
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
        (number.fract() == 0.0 && (1.0..=f64::from(1 << 20)).contains(&number))
            .then_some(number as u64)
    };
    let [width, height, frames] = SIZE.map(|name| whole(&request.columns[name]));
    Some([width?, height?, frames?])
}

/// Why it fails without reaching the model.
pub(super) fn skip_reason(request: &Prompt) -> Option<&'static str> {
    if request
        .columns
        .get(IMAGE)
        .is_some_and(|paths| paths.as_array().is_none_or(|it| !it.is_empty()))
    {
        return Some("it names an image, and this benchmark gives models only text");
    }
    (request.columns[OUTPUTS].as_f64() != Some(1.0)).then_some("num_outputs_per_prompt must be 1")
}
