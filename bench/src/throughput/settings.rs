//! The settings that a request carries.

use anyhow::{Context, Result};
use pipeline_flow::Prompt;
use pipeline_operators::ModelSpec;
use pipeline_stage::protocol::Values;
use serde_json::Value;

pub(super) const STEPS: &str = "num_inference_steps";
pub(super) const SIZE: [&str; 3] = ["width", "height", "num_frames"];
pub(super) const IMAGE: &str = "image_path";
pub(super) const OUTPUTS: &str = "num_outputs_per_prompt";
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

/// The settings of a request that gives none. They become mere default options to the model, which
/// may read them in the rows.
pub(super) fn take_from(model: &mut ModelSpec, seed: u64) -> Result<Values> {
    let mut settings =
        Values::from_iter([("seed".into(), seed.into()), (OUTPUTS.into(), 1.into())]);
    for (option, setting, default) in DEFAULTS {
        let default = model.default_options.get(option).map_or(default, String::as_str);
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

/// The width, height and frames that a request asks for, if they are whole numbers.
pub(super) fn size(settings: &Values) -> Option<[u64; 3]> {
    let whole = |value: &Value| {
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
        (number.fract() == 0.0 && (1.0..=f64::from(1 << 20)).contains(&number))
            .then_some(number as u64)
    };
    let [width, height, frames] = SIZE.map(|name| whole(&settings[name]));
    Some([width?, height?, frames?])
}

/// Why it fails without reaching the model.
pub(super) fn skip_reason(request: &Prompt) -> Option<&'static str> {
    if request
        .columns
        .get(IMAGE)
        .is_some_and(|paths| paths.as_array().is_none_or(|paths| !paths.is_empty()))
    {
        return Some("it names an image, and this benchmark gives models only text");
    }
    (request.columns[OUTPUTS].as_f64() != Some(1.0)).then_some("num_outputs_per_prompt must be 1")
}
