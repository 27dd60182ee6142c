//! The steps that take one piece's rows through a chain, and the site of each.
//!
//! ```text
//! Scan ─ Decode ───────────────┐
//! Scan ─ Decode ─ DecodeAhead ─┼─ Infer ─ Decode ─ Infer ─ … ─ the ending
//! CacheScan ───────────────────┘
//! ```
//!
//! SQL steps may stand anywhere. Those at either end don't count as the first stage or the last.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::error::Result;
use pipeline_audio::{Channel, Features};

use super::checkpoints;
use crate::chain::{Chain, Sql, Stage, Work, step_number};
use crate::layout::{Destination, Layout};
use crate::schedule::Schedule;
use crate::shard::order::ShardOrder;
use crate::shard::settings::Settings;
use crate::shard::source_check::SourceCheck;
use crate::shard::tabulate::Tabulate;
use crate::shard::write::Write;
use crate::step::{AnyStep, Role, Step, metered};
use crate::steps::ahead::DecodeAhead;
use crate::steps::cache::{CacheFill, CacheKey, CacheScan};
use crate::steps::decode::{Decode, WriterTarget};
use crate::steps::function::Function;
use crate::steps::infer::{Infer, LiveInfer, Turn};
use crate::steps::measure::Measure;
use crate::steps::scan::Scan;
use crate::steps::stamp::Stamp;

/// With this many rows in a batch, what each batch costs is lost among what its rows do.
const LARGE_BATCH_ROWS: usize = 8192;

/// Some rows, and what is to become of them.
#[derive(Clone)]
pub(crate) struct Piece {
    pub(crate) chain: Arc<Chain>,
    pub(crate) rows: RecordBatch,
    pub(crate) schedule: Schedule,
    /// Whether each row notes when it set out.
    pub(crate) is_stamped: bool,
    /// Where the first stage's features are kept, if they need not be decoded.
    pub(crate) cached: Option<CacheKey>,
    pub(crate) ending: Ending,
}

#[derive(Clone)]
pub(crate) enum Ending {
    /// The rows come back, with the last stage's features laid out for this destination.
    Rows(Destination),
    /// The rows come back with their times. A request has a turn, which its first model ends, and
    /// comes back as soon as its model says that it is done.
    Results(Option<Turn>),
    /// The rows come back in this form.
    Table(Tabulate),
    /// The last model's audio comes back as it is made.
    Chunks,
    /// The rows go into an eager cache, and their size comes back.
    Cache(Arc<CacheFill>),
    /// The rows are written, and the shard's receipt comes back.
    Shard(Box<ShardOrder>),
}

impl Piece {
    /// Every row once, in order.
    pub(crate) fn new(
        chain: &Arc<Chain>,
        rows: RecordBatch,
        batch_size: usize,
        ending: Ending,
    ) -> Self {
        let schedule = Schedule::one_pass(rows.num_rows(), batch_size);
        Self { chain: Arc::clone(chain), rows, schedule, is_stamped: false, cached: None, ending }
    }
}

/// The memory that decoding may spend ahead of its consumer.
#[derive(Default)]
pub(super) struct Allowance {
    /// For each site. `None` leaves it to the process there.
    pub(super) prefetch_bytes: Vec<Option<usize>>,
    /// Set if the first decoding is to be eager.
    pub(super) ahead_bytes: Option<usize>,
}

/// A piece's steps, each with the index of its site.
pub(super) struct Blueprint {
    /// The first step's input.
    pub(super) rows: RecordBatch,
    pub(super) steps: Vec<(usize, AnyStep)>,
}

