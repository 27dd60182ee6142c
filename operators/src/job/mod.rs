//! A dataset job: every row of an input, decoded and written exactly once, however often it is stopped.
//!
//! ```text
//! input ─ piece ─ early filter ─┬─ PieceScan ─ (Decode ─ Infer)… ─ Decode ─ Write ─ receipt
//!                               └─ …         one plan for each shard, on any worker
//! ```

mod audit;
mod blame;
mod changes;
mod drive;
mod filter;
pub(crate) mod lengths;
mod long_clips;
mod merge;
mod options;
mod overwrite;
mod payload;
mod plan;
mod prepare;
mod progress;
mod rate;
#[doc(hidden)]
pub mod rehearsal;
mod resume;
mod revision;
mod settings;
mod stages;
mod summary;
mod survey;
mod table;
mod versions;
mod witnesses;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_audio::{AudioFormat, Channel, Features};
use pipeline_datasets::storage::is_s3;
use pipeline_datasets::{Columns, Manifest};
use pipeline_stage::ModelSpec;

pub(crate) use self::blame::{MayFail, OTHER_VERSION, Sources};
pub(crate) use self::filter::Filter;
use self::prepare::Prepared;
pub use self::progress::{ErrorLimit, Progress};
use self::resume::Standing;
pub use self::settings::Format;
pub(crate) use self::settings::{Settings, stored_features};
pub use self::summary::{RunSummary, Summary};
pub(crate) use self::table::own_columns;
pub(crate) use self::writer::ShardWriter;
use crate::error::Result;
use crate::fleet::{DEFAULT_OUTAGE_WAIT, Fleet, Notices, Retrier, Workers};
use crate::inference::check_input_exists;
use crate::nodes::infer::{Chain, check_options};
use crate::runtime::threads::blocking;
use crate::voice::Voices;

#[derive(Clone)]
enum Source {
    Path(PathBuf),
    Rows(Manifest),
}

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
    input: Source,
    output: PathBuf,
    /// Whether the run keeps each batch's latency.
    times_batches: bool,
    /// The manifest's columns, where they should not be detected.
    pub columns: Columns,
    /// `None` is the input's own if a job wrote it, a waveform for audio files, and otherwise Kaldi's.
    pub features: Option<Features>,
    /// The rate in `features` is only a default, so audio that a model or a job made keeps its own.
    #[doc(hidden)]
    pub keeps_model_rate: bool,
    /// Models that each row passes through in turn. With any, Parquet has features only if asked.
    pub models: Vec<ModelSpec>,
    /// What models hear of a file with several channels.
    pub model_channel: Channel,
    /// With a row's id, it gives the seed that models use for that row.
    pub seed: u64,
    /// For models that take a voice, those of the rows which name none, one for each speaker.
    pub voices: Vec<PathBuf>,
    /// A SQL condition on the output's columns.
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
        Self::of(Source::Path(input.into()), output.into())
    }

    #[doc(hidden)]
    pub fn over_rows(rows: Manifest, output: PathBuf) -> Self {
        Self::of(Source::Rows(rows), output)
    }

    fn of(input: Source, output: PathBuf) -> Self {
        Self {
            input,
            output,
            times_batches: false,
            columns: Columns::default(),
            features: None,
            keeps_model_rate: false,
            models: Vec::new(),
            model_channel: Channel::Mean,
            seed: 0,
            voices: Vec::new(),
            filter: None,
            format: Format::Parquet,
            audio_format: None,
            embed_media: false,
            shard_rows: None,
            batch_size: 32,
            max_errors: None,
            retry_errors: false,
            accept_changes: false,
            verify: false,
            outage_wait: DEFAULT_OUTAGE_WAIT,
            overwrite: false,
            workers: Workers::default(),
            command: Vec::new(),
        }
    }

    /// Runs whatever is left of the job. Dropping the future stops it, and it can be run again.
    ///
    /// # Errors
    /// If the folder holds another job, or this one can't be finished. A bad row is no error,
    /// unless no row succeeded or damage hid an unknown number of rows: see [`Error::Incomplete`].
    ///
    /// [`Error::Incomplete`]: crate::Error::Incomplete
    pub async fn run(
        mut self,
        on_event: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Summary> {
        let (start, on_event) = (Instant::now(), Arc::new(on_event));
        let notices = Arc::clone(&on_event);
        let notices: Notices = Arc::new(move |notice| notices(Event::Notice(notice)));
        let (fleet, chain, voices) = self.load(&notices).await?;
        let retrier = Retrier::new(self.outage_wait, &notices);
        let look = move || {
            retrier.run(|| {
                let (job, notices) = (self.clone(), &retrier.notices);
                let prepared =
                    Arc::new(Prepared::open(job, chain.clone(), voices.clone(), notices)?);
                let standing = prepared.standing()?;
                Ok((prepared, standing))
            })
        };
        let (prepared, audited) = match blocking(look).await? {
            (_, Standing::Finished(summary)) => return summary.into_outcome(),
            (prepared, Standing::Unfinished(audited)) => (prepared, audited),
        };
        prepared.input.warnings().iter().cloned().for_each(&*notices);
        // Before anything is deleted, in case no worker can be had.
        let fleet = match fleet {
            Some(fleet) => fleet,
            None => prepared.job.start_fleet(&notices).await?,
        };
        if prepared.job.overwrite {
            overwrite::check(&prepared, &fleet).await?;
        }
        let started = blocking(move || prepared.start()).await?;
        fleet.expect_pieces_of(started.file.shard_rows);
        let findings = audited.and_then(|audited| audited.findings_for(&started));
        let written = drive::write_shards(started, findings, &fleet, start, &*on_event).await?;
        drop(fleet);
        written.conclude(start).await?.into_outcome()
    }

    async fn start_fleet(&self, notices: &Notices) -> Result<Fleet> {
        let writes_to_bucket = self.output.to_str().is_some_and(is_s3);
        let fleet = Fleet::start(&self.workers, writes_to_bucket, Arc::clone(notices)).await?;
        Ok(fleet.with_outage_wait(self.outage_wait))
    }

    /// Only the models can say what the input must hold, and what the output will. So if there are
    /// any, their fleet is started first.
    async fn load(&mut self, notices: &Notices) -> Result<(Option<Fleet>, Chain, Voices)> {
        let voices = self.voices.clone();
        let voices = blocking(move || Voices::open(&voices)).await?;
        let (mut fleet, mut chain) = (None, Chain::default());
        if !self.models.is_empty() {
            if let Source::Path(path) = &self.input {
                check_input_exists(path)?;
            }
            for model in &mut self.models {
                model.outage_wait_s = self.outage_wait.as_secs_f64();
            }
            let started = self.start_fleet(notices).await?;
            let infos = fleet.insert(started).load(&mut self.models).await?;
            chain = Chain::new(self.models.clone(), infos, self.seed, self.model_channel)?
                .cropped_like(self.features.as_ref());
            check_options(chain.models())?;
            chain.warnings().for_each(&**notices);
        }
        Ok((fleet, chain.with_usual_voice(voices.locations().into_iter().next()), voices))
    }
}
