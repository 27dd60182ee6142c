//! Which kind of input a location is.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use arrow::array::AsArray;

use super::folder::{self, Found};
use super::gzip::Content;
use super::header::{NO_AUDIO_COLUMN, is_audio_path, simplified};
use super::listing::Listing;
use super::rows::locate;
use super::series::{Series, common_folder};
use super::source::{Description, Source};
use super::text::Text;
use super::{columnar, kaldi, librispeech, pattern, probe, stored, tables, tars};
use crate::column::PATH;
use crate::error::Cause;
use crate::manifest::Columns;
use crate::storage::{Reader, Storage, is_s3, parent, tells_of_outage};

type Opened = Result<Source, Cause>;

const NEEDS_PROMPTS: &str =
    "the model reads text; give a CSV, TSV, JSONL, Parquet or .txt file of prompts";
const METADATA_FILES: [&str; 3] = ["metadata.csv", "metadata.jsonl", "metadata.parquet"];
const COMMON_VOICE_FILE: &str = "validated.tsv";
const PIECE_ROWS: usize = 8192;

pub(super) fn input(storage: &Storage, location: &str, columns: &Columns) -> Opened {
    let mut source = find_kind(storage, location, columns)?;
    if let Some(warning) = stored::unfinished_job_around(storage, location) {
        source.description.warn(warning);
    }
    Ok(source)
}

fn find_kind(storage: &Storage, location: &str, columns: &Columns) -> Opened {
    let is_pattern = pattern::is_pattern(location)
        && (is_s3(location) || std::fs::symlink_metadata(location).is_err());
    if !is_pattern || is_s3(location) {
        if let Some(reader) = folder::open_file(storage, location)? {
            return file(storage, location, reader, columns);
        }
        let job = stored::open(storage, location, columns);
        if let Some(job) = job.map_err(|error| error.into_cause(location))? {
            return Ok(job);
        }
    }
    let is_listed = !is_pattern || is_s3(location);
    let files = if is_listed { folder::list(storage, location, &|_| true)? } else { Vec::new() };
    let is_matched = is_pattern && files.is_empty();
    let matched =
        if is_matched { pattern::expand(storage, location) } else { Ok((location.into(), files)) };
    let has_rows = matched.as_ref().is_ok_and(|(_, files)| files.iter().any(Found::may_hold_rows));
    if is_matched && !has_rows {
        match pattern::expand_to_jobs(storage, location) {
            Ok(jobs) => {
                let mut source = Series::of_locations(storage, jobs, columns)?;
                source.description.is_pattern_of_jobs = true;
                return Ok(source);
            }
            Err(cause) if tells_of_outage(&cause.to_string()) => return Err(cause),
            Err(_) => {}
        }
    }
    let (root, files) = matched?;
    if !is_matched && !has_rows && !folder::list_jobs(storage, &root, &|_| true)?.is_empty() {
        return Err(
            format!("it holds only jobs' folders; to read them all, give '{root}/*'").into()
        );
    }
    let is_recording = |file: &Found| {
        is_audio_path(&file.name)
            || tars::has_tar_extension(&file.name)
            || file.name == kaldi::WAV_SCP
    };
    if columns.are_prompts && !(columns.text_is_optional && files.iter().any(is_recording)) {
        let chosen = if is_matched { tables::of_pattern(files) } else { tables::of_folder(files) };
        let lacks = if columns.text_is_optional { nothing_in(&root) } else { NEEDS_PROMPTS.into() };
        return chosen?.ok_or(lacks)?.open(storage, &root, columns);
    }
    let columns = &columns.for_audio();
    match () {
        _ if !is_matched || files.iter().any(Found::is_audio) => {
            corpus_or_files(storage, &root, files, columns)
        }
        _ if files.iter().any(Found::is_shard) => audio_or_shards(storage, &root, files, columns),
        _ => Series::open(storage, &root, files, columns),
    }
}

/// Several inputs. If they are all audio files, they are as a folder of just those would be.
pub(super) fn list(storage: &Storage, locations: &[String], columns: &Columns) -> Opened {
    let is_recording = |location: &String| {
        is_audio_path(location) && (!pattern::is_pattern(location) || Path::new(location).is_file())
    };
    if locations.is_empty() {
        return Err("it is empty".into());
    } else if !locations.iter().all(is_recording) {
        let mut seen = HashSet::new();
        if let Some(again) = locations.iter().find(|location| !seen.insert(*location)) {
            return Err(format!("{again} is listed twice").into());
        }
        return Series::of_locations(storage, locations.into(), columns);
    }
    let root = common_folder(locations);
    let found = |location: &String| Found {
        name: location[root.len()..].into(),
        size: Path::new(location).metadata().map_or(0, |file| file.len()),
        error: None,
    };
    refuse_prompts(columns)?;
    refuse_columns(columns)?;
    Ok(folder::of_files("list of files", root, locations.iter().map(found).collect(), None))
}

