//! An input as a loader needs it: read once, filtered and measured. It holds no threads.

use std::fmt::Display;
use std::sync::Arc;

use arrow::array::{AsArray, Float64Array, LargeStringArray, RecordBatch, UInt32Array};
use arrow::compute::filter_record_batch;
use pipeline_audio::{FeatureKind, Features};
use pipeline_datasets::column::{ERROR, ID, PATH};
use pipeline_datasets::input::column::INPUT_COLUMNS;
use pipeline_datasets::{Columns, Manifest};
use twox_hash::XxHash3_128;

use super::augment::Augment;
use super::order::{Batching, Neighbourhoods};
use super::{aside, lost, seconds};
use crate::columns::{Named, batch, named, set};
use crate::error::{Error, Result};
use crate::layout::{NUM_SAMPLES, SAMPLE_RATE};
use crate::row_error::name_failure;
use crate::shard::settings::stored_features;
use crate::shard::table::own_columns;
use crate::source::read_rows;
use crate::sql_steps::{Filter, plain};
use pipeline_flow::{Flow, Input, Order, Sink, Source, StepSpec, Workers};

/// The names of a batch's own entries, which an input's columns yield to.
const RESERVED: [&str; 7] = ["id", "ids", "text", "features", "length", "lengths", SAMPLE_RATE];
/// Where batches are cut by their seconds, workers still decode and send about this many rows at once.
const USUAL_BATCH_ROWS: usize = 32;
/// A condition on `duration` is tested as if on audio of this rate.
const TICKS_PER_SECOND: u32 = 1_000_000_000;

/// All that decides a loader's batches, and where they are made.
#[derive(Clone)]
pub struct Settings {
    /// Where its rows are.
    pub input: Input,
    /// How to read it.
    pub columns: Columns,
    /// A condition in SQL on the input's columns and `duration`.
    pub filter: Option<String>,
    /// The input's own columns to put in each batch.
    pub carried: Vec<String>,
    /// `None` is as for [`PipelineBuilder::features`](crate::PipelineBuilder::features).
    pub features: Option<Features>,
    /// The order and the batches.
    pub batching: Batching,
    /// This process's place among the ranks.
    pub rank: usize,
    /// The augmentations.
    pub augment: Augment,
    /// Whether a row that fails is left out. Otherwise it ends the epoch.
    pub skips_failures: bool,
    /// Whether to decode once, and replay from memory.
    pub is_eager: bool,
    /// The most that this may take.
    pub cache_limit: Option<u64>,
    /// Where to decode.
    pub workers: Workers,
}

impl Settings {
    fn check(&self) -> Result<()> {
        let Batching { rows, seconds, drops_last, ranks, .. } = self.batching;
        let fault = if rows == Some(0) {
            "batch_size must be at least 1".into()
        } else if seconds.is_some_and(|seconds| !(seconds.is_finite() && seconds > 0.0)) {
            "max_seconds must be over 0".into()
        } else if drops_last && seconds.is_some() {
            "drop_last is for batches of a fixed size, and can't go with max_seconds".into()
        } else if self.rank >= ranks {
            format!("rank must be below world_size, and they are {} and {ranks}", self.rank)
        } else if self.is_eager && self.augment.is_on() {
            "crop and speed change the audio in every epoch, so they need lazy decoding".into()
        } else {
            return self.augment.check();
        };
        Err(Error::Settings(fault))
    }
}

/// The rows that a loader draws on.
pub struct Dataset {
    settings: Settings,
    features: Features,
    /// Without the input's own columns, which workers have no use for.
    pub(super) manifest: Manifest,
    pub(super) carried: Named,
    /// Empty unless the settings need them.
    seconds: Vec<f64>,
    /// If `where` reads stated durations: the condition, and the rows with their own columns.
    retest: Option<(Filter, RecordBatch)>,
    neighbourhoods: Option<Neighbourhoods>,
}

impl Dataset {
    /// The flow of exactly these batches. Lazily, `rows` may stand in for the manifest's, one for one.
    pub(super) fn flow(&self, batches: &[Vec<u32>], rows: Option<&RecordBatch>) -> Flow {
        let manifest = rows
            .map_or_else(|| self.manifest.clone(), |rows| self.manifest.with_rows(rows.clone()));
        let source =
            Source { order: Order::Listed(batches.into()), ..Source::new(Input::Rows(manifest)) };
        let batch_size = self.settings().batching.rows.unwrap_or(USUAL_BATCH_ROWS);
        Flow::new(source, [StepSpec::Decode(self.features().clone())], Sink::Batches { batch_size })
    }

