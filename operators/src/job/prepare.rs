//! Opens a job's input and settles its settings, before anything is written.

use std::path::Path;
use std::sync::Arc;

use datafusion::error::Result as PlanResult;
use pipeline_datasets::input::{Identity, Input, Piece};
use pipeline_datasets::output::{Folder, Ownership};
use pipeline_datasets::storage::{Storage, locate, tells_of_outage, tells_of_unreachable};

use super::filter::Filter;
use super::settings::Settings;
use super::{Job, Source, overwrite, rate, stages};
use crate::error::{Error, Result};
use crate::fleet::{Notices, Retrier};
use crate::nodes::infer::Chain;
use crate::voice::Voices;

const FIRST_ROWS: usize = 64;

/// Enough shards to share among workers, each a few seconds' work, and not too many files. A
/// video takes far longer than a clip, and a job that is stopped loses its unfinished shards.
pub(super) fn default_shard_rows(rows: u64, writes_frames: bool) -> usize {
    (rows / 32).clamp(if writes_frames { 8 } else { 64 }, 1024).max(rows / 10_000) as usize
}

/// A job that began on a corpus as on a plain folder goes on that way.
fn open_input(storage: &Storage, path: &Path, job: &Job, output: &str) -> Result<Input> {
    let input = Input::open(storage, path, &job.columns);
    let earlier = Folder::existing(storage, output).ok().flatten().filter(|_| !job.overwrite);
    let Some((_, file)) = earlier.filter(|(_, file)| file.input.unit == "files") else {
        return Ok(input?);
    };
    let is_same = |input: &Input| input.identity().is_ok_and(|it| it == file.input);
    if input.as_ref().is_ok_and(is_same) {
        return Ok(input?);
    }
    let mut plain = job.columns.clone();
    plain.options = plain.options.as_plain();
    Ok(Input::open(storage, path, &plain).ok().filter(is_same).map_or(input, Ok)?)
}

/// A job whose input and settings are sound. Nothing has been written.
pub(super) struct Prepared {
    pub(super) job: Job,
    pub(super) chain: Chain,
    pub(super) input: Input,
    pub(super) settings: Arc<Settings>,
    pub(super) filter: Filter,
    pub(super) identity: Identity,
    pub(super) folder: Folder,
    pub(super) storage: Storage,
    pub(super) retrier: Retrier,
}

impl Prepared {
    pub(super) fn open(
        mut job: Job,
        chain: Chain,
        voices: Voices,
        notices: &Notices,
    ) -> Result<Self> {
        if job.batch_size == 0 || job.shard_rows == Some(0) {
            return Err(Error::Settings("a batch and a shard must have at least 1 row".into()));
        }
        let storage = Storage::default();
        let output = locate(&job.output)
            .map_err(|cause| Error::Settings(format!("{}: {cause}", job.output.display())))?;
        job.columns = chain.columns(&job.columns, &voices)?;
        let input = match &job.input {
            Source::Path(path) => open_input(&storage, path, &job, &output)?,
            Source::Rows(rows) => Input::from_manifest(rows)?,
        };
        let mut settings = Settings::of(&job, &chain, voices, input.stored_features())?;
        rate::keep_chosen_rate(&mut settings, &job, &chain, &input, &output)?;
        let settings = Arc::new(settings);
        let plan_filter = || -> PlanResult<Filter> {
            let decoded = stages::schema(input.schema(), &chain, &settings)?;
            Filter::plan(settings.filter.as_deref(), decoded)
        };
        let filter = plan_filter()
            .map_err(|error| Error::Settings(format!("--where: {}", Error::from_engine(error))))?;
        let folder = Folder::new(&storage, &output, settings.has_tars());
        let identity = input.identity()?;
        let retrier = Retrier::new(job.outage_wait, notices);
        let prepared =
            Self { job, chain, input, settings, filter, identity, folder, storage, retrier };
        prepared.try_first_rows()?;
        Ok(prepared)
    }

    /// This finds most mistakes at once, even in a long input.
    fn try_first_rows(&self) -> Result<()> {
        let owned = Ownership::of(&self.folder);
        overwrite::refuse_own_files(&owned, &[self.input.location().into()])?;
        let Some(piece) = self.input.pieces(FIRST_ROWS).next().transpose()? else { return Ok(()) };
        let rows = piece.rows();
        overwrite::refuse_own_rows(&owned, &rows)?;
        self.filter.keeps_before_decoding(&rows).map(drop).map_err(Error::from_engine)
    }

    /// The input's pieces. After an outage, it reads its way back to where it was.
    pub(super) fn pieces(&self, rows: usize) -> impl Iterator<Item = Result<Piece>> {
        // The input was there when it was opened, so a file of it that is missing may come back too.
        let may_pass = |cause: &str| tells_of_outage(cause) || tells_of_unreachable(cause);
        let mut reading = None;
        let mut taken = 0;
        std::iter::from_fn(move || {
            let next = self.retrier.run_while(may_pass, || {
                let mut pieces = match reading.take() {
                    Some(pieces) => pieces,
                    None => {
                        let mut pieces = self.input.pieces(rows);
                        pieces.by_ref().take(taken).try_for_each(|piece| piece.map(drop))?;
                        pieces
                    }
                };
                let piece = pieces.next().transpose()?;
                reading = Some(pieces);
                Ok(piece)
            });
            taken += 1;
            next.transpose()
        })
    }
}
