//! Writes settings into a job file, and keeps the rest of its text.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pipeline_datasets::text::MARK;
use pipeline_stage::secrets::hide_option;
use serde_json::{Map, Value};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table};

use super::paths::{replace, resolve_all};
use super::read::is_job_file;
use crate::keys::{Keys, MODEL, OPTION, STEP, text_of};
use crate::steps::{StepEntry, StepFlags};

/// These say how one command is run, and are no part of the job.
pub const PASSING: [&str; 11] = [
    "tune",
    "save",
    "dry-run",
    "json",
    "overwrite",
    "retry-errors",
    "accept-changes",
    "verify",
    "report",
    "trace",
    "trace-limit",
];

/// The file that a job is saved in.
pub struct Destination {
    /// Where it is.
    pub path: PathBuf,
    /// The job's own file. With none, the job is what was typed.
    source: Option<PathBuf>,
    is_new: bool,
}

impl Destination {
    /// `save` if there is one, which must be new, or else the job's own file.
    pub fn choose(source: Option<&Path>, save: Option<&Path>) -> Result<Option<Self>> {
        let Some(path) = save.or(source) else { return Ok(None) };
        let is_new = source.is_none_or(|file| file.canonicalize().ok() != path.canonicalize().ok());
        let check = || {
            ensure!(path.symlink_metadata().is_err(), "it exists, and is not this job's file");
            ensure!(is_job_file(path), "a job file's name must end in .toml");
            folder_of(path)
        };
        is_new.then(check).transpose().with_context(|| format!("--save {}", path.display()))?;
        Ok(Some(Self { path: path.into(), source: source.map(PathBuf::from), is_new }))
    }

    /// Writes the job with `settings` in place of its own, whole or not at all.
    ///
    /// Typed options that hold secrets are left out. It returns the flags that give them.
    pub fn write(&self, typed: &Keys, settings: &[(&str, Value)]) -> Result<Vec<String>> {
        let write = || -> Result<_> {
            let (typed_text, secret_flags) = text_without_secrets(typed)?;
            let text = self.source.as_ref().map_or(Ok(typed_text), fs::read_to_string)?;
            let origin = folder_of(self.source.as_deref().unwrap_or(Path::new("job.toml")))?;
            let is_moved = origin != folder_of(&self.path)?;
            self.replace(&edited(&text, |job| {
                set_all(job, settings);
                if is_moved {
                    resolve_all(job, &origin.join("job.toml"));
                }
            })?)?;
            Ok(secret_flags)
        };
        write().with_context(|| format!("can't write {}", self.path.display()))
    }

    fn replace(&self, text: &str) -> Result<()> {
        // A link stays a link.
        let path = if self.is_new { self.path.clone() } else { self.path.canonicalize()? };
        // The job's own file may hold a secret, so a copy is no easier to read than it is.
        let mode = match &self.source {
            Some(source) => source.metadata()?.permissions().mode() & 0o666 | 0o600,
            None => 0o666,
        };
        let mut draft = (tempfile::Builder::new().prefix(".job-"))
            .permissions(fs::Permissions::from_mode(mode))
            .tempfile_in(folder_of(&path)?)?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        if self.is_new {
            draft.persist_noclobber(&path)?;
        } else {
            let permissions = path.metadata()?.permissions();
            ensure!(!permissions.readonly(), "it is read-only");
            draft.as_file().set_permissions(permissions)?;
            draft.persist(&path)?;
        }
        Ok(())
    }
}

fn folder_of(path: &Path) -> Result<PathBuf> {
    let folder = std::path::absolute(path)?.with_file_name("");
    folder.canonicalize().with_context(|| folder.display().to_string())
}

/// The library writes neither a byte order mark nor CRLF, so those are put back here.
fn edited(whole: &str, edit: impl FnOnce(&mut Table)) -> Result<String> {
    let text = whole.trim_start_matches(MARK);
    let mark = &whole[..whole.len() - text.len()];
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    // The library's error quotes the line, which may hold a secret.
    let mut job: DocumentMut = text.replace("\r\n", "\n").parse().ok().context("it is no TOML")?;
    edit(&mut job);
    Ok(format!("{mark}{}", job.to_string().replace('\n', newline)))
}

/// Replaces each key's value, however the key is spelled, or else adds it.
fn set_all(job: &mut Table, settings: &[(&str, Value)]) {
    for (key, value) in settings {
        let name = job.iter().map(|(name, _)| name).find(|name| name.replace('_', "-") == *key);
        let name = name.unwrap_or(key).to_string();
        match job.get_mut(&name).and_then(Item::as_value_mut) {
            Some(old) => replace(old, toml_of(value)),
            None => _ = job.insert(&name, toml_of(value).into()),
        }
    }
}

/// A flag's value is text, but a whole number reads better without quotes.
fn toml_of(value: &Value) -> toml_edit::Value {
    match value {
        Value::Bool(truth) => (*truth).into(),
        Value::Array(items) => items.iter().map(toml_of).collect(),
        _ => {
            let text = text_of(value).unwrap_or_default();
            let number = text.parse::<i64>().ok().filter(|number| number.to_string() == text);
            number.map_or_else(|| text.into(), Into::into)
        }
    }
}

/// A step that is no model. Its values keep their types, since no flag reads them.
fn step_table(step: StepEntry) -> Result<Table> {
    fn exact(value: &Value) -> toml_edit::Value {
        match value {
            Value::String(text) => text.into(),
            Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().into(),
            Value::Array(items) => items.iter().map(exact).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, value)| (key.as_str(), exact(value))).collect()
            }
            other => toml_of(other),
        }
    }
    let value = step.into_value();
    let mut keys = Vec::from_iter(value.as_object().into_iter().flatten());
    keys.sort_by_key(|(key, _)| *key != "use");
    let mut table = Table::new();
    for (key, value) in keys {
        let is_secret =
            value.as_str().is_some_and(|text| key != "where" && hide_option(key, text) != text);
        ensure!(!is_secret, "a step's {key} looks like a secret, so write the job's file yourself");
        table.insert(key, exact(value).into());
    }
    Ok(table)
}

