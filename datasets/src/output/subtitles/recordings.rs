//! Gathers the cues of each recording from all of a job's shards.

use std::collections::{BTreeMap, HashMap};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use pipeline_transcript::subtitles::{Cue, SubtitleFormat};

use super::cues::TimedColumn;
use super::names::{Recording, file_names};
use crate::column::OFFSET;
use crate::error::{Error, Result};
use crate::input::PartColumns;
use crate::output::folder::{Folder, SUBTITLES};
use crate::output::shard::Shard;
use crate::output::table::{ERROR, ID};

pub(super) struct SubtitleFile {
    /// Relative to the job's folder.
    pub(super) path: String,
    pub(super) recording: String,
    pub(super) cues: usize,
    pub(super) text: String,
}

/// Where a row of a shard's table is in its recording.
struct Place {
    row: usize,
    recording: Recording,
    offset: f64,
}

/// Gives `take` the files of the recordings that end in each shard. Only the cues of those that go
/// on in a later shard are held meanwhile.
pub(super) fn each_file(
    folder: &Folder,
    format: SubtitleFormat,
    shards: u64,
    mut take: impl FnMut(Vec<SubtitleFile>) -> Result<()>,
) -> Result<()> {
    let mut last_shards = BTreeMap::new();
    for index in 0..shards {
        let shard = folder.required_shard(index)?;
        let places = places_of(&shard, &shard.rows()?)?;
        last_shards.extend(places.into_iter().map(|place| (place.recording, index)));
    }
    let mut ending = vec![Vec::new(); shards as usize];
    let names = file_names(&Vec::from_iter(last_shards.keys()), format.extension());
    for ((recording, &last), name) in last_shards.iter().zip(names) {
        ending[last as usize].push((recording, name));
    }

    let mut open: HashMap<Recording, Vec<Cue>> = HashMap::new();
    for (index, ended) in (0..).zip(ending) {
        let shard = folder.required_shard(index)?;
        let table = shard.rows()?;
        let fault = |cause: String| Error::new(shard.location(), cause);
        let column = TimedColumn::find(table.schema_ref());
        let column = column.ok_or_else(|| fault("it has no timed text".into()))?;
        for Place { row, recording, offset } in places_of(&shard, &table)? {
            let cues = column.cues(&table, row, offset).map_err(fault)?;
            open.entry(recording).or_default().extend(cues);
        }
        let finish = |(recording, name): (&Recording, String)| {
            let mut cues = open.remove(recording).unwrap_or_default();
            let text = format.render(&mut cues);
            let path = format!("{SUBTITLES}/{name}");
            SubtitleFile { path, recording: recording.to_string(), cues: cues.len(), text }
        };
        take(ended.into_iter().map(finish).collect())?;
    }
    Ok(())
}

/// Those of the rows that have not failed.
fn places_of(shard: &Shard, table: &RecordBatch) -> Result<Vec<Place>> {
    let ids = table.column_by_name(PartColumns::SOURCE_ID).unwrap_or(&table[ID]);
    let ids = cast(ids, &DataType::Utf8).map_err(|error| Error::new(shard.location(), error))?;
    let offsets = table.column_by_name(OFFSET).and_then(|it| it.as_primitive_opt::<Float64Type>());
    let origins = shard.origins()?.into_iter().enumerate();
    let places = origins.filter(|(row, _)| table[ERROR].is_null(*row)).map(|(row, origin)| {
        let id = ids.as_string::<i32>().value(row);
        // Audio that was in memory has no origin, so only the table says where its parts are.
        let stated = || offsets.filter(|it| it.is_valid(row)).map(|it| it.value(row));
        let offset = origin.as_ref().map_or_else(stated, |origin| origin.offset);
        let recording = Recording::new(origin.map(|origin| origin.path), id);
        Place { row, recording, offset: offset.unwrap_or(0.0) }
    });
    Ok(places.collect())
}