fn refuse_prompts(columns: &Columns) -> Result<(), Cause> {
    if columns.are_prompts && !columns.text_is_optional {
        Err(NEEDS_PROMPTS.into())
    } else {
        Ok(())
    }
}

fn nothing_in(root: &str) -> String {
    let what = if is_s3(root) { "no such object, and below it are" } else { "the folder holds" };
    format!(
        "{what} no audio files (.wav, .flac, .mp3, .ogg, .m4a, .aac and the like), tars or tables (Parquet, Arrow, CSV or JSONL)"
    )
}

fn corpus_or_files(storage: &Storage, root: &str, files: Vec<Found>, columns: &Columns) -> Opened {
    let Some(mut corpus) = corpus(storage, root, &files, columns)? else {
        return audio_or_shards(storage, root, files, columns);
    };
    if let Some(warning) = unlisted_audio(&corpus, root, &files) {
        corpus.description.warn(warning);
    }
    Ok(corpus)
}

/// A warning, if some of a corpus's audio files are in none of its rows.
fn unlisted_audio(corpus: &Source, root: &str, files: &[Found]) -> Option<String> {
    let mut unlisted: HashSet<&str> =
        files.iter().filter(|it| it.is_audio()).map(|it| &*it.name).collect();
    // The folder as rows spell it.
    let inside = locate(root, "x").ok()?;
    let (folder, mut pieces) = (inside.strip_suffix('x')?, (corpus.pieces)(PIECE_ROWS));
    while !unlisted.is_empty()
        && let Some(piece) = pieces.next()
    {
        let rows = piece.ok()?.rows();
        for path in rows[PATH].as_string::<i64>().iter().flatten() {
            unlisted.remove(path.strip_prefix(folder).unwrap_or(path));
        }
    }
    let (first, count) = (unlisted.iter().min()?, unlisted.len());
    Some(format!(
        "audio files that the corpus's manifest does not list: {count}, such as {first}; --plain takes them all"
    ))
}

pub(super) fn file(storage: &Storage, location: &str, reader: Reader, columns: &Columns) -> Opened {
    let reader = Arc::new(reader);
    let (folder, name) = location.rsplit_once('/').unwrap_or_default();
    let recording = || -> Opened {
        let found = Found { name: name.into(), size: reader.size(), error: None };
        let label = columns.label.as_deref().and_then(|label| Some(label.rsplit_once('/')?.0));
        refuse_prompts(columns)?;
        refuse_columns(columns)?;
        Ok(folder::of_files("audio file", parent(location), vec![found], label))
    };
    if is_audio_path(name) {
        return recording();
    }
    let has_extension = |known: &[&str]| {
        let (_, extension) = name.trim_end_matches(".gz").rsplit_once('.').unwrap_or_default();
        known.iter().any(|known| extension.eq_ignore_ascii_case(known))
    };
    if !columns.are_prompts && has_extension(&["yaml", "yml"]) {
        return Err("YAML is not read; `lhotse copy` converts its manifests to .jsonl.gz".into());
    } else if has_extension(&["xlsx", "xls", "ods"]) {
        return Err("workbooks are not read; save the sheet as CSV, in UTF-8".into());
    } else if has_extension(&["zip", "zst", "xz", "bz2", "7z"]) {
        return Err("of compressed files only gzip is read; unpack it first".into());
    }
    let head = Content::head(&reader, 512);
    // It is valid text, and would pass for three prompts.
    if head.as_ref().is_ok_and(|head| head.starts_with(b"version https://git-lfs")) {
        return Err("this is a Git LFS pointer; fetch the file with `git lfs pull`".into());
    }
    let is_tar = tars::has_tar_extension(name) || head.as_ref().is_ok_and(|it| tars::is_tar(it));
    let for_audio = &columns.for_audio();
    if is_tar {
        refuse_prompts(columns)?;
        return tars::open(&reader, location, for_audio);
    } else if columnar::is_table(&head?) {
        return columnar::open(reader, location, columns);
    }
    let may_be_audio = !columns.are_prompts || columns.text_is_optional;
    if may_be_audio && !columns.options.plain {
        let script = format!("{folder}/{}", kaldi::WAV_SCP);
        if name.trim_end_matches(".gz").ends_with(".scp") && has_ids(&reader, name, columns)? {
            return kaldi::open(storage, location, for_audio);
        } else if kaldi::COMPANIONS.contains(&name) && storage.open(&script).is_ok() {
            return kaldi::open(storage, &script, for_audio);
        } else if name.ends_with(librispeech::TRANSCRIPTS) {
            let root = columns.options.base(folder);
            let files = folder::list(storage, &root, &|name| !name.contains('/'))?;
            return librispeech::open(storage, &root, &files, for_audio);
        }
    }
    Listing::open(storage, Arc::clone(&reader), location, columns).or_else(|cause| {
        let is_audio = may_be_audio && probe::is_audio(storage, location);
        if is_audio { recording() } else { Err(cause) }
    })
}

