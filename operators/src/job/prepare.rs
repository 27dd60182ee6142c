//! Opens a job's input and settles its settings, before anything is written.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use pipeline_datasets::input::{Identity, Input, Piece, files_of};
use pipeline_datasets::output::{Folder, Ownership, Receipt};
use pipeline_datasets::storage::{Storage, locate, tells_of_outage, tells_of_unreachable};
use pipeline_flow::{Flow, Output, Sink, Source};

use super::retrier::Retrier;
use super::{WriteOptions, rate};
use crate::chain::Chain;
use crate::columns::Named;
use crate::engine::{Engine, LoadedSteps, shard_outline};
use crate::error::{Error, Result};
use crate::parents::Parents;
use crate::reading::{input_as_begun, open_for_job};
use crate::row_columns::outputs_of;
use crate::shard::settings::Settings;
use crate::shard::subtitles::check_times;
use crate::sql_steps::EarlyFilter;
use crate::threads::map_on_threads;

const FIRST_ROWS: usize = 64;
const PATHS_AT_ONCE: usize = 8;

/// A job whose input and settings are valid. Nothing has been written.
pub(super) struct Prepared {
    pub(super) engine: Engine,
    pub(super) flow: Flow,
    pub(super) chain: Arc<Chain>,
    /// With its columns as the steps need them read.
    pub(super) source: Source,
    pub(super) output: Output,
    pub(super) options: WriteOptions,
    pub(super) input: Input,
    /// About how long a row's recording is. It is 0 if none is read.
    pub(super) row_seconds: f64,
    pub(super) settings: Arc<Settings>,
    /// The columns that its steps add, with no rows.
    pub(super) outputs: Named,
    pub(super) filter: EarlyFilter,
    pub(super) parents: Parents,
    pub(super) identity: Identity,
    pub(super) folder: Folder,
    pub(super) storage: Storage,
    pub(super) retrier: Retrier,
}

impl Prepared {
    pub(super) fn open(
        engine: &Engine,
        flow: &Flow,
        steps: &LoadedSteps,
        options: WriteOptions,
    ) -> Result<Self> {
        let Sink::Shards(output) = &flow.sink else {
            return Err(Error::Settings("only a flow that ends in shards can be written".into()));
        };
        if output.shard_rows == Some(0) {
            return Err(Error::Settings("a batch and a shard must have at least 1 row".into()));
        }
        let storage = Storage::default();
        let location = locate(&output.folder)
            .map_err(|cause| Error::Settings(format!("{}: {cause}", output.folder.display())))?;
        let mut source = Source { columns: steps.columns().clone(), ..flow.source.clone() };
        let mut input = open_for_job(&storage, &mut source, &steps.chain, output)?;
        if !options.overwrite {
            input = input_as_begun(input, &storage, &source.columns, &location);
        }
        let chain = Chain::clone(&steps.chain).cropped_like(output.features.as_ref());
        let mut settings =
            Settings::of(&source, output, &chain, steps.voices.clone(), input.stored_features())?;
        let earlier = (!options.overwrite).then_some(&*location);
        rate::keep_chosen_rate(&mut settings, output, &chain, &input, earlier)?;
        let parents = Parents::of(&input, &source.columns, &chain)?;
        let no_rows = parents.prepare(RecordBatch::new_empty(input.schema()));
        let outline = shard_outline(no_rows.map_err(Error::from_engine)?, &chain, &settings)?;
        let outputs = outputs_of(&RecordBatch::new_empty(Arc::clone(&outline.schema)));
        if settings.format.has_subtitles() {
            let is_segmented = input.description().segment.is_some();
            check_times(Arc::clone(&outline.schema), &chain, is_segmented)?;
        }
        settings.steps.note_outputs(outline.schema);
        let prepared = Self {
            engine: engine.clone(),
            flow: flow.clone(),
            chain: Arc::new(chain),
            row_seconds: if source.columns.are_prompts { 0.0 } else { input.row_seconds() },
            source,
            output: Output::clone(output),
            options,
            identity: input.identity()?,
            input,
            folder: Folder::new(&storage, &location, settings.has_tars()),
            settings: Arc::new(settings),
            outputs,
            filter: outline.early_filter,
            parents,
            storage,
            retrier: Retrier::of(engine),
        };
        prepared.try_first_rows()?;
        Ok(prepared)
    }

    /// This finds most mistakes at once, even in a long input.
    fn try_first_rows(&self) -> Result<()> {
        let owned = Ownership::of(&self.folder);
        refuse_own(&owned, [self.input.location().into()])?;
        if self.input.would_match_job(self.folder.root()) {
            return Err(Error::Settings(format!(
                "the job's input, {}, would match its own output; choose another --output",
                self.input.location()
            )));
        }
        let Some(piece) = self.input.pieces(FIRST_ROWS).next().transpose()? else { return Ok(()) };
        let rows = piece.rows();
        refuse_own(&owned, all_files(&rows))?;
        let tried = self.parents.prepare(rows).and_then(|rows| self.filter.try_on(&rows));
        tried.map_err(Error::from_engine)
    }

    /// Which of the input's rows are worth decoding. `None` is all.
    pub(super) fn keeps_before_decoding(&self, rows: RecordBatch) -> Result<Option<BooleanArray>> {
        let keeps =
            self.parents.prepare(rows).and_then(|rows| self.filter.keeps_before_decoding(&rows));
        keeps.map_err(Error::from_engine)
    }

    /// Each of the shards that are `done`, with its piece of the input, unless that has ended.
    pub(super) fn finished_pieces<'a>(
        &'a self,
        shard_rows: usize,
        done: &'a BTreeMap<u64, Receipt>,
    ) -> impl Iterator<Item = Result<(&'a Receipt, Option<Piece>)>> {
        let mut pieces = self.pieces(shard_rows);
        let shards = done.last_key_value().map_or(0, |(last, _)| last + 1);
        (0..shards).filter_map(move |index| match pieces.next().transpose() {
            Ok(piece) => done.get(&index).map(|receipt| Ok((receipt, piece))),
            Err(error) => Some(Err(error)),
        })
    }

    /// The input's pieces. After an outage, it reads its way back to where it was.
    ///
    /// An input with no rows has one too, so that its job has a shard which tells the columns.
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
                let no_rows = || Piece::Read(RecordBatch::new_empty(self.input.schema()));
                Ok(piece.or_else(|| (taken == 0).then(no_rows)))
            });
            taken += 1;
            next.transpose()
        })
    }
}

pub(super) fn all_files(rows: &RecordBatch) -> impl Iterator<Item = String> {
    (0..rows.num_rows()).flat_map(|row| files_of(rows, row))
}

/// Refuses a job that would write over any of the `files` that it reads.
pub(super) fn refuse_own(owned: &Ownership, files: impl IntoIterator<Item = String>) -> Result<()> {
    let files = Vec::from_iter(BTreeSet::from_iter(files));
    let check = |file: &String| match owned.includes(file) {
        true => Err(Error::Settings(format!(
            "the job would write over its own input, {file}; choose another --output"
        ))),
        false => Ok(()),
    };
    map_on_threads(&files, PATHS_AT_ONCE.min(files.len().div_ceil(256)), check).map(drop)
}
