//! `pipeline bench --lazy`: lazy decode beside eager, locally and on a cluster.

mod bare_loop;
mod consumer;
mod findings;
mod measure;
mod options;
mod render;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use rayon::prelude::*;
use tempfile::TempDir;

pub use self::measure::{MEASURE_SUBCOMMAND, serve_measurement};
use self::measure::{Measured, Request};
pub use self::options::{Mode, Options};
pub use self::render::{problems, render};
use crate::agreement::{Fingerprint, compare};
use crate::isolation;
use crate::progress::{Progress, say};
use crate::record::{Outcome, Record, Status, Workload};
use crate::temporary::private_folder;

/// Clips written between checks for cancellation.
const CLIPS_PER_STEP: u64 = 256;

/// Measures each mode at each thread count and batch size, in child processes of `program`, the
/// `pipeline` command. Dropping the future stops them and removes any generated clips.
///
/// # Errors
/// If the options, the input or the named workers are unusable. A placement that fails later is a
/// row of the record.
pub async fn run(program: &Path, mut options: Options) -> Result<Record> {
    options.validate()?;
    if options.modes.iter().any(|mode| mode.is_cluster()) && !options.cluster.is_empty() {
        options.connect().await?;
    }
    let named_input = options.input.as_ref().map(|input| input.display().to_string());
    let generated = match options.input {
        Some(_) => None,
        None => Some(generate_clips(&mut options).await?),
    };
    let reading = tokio::task::spawn_blocking({
        let options = options.clone();
        move || {
            options
                .manifest()
                .map(|manifest| (manifest.len() as u64, manifest.stored_features().cloned()))
        }
    });
    let (rows, stored) = Progress::new("input".into()).during("reading", reading).await??;
    if let Some(stored) = stored.filter(|_| !options.features_are_given) {
        options.features = serde_json::from_value(stored)?;
    }
    let disk = options.modes.contains(&Mode::EagerDisk).then(|| {
        let parent = options.disk_dir.clone().unwrap_or_else(std::env::temp_dir);
        private_folder("pipeline-bench-", &parent)
            .with_context(|| format!("can't make a folder in {}", parent.display()))
    });
    let disk = disk.transpose()?;

    let Options { epochs, shuffle, seed, cold, .. } = options;
    let workload = Workload {
        input: named_input,
        rows,
        features: options.features.clone(),
        epochs,
        shuffle,
        seed,
        cold,
    };
    let mut record = Record::new("lazy", workload);
    if options.threads.is_empty() {
        options.threads.push(record.head.machine.cores);
    }
    if options.seeks_floor {
        options.modes.push(Mode::BareLoop);
    }
    let mut reference = None;
    for (position, (threads, batch_size, mode)) in (1..).zip(options.placements()) {
        let mut label = format!("[{position}/{}] {mode}", options.placements().count());
        if options.threads.len() * options.batch_sizes.len() > 1 {
            label += &format!(" (threads {threads}, batch {batch_size})");
        }
        let request = Request {
            options: options.clone(),
            mode,
            threads,
            batch_size,
            label,
            generated: generated.as_ref().map(|folder| folder.path().into()),
            disk: disk.as_ref().map(|folder| folder.path().into()),
            asked_at: SystemTime::now(),
        };
        let Measured { status, message, facts, fingerprints } =
            measure_apart(program, &request).await;
        let rates = facts.rates(epochs);
        let mut outcome =
            Outcome { mode: mode.to_string(), status, message, threads, batch_size, rates, facts };
        if status == Status::Ok {
            check_agreement(&mut record, &mut reference, &mut outcome, fingerprints);
        }
        if options.seeks_floor && mode == Mode::BareLoop && outcome.status != Status::Ok {
            say(&format!("{}: left out, as it can't read this input", request.label));
            continue;
        }
        say(&format!("{}: {}", request.label, render::brief(&outcome)));
        record.results.push(outcome);
    }
    record.recommendation = findings::recommendation(&record);
    Ok(record)
}

async fn generate_clips(options: &mut Options) -> Result<TempDir> {
    let folder = TempDir::with_prefix("pipeline-bench-")
        .context("can't make a folder for the generated clips")?;
    let clips = options.n_samples.unwrap_or(Options::GENERATED_CLIPS) as u64;
    let mut progress = Progress::new("input".into());
    progress.begin("generating".into(), clips);
    for start in (0..clips).step_by(CLIPS_PER_STEP as usize) {
        let end = clips.min(start + CLIPS_PER_STEP);
        let write = |index| {
            pipeline_datasets::write_tone_clips(folder.path(), index..index + 1, options.seed)
        };
        (start..end).into_par_iter().try_for_each(write)?;
        progress.advance(end - start);
        tokio::task::yield_now().await;
    }
    options.input = Some(PathBuf::from(folder.path()));
    Ok(folder)
}

async fn measure_apart(program: &Path, request: &Request) -> Measured {
    if request.mode.is_cluster()
        && request.options.cluster.is_empty()
        && request.options.workers == 0
    {
        return Measured::failed(Status::Skipped, "there are no workers".into());
    }
    let _span = pipeline_operators::trace::step(&request.label);
    match isolation::ask(program, &[MEASURE_SUBCOMMAND], request).await {
        Ok(Some(measured)) => measured,
        Ok(None) => Measured::failed(
            Status::Oom,
            "the process was killed, most likely for lack of memory".into(),
        ),
        Err(error) => Measured::failed(Status::Error, format!("{error:#}")),
    }
}

/// Compares a placement with the first that ran, and makes it an error if they differ.
fn check_agreement(
    record: &mut Record,
    reference: &mut Option<(String, Vec<Fingerprint>)>,
    outcome: &mut Outcome,
    fingerprints: Vec<Fingerprint>,
) {
    let Some((first_mode, expected)) = reference else {
        *reference = Some((outcome.mode.clone(), fingerprints));
        return;
    };
    match compare(expected, &fingerprints) {
        Ok(agreement) => record.agreement = record.agreement.max(Some(agreement)),
        Err(position) => {
            outcome.status = Status::Error;
            outcome.rates = Default::default();
            outcome.message = Some(format!(
                "its values differ from {first_mode}'s, first at row {} of the epoch; do all processes see the same files?",
                position + 1
            ));
        }
    }
}