impl Blueprint {
    pub(super) fn of(piece: &Piece, allowance: &Allowance) -> Result<Self> {
        let mut planner = Planner { piece, allowance, steps: Vec::new(), sources: Sources::Unread };
        let chain = match &piece.ending {
            Ending::Shard(order) => with_written_stage(&piece.chain, &order.settings),
            _ => Chain::clone(&piece.chain),
        };
        let to_measure = chain.first_to_measure();
        let stages = chain.stages;
        let first = first_index(&stages);
        let mut rows = piece.rows.clone();
        let cached = piece.cached.clone().zip(planner.decode(&stages, first));
        match &cached {
            None if to_measure.is_none() && takes_large_batches(&stages) => {
                let batch_size = piece.schedule.batch_size.max(LARGE_BATCH_ROWS);
                planner.push(0, Scan(Schedule { batch_size, ..piece.schedule.clone() }));
            }
            None => planner.push(0, Scan(piece.schedule.clone())),
            Some((key, decode)) => {
                rows = RecordBatch::new_empty(decode.schema(rows.schema())?);
                let Decode { layout, prefetch_bytes, .. } = decode.clone();
                planner.push(
                    0,
                    CacheScan {
                        key: key.clone(),
                        schedule: piece.schedule.clone(),
                        layout,
                        prefetch_bytes,
                    },
                );
            }
        }
        if piece.is_stamped {
            planner.push(0, Stamp);
        }
        for index in chain.done..stages.len() {
            if to_measure == Some(index) && cached.is_none() {
                let role = Role::Decode { for_step: Some(step_number(&stages, index)) };
                let trusts_column = !stages.iter().filter_map(Stage::sql).any(Sql::tests_length);
                planner.push_counted(stages[index].site, Arc::new(Measure { trusts_column }), role);
                planner.sources = Sources::Unchecked;
            }
            if index != first || cached.is_none() {
                planner.push_decode(&stages, index);
            }
            planner.push_work(&stages, index);
        }
        match &piece.ending {
            Ending::Cache(fill) => planner.push_any(0, Arc::clone(fill) as AnyStep),
            Ending::Shard(order) => {
                planner.push_write(order);
                checkpoints::insert(&mut planner.steps, &rows, &piece.chain, &order.restored)?;
            }
            Ending::Table(form) => {
                let site = planner.steps.last().map_or(0, |(site, _)| *site);
                planner.push(site, *form);
            }
            Ending::Rows(_) | Ending::Results(_) | Ending::Chunks => {}
        }
        Ok(Self { rows, steps: planner.steps })
    }
}

/// A job's chain, with the decoding of what it writes. That may be audio which a model made.
pub(super) fn with_written_stage(chain: &Chain, settings: &Settings) -> Chain {
    let mut features: Features = settings.features.clone();
    if chain.makes_audio() {
        // That audio is mono, and `--channel` was for what the models heard.
        features.channel = Channel::Mean;
    }
    let mut whole = chain.clone();
    if !settings.is_table_only {
        whole.add_sink_decoding(features);
    }
    whole
}

/// What is known of the files that a shard's steps have read so far.
#[derive(PartialEq)]
enum Sources {
    Unread,
    /// The site of the latest step has read some, and has not yet judged those that were missing.
    Unchecked,
    Checked,
}

struct Planner<'a> {
    piece: &'a Piece,
    allowance: &'a Allowance,
    steps: Vec<(usize, AnyStep)>,
    sources: Sources,
}

