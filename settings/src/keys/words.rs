//! Settings as a command line, for a summary or a record to show. Nothing parses it again.

use clap::ArgAction;
use serde_json::Value;

use super::{Keys, key_of, option, settings, text_of};

impl Keys {
    /// The flags and arguments that would give these settings, secrets included.
    pub fn words(&self) -> Vec<String> {
        let mut flags = Vec::new();
        let mut arguments = Vec::new();
        for setting in settings(&self.command) {
            let key = key_of(setting);
            let Some(value) = self.values.get(key) else { continue };
            for (index, item) in listed(value).iter().enumerate() {
                match item {
                    _ if matches!(setting.get_action(), ArgAction::SetTrue) => {
                        flags.push(format!("--{key}"));
                    }
                    _ if setting.is_positional() => arguments.extend(["--".into(), shown(item)]),
                    Value::Object(model) => {
                        flags.extend(model.get(key).map(|name| format!("--{key}={}", shown(name))));
                        let own = model.iter().filter(|(name, _)| *name != key);
                        for pair in own.flat_map(|(name, value)| pairs(name, value)) {
                            flags.extend(["--for".into(), index.to_string(), pair]);
                        }
                    }
                    _ => flags.push(format!("--{key}={}", shown(item))),
                }
            }
        }
        [flags, arguments].concat()
    }
}

/// What `--for` takes for one of a model's own settings.
fn pairs(key: &str, value: &Value) -> Vec<String> {
    let texts = match value {
        Value::Null => Vec::new(),
        Value::Object(options) => {
            let options = options.iter().filter_map(|(name, value)| option(name, value).ok());
            options.map(|option| shown(&option)).collect()
        }
        _ if key == super::OPTION => listed(value).iter().map(shown).collect(),
        _ => vec![Vec::from_iter(listed(value).iter().map(shown)).join(",")],
    };
    texts.iter().map(|text| format!("{key}={text}")).collect()
}

fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn shown(value: &Value) -> String {
    text_of(value).unwrap_or_else(|| value.to_string())
}
