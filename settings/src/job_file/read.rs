//! Reads a job file, and puts the settings that were typed in place of its own.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pipeline_datasets::text;
use pipeline_flow::{Layout, Mode};
use serde_json::{Map, Value};
use toml_edit::{Document, DocumentMut, InlineTable, TomlError, Value as Toml};

use super::paths::resolve_all;
use crate::keys::{Keys, MODEL, STEP, Spelling};
use crate::models::{ModelEntry, SITE};
use crate::steps::StepEntry;

/// A flag for one of these sets aside the file's keys for all.
const RIVALS: [&[&str]; 4] = [
    &[MODEL, STEP],
    &["workers", "cluster"],
    &["overwrite", "retry-errors", "verify"],
    &["overwrite", "update"],
];
/// In a file, these would give consent anew each time that the same command is run to resume a job.
const CONSENTS: [&str; 2] = ["overwrite", "accept-changes"];

/// Whether the input of `pipeline run` is a job, and not its rows.
pub fn is_job_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}

/// Whether the file can be read, and has this key.
pub fn has_key(path: &Path, key: &str) -> bool {
    table_in(path).is_ok_and(|table| table.contains_key(key))
}

/// The line, from 1, on which the file's step number `index` starts.
pub fn line_of_step(path: &Path, index: usize) -> Option<usize> {
    let text = text::read(File::open(path).ok()?).ok()?;
    let job = Document::parse(&*text).ok()?;
    let start = job.as_table().get(STEP)?.get(index)?.span()?.start;
    Some(text.get(..start)?.matches('\n').count() + 1)
}

/// The job in the file, with the `typed` settings in place of its own, but for `input`.
pub fn read(path: &Path, typed: &Keys) -> Result<Keys> {
    let table = table_in(path)?;
    let has_both = table.contains_key(MODEL) && table.contains_key(STEP);
    ensure!(!has_both, "it has both `model` and [[step]]; keep one");
    check(&table)?;
    let mut keys = Keys::of_table(typed.command(), table, Spelling::Key)?;
    ensure!(keys.has("input"), "it has no `input`");
    let mut typed = typed.clone();
    typed.values.remove("input");
    if let Some(Value::Array(models)) = keys.values.get_mut(MODEL) {
        for (index, model) in models.iter_mut().enumerate() {
            let entry = ModelEntry::of_value(model.take(), Spelling::Key);
            *model =
                with_flags(entry.with_context(|| format!("step {index}"))?, &typed).into_value();
        }
    }
    if let Some(Value::Array(steps)) = keys.values.get_mut(STEP) {
        for (index, step) in steps.iter_mut().enumerate() {
            let place = || match line_of_step(path, index) {
                Some(line) => format!("line {line}: step {index}"),
                None => format!("step {index}"),
            };
            *step = match StepEntry::of_value(step.take(), Spelling::Key).with_context(place)? {
                StepEntry::Model(entry) => with_flags(entry, &typed).into_value(),
                other => other.into_value(),
            };
        }
    }
    let overridden = RIVALS.iter().filter(|rivals| rivals.iter().any(|key| typed.has(key)));
    for key in overridden.copied().flatten() {
        keys.values.remove(*key);
    }
    if typed.has("workers") {
        keys.values.remove("tls-ca");
    }
    if let Some(mode) = typed
        .values
        .get("placement")
        .and_then(Value::as_str)
        .and_then(|name| name.parse::<Mode>().ok())
    {
        drop_unsuitable_workers(&mut keys, mode.layout);
    }
    typed.override_in(&mut keys);
    Ok(keys)
}

/// A typed placement sets aside the file's workers if it can't run on them.
fn drop_unsuitable_workers(keys: &mut Keys, layout: Layout) {
    let count = keys.values.get("workers").and_then(Value::as_u64);
    if layout == Layout::Local {
        keys.values.retain(|key, _| !["workers", "cluster", "tls-ca"].contains(&key.as_str()));
    } else if count.is_some_and(|count| count < layout.least_workers() as u64) {
        keys.values.remove("workers");
    }
}

/// The file's keys, with its paths resolved. The parser's own error quotes the line, which may
/// hold a secret.
fn table_in(path: &Path) -> Result<Map<String, Value>> {
    let text = text::read(File::open(path)?)?;
    let mut job: DocumentMut = text.parse().map_err(|error: TomlError| {
        let cause = error.message();
        let Some(before) = error.span().and_then(|span| text.get(..span.start)) else {
            return anyhow!("TOML parse error: {cause}");
        };
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&character| character != '\n').count() + 1;
        anyhow!("TOML parse error at line {line}, column {column}: {cause}")
    })?;
    resolve_all(job.as_table_mut(), path);
    Ok(plain_table(job.into_table().into_inline_table()))
}

pub(super) fn plain_table(table: InlineTable) -> Map<String, Value> {
    table.into_iter().map(|(key, value)| (key, plain(value))).collect()
}

fn plain(value: Toml) -> Value {
    match value {
        Toml::String(text) => text.into_value().into(),
        Toml::Integer(number) => number.into_value().into(),
        Toml::Float(number) if number.value().is_finite() => number.into_value().into(),
        Toml::Float(number) => number.value().to_string().into(),
        Toml::Boolean(truth) => truth.into_value().into(),
        Toml::Datetime(time) => time.value().to_string().into(),
        Toml::Array(items) => items.into_iter().map(plain).collect(),
        Toml::InlineTable(table) => plain_table(table).into(),
    }
}

