//! Writes settings into a job file, and leaves every other byte of it as it was.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::parser::ValueSource;
use clap::{Args, Command};
use pipeline_operators::secrets::hide_option;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::Arguments;
use super::job_file::{PATHS, beside, is_repeated, key_of, model_beside};

/// These say how one command is run, and are no part of the job.
pub(super) const PASSING: [&str; 11] = [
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
const BOM: char = '\u{feff}';

pub(super) type Settings = Vec<(String, Value)>;

/// This process's command line, as a job file would have it.
pub(super) fn typed() -> Result<Settings> {
    let command = Arguments::augment_args(Command::new("run")).no_binary_name(true);
    let words = pipeline_operators::launch::arguments().into_iter().skip(2);
    let (matches, mut settings) = (command.clone().try_get_matches_from(words)?, Vec::new());
    for argument in command.get_arguments() {
        let id = argument.get_id().as_str();
        if matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        let texts = matches.get_raw(id).into_iter().flatten().map(|it| it.to_string_lossy());
        let mut values: Vec<Value> = texts
            .map(|text| match text.parse::<i64>() {
                Ok(number) if number.to_string() == text => number.into(),
                _ => text.into_owned().into(),
            })
            .collect();
        let value = match values.len() {
            _ if !argument.get_action().takes_values() => true.into(),
            1 if !is_repeated(argument) || id == "model" => values.remove(0),
            _ => values.into(),
        };
        settings.push((key_of(argument).to_string(), value));
    }
    Ok(settings)
}

/// Takes the options that hold secrets out of `typed`, and returns their names.
pub(super) fn take_secrets(typed: &mut Settings) -> Vec<String> {
    let mut names = Vec::new();
    for (key, value) in typed {
        let ("option", Value::Array(options)) = (key.as_str(), value) else { continue };
        options.retain(|option| match option.as_str().and_then(|option| option.split_once('=')) {
            Some((name, value)) if hide_option(name, value) != value => {
                names.push(name.to_string());
                false
            }
            _ => true,
        });
    }
    names
}

pub(super) fn has_key(job: &Path, key: &str) -> bool {
    let text = fs::read_to_string(job).unwrap_or_default();
    text.trim_start_matches(BOM).parse::<Table>().is_ok_and(|table| table.contains_key(key))
}

/// The text with each key's value replaced, or else added after its last plain key.
fn with_settings(whole: &str, settings: &[(String, Value)]) -> Result<String> {
    let text = whole.trim_start_matches(BOM);
    let (table, newline) =
        (DeTable::parse(text)?, if text.contains("\r\n") { "\r\n" } else { "\n" });
    let entries =
        || table.get_ref().iter().filter(|it| !matches!(it.1.get_ref(), DeValue::Table(_)));
    let (mut edits, mut added) = (Vec::new(), String::new());
    for (key, value) in settings {
        let spans = entries().filter(|it| it.0.get_ref().replace('_', "-") == *key);
        let count = edits.len();
        edits.extend(spans.map(|(_, old)| (old.span(), value.to_string())));
        if edits.len() == count {
            added += &format!("{key} = {value}{newline}");
        }
    }
    let last = entries().map(|(_, value)| value.span().end).max();
    let end = last.map_or(0, |at| text[at..].find('\n').map_or(text.len(), |more| at + more + 1));
    if end > 0 && !added.is_empty() && !text[..end].ends_with('\n') {
        added.insert_str(0, newline);
    }
    edits.push((end..end, added));
    edits.sort_by_key(|(span, _)| std::cmp::Reverse(span.start));
    let mut edited = text.to_string();
    edits.into_iter().for_each(|(span, new)| edited.replace_range(span, &new));
    edited.parse::<Table>().context("the new settings don't fit in it")?;
    Ok(whole[..whole.len() - text.len()].to_string() + &edited)
}

/// Those of the text's paths that are relative to `job`, made whole.
fn whole_paths(text: &str, job: &Path) -> Result<Settings> {
    fn mend(job: &Path, key: &str, value: &Value) -> Value {
        let text = match value {
            Value::Array(items) => {
                return Value::Array(items.iter().map(|it| mend(job, key, it)).collect());
            }
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        match key {
            "model" => model_beside(job, text).into(),
            _ => beside(job, key, text).to_string_lossy().into_owned().into(),
        }
    }
    let table = text.trim_start_matches(BOM).parse::<Table>()?;
    let entries = table.into_iter().map(|(key, value)| (key.replace('_', "-"), value));
    let paths = entries.filter(|(key, _)| key == "model" || PATHS.contains(&key.as_str()));
    let mended = paths.map(|(key, value)| (mend(job, &key, &value), key, value));
    Ok(mended.filter(|(new, _, old)| new != old).map(|(new, key, _)| (key, new)).collect())
}

fn folder_of(path: &Path) -> Result<PathBuf> {
    let folder = std::path::absolute(path)?.with_file_name("");
    folder.canonicalize().with_context(|| folder.display().to_string())
}

/// The file that a winner is written to.
pub(super) struct Destination {
    pub(super) path: PathBuf,
    /// The job's own file. With none, the job is what was typed.
    source: Option<PathBuf>,
    is_new: bool,
}

impl Destination {
    /// `save` if there is one, which must be new, or else the job's own file.
    pub(super) fn choose(source: Option<&Path>, save: Option<&Path>) -> Result<Option<Self>> {
        let Some(path) = save.or(source) else { return Ok(None) };
        let is_new = source.is_none_or(|it| it.canonicalize().ok() != path.canonicalize().ok());
        let check = || {
            ensure!(path.symlink_metadata().is_err(), "it exists, and is not this job's file");
            ensure!(super::is_job_file(path), "a job file's name must end in .toml");
            folder_of(path)
        };
        is_new.then(check).transpose().with_context(|| format!("--save {}", path.display()))?;
        Ok(Some(Self { path: path.into(), source: source.map(PathBuf::from), is_new }))
    }

    /// The file is replaced whole or not at all.
    pub(super) fn write(&self, typed: &Settings, winner: &Settings) -> Result<()> {
        let write = || -> Result<()> {
            let text = match &self.source {
                Some(source) => fs::read_to_string(source)?,
                None => {
                    let own = typed.iter().filter(|(key, _)| !PASSING.contains(&key.as_str()));
                    with_settings("", &Vec::from_iter(own.cloned()))?
                }
            };
            let origin = folder_of(self.source.as_deref().unwrap_or(Path::new("job.toml")))?;
            let mut settings = winner.clone();
            if origin != folder_of(&self.path)? {
                settings.extend(whole_paths(&text, &origin.join("job.toml"))?);
            }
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
            draft.write_all(with_settings(&text, &settings)?.as_bytes())?;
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
        };
        write().with_context(|| format!("can't write {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        ];
        let settings = [("batch-size".into(), Value::from(64)), ("streams".into(), 2.into())];
        for (choice, newline) in (0..1 << lines.len()).flat_map(|it| [(it, "\n"), (it, "\r\n")]) {
            let chosen = (0..lines.len()).filter(|at| choice >> at & 1 == 1).map(|at| lines[at]);
            let old = chosen.collect::<Vec<_>>().join("\n").replace('\n', newline);
            let marked = with_settings(&format!("{BOM}{old}"), &settings).unwrap();
            let new = marked.strip_prefix(BOM).unwrap();
            let mut expected: Table = old.parse().unwrap();
            let key = if expected.contains_key("batch_size") { "batch_size" } else { "batch-size" };
            expected.extend([(key.into(), Value::from(64)), ("streams".into(), 2.into())]);
            assert_eq!(new.parse::<Table>().unwrap(), expected, "{new}");
            let mut kept = new.lines();
            let old = old.replace("=  4", "=  64");
            assert!(old.lines().all(|line| kept.any(|it| it == line)), "{new}");
            assert_eq!(with_settings(new, &settings).unwrap(), new);
        }
    }
}
