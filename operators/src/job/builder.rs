//! The short way to a flow that ends in shards.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use pipeline_audio::{AudioFormat, Channel, Features};
use pipeline_datasets::{Columns, Manifest};
use pipeline_flow::{
    Flow, Format, Input, Mode, ModelPlacement, Output, Placement, Sink, Site, Source, StepSpec,
    Workers,
};
use pipeline_stage::ModelSpec;

use super::WriteOptions;
use super::progress::ErrorLimit;
use crate::engine::{Engine, EngineOptions};
use crate::error::Result;
use crate::progress::Progress;
use crate::summary::Summary;

/// What `pipeline run` does. The fields are its flags, which `docs/jobs.md` describes.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let clips = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/inputs/manifests/folder");
/// # let output = tempfile::tempdir()?;
/// let mut job = pipeline_operators::Job::new(clips, output.path());
/// job.filter = Some("id LIKE 'b/%'".into());
/// let summary = job.run(|_event| ()).await?;
/// assert_eq!((summary.rows, summary.filtered), (2, 3));
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct Job {
    input: Input,
    output: PathBuf,
    /// The manifest's columns, where they should not be detected.
    pub columns: Columns,
    /// `None` is the input's own if a job wrote it, a waveform for audio files, and otherwise Kaldi's.
    pub features: Option<Features>,
    /// The rate in `features` is only a default, so audio that a model or a job made keeps its own.
    #[doc(hidden)]
    pub keeps_model_rate: bool,
    /// Models that each row passes through in turn. With any, Parquet has features only if asked.
    pub models: Vec<ModelSpec>,
    /// All its steps in order, where not all are models. `models` then only places the models among them.
    pub steps: Vec<StepSpec>,
    /// What models hear of a file with several channels.
    pub model_channel: Channel,
    /// With a row's id, it gives the seed that models use for that row.
    pub seed: u64,
    /// For models that take a voice, those of the rows which name none, one for each speaker.
    pub voices: Vec<PathBuf>,
    /// Takes only so many of the input's first rows.
    pub limit: Option<u64>,
    /// A SQL condition on the output's columns, as a last step.
    pub filter: Option<String>,
    /// What is written.
    pub format: Format,
    /// Writes audio files instead of features. The formats that always do default to WAV.
    pub audio_format: Option<AudioFormat>,
    /// Puts the audio, pictures or videos in the Parquet rows, as Hugging Face datasets reads them.
    pub embed_media: bool,
    /// Input rows in a shard. `None` chooses by the input's size.
    pub shard_rows: Option<usize>,
    /// Rows decoded together. It has no effect on the result.
    pub batch_size: usize,
    /// Stops the job once more rows than this have failed.
    pub max_errors: Option<ErrorLimit>,
    /// Decodes again all the rows that failed in earlier runs, and not only those that may succeed now.
    pub retry_errors: bool,
    /// Brings the folder's job up to date with a changed input or filter, keeping the rows that it can.
    pub update: bool,
    /// Goes on, and records it, though audio files, a stage's code or a secret have changed.
    pub accept_changes: bool,
    /// Checks what earlier runs wrote by its checksums, and not only by its sizes.
    pub verify: bool,
    /// How long an outage of storage, or a stage's lack of disk or memory, is waited out.
    pub outage_wait: Duration,
    /// Deletes what earlier jobs wrote in the folder, and starts afresh.
    pub overwrite: bool,
    /// Where it runs.
    pub workers: Workers,
    /// When and where it decodes. `None` is lazily, beside the models.
    pub mode: Option<Mode>,
    /// The processes that run each of the `models`, in order. The mode decides for the rest.
    pub sites: Vec<Site>,
    /// The memory that an eager job may decode ahead into; 80% of what is free if `None`.
    pub cache_limit: Option<u64>,
    /// For the summary. A program's own arguments may hold secrets, so only the command sets it.
    #[doc(hidden)]
    pub command: Vec<String>,
}

/// What a running job has to say.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Event {
    /// Comes several times a second.
    Progress(Progress),
    /// Something that the job survived, such as a lost worker.
    Notice(String),
}

impl Job {
    /// `input` is anything that [`Manifest::open`] takes. Either may be an `s3://` URL.
    pub fn new(input: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self::of(Input::Path(input.into()), output.into())
    }

    #[doc(hidden)]
    pub fn over_rows(rows: Manifest, output: PathBuf) -> Self {
        Self::of(Input::Rows(rows), output)
    }

