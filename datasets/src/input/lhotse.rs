//! lhotse's cuts, recordings and supervisions, each flattened into one row.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::command::converted_file;
use super::header::{AUDIO_NAMES, simplified};
use super::records::{Field, Record};
use super::text::read_whole;
use super::{digest, json};
use crate::column::{DURATION, ID, OFFSET, PATH, TEXT};
use crate::manifest::Columns;
use crate::storage::{Reader, Storage, if_present};

const LABELS: [&str; 3] = ["speaker", "language", "gender"];
/// How the error starts for a recording whose resampling is an effect.
pub(super) const NARROWED: &str = "its recording is resampled to";

pub(super) enum Lhotse {
    Cuts,
    Recordings,
    /// With their recordings, by id.
    Supervisions(HashMap<String, Recording>),
}

#[derive(Clone, Deserialize)]
pub(super) struct Recording {
    id: String,
    sources: Vec<AudioSource>,
    duration: Option<f64>,
    transforms: Option<Vec<Transform>>,
}

#[derive(Clone, Deserialize)]
struct AudioSource {
    #[serde(rename = "type")]
    kind: String,
    channels: Vec<u32>,
    source: Value,
}

#[derive(Clone, Deserialize)]
struct Transform {
    name: String,
    #[serde(default)]
    kwargs: Value,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Channels {
    One(u32),
    Several(Vec<u32>),
}

/// An object's fields.
struct Object<'a, 'b>(&'b [Field<'a>]);

impl<'a, 'b> Object<'a, 'b> {
    fn text(&self, key: &str) -> Option<&'b str> {
        self.0.iter().find(|field| field.key == key)?.text.as_deref()
    }

    fn parsed<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        let parsed = self.text(key).map(serde_json::from_str).transpose();
        parsed.map_err(|error| format!("its {key} is not as lhotse writes it: {error}"))
    }

    fn copy(&self, key: &str, name: &'static str) -> Field<'static> {
        let found = self.0.iter().find(|field| field.key == key).cloned().map(Field::into_owned);
        Field { key: name.into(), ..found.unwrap_or(Field::text(name, None::<&str>)) }
    }

    fn add_custom(&self, record: &mut Record<'static>) {
        let fields = self.text("custom").and_then(|custom| json::parse(custom).ok());
        fields.into_iter().flatten().for_each(|field| record.add(field.into_owned(), "custom"));
    }
}

