//! The rate of the audio that a job writes, where its user has named none.

use arrow::array::{Array, RecordBatch};
use pipeline_audio::FeatureKind;
use pipeline_datasets::column::PATH;
use pipeline_datasets::input::{Input, Prober, is_audio_of_a_job};
use pipeline_datasets::output::Folder;
use pipeline_datasets::storage::Storage;
use serde::Deserialize;

use crate::chain::Chain;
use crate::error::{Error, Result};
use crate::shard::settings::Settings;
use pipeline_flow::Output;

/// So many of an input's first rows that have not failed tell whose audio it is.
const JUDGED_ROWS: usize = 64;

/// Audio that a model or another job made keeps its own rate, since someone chose that rate.
/// Any other is resampled to the default. `earlier` is the folder, if the job may be resuming there.
pub(super) fn keep_chosen_rate(
    settings: &mut Settings,
    output: &Output,
    chain: &Chain,
    input: &Input,
    earlier: Option<&str>,
) -> Result<()> {
    let is_named = output.features.is_some() && !output.keeps_model_rate;
    let default = settings.features.sample_rate;
    let writes_samples = settings.features.kind == FeatureKind::Waveform && !settings.is_table_only;
    if is_named || default.is_none() || !writes_samples {
        return Ok(());
    }
    let storage = Storage::default();
    let began_at_default = || {
        let (_, file) = Folder::existing(&storage, earlier?).ok()??;
        Some(Settings::deserialize(file.settings).ok()?.features.sample_rate == default)
    };
    let keeps_default = if chain.makes_audio() {
        false
    } else if input.stored_features().is_some() {
        true
    } else if let Some(rows) = first_rows_with_audio(input)?.filter(is_audio_of_a_job) {
        // A job that began at the default rate goes on at it, if that is the audio's own anyway.
        began_at_default() == Some(true) && {
            let files = Prober::new(&storage, false, None).probe(&rows).map_err(Error::Storage)?;
            files.iter().flatten().all(|file| Some(file.sample_rate) == default)
        }
    } else {
        true
    };
    settings.features.sample_rate = default.filter(|_| keeps_default);
    Ok(())
}

/// The first piece in which some row names its audio. A job's failed rows name none.
fn first_rows_with_audio(input: &Input) -> Result<Option<RecordBatch>> {
    for piece in input.pieces(JUDGED_ROWS) {
        let rows = piece?.rows();
        if rows[PATH].null_count() < rows.num_rows() {
            return Ok(Some(rows));
        }
    }
    Ok(None)
}