/// Refuses what a flag may say and a file may not.
fn check(table: &Map<String, Value>) -> Result<()> {
    for (name, value) in table {
        let key = name.replace('_', "-");
        if CONSENTS.contains(&&*key) {
            bail!(
                "{name} would apply to every run of this job; remove it, and give --{key} on the command line when you mean it"
            );
        }
        ensure!(
            key != "for",
            "`for` is a flag; in a file, a model's own settings go in its [[step]]"
        );
        ensure!(value != "" || key == "negative-prompt", "{name} is empty");
    }
    Ok(())
}

/// A flag applies to every model, so it wins over a step's own key too.
fn with_flags(mut model: ModelEntry, typed: &Keys) -> ModelEntry {
    let mut flags = typed.clone();
    flags.values.remove(SITE);
    flags.override_in(&mut model.own);
    model
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use clap::Args;
    use pipeline_flow::Site;
    use pipeline_stage::Device;
    use serde::Deserialize;
    use serde_json::json;

    use super::*;
    use crate::keys::tests::typed;
    use crate::models::ModelPlacementFlags;
    use crate::steps::StepFlags;
    use crate::workers::WorkerFlags;

    #[derive(Args, Deserialize)]
    struct Job {
        input: PathBuf,
        #[command(flatten)]
        model: StepFlags,
        #[command(flatten)]
        placed: ModelPlacementFlags,
        #[command(flatten)]
        workers: WorkerFlags,
    }

    fn job(text: &str, flags: &str) -> Result<(Job, PathBuf)> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("job.toml");
        std::fs::write(&path, format!("input = 'a.csv'\n{text}"))?;
        let keys = read(&path, &typed::<Job>(&format!("job.toml {flags}")))?;
        Ok((keys.read()?, folder.path().into()))
    }

    #[test]
    fn steps_win_over_the_files_keys_and_flags_over_both() {
        let text = "streams = 2\nreplicas = 2\ncluster = ['a:1']\noption = { x = 1, y = 1 }\n\
            [[step]]\nmodel = 'python:a.py:A'\nstreams = 3\ndevice = 'cuda'\nworkers = [1]\n\
            option = { y = 2, z = 2 }\n[[step]]\nmodel = 'whisper'";
        let flags = "--device cpu --option z=3 --workers 2 --for A replicas=5";
        let (job, folder) = job(text, flags).unwrap();
        assert_eq!(job.input, folder.join("a.csv"));
        assert_eq!(job.workers.workers().unwrap().count(), 2);
        let chain = job.model.chain_or("", |spec| job.placed.apply(spec, None)).unwrap();
        let [first, second] = &chain.specs[..] else { panic!("{chain:?}") };
        assert_eq!(first.name, format!("python:{}:A", folder.join("a.py").display()));
        assert_eq!(chain.sites, [Site::Workers(vec!["1".into()]), Site::Auto]);
        assert_eq!([first.device, second.device], [Device::Cpu; 2]);
        assert_eq!([first.streams, second.streams], [Some(3), Some(2)]);
        assert_eq!([first.replicas, second.replicas], [Some(5), Some(2)]);
        assert_eq!(json!(first.options), json!({"x": "1", "y": "2", "z": "3"}));
        assert_eq!(json!(second.options), json!({"x": "1", "y": "1", "z": "3"}));
    }

    #[test]
    fn typed_steps_or_models_replace_all_of_the_files() {
        let text = "[[step]]\nwhere = 'a'\n[[step]]\nmodel = 'm'\n[[step]]\nset = { b = 1 }";
        let steps = |flags| job(text, flags).unwrap().0.model.chain_or("", |_| ()).unwrap().steps();
        let texts = |flags| Vec::from_iter(steps(flags).iter().map(|step| step.sql()));
        assert_eq!(
            texts("--language de"),
            [Some("where a".into()), None, Some("set b = 1".into())]
        );
        assert_eq!(texts("--model other"), [None]);
        assert_eq!(texts("--step 'select c'"), [Some("select c".into())]);
    }

    #[test]
    fn a_mistake_names_its_key_and_its_step() {
        let cases = [
            ("thread = 1", "did you mean \"threads\""),
            ("threads = nan", "threads: expected a whole number"),
            ("language = ''", "language is empty"),
            ("workers = 1\ncluster = 'a:1'", "cluster cannot be used with workers"),
            ("for = ['0', 'device=cpu']", "go in its [[step]]"),
            ("model = 'a'\n[[step]]\nmodel = 'b'", "keep one"),
            (
                "[[step]]\nmodel = 'a'\n\n[[step]]\nuse = 3",
                "line 5: step 1: use: expected a step's name",
            ),
            (
                "[[step]]\nwhere = 'a > 1'\nmodel = 'b'",
                "line 2: step 0: it has both `model` and `where`",
            ),
            ("step = [\n{ where = 'a' },\n{ set = 'a' }]", "line 4: step 1: set: expected a table"),
            ("[[step]]\nwhere = 'a > 1'\ndevice = 'cpu'", "\"device\" is no setting of a `where`"),
            ("model = [{ where = 'a > 1' }]", "step 0: a model can't have `where`"),
            ("[[step]]\ndevice = 'cpu'", "line 2: step 0: it needs one of"),
            ("[[step]]\nmodel = 'a'\nbatch-size = 0", "step 0: batch-size: expected"),
            ("[[step]]\nmodel = 'a'\noutput = 'b'", "step 0: \"output\" is no setting"),
        ];
        for (text, cause) in cases {
            let message = format!("{:#}", job(text, "").err().unwrap());
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
