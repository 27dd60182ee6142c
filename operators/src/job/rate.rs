//! The rate of the audio that a job writes, where its user has named none.

use arrow::array::{Array, RecordBatch};
use pipeline_audio::FeatureKind;
use pipeline_datasets::column::PATH;
use pipeline_datasets::input::{Input, Prober, is_audio_of_a_job};
use pipeline_datasets::output::Folder;
use pipeline_datasets::storage::Storage;
use serde::Deserialize;

use super::Job;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::nodes::infer::Chain;

/// So many of an input's first rows that have not failed tell whose audio it is.
const JUDGED_ROWS: usize = 64;

/// Audio that a model or another job made keeps its own rate, since someone chose that rate.
/// Any other is resampled to the default.
pub(super) fn keep_chosen_rate(
    settings: &mut Settings,
    job: &Job,
    chain: &Chain,
    input: &Input,
    output: &str,
) -> Result<()> {
    let is_named = job.features.is_some() && !job.keeps_model_rate;
    let default = settings.features.sample_rate;
    let writes_samples = settings.features.kind == FeatureKind::Waveform && !settings.is_table_only;
    if is_named || default.is_none() || !writes_samples {
        return Ok(());
    }
    let storage = Storage::default();
    let earlier = Folder::existing(&storage, output).ok().flatten().filter(|_| !job.overwrite);
    let earlier = earlier.and_then(|(_, file)| Settings::deserialize(file.settings).ok());
    let began_at_default = earlier.is_some_and(|earlier| earlier.features.sample_rate == default);
    let keeps_default = if chain.makes_audio() {
        began_at_default
    } else if input.stored_features().is_some() {
        true
    } else if let Some(rows) = first_sound_rows(input)?.filter(is_audio_of_a_job) {
        // A job that began at the default rate goes on at it, if that is the audio's own anyway.
        began_at_default && {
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
fn first_sound_rows(input: &Input) -> Result<Option<RecordBatch>> {
    for piece in input.pieces(JUDGED_ROWS) {
        let rows = piece?.rows();
        if rows[PATH].null_count() < rows.num_rows() {
            return Ok(Some(rows));
        }
    }
    Ok(None)
}