impl Lhotse {
    /// Judging by a manifest's first object. Supervisions come without their recordings.
    pub(super) fn of(first: &[Field<'_>]) -> Option<Self> {
        let has =
            |keys: &[&str]| keys.iter().all(|key| first.iter().any(|field| field.key == *key));
        let names_audio = first.iter().any(|field| AUDIO_NAMES.contains(&&*simplified(&field.key)));
        match () {
            _ if names_audio => None,
            _ if has(&["supervisions", "recording"]) => Some(Self::Cuts),
            _ if Object(first).text("type").is_some_and(|it| it.ends_with("Cut")) => {
                Some(Self::Cuts)
            }
            _ if has(&["id", "sources", "sampling_rate"]) => Some(Self::Recordings),
            _ if has(&["id", "recording_id", "start", "duration"]) => {
                Some(Self::Supervisions(HashMap::new()))
            }
            _ => None,
        }
    }

    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::Cuts => "lhotse cuts",
            Self::Recordings => "lhotse recordings",
            Self::Supervisions(_) => "lhotse supervisions",
        }
    }

    pub(super) fn flatten(&self, fields: &[Field<'_>]) -> Record<'static> {
        let (object, mut record) = (Object(fields), Record::default());
        record.fields.extend([ID, PATH, TEXT].map(|key| object.copy(key, key)));
        let flattened = match self {
            Self::Cuts => flatten_cut(&object, &mut record),
            Self::Recordings => Recording::of(fields).and_then(|recording| {
                record.fields.push(Field::number(DURATION, recording.duration));
                recording.locate(None, &mut record)
            }),
            Self::Supervisions(recordings) => {
                add_span(&object, &mut record);
                record.fields.extend(LABELS.map(|key| object.copy(key, key)));
                let id = object.text("recording_id").unwrap_or_default();
                let located = match (recordings.get(id), object.parsed("channel")) {
                    (None, _) => {
                        Err(format!("the recording {id:?} is missing from the recordings"))
                    }
                    (Some(it), Ok(channels)) => {
                        it.locate(channels.or(Some(Channels::One(0))), &mut record)
                    }
                    (_, Err(cause)) => Err(cause),
                };
                object.add_custom(&mut record);
                located
            }
        };
        Record { error: flattened.err(), ..record }
    }
}

fn add_span(object: &Object<'_, '_>, record: &mut Record<'static>) {
    record.fields.extend([object.copy("start", OFFSET), object.copy(DURATION, DURATION)]);
}

fn flatten_cut(cut: &Object<'_, '_>, record: &mut Record<'static>) -> Result<(), String> {
    add_span(cut, record);
    if let Some(kind @ ("MixedCut" | "PaddingCut")) = cut.text("type") {
        return Err(format!(
            "a {kind} is no span of one file; write it out with lhotse's save_audios"
        ));
    }
    let supervisions: Vec<Box<RawValue>> = cut.parsed("supervisions")?.unwrap_or_default();
    let supervisions: Result<Vec<_>, _> =
        supervisions.iter().map(|it| json::parse(it.get())).collect();
    let supervisions = supervisions?;
    let mut supervisions: Vec<Object<'_, '_>> = supervisions.iter().map(|it| Object(it)).collect();
    let seconds = |it: &Object<'_, '_>, key| it.parsed::<f64>(key).ok().flatten().unwrap_or(0.0);
    supervisions.sort_by(|a, b| seconds(a, "start").total_cmp(&seconds(b, "start")));
    let texts: Vec<&str> = supervisions.iter().filter_map(|it| it.text(TEXT)).collect();
    record.fields[2] = Field::text(TEXT, (!texts.is_empty()).then(|| texts.join(" ")));
    const SLACK_S: f64 = 0.01;
    let reaches_out = |it: &Object<'_, '_>| {
        let (start, length) = (seconds(it, "start"), seconds(it, DURATION));
        start < -SLACK_S || start + length > seconds(cut, DURATION) + SLACK_S
    };
    if supervisions.iter().any(|it| it.text(TEXT).is_some() && reaches_out(it)) {
        record.warnings.push("a supervision reaches outside the cut, and so may its text".into());
    }
    for key in LABELS {
        let mut labels = supervisions.iter().map(|it| it.text(key));
        let shared = labels.next().flatten().filter(|first| labels.all(|it| it == Some(first)));
        record.fields.push(Field::text(key, shared.map(String::from)));
    }
    let recording: Recording = cut.parsed("recording")?.ok_or("the cut has no recording")?;
    let located = recording.locate(cut.parsed("channel")?, record);
    cut.add_custom(record);
    if let [only] = &supervisions[..] {
        only.add_custom(record);
    }
    located
}

impl Recording {
    fn of(fields: &[Field<'_>]) -> Result<Self, String> {
        let object = Object(fields);
        Ok(Self {
            id: object.text(ID).ok_or("the recording has no id")?.into(),
            sources: object.parsed("sources")?.unwrap_or_default(),
            duration: object.parsed(DURATION)?,
            transforms: object.parsed("transforms")?,
        })
    }

    fn with_id(self) -> (String, Self) {
        (self.id.clone(), self)
    }

    /// A rate that it is resampled down to and then up from, which takes away part of its sound.
    fn narrowest_rate(&self) -> Option<u64> {
        let steps = self.transforms.as_deref()?;
        let target = |step: &Transform| step.kwargs["target_sampling_rate"].as_u64();
        let first = steps.first()?.kwargs["source_sampling_rate"].as_u64()?;
        let last = target(steps.last()?)?;
        steps.iter().filter_map(target).min().filter(|&rate| rate < first.min(last))
    }

    /// Gives the record the file that has these channels, and their place in it. `None` is all.
    fn locate(
        &self,
        channels: Option<Channels>,
        record: &mut Record<'static>,
    ) -> Result<(), String> {
        let wanted = match channels {
            Some(Channels::One(channel)) => vec![channel],
            Some(Channels::Several(channels)) => channels,
            None => self.sources.iter().flat_map(|it| it.channels.clone()).collect(),
        };
        let only = wanted.first().filter(|_| wanted.len() == 1);
        record.fields.extend([
            Field::text("recording_id", Some(self.id.clone())),
            Field::number("channel", only),
        ]);
        // Rows are resampled to the rate that is asked for in any case.
        if let Some(it) = self.transforms.iter().flatten().find(|it| it.name != "Resample") {
            return Err(format!(
                "its recording has the transform {}; apply it with lhotse's save_audios",
                it.name
            ));
        }
        if let Some(rate) = self.narrowest_rate() {
            return Err(format!(
                "{NARROWED} {rate} Hz and back; apply that with lhotse's save_audios"
            ));
        }
        let has_all =
            |it: &&AudioSource| wanted.iter().all(|channel| it.channels.contains(channel));
        let source = self.sources.iter().find(has_all);
        let source = source
            .ok_or_else(|| format!("no one file of its recording has the channels {wanted:?}"))?;
        let (path, picked) = match (source.kind.as_str(), source.source.as_str()) {
            ("file" | "url", Some(path)) => (path, None),
            ("command", Some(command)) => converted_file(command)?,
            (kind, _) => return Err(format!("its audio is a source of type {kind:?}, not a file")),
        };
        record.fields[1] = Field::text(PATH, Some(path.to_string()));
        if only.is_none() && wanted.len() < source.channels.len() {
            return Err(format!(
                "a row takes one channel of its file or all of them, not {wanted:?}"
            ));
        }
        let place = only.and_then(|only| source.channels.iter().position(|it| it == only));
        record.channel = picked.or(place.map(|place| place as u32));
        Ok(())
    }
}

/// A manifest's other half and its location, if it is named as lhotse's recipes do.
pub(super) fn open_twin(
    storage: &Storage,
    location: &str,
    own: &str,
    other: &str,
) -> Result<Option<(Arc<Reader>, String)>, String> {
    let (folder, name) = location.rsplit_once('/').unwrap_or_default();
    let Some((before, after)) = name.rsplit_once(own) else { return Ok(None) };
    let twin = format!("{folder}/{before}{other}{after}");
    let repacked = twin.strip_suffix(".gz").map_or(format!("{twin}.gz"), String::from);
    for location in [twin, repacked] {
        let file = if_present(storage.open(&location)).map_err(|it| format!("{location}: {it}"))?;
        if let Some(file) = file {
            return Ok(Some((file.into(), location)));
        }
    }
    Ok(None)
}

/// The recordings that go with lhotse's supervisions, and their digest.
pub(super) fn recordings(
    storage: &Storage,
    supervisions: &str,
    columns: &Columns,
) -> Result<(HashMap<String, Recording>, String), String> {
    let (file, location) = open_twin(storage, supervisions, "supervisions", "recordings")?.ok_or(
        "lhotse's supervisions name no audio; beside them must be a file whose name has `recordings` for `supervisions`",
    )?;
    let text = read_whole(file, columns).map_err(|error| format!("{location}: {error}"))?;
    let mut recordings = HashMap::new();
    // The supervisions of one that can't be read will fail.
    json::for_each_object(&text, |_, fields| {
        recordings.extend(fields.and_then(|fields| Recording::of(&fields)).map(Recording::with_id));
    });
    Ok((recordings, digest([text])))
}
