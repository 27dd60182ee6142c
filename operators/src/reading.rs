//! What a flow needs of its input's rows: audio, text, or neither.

use pipeline_datasets::Columns;
use pipeline_datasets::input::{Input, Needs, lacks_main_column};
use pipeline_datasets::output::Folder;
use pipeline_datasets::storage::Storage;
use pipeline_flow::{Input as Rows, Output, Sink, Source};

use crate::chain::{Chain, Sql, Stage};
use crate::error::Result;
use crate::source::open_once;

/// Notes that in `columns`, by which the input is then read.
pub(crate) fn note_needs(columns: &mut Columns, chain: &Chain, sink: &Sink) {
    let makes_media = chain.makes_audio() || chain.makes_frames();
    let is_heard = chain.file_features().is_some() || !makes_media && takes_audio(sink, chain);
    columns.are_prompts = !is_heard;
    columns.text_is_optional = !is_heard && !columns.have_voices && !needs_text(chain);
    columns.keeps_id_type = !is_heard && !makes_media;
    note_features(&mut columns.needs, chain, sink);
}

/// Adds what the steps hear of the rows' own files, and what the sink takes from those. A job's
/// folder gives its stored features only if they are all of that.
fn note_features(needs: &mut Needs, chain: &Chain, sink: &Sink) {
    let on_own_files = chain.stages.iter().take_while(|stage| !stage.makes_audio());
    needs.features.extend(on_own_files.filter_map(|stage| stage.features.clone()));
    // A model that makes audio may first hear some.
    needs.features.extend(chain.file_features().cloned());
    needs.files |= chain.splits_rows();
    if chain.makes_audio() {
        return;
    }
    match sink {
        Sink::Shards(output) => {
            let writes_audio = output.audio_format.is_some()
                || output.format.has_audio_files()
                || output.embed_media && !chain.makes_frames();
            needs.features.extend(output.features.clone());
            needs.waveform |= writes_audio;
            needs.origins |= !writes_audio;
        }
        Sink::Table(table) => needs.features.extend(table.features.clone()),
        _ => {}
    }
}

/// Opens a job's input. A job that only filters rows writes their features by default, so only its
/// input can show that there is no audio to make them of. `source` then reads it as any table.
pub(crate) fn open_for_job(
    storage: &Storage,
    source: &mut Source,
    chain: &Chain,
    output: &Output,
) -> Result<Input> {
    let input = open_once(storage, source);
    let lacks_column = input.as_ref().is_err_and(|error| lacks_main_column(error));
    if lacks_column
        && needs_text(chain)
        && chain.file_features().is_none()
        && !source.columns.are_prompts
    {
        // Only the output asks for audio, which the job's settings then refuse in better words.
        source.columns.are_prompts = true;
        return open_once(storage, source);
    }
    // A file that is given with no step at all is meant as audio, and its user should hear why not.
    let has_other_purpose = !chain.stages.is_empty() || matches!(source.input, Rows::Table(_));
    let is_audio_a_default =
        chain.has_only_filters() && !output.asks_for_audio() && source.columns.audio.is_none();
    let has_no_audio = || lacks_column || input.as_ref().is_ok_and(Input::names_other_files);
    if !(has_other_purpose && is_audio_a_default && has_no_audio()) {
        return input;
    }
    source.columns = source.columns.for_any_table();
    open_once(storage, source)
}

/// The input as the job in `folder` knows it. Release 0.1.0 knew prompts in Parquet or Arrow by
/// another digest, and its jobs go on reading them as it did.
pub(crate) fn input_as_begun(
    input: Input,
    storage: &Storage,
    columns: &Columns,
    folder: &str,
) -> Input {
    let earlier = || {
        let (_, file) = Folder::existing(storage, folder).ok()??;
        let is_known =
            |input: &Input| input.identity().is_ok_and(|is| is.digest == file.input.digest);
        let may_differ = file.input.unit == "bytes" && columns.are_prompts && !is_known(&input);
        may_differ.then(|| input.as_first_released(storage, columns))?.filter(is_known)
    };
    earlier().unwrap_or(input)
}

fn takes_audio(sink: &Sink, chain: &Chain) -> bool {
    match sink {
        Sink::Shards(output) => chain.has_only_filters() || output.asks_for_audio(),
        Sink::Table(table) => table.features.is_some(),
        Sink::Batches { .. } => true,
        Sink::Rows | Sink::Chunks => false,
    }
}

/// Whether the first step other than a filter takes text. Any other such step may make the text.
fn needs_text(chain: &Chain) -> bool {
    // A filter that measures the rows' audio needs it read, which it is not for prompts.
    let is_passed_over =
        |stage: &&Stage| stage.condition().is_some() && !stage.sql().is_some_and(Sql::reads_length);
    let first = chain.stages.iter().find(|stage| !is_passed_over(stage));
    first.and_then(Stage::model).is_some_and(|infer| !infer.info.takes_only_columns)
}
