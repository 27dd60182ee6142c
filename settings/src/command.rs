//! Settings as a command line, for people to read or copy. The program parses none of these.

use anyhow::{Result, ensure};
use pipeline_audio::Channel;
use pipeline_flow::{
    Decoding, Flow, Model, ModelPlacement, Placement, Sink, Site, Source, StepSpec, Workers,
};
use pipeline_stage::secrets::hide_command;
use serde_json::{Map, Value, json};

use crate::keys::{Keys, STEP, Spelling, text_of};
use crate::models::{ModelEntry, SITE};
use crate::steps::StepEntry;
use crate::workers::cores;

/// A flag's long name and its value. Null and false give no flag, and a list repeats it.
type Setting = (String, Value);

/// The flags and the input that would give these settings, secrets included.
pub fn words_of(keys: &Keys) -> Vec<String> {
    words(keys.values.clone())
}

/// The `pipeline run` command that writes the rows of a benchmark's flow to the folder `out`, as
/// a shell takes it, with `***` in place of any secret.
///
/// # Errors
/// Unless the flow takes an input's rows through steps that a job can have, and ends in [`Sink::Rows`].
pub fn run_command(flow: &Flow, placement: &Placement) -> Result<String> {
    let suits_a_job = !flow.steps.iter().any(|step| matches!(step, StepSpec::Decode(_)));
    let paths = flow.source.input.paths();
    ensure!(
        suits_a_job && !paths.is_empty() && matches!(flow.sink, Sink::Rows),
        "only a job's steps over an input can be shown as a command"
    );
    let inputs = paths.iter().map(|path| path.to_string_lossy()).collect();
    let mut settings = table([("input", inputs), ("output", json!("out"))]);
    settings.extend(source_settings(&flow.source));
    settings.extend(placement_settings(placement));
    settings.extend(chain_settings(flow, placement));
    let command = [vec!["pipeline".into(), "run".into()], words(settings)].concat();
    Ok(shlex::try_join(hide_command(&command).iter().map(String::as_str))?)
}

fn words(settings: impl IntoIterator<Item = Setting>) -> Vec<String> {
    let mut words = Vec::new();
    for (key, value) in settings {
        let flag = format!("--{key}");
        for (index, item) in listed(&value).iter().enumerate() {
            let text = shown(item);
            match item {
                Value::Bool(_) if key == "snip-edges" => words.extend([flag.clone(), text]),
                Value::Null | Value::Bool(false) => {}
                Value::Bool(true) => words.push(flag.clone()),
                Value::Object(_) if key == STEP => words.extend([flag.clone(), step_text(item)]),
                Value::Object(_) => words.extend(model_words(index, item)),
                _ if key == "input" && text.starts_with('-') => {
                    words.insert(index, format!("./{text}"))
                }
                _ if key == "input" => words.insert(index, text),
                _ if text.starts_with('-') => words.push(format!("{flag}={text}")),
                _ => words.extend([flag.clone(), text]),
            }
        }
    }
    words
}

/// `model` is a table, which has been checked, of the chain's model number `index`.
fn model_words(index: usize, model: &Value) -> Vec<String> {
    let Ok(entry) = ModelEntry::of_value(model.clone(), Spelling::Key) else { return Vec::new() };
    let mut words = vec!["--model".into(), entry.name];
    for (key, value) in &entry.own.values {
        let texts = Vec::from_iter(listed(value).iter().map(shown));
        for text in if key == SITE { vec![texts.join(",")] } else { texts } {
            words.extend(["--for".into(), index.to_string(), format!("{key}={text}")]);
        }
    }
    words
}

/// `step` is a table, which has been checked.
fn step_text(step: &Value) -> String {
    StepEntry::of_value(step.clone(), Spelling::Key).map(|step| step.text()).unwrap_or_default()
}

fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn shown(value: &Value) -> String {
    text_of(value).unwrap_or_else(|| value.to_string())
}