    /// Reads the input, and its files' headers if the settings need their lengths.
    pub async fn open(settings: Settings) -> Result<Self> {
        settings.check()?;
        let input = settings.input.clone();
        let mut columns = settings.columns.clone();
        columns.needs.features.extend(settings.features.clone());
        columns.needs.files |= settings.features.is_some() && settings.augment.is_on();
        // All the rows are held, so a column of pictures is read only if batches are to have it.
        let unprefixed = |name: &String| name.trim_start_matches("input_").to_string();
        let carried = settings.carried.iter().flat_map(|name| [name.clone(), unprefixed(name)]);
        columns.bulky_columns = Some(carried.collect());
        let whole = aside(move || read_rows(&input, &columns, usize::MAX));
        let whole = whole.await?;
        let features = stored_features(whole.stored_features(), settings.features.clone())?
            .unwrap_or_else(Features::kaldi);
        features.validate().map_err(|error| Error::Settings(error.to_string()))?;
        let is_padded_alike = features.fixed_length().is_some()
            || matches!(&features.kind, FeatureKind::WhisperMel(mel) if mel.is_one_window);
        if is_padded_alike && settings.batching.seconds.is_some() {
            let fault = "these features pad every row alike, so use batch_size and not max_seconds";
            return Err(Error::Settings(fault.into()));
        }
        let refuse = |cause: String| Error::Settings(format!("{}: {cause}", settings.input));
        if whole.stored_features().is_some() && settings.augment.is_on() {
            return Err(refuse("crop and speed need audio, and this holds features; name the features to make them afresh".into()));
        }
        choose(whole.rows(), &settings.carried).map_err(refuse)?;

        let (filter, rows) = filter_unmeasured(whole.rows(), &settings).await?;
        let (rows, seconds) = measure_and_filter(rows, &filter, &settings).await?;
        let (count, fewest) = (rows.num_rows(), settings.batching.fewest_rows());
        if count < fewest {
            let which = if settings.filter.is_some() { "rows meet `where`" } else { "rows" };
            return Err(refuse(format!(
                "{count} {which}, and a batch for each rank takes {fewest}"
            )));
        }
        let mut columns = named(&rows);
        columns.retain(|(name, _)| name != INPUT_COLUMNS);
        Ok(Self {
            manifest: whole.with_rows(batch(columns).map_err(Error::from_engine)?),
            carried: choose(&rows, &settings.carried).map_err(refuse)?,
            seconds: fill_unknown(&seconds),
            neighbourhoods: Neighbourhoods::of(
                rows[PATH].as_string(),
                whole.rows()[PATH].as_string(),
            ),
            retest: filter.reads_stated_duration().then_some((filter, rows)),
            features,
            settings,
        })
    }

    /// What it was opened with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// What its rows become.
    pub fn features(&self) -> &Features {
        &self.features
    }

    /// How many rows all the ranks share.
    pub fn rows(&self) -> usize {
        self.manifest.len()
    }

    /// What its user should know of how the input was read.
    pub fn warnings(&self) -> &[String] {
        self.manifest.warnings()
    }

    /// Of the ids, in order. It survives the files being moved.
    pub fn digest(&self) -> String {
        let mut digest = XxHash3_128::new();
        for id in self.manifest.rows()[ID].as_string::<i64>().iter().flatten() {
            digest.write(&(id.len() as u64).to_le_bytes());
            digest.write(id.as_bytes());
        }
        format!("{:032x}", digest.finish_128())
    }

    /// Of the rows' lengths, if the order depends on them. A file that breaks or is mended changes it.
    pub fn lengths_digest(&self) -> Option<String> {
        self.settings.batching.needs_seconds().then(|| {
            let mut digest = XxHash3_128::new();
            self.seconds.iter().for_each(|seconds| digest.write(&seconds.to_le_bytes()));
            format!("{:032x}", digest.finish_128())
        })
    }

    /// The rows of this rank's batches in an epoch.
    pub fn plan(&self, epoch: u64) -> Vec<Vec<u32>> {
        let Settings { batching, augment, rank, .. } = &self.settings;
        let seconds = augment.heard_seconds(&self.seconds, batching.seed, epoch);
        batching.plan((self.rows(), &seconds), self.neighbourhoods.as_ref(), (epoch, *rank))
    }

    /// The length that a row is planned by, if it has one and is decoded whole. With a crop,
    /// every length has been measured.
    pub(super) fn uncropped_seconds(&self, row: usize) -> Option<f64> {
        self.seconds.get(row).copied().filter(|_| self.settings.augment.crop.is_none())
    }

    /// Whether decoding may show that a row does not meet `where` after all.
    pub(super) fn filters_decoded_rows(&self) -> bool {
        self.retest.is_some()
    }

