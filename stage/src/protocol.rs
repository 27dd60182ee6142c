//! The messages between the engine and a model process, whose standard input is their socket.
//!
//! ```text
//! frame = u32 JSON bytes, u32 arrays, u32 floats for each array, JSON, the arrays' f32s, pixels, data
//! ```
//!
//! All of it is little-endian. The JSON is a [`Request`] or a [`Reply`], and there is one array for
//! each of its rows or chunks. The pixels are those of each chunk that has [`Frames`], which say how
//! many. The data is that of each row or chunk in turn, and only Python stages have any.
//! `runtime/src/models/runner/` is the other implementation.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

pub use crate::kind::{TimeUnit, ValueKind};
use crate::spec::{Device, ModelSpec, Precision};

/// Goes up whenever a message to or from a built-in model changes. Python's runner is sent by the
/// engine, so the two always agree.
pub const VERSION: u32 = 5;
/// An option that tells a model that its spec's batch size is its own choice, and not the user's.
pub const OWN_BATCH_SIZE: &str = "is_own_batch_size";
const MAX_JSON_BYTES: usize = 1 << 30;
const MAX_ARRAYS: usize = 1 << 20;

pub type Values = serde_json::Map<String, serde_json::Value>;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    /// This is always the first request. Its device is the CPU or one GPU.
    Load {
        protocol: u32,
        spec: Box<ModelSpec>,
        threads: usize,
    },
    Batch {
        rows: Vec<Row>,
    },
    Cancel {
        keys: Vec<u64>,
    },
    /// While held, batches gather and none starts.
    Hold {
        is_held: bool,
    },
    /// Answered with [`Reply::Usage`].
    Usage {
        resets_peaks: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    Ready {
        info: ModelInfo,
    },
    /// It is still making progress.
    Alive,
    Chunks {
        chunks: Vec<Chunk>,
    },
    /// These rows failed together, and it is not known which was at fault.
    Failed {
        keys: Vec<u64>,
        cause: String,
        is_out_of_memory: bool,
        #[serde(default)]
        unreachable: Option<Unreachable>,
    },
    /// The process is about to exit.
    Fatal {
        cause: String,
        is_out_of_memory: bool,
    },
    /// The machine is at fault, as when a disk is full, and not these rows. While the model loads
    /// there are none.
    Outage {
        keys: Vec<u64>,
        cause: String,
    },
    Usage {
        usage: Usage,
    },
    /// The process that was started only supervises, and the model runs in this one.
    Forked {
        pid: u32,
    },
    /// Comes before the failure that it explains.
    Traceback {
        traceback: Traceback,
    },
    /// A Python stage has imported a file of its own that [`ModelInfo::code`] does not list.
    Imported {
        name: String,
        digest: String,
        path: PathBuf,
    },
    /// A Python stage has stopped work, after a [`Request::Cancel`] that left it no rows.
    Idle,
}

impl Reply {
    /// Its chunks, if it has any.
    pub fn chunks(&self) -> &[Chunk] {
        if let Self::Chunks { chunks } = self { chunks } else { &[] }
    }
}

/// What a Python stage could not get at. One row may name it wrongly, or it may be away for all.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unreachable {
    File,
    Server,
}

/// A Python stage's exception.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Traceback {
    /// The exception's type and lines. Its message is left out, as that often differs by row.
    pub origin: String,
    /// The traceback as Python prints it.
    pub text: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Row {
    /// Names the row in replies.
    pub key: u64,
    pub seed: u32,
    /// The audio's length, at the rate that the model asked for.
    pub num_samples: usize,
    /// If the audio is several voices one after another, the length of each.
    #[serde(default)]
    pub voice_lengths: Vec<usize>,
    /// Whether the job has a voice for rows that name none, and this row has another.
    #[serde(default)]
    pub overrides_voice: bool,
    /// `id`, `text`, the input's own columns and the outputs of earlier stages.
    pub columns: Values,
    /// A Python stage's columns, as a pickle. Only its `seed` is then in `columns`.
    #[serde(
        skip_deserializing,
        skip_serializing_if = "Option::is_none",
        serialize_with = "length"
    )]
    pub data: Option<Arc<Vec<u8>>>,
    /// For a Python stage, whether the row's end is wanted at once, before it is known that the
    /// stage has skipped no row of its batch.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_end_early: bool,
    /// Its features, as frames × dim. It is empty if the model takes no audio.
    #[serde(skip)]
    pub audio: Vec<f32>,
}

fn length<S: Serializer>(data: &Option<Arc<Vec<u8>>>, serializer: S) -> Result<S::Ok, S::Error> {
    data.as_ref().map(|data| data.len()).serialize(serializer)
}