impl Planner<'_> {
    fn push(&mut self, site: usize, step: impl Step) {
        self.push_any(site, Arc::new(step));
    }

    fn push_any(&mut self, site: usize, step: AnyStep) {
        self.move_to(site);
        self.steps.push((site, step));
    }

    /// Requests are timed by their consumer, and rows for a loader or a query have no summary.
    fn push_counted(&mut self, site: usize, step: AnyStep, role: Role) {
        let is_counted = !matches!(
            self.piece.ending,
            Ending::Rows(_) | Ending::Results(Some(_)) | Ending::Chunks | Ending::Cache(_)
        );
        self.push_any(site, metered(step, is_counted.then_some(role)));
    }

    /// A site judges the files that it read before a shard's rows leave it.
    fn move_to(&mut self, site: usize) {
        if let (Ending::Shard(order), Some(&(last, _))) = (&self.piece.ending, self.steps.last())
            && last != site
            && self.sources == Sources::Unchecked
        {
            self.steps.push((last, Arc::new(SourceCheck(ShardOrder::clone(order)))));
            self.sources = Sources::Checked;
        }
    }

    fn decode(&self, stages: &[Stage], index: usize) -> Option<Decode> {
        let stage = stages.get(index)?;
        let is_last = is_last(stages, index);
        let is_for_sink = is_last && matches!(stage.work, Work::Decode);
        let destination = match &self.piece.ending {
            Ending::Rows(destination) if is_for_sink => *destination,
            Ending::Cache(_) => Destination::Cache,
            // A table's batch may come in parts, and these rows must start together.
            Ending::Chunks if is_last => Destination::Consumer,
            _ => Destination::Table,
        };
        let writer = match &self.piece.ending {
            Ending::Shard(order) if is_for_sink => Some(WriterTarget {
                spool: order.spool(),
                audio_format: order.settings.audio_format,
                holds_files: !order.settings.has_media(),
            }),
            _ => None,
        };
        Some(Decode {
            layout: Layout { features: stage.decoded()?.clone(), destination },
            prefetch_bytes: self
                .allowance
                .prefetch_bytes
                .get(decoding_site(stages, index))
                .copied()
                .flatten(),
            is_voice: stage.is_voice,
            writer,
        })
    }

    fn push_decode(&mut self, stages: &[Stage], index: usize) {
        let Some(decode) = self.decode(stages, index) else { return };
        // Long clips that go straight to files would each hold one open while they waited.
        let makes_files =
            decode.writer.as_ref().is_some_and(|writer| writer.audio_format.is_some());
        let is_for_step = !matches!(stages[index].work, Work::Decode);
        let role = Role::Decode { for_step: is_for_step.then(|| step_number(stages, index)) };
        self.push_counted(decoding_site(stages, index), Arc::new(decode), role);
        if !stages[..index].iter().any(Stage::makes_audio) {
            self.sources = Sources::Unchecked;
        }
        if let Some(limit_bytes) =
            self.allowance.ahead_bytes.filter(|_| index == first_index(stages) && !makes_files)
        {
            self.push(0, DecodeAhead { limit_bytes });
        }
    }

    fn push_work(&mut self, stages: &[Stage], index: usize) {
        let Stage { work, site, .. } = &stages[index];
        let role = Role::Step(step_number(stages, index));
        let mut infer = match work {
            Work::Decode => return,
            Work::Named(step) => {
                self.push_counted(*site, Arc::clone(step), role);
                if stages[index].decodes_itself() {
                    self.sources = Sources::Unchecked;
                }
                return;
            }
            Work::Sql(sql) => return self.push_counted(*site, Arc::clone(&sql.step), role),
            Work::Model(infer) if infer.spec.is_function() => {
                return self.push_counted(
                    *site,
                    Arc::new(Function::new(Infer::clone(infer))),
                    role,
                );
            }
            Work::Model(infer) => Infer::clone(infer),
        };
        let is_last = is_last(&self.piece.chain.stages, index);
        match &self.piece.ending {
            Ending::Chunks if is_last => {
                return self.push(*site, LiveInfer(Arc::new(Infer { is_timed: true, ..infer })));
            }
            Ending::Results(Some(turn)) => {
                infer.is_timed = true;
                infer.turn = Arc::clone(turn);
            }
            // Audio that goes to files just as the model made it need not pass through memory.
            Ending::Shard(order)
                if is_last && order.settings.writes_as_made(infer.info.makes_audio) =>
            {
                infer.spool = Some(order.spool());
            }
            _ => {}
        }
        self.push_counted(*site, Arc::new(infer), role);
    }

    fn push_write(&mut self, order: &ShardOrder) {
        let site = self.piece.chain.writer_site;
        self.move_to(site);
        self.push(
            site,
            Write { order: order.clone(), judges_sources: self.sources != Sources::Checked },
        );
    }
}

/// The first stage's audio is decoded where the rows set out, and any other's beside its stage.
fn decoding_site(stages: &[Stage], index: usize) -> usize {
    if index == first_index(stages) { 0 } else { stages[index].site }
}

/// Whether nothing is decoded, and every step is SQL or a function, which cuts its own blocks.
fn takes_large_batches(stages: &[Stage]) -> bool {
    let is_function = |stage: &Stage| stage.model().is_some_and(|infer| infer.spec.is_function());
    stages
        .iter()
        .all(|stage| stage.features.is_none() && (stage.sql().is_some() || is_function(stage)))
}

/// That of the first stage that is no SQL.
fn first_index(stages: &[Stage]) -> usize {
    stages.iter().take_while(|stage| stage.sql().is_some()).count()
}

/// Whether nothing but SQL follows the stage at `index`.
fn is_last(stages: &[Stage], index: usize) -> bool {
    stages[index + 1..].iter().all(|stage| stage.sql().is_some())
}
