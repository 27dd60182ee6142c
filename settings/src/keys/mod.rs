//! The settings that were given to a command, by name, from wherever they came.

mod error;
mod reader;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

pub use self::error::KeyError;
pub(crate) use self::error::Spelling;
pub(crate) use self::reader::text_of;
use self::reader::{Fields, Reader};

/// The one setting whose values are merged by name, and may be given as a table.
pub(crate) const OPTION: &str = "option";

/// The key for a flow's steps, and the shorter one for those that are all models.
pub(crate) const STEP: &str = "step";
pub(crate) const MODEL: &str = "model";

/// Settings as they were given, with the command that says which there are.
#[derive(Clone)]
pub struct Keys {
    command: Command,
    pub(crate) spelling: Spelling,
    /// Each is under its flag's long name. That of a flag which may be repeated is a list.
    pub(crate) values: Map<String, Value>,
}

impl Keys {
    pub(crate) fn none(command: Command, spelling: Spelling) -> Self {
        Self { command, spelling, values: Map::new() }
    }

    /// The flags that were typed.
    pub fn of_flags(command: &Command, matches: &ArgMatches) -> Result<Self, KeyError> {
        let mut values = Map::new();
        for setting in settings(command) {
            let id = setting.get_id().as_str();
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            let key = key_of(setting);
            let raw = matches.get_raw(id).into_iter().flatten();
            let texts: Option<Vec<Value>> =
                raw.map(|word| word.to_str().map(Value::from)).collect();
            let mut texts =
                texts.ok_or_else(|| KeyError::Invalid(format!("{key} must be valid UTF-8")))?;
            let value = match setting.get_action() {
                ArgAction::SetTrue => true.into(),
                ArgAction::Append => texts.into(),
                _ => texts.pop().into(),
            };
            values.insert(key.into(), value);
        }
        merge_models_into_steps(&mut values, matches);
        Ok(Self { command: command.clone(), spelling: Spelling::Flag, values })
    }

    /// Python's keyword arguments, as a JSON object.
    pub fn of_keywords(command: &Command, json: &str) -> Result<Self, KeyError> {
        let table = serde_json::from_str(json)
            .map_err(|error| KeyError::Invalid(format!("a keyword is not valid UTF-8: {error}")))?;
        Self::of_table(command, table, Spelling::Keyword)
    }

    /// Null, an empty list, and false for a flag that takes no value, all give nothing.
    pub(crate) fn of_table(
        command: &Command,
        table: Map<String, Value>,
        spelling: Spelling,
    ) -> Result<Self, KeyError> {
        let mut keys = Self::none(command.clone(), spelling);
        for (name, value) in table {
            let setting = keys.setting_named(&name)?;
            let key = key_of(setting).to_string();
            let value = match setting.get_action() {
                _ if value.is_null() => continue,
                ArgAction::SetTrue if value == false => continue,
                ArgAction::Append => {
                    match items(setting, value).map_err(|error| error.named(&name))? {
                        none if none.is_empty() => continue,
                        some => some.into(),
                    }
                }
                _ => value,
            };
            if keys.values.insert(key, value).is_some() {
                return Err(KeyError::Invalid(format!("{name} is given twice, under two names")));
            }
        }
        Ok(keys)
    }

    /// A command that has the settings of `T` alone.
    pub fn command_of<T: Args>() -> Command {
        T::augment_args(Command::new("pipeline"))
    }