/// The typed job as a file, and the flags for the options that were left out of it.
fn text_without_secrets(typed: &Keys) -> Result<(String, Vec<String>)> {
    let mut secret_flags = Vec::new();
    let mut fill = |table: &mut Table, mut keys: Map<String, Value>, flag: &str| {
        if let Some(Value::Array(options)) = keys.get_mut(OPTION) {
            options.retain(|option| match option.as_str().and_then(|text| text.split_once('=')) {
                Some((name, value)) if hide_option(name, value) != value => {
                    secret_flags.push(format!("{flag}{name}=…"));
                    false
                }
                _ => true,
            });
        }
        table.extend(keys.iter().map(|(key, value)| (key.as_str(), toml_of(value))));
    };
    let mut keys = typed.values.clone();
    keys.retain(|key, _| {
        !PASSING.contains(&key.as_str()) && ![MODEL, STEP, "for"].contains(&key.as_str())
    });
    if let Some([only]) = keys.get("input").and_then(Value::as_array).map(Vec::as_slice) {
        keys.insert("input".into(), only.clone());
    }
    let mut job = DocumentMut::new();
    fill(&mut job, keys, "--option ");
    let mut steps = ArrayOfTables::new();
    let mut models = 0;
    for entry in typed.read::<StepFlags>()?.entries()? {
        match entry {
            StepEntry::Model(model) => {
                let mut step = Table::from_iter([(MODEL, model.name)]);
                fill(&mut step, model.own.values, &format!("--for {models} option="));
                steps.push(step);
                models += 1;
            }
            other => steps.push(step_table(other)?),
        }
    }
    job.insert(STEP, Item::ArrayOfTables(steps));
    Ok((job.to_string(), secret_flags))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::job_file::read::plain_table;
    use crate::keys::tests::typed;

    fn parsed(text: &str) -> Map<String, Value> {
        plain_table(text.parse::<DocumentMut>().unwrap().into_table().into_inline_table())
    }

    #[test]
    fn any_mix_of_lines_keeps_its_comments_and_other_values() {
        let lines = [
            "# batch-size = 1",
            "input = 'a # b.csv'   # why",
            "batch_size   =  4 # small",
            "where = \"\"\"\nstreams = 3\n[x]\"\"\"",
            "model = [\n  'é', # first\n  'b',\n]",
            "",
            "[option] # last\nstreams = 9",
            "[[step]]\nbatch-size = 7",
        ];
        let settings = [("batch-size", json!(64)), ("streams", json!(2))];
        let with_settings = |text: &str| edited(text, |job| set_all(job, &settings)).unwrap();
        for (choice, newline) in (0..1 << lines.len()).flat_map(|n| [(n, "\n"), (n, "\r\n")]) {
            let chosen = (0..lines.len()).filter(|at| choice >> at & 1 == 1).map(|at| lines[at]);
            let old = chosen.collect::<Vec<_>>().join("\n").replace('\n', newline);
            let marked = with_settings(&format!("{MARK}{old}"));
            let new = marked.strip_prefix(MARK).unwrap();
            let mut expected = parsed(&old);
            let key = if expected.contains_key("batch_size") { "batch_size" } else { "batch-size" };
            expected.extend([(key.into(), json!(64)), ("streams".into(), 2.into())]);
            assert_eq!(parsed(new), expected, "{new}");
            assert!(!old.contains('\r') || !new.replace("\r\n", "").contains('\n'), "{new:?}");
            let mut kept = new.lines();
            let old = old.replace("=  4", "=  64");
            assert!(old.lines().all(|line| kept.any(|found| found == line)), "{new}");
            assert_eq!(with_settings(new), new);
        }
    }

    #[test]
    fn typed_steps_are_saved_in_their_order_and_with_their_types() {
        let flags = "--step 'vad min-seconds=2.5 passes=2' --model m --step 'set n = 7, t = lower(text)' \
            --step 'where n > 1' --step 'select n'";
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("job.toml");
        let destination = Destination::choose(None, Some(&path)).unwrap().unwrap();
        destination.write(&typed::<StepFlags>(flags), &[]).unwrap();
        let steps = json!([
            {"use": "vad", "min-seconds": 2.5, "passes": 2},
            {"model": "m"},
            {"set": {"n": "7", "t": "lower(text)"}},
            {"where": "n > 1"},
            {"select": ["n"]},
        ]);
        assert_eq!(parsed(&fs::read_to_string(path).unwrap())["step"], steps);
    }

    #[test]
    fn a_typed_chain_is_saved_as_steps_with_whole_paths_and_no_secrets() {
        let flags = "--model python:a.py:A --model b --language de --option token=hunter2 \
            --for b streams=2 --for b option=api_key=hunter2 --for b option=x=1";
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("job.toml");
        let destination = Destination::choose(None, Some(&path)).unwrap().unwrap();
        let secrets = destination.write(&typed::<StepFlags>(flags), &[("threads", json!(3))]);
        assert_eq!(secrets.unwrap(), ["--option token=…", "--for 1 option=api_key=…"]);
        let saved = parsed(&fs::read_to_string(path).unwrap());
        let stage = format!("python:{}:A", std::path::absolute("a.py").unwrap().display());
        let steps = json!([{"model": stage}, {"model": "b", "streams": 2, "option": ["x=1"]}]);
        assert_eq!(
            json!(saved),
            json!({"language": "de", "option": [], "threads": 3, "step": steps})
        );
    }
}