/// Other tools' `.scp` files are plain lists of paths.
fn has_ids(file: &Arc<Reader>, name: &str, columns: &Columns) -> Result<bool, Cause> {
    let (start, _) = Text::open(Arc::clone(file), columns)?.head(1)?;
    let first = kaldi::entries(&start).next();
    Ok(first.is_none_or(|(_, id, file)| {
        !file.is_empty() && (name.starts_with(kaldi::WAV_SCP) || !id.contains(['/', '\\']))
    }))
}

/// A folder that is laid out as some corpus is.
fn corpus(
    storage: &Storage,
    root: &str,
    files: &[Found],
    columns: &Columns,
) -> Result<Option<Source>, Cause> {
    let others: Vec<&Found> =
        files.iter().filter(|it| !columns.options.plain && !it.is_audio()).collect();
    let named = |is_wanted: &dyn Fn(&str) -> bool| -> Vec<Found> {
        others.iter().filter(|file| is_wanted(&file.name)).map(|&file| file.clone()).collect()
    };
    let open = |files: Vec<Found>| {
        (!files.is_empty()).then(|| Series::open(storage, root, files, columns))
    };
    if let Some(kaldi) = open(named(&|name| name.trim_end_matches(".gz") == kaldi::WAV_SCP)) {
        return kaldi.map(Some);
    }
    if let Some(common_voice) = open(named(&|name| name == COMMON_VOICE_FILE)) {
        return common_voice.map(Some);
    }
    // An audiofolder has one of these, or one for each split.
    for depth in [0, 1] {
        let of_kind = |kind: &str| named(&|name| name.split('/').skip(depth).eq([kind]));
        for wanted in METADATA_FILES.into_iter().filter(|kind| !of_kind(kind).is_empty()) {
            // A split with none of this kind may have another.
            let mut by_split = BTreeMap::new();
            for file in [wanted].into_iter().chain(METADATA_FILES).flat_map(of_kind) {
                let split = file.name.split_once('/').unwrap_or_default().0;
                by_split.entry(split.to_string()).or_insert(file);
            }
            let is_known = |source: &Source| {
                let Description { kind, columns, .. } = &source.description;
                *kind == "LJSpeech"
                    || columns
                        .audio
                        .as_ref()
                        .is_some_and(|name| simplified(name).ends_with("filename"))
            };
            match open(by_split.into_values().collect()) {
                Some(Ok(source)) if is_known(&source) => return Ok(Some(source)),
                Some(Err(cause)) if !cause.to_string().contains(NO_AUDIO_COLUMN) => {
                    return Err(format!("{cause}; --plain takes the audio files without it").into());
                }
                _ => {}
            }
        }
    }
    for word in ["cuts", "supervisions", "recordings"] {
        let is_wanted = |name: &str| {
            let name = name.trim_end_matches(".gz");
            !name.contains('/')
                && name.contains(word)
                && (name.ends_with(".jsonl") || name.ends_with(".json"))
        };
        match open(named(&is_wanted)) {
            Some(Ok(source)) if source.description.kind.starts_with("lhotse") => {
                return Ok(Some(source));
            }
            Some(Err(cause)) if !files.iter().any(Found::is_audio) => return Err(cause),
            _ => {}
        }
    }
    let has_transcripts = others.iter().any(|file| file.name.ends_with(librispeech::TRANSCRIPTS));
    has_transcripts.then(|| librispeech::open(storage, root, files, columns)).transpose()
}

fn audio_or_shards(storage: &Storage, root: &str, files: Vec<Found>, columns: &Columns) -> Opened {
    let (audio, mut shards): (Vec<_>, Vec<_>) = files.into_iter().partition(Found::is_audio);
    if !audio.is_empty() {
        refuse_columns(columns)?;
        let is_manifest = |file: &Found| {
            let name = file.name.rsplit('/').next().unwrap_or_default();
            METADATA_FILES.contains(&name) || [COMMON_VOICE_FILE, kaldi::WAV_SCP].contains(&name)
        };
        let unread = shards.iter().find(|it| it.is_shard() || is_manifest(it));
        let mut source = folder::of_files("folder", root, audio, columns.label.as_deref());
        if let Some(Found { name, .. }) = unread.filter(|_| !columns.options.plain) {
            source.description.warn(format!(
                "the rows are the audio files, and {name} is not read; to read such files, name one or give a pattern"
            ));
        }
        return Ok(source);
    }
    let is_tar = |file: &Found| file.is_shard() && tars::has_tar_extension(&file.name);
    if shards.iter().any(is_tar) {
        shards.retain(is_tar);
        return Series::open(storage, root, shards, columns);
    }
    tables::of_folder(shards)?.ok_or_else(|| nothing_in(root))?.open(storage, root, columns)
}

fn refuse_columns(columns: &Columns) -> Result<(), Cause> {
    if columns.options.audio_root.is_some() {
        return Err("--audio-root is for the paths in a manifest, and this is none".into());
    }
    match [&columns.audio, &columns.text, &columns.id].into_iter().flatten().next() {
        Some(name) => {
            Err(format!("only a manifest has columns, so there is no column {name:?}").into())
        }
        None => Ok(()),
    }
}
