//! The `pipeline run` command that runs a flow under a placement.

use anyhow::{Context, Result, bail};
use pipeline_audio::{Channel, Features};
use pipeline_flow::{
    Decoding, Flow, Input, Model, ModelPlacement, Output, Placement, Sink, Site, Source, StepSpec,
    Workers, preset,
};
use pipeline_stage::secrets::hide_command;
use serde_json::{Value, json};

use crate::keys::text_of;
use crate::models::SITE;
use crate::workers::cores;

/// The folder in the command for a flow that writes none, as a benchmark's does not.
const SOME_FOLDER: &str = "out";

/// A flag's long name and its value. Null and false give no flag, and true gives it no value.
type Setting = (&'static str, Value);

/// The command as a shell takes it, with `***` in place of any secret.
///
/// # Errors
/// If no flags can say the flow: its rows have no path, or it has a step that is no model.
pub fn run_command(flow: &Flow, placement: &Placement) -> Result<String> {
    let Input::Path(input) = &flow.source.input else {
        bail!("`pipeline run` needs rows that have a path");
    };
    let input = input.to_string_lossy();
    let input = if input.starts_with('-') { format!("./{input}") } else { input.into() };
    let mut words = vec!["pipeline".into(), "run".into(), input];
    let mut output = match &flow.sink {
        Sink::Shards(output) => (**output).clone(),
        _ => Output::new(SOME_FOLDER),
    };
    for step in &flow.steps {
        match step {
            StepSpec::Decode(features) => output.features = Some(features.clone()),
            StepSpec::Model(_) => {}
            StepSpec::Use { name, .. } => bail!("`pipeline run` has no flag for the step {name}"),
        }
    }
    add_flags(&mut words, output_settings(&output)?);
    add_input_flags(&mut words, &flow.source);
    add_model_flags(&mut words, flow, placement);
    if output.features.is_none() && flow.source.channel != Channel::Mean {
        add_flags(&mut words, [channel_setting(flow.source.channel)]);
    }
    add_flags(&mut words, placement_settings(flow, placement));
    Ok(shlex::try_join(hide_command(&words).iter().map(String::as_str))?)
}

fn add_flags<K: AsRef<str>>(
    words: &mut Vec<String>,
    settings: impl IntoIterator<Item = (K, Value)>,
) {
    for (key, value) in settings {
        let flag = format!("--{}", key.as_ref());
        match text_of(&value) {
            Some(text) if text.starts_with('-') => words.push(format!("{flag}={text}")),
            Some(text) => words.extend([flag, text]),
            None if value == true => words.push(flag),
            None => {}
        }
    }
}

/// The settings whose values are not the `usual` ones.
fn changed(settings: Vec<Setting>, usual: &[Setting]) -> Vec<Setting> {
    settings.into_iter().filter(|setting| !usual.contains(setting)).collect()
}

fn output_settings(output: &Output) -> Result<Vec<Setting>> {
    let list = |output: &Output| {
        vec![
            ("output", json!(output.folder.to_string_lossy())),
            ("format", json!(output.format)),
            ("audio-format", json!(output.audio_format)),
            ("embed-media", json!(output.embed_media)),
            ("where", json!(output.filter)),
            ("shard-rows", json!(output.shard_rows)),
        ]
    };
    let mut settings = changed(list(output), &list(&Output::new("")));
    if let Some(features) = &output.features {
        let named = feature_settings(features);
        settings.extend(named.context("the features are no preset's, so no command is shown")?);
        settings.retain(|(key, _)| *key != "sample-rate" || !output.keeps_model_rate);
    }
    Ok(settings)
}

/// `None` if they differ from every preset in more than their size, rate and channel.
fn feature_settings(features: &Features) -> Option<Vec<Setting>> {
    preset::names().find_map(|name| {
        let usual = preset::features(preset::named(name).ok()?);
        let mut changed = usual.clone().with_dim(features.dim()).ok()?;
        changed.sample_rate = features.sample_rate;
        changed.channel = features.channel;
        changed.max_length = features.max_length;
        let mut settings = vec![
            ("features", json!(name)),
            ("feature-dim", json!((features.dim() != usual.dim()).then(|| features.dim()))),
            ("sample-rate", features.sample_rate.map_or(json!("native"), Value::from)),
            ("max-length", json!(features.max_length)),
        ];
        settings
            .extend((features.channel != usual.channel).then(|| channel_setting(features.channel)));
        (changed == *features).then_some(settings)
    })
}

fn channel_setting(channel: Channel) -> Setting {
    ("channel", if let Channel::Index(index) = channel { json!(index) } else { json!("mean") })
}

fn add_input_flags(words: &mut Vec<String>, source: &Source) {
    let columns = &source.columns;
    let named = [
        ("audio-column", json!(columns.audio)),
        ("text-column", json!(columns.text)),
        ("id-column", json!(columns.id)),
    ];
    add_flags(words, named);
    // Each field of the options is the flag of the same name.
    if let Value::Object(options) = json!(columns.options) {
        add_flags(words, options.into_iter().map(|(name, value)| (name.replace('_', "-"), value)));
    }
    add_flags(words, source.voices.iter().map(|voice| ("voice", json!(voice.to_string_lossy()))));
}

/// What all the models have alike is a flag, and the rest is given with `--for`.
fn add_model_flags(words: &mut Vec<String>, flow: &Flow, placement: &Placement) {
    let mut each = Vec::new();
    for (index, model) in flow.models().enumerate() {
        add_flags(words, [("model", json!(model.name))]);
        each.push(model_settings(model, &placement.models.get(index).cloned().unwrap_or_default()));
    }
    let Some(first) = each.first() else { return };
    let is_shared =
        |setting: &Setting| setting.0 != SITE && each.iter().all(|own| own.contains(setting));
    add_flags(words, first.iter().filter(|setting| is_shared(setting)).cloned());
    for (index, settings) in each.iter().enumerate() {
        for (key, value) in settings.iter().filter(|setting| !is_shared(setting)) {
            let value = text_of(value).unwrap_or_default();
            words.extend(["--for".into(), index.to_string(), format!("{key}={value}")]);
        }
    }
    add_flags(words, [("seed", json!((flow.seed != 0).then_some(flow.seed)))]);
}

fn model_settings(model: &Model, placed: &ModelPlacement) -> Vec<Setting> {
    let list = |placed: &ModelPlacement| {
        let site = match &placed.site {
            Site::Auto => Value::Null,
            Site::Client => json!("client"),
            Site::Workers(workers) => json!(workers.join(",")),
        };
        vec![
            (SITE, site),
            ("device", json!(placed.device)),
            ("features-on", json!(placed.features_on_device.then_some("gpu"))),
            ("batch-size", json!(placed.batch_size)),
            ("batch-seconds", json!(placed.batch_seconds)),
            ("batch-tokens", json!(placed.batch_tokens)),
            ("max-wait", json!(placed.max_wait.as_millis() as u64)),
            ("replicas", json!(placed.replicas)),
            ("streams", json!(placed.streams)),
            ("model-timeout", json!(placed.timeout.as_secs_f64())),
        ]
    };
    let mut settings = Vec::from_iter(model.random_weights.then(|| ("weights", json!("random"))));
    settings.extend(model.precision.map(|precision| ("dtype", json!(precision))));
    settings.extend(
        model.options.iter().map(|(name, value)| ("option", json!(format!("{name}={value}")))),
    );
    settings.extend(changed(list(placed), &list(&ModelPlacement::default())));
    settings
}

fn placement_settings(flow: &Flow, placement: &Placement) -> Vec<Setting> {
    let mut settings = vec![("placement", json!(placement.mode))];
    match &placement.workers {
        Workers::Processes { count, threads_each, .. } => {
            let is_usual = *threads_each == cores().div_ceil((*count).max(1));
            settings.push(("workers", json!(count)));
            settings.push(("threads", json!((!is_usual).then_some(count * threads_each))));
        }
        Workers::Running { urls, credentials } => {
            let authority = credentials.authority.as_ref().map(|file| file.to_string_lossy());
            settings.push(("cluster", json!(urls.join(","))));
            settings.push(("tls-ca", json!(authority)));
        }
        Workers::Threads(threads) => settings.push(("threads", json!(threads))),
        _ => {}
    }
    let usual = Placement::default();
    if placement.mode.decoding == Decoding::Eager {
        settings.push(("max-cache", json!(placement.cache_limit)));
    }
    if flow.models().next().is_none() && placement.batch_size != usual.batch_size {
        settings.push(("batch-size", json!(placement.batch_size)));
    }
    if placement.outage_wait != usual.outage_wait {
        settings.push(("outage-wait", json!(placement.outage_wait.as_secs_f64())));
    }
    settings
}

#[cfg(test)]
mod tests {
    use pipeline_flow::Credentials;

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
        let expected = "pipeline run './-my clips' --output out --model a --model b \
            --option language=de --replicas 2 --for 0 option=api_key=*** --for 1 workers=1 \
            --for 1 batch-size=8 --placement eager_split --cluster a:1,b:1 --max-cache 1000";
        let command = run_command(&flow, &placement).unwrap();
        assert_eq!(shlex::split(&command), shlex::split(expected), "{command}");
    }

    #[test]
    fn features_are_named_by_their_preset() {
        let features = Features::lhotse().with_dim(40).unwrap();
        let source = Source::new(Input::Path("a.csv".into()));
        let flow = Flow::new(source, [StepSpec::Decode(features)], Sink::Rows);
        assert_eq!(
            run_command(&flow, &Placement::default()).unwrap(),
            "pipeline run a.csv --output out --features lhotse --feature-dim 40 --sample-rate 16000 --placement lazy_local"
        );
    }
}
