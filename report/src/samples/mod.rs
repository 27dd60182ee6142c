//! A few of a job's rows, to look at and listen to.

mod media;

use anyhow::{Context, Result, ensure};
use pipeline_audio::{Features, Source};
use pipeline_datasets::output::table::{
    ERROR, ID, NUM_FRAMES, OUTPUT_KEY, OUTPUT_PATH, SAMPLE_RATE,
};
use pipeline_datasets::output::{Folder, Shard, TarReader, json_rows, npy_header};
use pipeline_datasets::storage::{Recording, Storage};
use pipeline_stage::secrets::Secrets;
use serde::Deserialize;
use serde_json::{Map, Value};

pub(crate) use self::media::Media;
use crate::records::Saved;

const SAMPLES: usize = 4;
/// A filter may have left most shards empty.
const SHARDS_TRIED: usize = 32;
const ROWS_TRIED: usize = 256;
const MOST_FIELDS: usize = 12;
const MOST_CHARACTERS: usize = 300;
/// These say where a row's data is, which the sample shows.
const UNSHOWN: [&str; 6] = [ID, OUTPUT_KEY, NUM_FRAMES, "audio", "image", "video"];

pub(crate) struct Sample {
    pub(crate) id: String,
    pub(crate) fields: Vec<(String, String)>,
    pub(crate) media: Vec<Media>,
}

type Cells = Map<String, Value>;

/// The first rows that did not fail, of shards from all over the job.
pub(crate) fn of(folder: &Folder, saved: &Saved) -> Result<Vec<Sample>> {
    let mut indices = folder.shard_indices()?;
    indices.sort_unstable();
    let (stride, each) =
        (indices.len().div_ceil(SAMPLES).max(1), SAMPLES.div_ceil(indices.len().max(1)));
    let spread = (0..stride).flat_map(|start| indices.iter().skip(start).step_by(stride));
    let settings = Value::Object(saved.record.workload.clone());
    let features = Features::deserialize(&settings["features"]).ok();
    let mut samples = Vec::new();
    for &index in spread.take(SHARDS_TRIED) {
        let shard = folder.required_shard(index)?;
        let place =
            Place { folder, settings: &settings, features: features.as_ref(), shard: &shard };
        let rows = shard.rows()?;
        let lines = json_rows(&rows.slice(0, rows.num_rows().min(ROWS_TRIED)))?;
        let all = lines.iter().map(|line| serde_json::from_str::<Cells>(line).unwrap_or_default());
        let ok_rows = all.enumerate().filter(|(_, row)| row.get(ERROR).is_some_and(Value::is_null));
        for (position, row) in ok_rows.take(each.min(SAMPLES - samples.len())) {
            let media = place.media(position, &row);
            let media = media.unwrap_or_else(|it| vec![Media::Note(format!("Not shown: {it:#}"))]);
            let id = row.get(ID).and_then(|id| cell(id, &saved.secrets)).unwrap_or_default();
            samples.push(Sample { id, fields: fields(&row, &saved.secrets), media });
        }
        if samples.len() == SAMPLES {
            break;
        }
    }
    Ok(samples)
}

fn cell(value: &Value, secrets: &Secrets) -> Option<String> {
    let text = secrets.hide(&value.as_str().map_or_else(|| value.to_string(), String::from));
    let cut = text.char_indices().nth(MOST_CHARACTERS).map(|(at, _)| format!("{}…", &text[..at]));
    (!value.is_null()).then(|| cut.unwrap_or(text))
}

/// Words come before numbers, since a wide table has no room for all.
fn fields(row: &Cells, secrets: &Secrets) -> Vec<(String, String)> {
    let mut shown: Vec<_> = row.iter().filter(|it| !UNSHOWN.contains(&it.0.as_str())).collect();
    shown.sort_by_key(|(name, value)| (*name != "text", !value.is_string()));
    let field = |(name, value): (&String, &Value)| Some((name.clone(), cell(value, secrets)?));
    shown.into_iter().filter_map(field).take(MOST_FIELDS).collect()
}

struct Place<'a> {
    folder: &'a Folder,
    settings: &'a Value,
    features: Option<&'a Features>,
    shard: &'a Shard,
}

impl Place<'_> {
    fn media(&self, position: usize, row: &Cells) -> Result<Vec<Media>> {
        let (shard, text) = (self.shard, |key| row.get(key).and_then(Value::as_str));
        if shard.has_features() {
            let ranges = shard.feature_ranges(&shard.rows()?)?;
            let range = ranges.get(position).context("the row has no features")?;
            let end = range.end.min(range.start + media::MOST_BYTES as u64);
            return self.features(&shard.read(range.start..end)?, row);
        }
        if shard.embeds_media() {
            let file = shard.embedded_files(0)?.nth(position).transpose()?.flatten();
            return media::of_file(&file.context("the row has no file")?);
        }
        if let Some(key) = text(OUTPUT_KEY) {
            let extension = self.extension(row);
            let mut tar = TarReader::open(self.folder, shard.receipt.shard)?;
            let file = tar.find(&format!("{key}.{extension}"))?;
            return match extension {
                "npy" => self.features(file.get(npy_header(0, 0).len()..).unwrap_or_default(), row),
                _ => media::of_file(&file),
            };
        }
        let Some(path) = text(OUTPUT_PATH) else { return Ok(Vec::new()) };
        ensure!(
            path.starts_with("_media/") && !path.contains(".."),
            "{path} is not in the job's folder"
        );
        let file =
            Storage::default().open(&self.folder.location(path)).context(path.to_string())?;
        match self.extension(row) {
            "png" | "mp4" => media::of_file(&file.read_range(0..media::MOST_BYTES as u64 + 1)?),
            _ => media::of_audio(Recording::new(file).source()),
        }
    }

    /// That of a row's file.
    fn extension(&self, row: &Cells) -> &'static str {
        let settings = self.settings;
        match settings["audio_format"].as_str() {
            _ if settings["writes_frames"] == true => {
                if row.get("output_frames").is_some_and(|it| it == 1) { "png" } else { "mp4" }
            }
            Some(format) if format.starts_with("flac") => "flac",
            Some(_) => "wav",
            None => "npy",
        }
    }

    fn features(&self, floats: &[u8], row: &Cells) -> Result<Vec<Media>> {
        let features = self.features.context("the job's features are unknown")?;
        let (floats, _) = floats.as_chunks::<4>();
        let values: Vec<f32> = floats.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        let number =
            |key| row.get(key).and_then(Value::as_u64).with_context(|| format!("it has no {key}"));
        if features.dim() > 1 {
            let what = format!("As stored: {features}");
            return Ok(vec![media::spectrogram(
                &values,
                features.dim(),
                number(NUM_FRAMES)?,
                &what,
            )?]);
        }
        let file =
            pipeline_audio::AudioFormat::Wav.encode(&values, number(SAMPLE_RATE)?.try_into()?)?;
        media::of_audio(Source::of_bytes(&file.bytes))
    }
}
