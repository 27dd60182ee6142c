//! `--request-manifest`: a JSON object on each line, and each a request.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use pipeline_datasets::text;
use pipeline_flow::Prompt;
use pipeline_stage::protocol::Values;
use serde_json::Value;

use super::settings::{IMAGE, SETTINGS};

/// What `sampling_params` may not set.
const RESERVED: [&str; 7] = [
    IMAGE,
    "output_file_name",
    "output_path",
    "prompt",
    "request_id",
    "return_file_paths_only",
    "save_output",
];

/// Each has only the settings that its line gives.
pub(super) fn parse(bytes: &[u8]) -> Result<Vec<Prompt>> {
    let text = text::read(bytes)?;
    let mut ids = HashSet::new();
    let request = |(number, line)| {
        let request = request(number, line).with_context(|| format!("line {number}"))?;
        ensure!(
            ids.insert(request.id.clone()),
            "line {number}: the request_id {:?} is taken",
            request.id
        );
        Ok(request)
    };
    let requests = text::lines(&text, 1).map(request).collect::<Result<Vec<_>>>()?;
    ensure!(!requests.is_empty(), "it has no requests");
    Ok(requests)
}

fn request(number: u64, line: &str) -> Result<Prompt> {
    let mut fields: Values = serde_json::from_str(line).map_err(|error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        anyhow::anyhow!("expected one JSON object on the line: {cause:.200}")
    })?;
    let text = match fields.remove("prompt") {
        Some(Value::String(text)) if !text.trim().is_empty() => text,
        _ => bail!("it needs a `prompt` that is text, and not empty"),
    };
    let id = match fields.remove("request_id") {
        None => format!("request-{number:05}"),
        Some(Value::String(id)) if !id.is_empty() => id,
        Some(_) => bail!("its `request_id` must be text, and not empty"),
    };
    let mut columns = match fields.remove("sampling_params") {
        None => Values::new(),
        Some(Value::Object(settings)) => settings,
        Some(_) => bail!("its `sampling_params` must be an object"),
    };
    if let Some(name) = RESERVED.iter().find(|&&name| columns.contains_key(name)) {
        bail!("its `sampling_params` can't set {name}");
    }
    columns.extend(fields.remove("image_paths").map(|paths| (IMAGE.into(), paths)));
    if let Some(name) = fields.keys().find(|name| !SETTINGS.contains(&name.as_str())) {
        bail!(
            "{name:?} is no field of a request, which has prompt, request_id, sampling_params, {}",
            SETTINGS.join(", ")
        );
    }
    columns.append(&mut fields);
    Ok(Prompt { id, text, columns })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_overrides_sampling_params_and_ids_count_blank_lines() {
        let text = r#"
{"prompt": "a", "width": 64, "sampling_params": {"width": 48, "seed": 1}}"#;
        let [request] = &parse(text.as_bytes()).unwrap()[..] else { panic!() };
        assert_eq!(request.id, "request-00002");
        assert_eq!(
            Value::from(request.columns.clone()),
            serde_json::json!({"width": 64, "seed": 1})
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        for line in [
            "[]",
            r#"{"prompt": "a""#,
            r#"{"prompt": " "}"#,
            r#"{"prompt": "a", "size": 1}"#,
            r#"{"prompt": "a", "request_id": "request-00001"}"#,
            r#"{"prompt": "a", "request_id": 2}"#,
            r#"{"prompt": "a", "sampling_params": {"output_path": "x"}}"#,
        ] {
            let error = parse(format!("{{\"prompt\": \"a\"}}\n{line}").as_bytes()).unwrap_err();
            assert!(error.to_string().starts_with("line 2"), "{line}");
        }
    }
}