    /// Whether a row still meets `where`, now that it is known to last so many `seconds`.
    pub(super) fn meets_condition(&self, row: usize, seconds: f64) -> Result<bool> {
        let Some((filter, rows)) = &self.retest else { return Ok(true) };
        let kept = as_if_decoded(&rows.slice(row, 1), &[Some(seconds)])
            .and_then(|decoded| filter.keeps_after_decoding(&decoded));
        Ok(kept.map_err(Error::from_engine)?.is_none_or(|kept| kept.value(0)))
    }

    /// A row's error, with its line and its file.
    pub(super) fn name_failure(&self, row: usize, cause: impl Display) -> String {
        name_failure(self.manifest.rows(), row, cause)
    }

    /// All the rows as an epoch hears them; `None` if that is as they are.
    pub(super) fn augmented(&self, epoch: u64) -> Result<Option<RecordBatch>> {
        let Settings { batching, augment, .. } = &self.settings;
        let apply = || augment.apply(self.manifest.rows(), &self.seconds, (batching.seed, epoch));
        augment.is_on().then(apply).transpose()
    }
}

fn choose(rows: &RecordBatch, names: &[String]) -> std::result::Result<Named, String> {
    if names.is_empty() {
        return Ok(Named::new());
    }
    let own = own_columns(rows, &RESERVED).map_err(|error| error.to_string())?;
    let find = |name: &String| {
        own.iter().find(|(known, _)| known == name).cloned().ok_or_else(|| {
            let known: Vec<&str> = own.iter().map(|(name, _)| name.as_str()).collect();
            format!("there is no column {name:?}; beside ids and text, it has {known:?}")
        })
    };
    names.iter().map(find).collect()
}

/// The condition, and the rows that may meet it, going by the input's columns.
async fn filter_unmeasured(
    rows: &RecordBatch,
    settings: &Settings,
) -> Result<(Filter, RecordBatch)> {
    let in_where = |error| Error::Settings(format!("where: {}", plain(&error)));
    let no_rows = as_if_decoded(&rows.slice(0, 0), &[]).map_err(in_where)?;
    let filter = Filter::plan(settings.filter.as_deref(), &no_rows).map_err(in_where)?;
    let rows = rows.clone();
    aside(move || {
        let kept = filter.keeps_after_checking(&rows, seconds::rows_to_check(&rows));
        match kept.map_err(Error::from_engine)? {
            Some(kept) => Ok((filter, filter_record_batch(&rows, &kept).map_err(lost)?)),
            None => Ok((filter, rows)),
        }
    })
    .await
}

/// The rows that meet the condition, and their lengths if anything needs those.
async fn measure_and_filter(
    rows: RecordBatch,
    filter: &Filter,
    settings: &Settings,
) -> Result<(RecordBatch, Vec<Option<f64>>)> {
    let is_exact = settings.augment.crop.is_some();
    if !(is_exact || filter.needs_audio() || settings.batching.needs_seconds()) {
        return Ok((rows, Vec::new()));
    }
    let threads = if let Workers::Threads(threads) = settings.workers { threads } else { None };
    let seconds = seconds::of_rows(&rows, is_exact, threads).await?;
    if !filter.needs_audio() {
        return Ok((rows, seconds));
    }
    let kept = as_if_decoded(&rows, &seconds).and_then(|it| filter.keeps_after_decoding(&it));
    let Some(kept) = kept.map_err(Error::from_engine)? else { return Ok((rows, seconds)) };
    let seconds = seconds.into_iter().zip(kept.values()).filter(|(_, is_kept)| *is_kept);
    let seconds = seconds.map(|(seconds, _)| seconds).collect();
    Ok((filter_record_batch(&rows, &kept).map_err(lost)?, seconds))
}

/// A row that could not be measured will fail, and as in a job, no condition hides that.
fn as_if_decoded(
    rows: &RecordBatch,
    seconds: &[Option<f64>],
) -> datafusion::error::Result<RecordBatch> {
    let mut columns = named(rows);
    let ticks = seconds.iter().map(|it| it.map(|it| (it * f64::from(TICKS_PER_SECOND)).round()));
    let errors = seconds.iter().map(|it| it.is_none().then_some(""));
    set(&mut columns, NUM_SAMPLES, Arc::new(Float64Array::from_iter(ticks)));
    set(
        &mut columns,
        SAMPLE_RATE,
        Arc::new(UInt32Array::from_value(TICKS_PER_SECOND, seconds.len())),
    );
    set(&mut columns, ERROR, Arc::new(LargeStringArray::from_iter(errors)));
    batch(columns)
}

/// Rows that will fail take their neighbours' lengths, so that they don't gather in one batch.
fn fill_unknown(seconds: &[Option<f64>]) -> Vec<f64> {
    let mut last = seconds.iter().flatten().next().copied().unwrap_or(1.0);
    let fill = |seconds: &Option<f64>| {
        last = seconds.unwrap_or(last);
        last
    };
    seconds.iter().map(fill).collect()
}