    /// The job that makes `flow` under `placement`. Its folder is empty unless the flow ends in shards.
    #[doc(hidden)]
    pub fn of_flow(flow: Flow, placement: Placement) -> Self {
        let models = flow.models().enumerate().map(|(index, model)| placement.spec(index, model));
        let models = Vec::from_iter(models);
        let output = if let Sink::Shards(output) = flow.sink { *output } else { Output::new("") };
        Self {
            columns: flow.source.columns,
            voices: flow.source.voices,
            limit: flow.source.limit,
            model_channel: flow.source.channel,
            steps: if flow.steps.len() == models.len() { Vec::new() } else { flow.steps },
            models,
            seed: flow.seed,
            features: output.features,
            keeps_model_rate: output.keeps_model_rate,
            filter: output.filter,
            format: output.format,
            audio_format: output.audio_format,
            embed_media: output.embed_media,
            shard_rows: output.shard_rows,
            sites: placement.models.into_iter().map(|model| model.site).collect(),
            batch_size: placement.batch_size,
            outage_wait: placement.outage_wait,
            cache_limit: placement.cache_limit,
            mode: Some(placement.mode),
            workers: placement.workers,
            ..Self::of(flow.source.input, output.folder)
        }
    }

    fn of(input: Input, output: PathBuf) -> Self {
        Self {
            input,
            output,
            columns: Columns::default(),
            features: None,
            keeps_model_rate: false,
            models: Vec::new(),
            steps: Vec::new(),
            model_channel: Channel::Mean,
            seed: 0,
            voices: Vec::new(),
            limit: None,
            filter: None,
            format: Format::Parquet,
            audio_format: None,
            embed_media: false,
            shard_rows: None,
            batch_size: 32,
            max_errors: None,
            retry_errors: false,
            update: false,
            accept_changes: false,
            verify: false,
            outage_wait: Placement::default().outage_wait,
            overwrite: false,
            workers: Workers::default(),
            mode: None,
            sites: Vec::new(),
            cache_limit: None,
            command: Vec::new(),
        }
    }

    /// Its input, unless that is rows in memory.
    pub fn input(&self) -> Option<&Path> {
        if let Input::Path(path) = &self.input { Some(path) } else { None }
    }

    /// Its folder.
    pub fn output(&self) -> &Path {
        &self.output
    }

    /// What it makes.
    pub fn flow(&self) -> Flow {
        let source = Source {
            columns: self.columns.clone(),
            voices: self.voices.clone(),
            limit: self.limit,
            channel: self.model_channel,
            ..Source::new(self.input.clone())
        };
        let output = Output {
            folder: self.output.clone(),
            features: self.features.clone(),
            keeps_model_rate: self.keeps_model_rate,
            filter: self.filter.clone(),
            format: self.format,
            audio_format: self.audio_format,
            embed_media: self.embed_media,
            shard_rows: self.shard_rows,
        };
        let steps = match self.steps.is_empty() {
            true => self.models.iter().map(StepSpec::from).collect(),
            false => self.steps.clone(),
        };
        Flow { source, steps, sink: Sink::Shards(Box::new(output)), seed: self.seed }
    }

    /// Where it runs.
    pub fn placement(&self) -> Placement {
        let usual = Placement::new(self.workers.clone());
        let place = |(index, spec): (usize, &ModelSpec)| ModelPlacement {
            site: self.sites.get(index).cloned().unwrap_or_default(),
            ..spec.into()
        };
        Placement {
            mode: self.mode.unwrap_or(usual.mode),
            models: self.models.iter().enumerate().map(place).collect(),
            batch_size: self.batch_size,
            cache_limit: self.cache_limit,
            outage_wait: self.outage_wait,
            ..usual
        }
    }

    /// Runs whatever is left of the job. Dropping the future stops it, and it can be run again.
    ///
    /// # Errors
    /// As for [`Engine::write`].
    pub async fn run(self, on_event: impl Fn(Event) + Send + Sync + 'static) -> Result<Summary> {
        let on_event = Arc::new(on_event);
        let hear = Arc::clone(&on_event);
        let on_notice = Arc::new(move |notice| hear(Event::Notice(notice)));
        let engine = Engine::with_options(
            self.placement(),
            EngineOptions { on_notice, ..EngineOptions::default() },
        )?;
        engine
            .write(&self.flow(), self.write_options(), |progress| {
                on_event(Event::Progress(progress))
            })
            .await
    }

    /// How it treats what earlier runs have left.
    pub fn write_options(&self) -> WriteOptions {
        WriteOptions {
            max_errors: self.max_errors,
            retry_errors: self.retry_errors,
            update: self.update,
            accept_changes: self.accept_changes,
            verify: self.verify,
            overwrite: self.overwrite,
            command: self.command.clone(),
            times_batches: false,
        }
    }
}