/// A part of one row's output. If a row has several, their text, lists and audio are concatenated.
/// For any other type, the last value is kept.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Chunk {
    pub key: u64,
    pub is_last: bool,
    /// A built-in model's outputs.
    pub values: Values,
    /// A Python stage's outputs, as `runner/packing.py` packs them.
    #[serde(skip)]
    pub data: Vec<u8>,
    #[serde(skip_serializing)]
    pub data_bytes: usize,
    pub warning: Option<String>,
    /// Fails the row, and ends it.
    pub error: Option<String>,
    #[serde(skip)]
    pub audio: Vec<f32>,
    /// A row's whole picture or video, which comes once, with its last chunk.
    pub frames: Option<Frames>,
}

impl Chunk {
    /// The size of its audio, pixels and data.
    pub fn bytes(&self) -> usize {
        let pixels = self.frames.as_ref().map_or(0, |frames| frames.pixels.len());
        size_of_val(&self.audio[..]) + pixels + self.data.len()
    }
}

/// A picture, or a video's pictures.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Frames {
    pub count: usize,
    pub width: usize,
    pub height: usize,
    pub fps: f64,
    /// Count × height × width × RGB.
    #[serde(skip)]
    pub pixels: Vec<u8>,
}

impl Frames {
    /// The bytes that its size calls for.
    pub fn bytes(&self) -> Option<usize> {
        [self.count, self.height, self.width].into_iter().try_fold(3, usize::checked_mul)
    }
}

/// What a loaded model says of itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ModelInfo {
    /// `None` if it reads only text.
    pub takes_audio: Option<AudioInput>,
    /// Whether it needs neither audio nor text.
    #[serde(default)]
    pub takes_only_columns: bool,
    pub outputs: Vec<(String, ValueKind)>,
    /// The rate of the audio that it makes, if it makes any.
    pub makes_audio: Option<u32>,
    /// Whether it makes pictures or videos.
    #[serde(default)]
    pub makes_frames: bool,
    /// Whether it gives any number of parts for each row. Only a Python stage does.
    #[serde(default)]
    pub makes_rows: bool,
    /// Rows are best batched with those that have the same values in these columns.
    #[serde(default)]
    pub shape_columns: Vec<String>,
    pub device: Device,
    pub precision: Option<Precision>,
    pub batch_size: usize,
    pub streams: usize,
    /// Whether rows join a running batch.
    pub is_continuous: bool,
    /// Whether it could compute its features itself.
    pub can_make_features: bool,
    /// Changes if the weights do.
    pub revision: Option<String>,
    /// Files of code that it was built from.
    pub sources: Vec<PathBuf>,
    /// For a Python stage, the digest of its module and of each helper module that is the user's
    /// own. The names, such as `helpers/text.py`, are the same wherever the code is copied to.
    #[serde(default)]
    pub code: BTreeMap<String, String>,
    /// Those of the spec's options that it knows.
    pub used_options: Vec<String>,
    pub warnings: Vec<String>,
}

