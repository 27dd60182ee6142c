//! What a flow needs of its input's rows: audio, text, or neither.

use pipeline_datasets::Columns;
use pipeline_flow::Sink;

use crate::chain::{Chain, Sql, Stage};

/// Notes that in `columns`, by which the input is then read.
pub(crate) fn note_needs(columns: &mut Columns, chain: &Chain, sink: &Sink) {
    let makes_media = chain.makes_audio() || chain.makes_frames();
    let is_heard = chain.file_features().is_some() || !makes_media && takes_audio(sink, chain);
    columns.are_prompts = !is_heard;
    columns.text_is_optional = !is_heard && !columns.have_voices && !needs_text(chain);
    columns.keeps_id_type = !is_heard && !makes_media;
}

fn takes_audio(sink: &Sink, chain: &Chain) -> bool {
    match sink {
        Sink::Shards(output) => chain.has_only_filters() || output.asks_for_audio(),
        Sink::Table(table) => table.features.is_some(),
        Sink::Batches { .. } => true,
        Sink::Rows | Sink::Chunks => false,
    }
}

/// Whether the first step other than a filter takes text. Any other step that comes first may make the text itself.
fn needs_text(chain: &Chain) -> bool {
    // A filter that measures the rows' audio needs it read, which it is not for prompts.
    let is_passed_over =
        |stage: &&Stage| stage.condition().is_some() && !stage.sql().is_some_and(Sql::reads_length);
    let first = chain.stages.iter().find(|stage| !is_passed_over(stage));
    first.and_then(Stage::model).is_some_and(|infer| !infer.info.takes_only_columns)
}