    /// Checks the settings, and fills a struct that has all of the command's, or some.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, KeyError> {
        let is_given = |setting: &&Arg| self.has(key_of(setting));
        for setting in settings(&self.command).filter(is_given) {
            let rivals = self.command.get_arg_conflicts_with(setting);
            if let Some(rival) = rivals.into_iter().find(is_given) {
                let [name, rival] = [setting, rival].map(|arg| self.spelling.of(key_of(arg)));
                return Err(KeyError::Invalid(format!("{name} cannot be used with {rival}")));
            }
        }
        T::deserialize(Reader { fields: self, value: Value::Null })
    }

    pub(crate) fn command(&self) -> &Command {
        &self.command
    }

    /// Whether the flag of this long name was given.
    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// Whether the command has a flag of this long name.
    pub(crate) fn knows(&self, key: &str) -> bool {
        self.setting_named(key).is_ok()
    }

    /// The long names of the flags that were given.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Takes each of these settings that `base` knows, in place of its own. Options are merged.
    pub(crate) fn override_in(&self, base: &mut Self) {
        for (key, value) in &self.values {
            if base.setting_named(key).is_err() {
                continue;
            }
            match (base.values.get_mut(key), value) {
                // Of two options with one name, the later wins.
                (Some(Value::Array(earlier)), Value::Array(later)) if key == OPTION => {
                    earlier.extend_from_slice(later);
                }
                _ => _ = base.values.insert(key.clone(), value.clone()),
            }
        }
    }

    pub(crate) fn setting_named(&self, name: &str) -> Result<&Arg, KeyError> {
        let key = name.replace('_', "-");
        let has_name = |setting: &&Arg| {
            key_of(setting) == key || setting.get_all_aliases().unwrap_or_default().contains(&&*key)
        };
        settings(&self.command).find(has_name).ok_or_else(|| {
            let known = settings(&self.command).map(|setting| self.spelling.of(key_of(setting)));
            KeyError::unknown(name, &Vec::from_iter(known))
        })
    }
}

impl Fields for Keys {
    fn field(&self, id: &str) -> (String, Value) {
        let Some(setting) = settings(&self.command).find(|setting| setting.get_id() == id) else {
            return (id.into(), Value::Null);
        };
        let default = || {
            let texts = setting.get_default_values().iter().map(|text| text.to_string_lossy());
            match setting.get_action() {
                ArgAction::Append => items(setting, texts.collect()).unwrap_or_default().into(),
                _ => texts.map(Value::from).next().into(),
            }
        };
        let key = key_of(setting);
        (self.spelling.of(key), self.values.get(key).cloned().unwrap_or_else(default))
    }
}

/// Where both `--model` and `--step` are typed, each is a step in its turn.
fn merge_models_into_steps(values: &mut Map<String, Value>, matches: &ArgMatches) {
    let (Some(Value::Array(models)), Some(Value::Array(steps))) =
        (values.get(MODEL), values.get(STEP))
    else {
        return;
    };
    let places = |id| matches.indices_of(id).into_iter().flatten();
    let models = places(MODEL).zip(models.iter().map(|name| json!({MODEL: name})));
    let all = BTreeMap::from_iter(models.chain(places(STEP).zip(steps.iter().cloned())));
    values.remove(MODEL);
    values.insert(STEP.into(), all.into_values().collect());
}

fn settings(command: &Command) -> impl Iterator<Item = &Arg> {
    let is_setting = |argument: &&Arg| {
        matches!(argument.get_action(), ArgAction::Set | ArgAction::Append | ArgAction::SetTrue)
    };
    command.get_arguments().filter(is_setting)
}

fn key_of(setting: &Arg) -> &str {
    setting.get_long().unwrap_or(setting.get_id().as_str())
}

/// The values of a setting that may have several.
fn items(setting: &Arg, value: Value) -> Result<Vec<Value>, KeyError> {
    let listed = match value {
        Value::Array(items) => items,
        Value::Object(options) if key_of(setting) == OPTION => {
            return options.iter().map(|(name, value)| option(name, value)).collect();
        }
        one => vec![one],
    };
    let split = |item: Value| match (item.as_str(), setting.get_value_delimiter()) {
        (Some(text), Some(delimiter)) => text.split(delimiter).map(Value::from).collect(),
        _ => vec![item],
    };
    Ok(listed.into_iter().flat_map(split).collect())
}

/// A model gets every option as text, and a list as its items with commas between them.
fn option(name: &str, value: &Value) -> Result<Value, KeyError> {
    let text = match value {
        Value::Bool(truth) => Some(truth.to_string()),
        Value::Array(items) => {
            items.iter().map(text_of).collect::<Option<Vec<_>>>().map(|texts| texts.join(","))
        }
        other => text_of(other),
    };
    let cause = || KeyError::Value(format!("{name} must be text, a number, true or false"));
    Ok(format!("{name}={}", text.ok_or_else(cause)?).into())
}