impl ModelInfo {
    /// The names of the files that differ between its [`code`](Self::code) and `other`, or that
    /// only one of them has.
    pub fn changed_code(&self, other: &BTreeMap<String, String>) -> Vec<String> {
        let names: BTreeSet<&String> = self.code.keys().chain(other.keys()).collect();
        names.into_iter().filter(|&name| self.code.get(name) != other.get(name)).cloned().collect()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AudioInput {
    pub features: Preset,
    pub dim: usize,
    pub sample_rate: u32,
    /// If the audio is a voice to speak in, the most samples of it that are used. A row may then
    /// have none, and comes with an empty array.
    #[serde(default)]
    pub voice_samples: Option<usize>,
    /// How many voices a row may have after its first.
    #[serde(default)]
    pub extra_voices: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Preset {
    Waveform,
    Kaldi,
    Lhotse,
    Mfcc,
    Ludwig,
    Librosa,
    Whisper,
    /// Whisper's, of any length, and with the silence after a short clip left as one frame.
    WhisperUnpadded,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Time spent on rows so far, as a mean over the streams.
    pub busy_s: f64,
    /// The allocator's peak.
    pub peak_gpu_bytes: Option<u64>,
}

/// What a built-in model will need. `pipeline-models needs` prints it for the spec on its standard
/// input, and reads no weights.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct MemoryEstimate {
    /// The model's family, such as `whisper`.
    pub family: String,
    /// The weights of each process, in the precision that the spec asks for.
    pub weight_bytes: u64,
    /// What each stream works in, apart from its rows.
    pub stream_bytes: u64,
    /// What each row of a batch takes.
    pub row_bytes: u64,
    /// The arithmetic for one row, if that doesn't depend on what the model says.
    pub row_flops: Option<f64>,
    /// The values of its `mode` option from slowest to fastest, and whether each runs on the device.
    #[serde(default)]
    pub modes: Vec<(String, bool)>,
}

/// Where `scripts/setup-models` installs.
pub fn cache_folder() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    named.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

pub fn send(out: &mut impl Write, message: &impl Serialize, arrays: &[&[f32]]) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let mut head = Vec::with_capacity(json.len() + 4 * (2 + arrays.len()));
    for count in
        [json.len(), arrays.len()].into_iter().chain(arrays.iter().map(|array| array.len()))
    {
        head.extend(u32::try_from(count).map_err(io::Error::other)?.to_le_bytes());
    }
    head.extend(json);
    out.write_all(&head)?;
    arrays.iter().try_for_each(|array| out.write_all(bytemuck::cast_slice(array)))
}

/// Sends a request with an array for each of its rows, and their data.
pub fn send_request(out: &mut impl Write, request: &Request, arrays: &[&[f32]]) -> io::Result<()> {
    send(out, request, arrays)?;
    let Request::Batch { rows } = request else { return Ok(()) };
    rows.iter().flat_map(|row| &row.data).try_for_each(|data| out.write_all(data))
}

/// Sends a reply with its chunks' audio and pixels. There must be as many pixels as the frames say.
pub fn send_reply(out: &mut impl Write, reply: &Reply) -> io::Result<()> {
    let chunks = reply.chunks();
    send(out, reply, &chunks.iter().map(|chunk| &chunk.audio[..]).collect::<Vec<_>>())?;
    chunks
        .iter()
        .flat_map(|chunk| &chunk.frames)
        .try_for_each(|frames| out.write_all(&frames.pixels))
}

pub fn receive_reply(input: &mut impl Read) -> io::Result<Reply> {
    let (mut reply, arrays) = receive(input)?;
    if let Reply::Chunks { chunks } = &mut reply {
        chunks.iter_mut().zip(arrays).for_each(|(chunk, audio)| chunk.audio = audio);
        for frames in chunks.iter_mut().flat_map(|chunk| &mut chunk.frames) {
            frames.pixels = read(input, frames.bytes().ok_or(ErrorKind::InvalidData)?)?;
        }
        for chunk in chunks {
            chunk.data = read(input, chunk.data_bytes)?;
        }
    }
    Ok(reply)
}

fn read<V: bytemuck::Pod>(input: &mut impl Read, len: usize) -> io::Result<Vec<V>> {
    let mut values = bytemuck::try_zeroed_vec(len).map_err(|()| ErrorKind::OutOfMemory)?;
    input.read_exact(bytemuck::cast_slice_mut(&mut values)).map(|()| values)
}

pub fn receive<T: DeserializeOwned>(input: &mut impl Read) -> io::Result<(T, Vec<Vec<f32>>)> {
    let counts = read::<u32>(input, 2)?;
    let json_bytes = counts[0] as usize;
    let arrays = counts[1] as usize;
    if json_bytes > MAX_JSON_BYTES || arrays > MAX_ARRAYS {
        return Err(io::Error::new(ErrorKind::InvalidData, "this is no message of ours"));
    }
    let lengths = read::<u32>(input, arrays)?;
    let message = serde_json::from_slice(&read::<u8>(input, json_bytes)?)?;
    let arrays = lengths.into_iter().map(|len| read(input, len as usize));
    Ok((message, arrays.collect::<io::Result<_>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_reads_back_whole_or_not_at_all() {
        let mut bytes = Vec::new();
        send(&mut bytes, &Request::Cancel { keys: vec![7] }, &[&[1.5, -2.0], &[]]).unwrap();
        let (request, arrays) = receive(&mut &bytes[..]).unwrap();
        assert!(matches!(request, Request::Cancel { keys } if keys == [7]));
        assert_eq!(arrays, [vec![1.5, -2.0], vec![]]);
        assert!((0..bytes.len()).all(|len| receive::<Request>(&mut &bytes[..len]).is_err()));
        assert!(receive::<Request>(&mut &b"printed by mistake\n"[..]).is_err());
    }

    #[test]
    fn each_chunk_gets_its_own_audio_and_pixels() {
        let frames = |count: usize| {
            let pixels = (0..count * 18).map(|index| (index * count) as u8).collect();
            Some(Frames { count, width: 3, height: 2, fps: 16.0, pixels })
        };
        let parts = [(vec![], frames(1)), (vec![0.5], None), (vec![1.0, 2.0], frames(3))];
        let chunks =
            parts.clone().map(|(audio, frames)| Chunk { audio, frames, ..Chunk::default() });
        let mut bytes = Vec::new();
        send_reply(&mut bytes, &Reply::Chunks { chunks: chunks.into() }).unwrap();
        let Ok(Reply::Chunks { chunks }) = receive_reply(&mut &bytes[..]) else { panic!() };
        assert!(chunks.into_iter().map(|chunk| (chunk.audio, chunk.frames)).eq(parts));
        assert!((0..bytes.len()).all(|len| receive_reply(&mut &bytes[..len]).is_err()));
    }
}