fn table<const N: usize>(settings: [(&str, Value); N]) -> Vec<Setting> {
    settings.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

fn source_settings(source: &Source) -> Vec<Setting> {
    let channel = if let Channel::Index(index) = source.channel { Some(index) } else { None };
    let mut settings = table([
        ("audio-column", json!(source.columns.audio)),
        ("text-column", json!(source.columns.text)),
        ("id-column", json!(source.columns.id)),
        ("channel", json!(channel)),
        ("voice", source.voices.iter().map(|voice| voice.to_string_lossy()).collect()),
    ]);
    // Each field of the options is the flag of the same name.
    if let Value::Object(options) = json!(source.columns.options) {
        settings.extend(options.into_iter().map(|(name, value)| (name.replace('_', "-"), value)));
    }
    settings
}

fn placement_settings(placement: &Placement) -> Vec<Setting> {
    let workers = match &placement.workers {
        Workers::Processes { count, threads_each, .. } => {
            let is_usual = *threads_each == cores().div_ceil((*count).max(1));
            let threads = (!is_usual).then_some(count * threads_each);
            table([("workers", json!(count)), ("threads", json!(threads))])
        }
        Workers::Running { urls, credentials } => {
            let authority = credentials.authority.as_ref().map(|file| file.to_string_lossy());
            table([("cluster", json!(urls.join(","))), ("tls-ca", json!(authority))])
        }
        Workers::Threads(threads) => table([("threads", json!(threads))]),
        _ => Vec::new(),
    };
    let limit = placement.cache_limit.filter(|_| placement.mode.decoding == Decoding::Eager);
    [table([("placement", json!(placement.mode))]), workers, table([("max-cache", json!(limit))])]
        .concat()
}

/// What all the models have alike is a flag, and the rest is each one's own.
fn chain_settings(flow: &Flow, placement: &Placement) -> Vec<Setting> {
    let placed = |index: usize| placement.models.get(index).cloned().unwrap_or_default();
    let models =
        flow.models().enumerate().map(|(index, model)| model_settings(model, &placed(index)));
    let models = Vec::from_iter(models);
    let is_shared = |setting: &Setting| {
        !["model", SITE].contains(&setting.0.as_str())
            && models.iter().all(|model| model.contains(setting))
    };
    let mut settings = models.first().cloned().unwrap_or_default();
    settings.retain(is_shared);
    let mut own = models.iter().map(|model| {
        Value::from(Map::from_iter(model.iter().filter(|setting| !is_shared(setting)).cloned()))
    });
    let seed = (flow.seed != 0).then_some(flow.seed);
    settings.extend(table([("seed", json!(seed))]));
    let mut listed = |step: &StepSpec| match step {
        StepSpec::Model(_) => own.next().unwrap_or_default(),
        other => StepEntry::Other(other.clone()).into_value(),
    };
    let key = if models.len() == flow.steps.len() { "model" } else { STEP };
    settings.push((key.into(), flow.steps.iter().map(&mut listed).collect()));
    settings
}

fn model_settings(model: &Model, placed: &ModelPlacement) -> Vec<Setting> {
    let usual = ModelPlacement::default();
    let site = match &placed.site {
        Site::Auto => Value::Null,
        Site::Client => json!("client"),
        Site::Workers(workers) => json!(workers),
    };
    let max_wait = (placed.max_wait != usual.max_wait).then_some(placed.max_wait.as_millis());
    let timeout = (placed.timeout != usual.timeout).then_some(placed.timeout.as_secs_f64());
    table([
        ("model", json!(model.name)),
        ("weights", json!(model.random_weights.then_some("random"))),
        ("dtype", json!(model.precision)),
        ("option", model.options.iter().map(|(name, value)| format!("{name}={value}")).collect()),
        (SITE, site),
        ("device", json!((placed.device != usual.device).then_some(placed.device))),
        ("features-on", json!(placed.features_on_device.then_some("gpu"))),
        ("batch-size", json!(placed.batch_size)),
        ("batch-seconds", json!(placed.batch_seconds)),
        ("batch-tokens", json!(placed.batch_tokens)),
        ("replicas", json!(placed.replicas)),
        ("streams", json!(placed.streams)),
        ("max-wait", json!(max_wait)),
        ("model-timeout", json!(timeout)),
    ])
}

#[cfg(test)]
mod tests {
    use pipeline_flow::{Credentials, Input};

    use super::*;
    use crate::keys::tests::typed;
    use crate::models::ModelFlags;

    #[test]
    fn a_chain_is_quoted_with_shared_flags_once_and_no_secret() {
        let flags = typed::<ModelFlags>(
            "--model a --model b --language de --for a option=api_key=hunter2 --for b workers=1 \
             --for b batch-size=8",
        );
        let flags: ModelFlags = flags.read().unwrap();
        let chain = flags.chain_or("", |spec| spec.replicas = Some(2)).unwrap();
        let source = Source::new(Input::Path("-my clips".into()));
        let flow = Flow::new(source, chain.steps(), Sink::Rows);
        let credentials = Credentials::with_token(Some("hunter2".into()));
        let urls = vec!["a:1".into(), "b:1".into()];
        let mut placement = Placement::new(Workers::Running { urls, credentials });
        placement.mode = "eager_split".parse().unwrap();
        placement.cache_limit = Some(1000);
        placement.models = chain.placements();
        let expected = "pipeline run './-my clips' --output out --placement eager_split \
            --cluster a:1,b:1 --max-cache 1000 --replicas 2 \
            --model a --for 0 option=api_key=*** --for 0 option=language=de \
            --model b --for 1 batch-size=8 --for 1 option=language=de --for 1 workers=1";
        let command = run_command(&flow, &placement).unwrap();
        assert_eq!(shlex::split(&command), shlex::split(expected), "{command}");
    }
}
