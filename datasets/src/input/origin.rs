//! Which audio a column speaks of, once a job has written new audio from old.

use arrow::array::{AsArray, RecordBatch};

use super::column::INPUT_COLUMNS;
use super::header::{AUDIO_NAMES, simplified};
use super::packed::container;
use crate::column::{OFFSET, PATH};
use crate::output::table::{self, NUM_FRAMES, NUM_SAMPLES, SAMPLE_RATE};

const PREFIX: &str = "input_";
/// Words that may come before the names below, as in `audio_duration` and `wav_file_size`.
const SUBJECTS: [&str; 4] = ["audio", "wav", "clip", "file"];
/// Places and lengths, which may end with one of [`UNITS`].
const TIMES: [&str; 8] = ["offset", "duration", "dur", "length", "start", "begin", "end", "stop"];
const UNITS: [&str; 11] =
    ["", "time", "s", "sec", "secs", "seconds", "ms", "sample", "samples", "frame", "frames"];
#[rustfmt::skip]
const PROPERTIES: [&str; 37] = [
    "samplingrate", "samplerate", "framerate", "sr", "fs",
    "channel", "channels", "numchannels", "nchannels", "channelid", "channelids", "channelselector",
    "samples", "numsamples", "nsamples", "frames", "numframes", "nframes", "seconds",
    "codec", "format", "encoding", "subtype", "container", "ext", "extension",
    "bitrate", "bitdepth", "bitspersample", "samplewidth",
    "size", "bytes", "md5", "sha1", "sha256", "checksum", "recordingid",
];

/// Whether a column of this name would be taken to describe the audio file of its row.
fn describes_audio(name: &str) -> bool {
    let name = simplified(name);
    let without_subject = |rest, subject| str::strip_prefix(rest, subject).unwrap_or(rest);
    let property = SUBJECTS.into_iter().fold(name.as_str(), without_subject);
    let is_time =
        |time: &&str| property.strip_prefix(time).is_some_and(|unit| UNITS.contains(&unit));
    AUDIO_NAMES.contains(&name.as_str())
        || PROPERTIES.contains(&property)
        || TIMES.iter().any(is_time)
}

/// The names that an input's columns take beside audio that was made from the input's.
///
/// Those that describe the input's audio get `input_` before them. An earlier job may have left
/// such names already. If the two sets could be confused, the earlier set gets another `input_`,
/// so that a path and an offset with the same prefix always belong together.
pub fn names_beside_new_audio(names: &[&str]) -> Vec<String> {
    let has = |wanted: &str| names.iter().any(|name| name.eq_ignore_ascii_case(wanted));
    let is_confusable = |name: &&str| {
        describes_audio(name)
            && (has(&format!("{PREFIX}{name}")) || has(&format!("{PREFIX}{OFFSET}")))
    };
    let moves_earlier_names = names.iter().any(is_confusable);
    let new_name = |name: &&str| {
        let lower_case = name.to_ascii_lowercase();
        let bare = lower_case.trim_start_matches(PREFIX);
        let is_prefixed = bare.len() < name.len();
        // `input_sample_rate` has yielded to the table's own column, and so is this input's.
        let moves = !is_prefixed || moves_earlier_names && !table::NAMES.contains(&bare);
        if moves && describes_audio(bare) { format!("{PREFIX}{name}") } else { name.to_string() }
    };
    names.iter().map(new_name).collect()
}

/// Whether there are rows with audio, and a job wrote the audio of them all.
///
/// It goes by names and columns, which survive being copied and listed in another manifest.
pub fn is_audio_of_a_job(rows: &RecordBatch) -> bool {
    let own_names = rows[INPUT_COLUMNS].as_struct().column_names();
    let has_counts =
        [SAMPLE_RATE, NUM_SAMPLES, NUM_FRAMES].iter().all(|name| own_names.contains(name));
    let is_from_job = |path: &str| {
        let file = container(path);
        let is_packed = file.len() < path.len();
        is_packed && (has_counts || is_shard(file)) || is_media_file(path)
    };
    let mut paths = rows[PATH].as_string::<i64>().iter().flatten().peekable();
    paths.peek().is_some() && paths.all(is_from_job)
}

fn is_number(text: &str) -> bool {
    text.len() >= 6 && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// As in `part-000012.tar`. Other tools that write `part-` use five digits, or add a suffix.
fn is_shard(file: &str) -> bool {
    let number = file.rsplit_once("/part-").and_then(|(_, rest)| rest.split_once('.'));
    number.is_some_and(|(number, _)| is_number(number))
}

/// As in `_media/000012/000012_000345_name.wav`.
fn is_media_file(path: &str) -> bool {
    let inside = path.rsplit_once("/_media/").and_then(|(_, rest)| rest.split_once('/'));
    inside.is_some_and(|(shard, name)| is_number(shard) && name.starts_with(shard))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn only_what_describes_the_file_is_renamed() {
        let about_file = ["Path", "wav_filesize", "end_time", "Sampling Rate", "duration_ms"];
        let expected = about_file.map(|name| format!("input_{name}"));
        assert_eq!(names_beside_new_audio(&about_file), expected);
        let others = ["speaker", "gender", "ref_audio", "ending", "input_text", "input_wav"];
        assert_eq!(names_beside_new_audio(&others), others);
    }

    #[test]
    fn names_stay_distinct_and_each_offset_stays_with_its_path() {
        let all = ["path", "offset", "input_path", "input_offset", "input_input_path", "speaker"];
        for chosen in 0..1 << all.len() {
            let places = (0..all.len()).filter(|place| chosen >> place & 1 == 1);
            let names: Vec<&str> = places.map(|place| all[place]).collect();
            let renamed = names_beside_new_audio(&names);
            assert_eq!(renamed.iter().collect::<HashSet<_>>().len(), names.len(), "{names:?}");
            let old_name = |new: &str| Some(names[renamed.iter().position(|name| name == new)?]);
            if let Some((path, offset)) = old_name("input_path").zip(old_name("input_offset"))
                && names.contains(&"input_offset")
            {
                assert_eq!(path.strip_suffix("path"), offset.strip_suffix("offset"), "{names:?}");
            }
        }
    }
}
