//! Audio that travels with its rows: files' bytes, and samples, which become WAV files.

use std::ops::Range;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewArray, BinaryViewBuilder, GenericBinaryArray,
    OffsetSizeTrait,
};
use arrow::buffer::Buffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Fields, Float32Type, Float64Type, Int16Type};

use super::cells::{BYTES, child, child_values};
use super::table::Result;
use crate::input::header::simplified;
use crate::input::types::{converted, is_bytes};
use crate::input::widening::item_of;

/// The usual names of a struct's samples, and of a rate as [`simplified`] spells them.
const SAMPLE_NAMES: [&str; 3] = ["array", "samples", "waveform"];
const RATE_NAMES: [&str; 4] = ["samplingrate", "samplerate", "rate", "sr"];
/// Views and WAV files both count their bytes in 32 bits. This leaves room for a header.
const MAX_BYTES: usize = u32::MAX as usize - 64;
const TOO_LARGE: &str = "the audio is over the limit of 4 GiB; give it as a file";
const MAX_CHANNELS: usize = 64;
const MAX_RATE: f64 = 1e7;

/// Where a column's samples and their rate are.
pub(super) struct Samples {
    /// The field of the struct that has them. `None` if the column itself is their list.
    field: Option<&'static str>,
    pub(super) rate: Rate,
}

pub(super) enum Rate {
    /// In this field, beside the samples.
    Field(String),
    /// In the table's column at this position.
    Column(usize),
}

impl Samples {
    /// `None` unless `column` holds lists of samples, and it or the table has their rate.
    pub(super) fn of(column: &FieldRef, table: &Fields) -> Option<Self> {
        let kind = column.data_type();
        let field = SAMPLE_NAMES.into_iter().find(|name| child(kind, name).is_some());
        let lists = field.and_then(|name| child(kind, name)).unwrap_or(column);
        let item = item_of(lists.data_type())?.data_type();
        let sample = item_of(item).map_or(item, |channel| channel.data_type());
        let rate_in = |fields: &Fields| {
            let is_named = |name: &str, field: &FieldRef| {
                simplified(field.name()) == name && field.data_type().is_numeric()
            };
            RATE_NAMES.iter().find_map(|name| fields.iter().position(|field| is_named(name, field)))
        };
        let own_rate = match kind {
            DataType::Struct(fields) => rate_in(fields).map(|place| fields[place].name().clone()),
            _ => None,
        };
        let rate = own_rate.map(Rate::Field).or_else(|| rate_in(table).map(Rate::Column))?;
        (sample.is_floating() || *sample == DataType::Int16).then_some(Self { field, rate })
    }
}

/// One batch's audio. A row with neither a file nor a fault may still name a file.
pub(super) struct Held {
    pub(super) files: BinaryViewArray,
    pub(super) faults: Vec<Option<String>>,
}

impl Held {
    /// A row's bytes come before its `samples`, which are given with their rates.
    pub(super) fn of(audio: &ArrayRef, samples: Option<(&Samples, ArrayRef)>) -> Result<Self> {
        let bytes = child_values(audio, BYTES).unwrap_or_else(|| audio.clone());
        let (block, places) = match bytes.data_type() {
            DataType::Binary => block_of(bytes.as_binary::<i32>()),
            kind if is_bytes(kind) => {
                block_of(cast(&bytes, &DataType::LargeBinary)?.as_binary::<i64>())
            }
            _ => (Buffer::default(), vec![None; audio.len()]),
        };
        let mut wavs = Vec::new();
        let mut wav_places = vec![None; audio.len()];
        let mut faults = vec![None; audio.len()];
        if let Some((samples, rates)) = samples {
            let lists = samples.field.and_then(|name| child_values(audio, name));
            let lists = lists.unwrap_or_else(|| audio.clone());
            let rates = cast(&rates, &DataType::Float64)?;
            for (row, rate) in rates.as_primitive::<Float64Type>().iter().enumerate() {
                if places[row].is_none() && lists.is_valid(row) {
                    let start = wavs.len();
                    match append_wav(&items(&lists.slice(row, 1)).0, rate, &mut wavs) {
                        Ok(()) => wav_places[row] = Some(start..wavs.len()),
                        Err(cause) => faults[row] = Some(cause.to_string()),
                    }
                }
            }
        }
        if block.len().max(wavs.len()) > MAX_BYTES {
            return Err(TOO_LARGE.into());
        }
        let mut files = BinaryViewBuilder::with_capacity(audio.len());
        let given = files.append_block(block);
        let made = files.append_block(Buffer::from_vec(wavs));
        for (own, wav) in places.into_iter().zip(wav_places) {
            match own.map(|place| (given, place)).or(wav.map(|place| (made, place))) {
                Some((block, place)) => {
                    files.try_append_view(block, place.start as u32, place.len() as u32)?;
                }
                None => files.append_null(),
            }
        }
        Ok(Self { files: files.finish(), faults })
    }
}

/// The bytes of all the files with no copy, and where each lies among them.
fn block_of<O: OffsetSizeTrait>(
    files: &GenericBinaryArray<O>,
) -> (Buffer, Vec<Option<Range<usize>>>) {
    let first = files.value_offsets()[0].as_usize();
    let start = |row: usize| files.value_offsets()[row].as_usize() - first;
    let places =
        (0..files.len()).map(|row| files.is_valid(row).then(|| start(row)..start(row + 1)));
    (files.values().slice_with_length(first, start(files.len())), places.collect())
}

/// The items of all the lists, and whether the lists are of one length.
fn items(lists: &ArrayRef) -> (ArrayRef, bool) {
    fn of<O: OffsetSizeTrait>(lists: &ArrayRef) -> (ArrayRef, bool) {
        let offsets = lists.as_list::<O>().offsets();
        let first = offsets[0].as_usize();
        let len = offsets[lists.len()].as_usize() - first;
        let is_even = offsets.lengths().all(|own| own * lists.len() == len);
        (lists.as_list::<O>().values().slice(first, len), is_even)
    }
    match lists.data_type() {
        DataType::List(_) => of::<i32>(lists),
        DataType::LargeList(_) => of::<i64>(lists),
        _ => (lists.as_fixed_size_list().values().clone(), true),
    }
}

/// `samples` is one channel, or a matrix whose shorter side is the channels.
fn append_wav(samples: &ArrayRef, rate: Option<f64>, out: &mut Vec<u8>) -> Result<()> {
    let rate = rate.filter(|rate| rate.fract() == 0.0 && (1.0..MAX_RATE).contains(rate));
    let rate = rate.ok_or("the samples' rate is missing, or is no whole number of Hz")? as u32;
    let is_matrix = samples.data_type().is_nested();
    let (values, is_even) = if is_matrix { items(samples) } else { (samples.clone(), true) };
    let height = if is_matrix { samples.len().max(1) } else { 1 };
    let width = values.len() / height;
    let channels = height.min(width).max(1);
    if !is_even || channels > MAX_CHANNELS {
        return Err("the samples are not a few channels of one length".into());
    } else if values.null_count() > 0 {
        return Err("some of the samples are null".into());
    } else if values.len() > MAX_BYTES / size_of::<f32>() {
        return Err(TOO_LARGE.into());
    }
    let scale = if values.as_primitive_opt::<Int16Type>().is_some() { 1.0 / 32768.0 } else { 1.0 };
    let floats = converted(&values, &DataType::Float32)?;
    let floats = floats.as_primitive::<Float32Type>().values();
    append_header(channels as u16, rate, (floats.len() * size_of::<f32>()) as u32, out);
    let bytes_of = |sample: &f32| (sample * scale).to_le_bytes();
    if channels > 1 && height < width {
        let frames = (0..width).flat_map(|frame| floats[frame..].iter().step_by(width));
        out.extend(frames.flat_map(bytes_of));
    } else {
        out.extend(floats.iter().flat_map(bytes_of));
    }
    Ok(())
}

fn append_header(channels: u16, rate: u32, data_bytes: u32, out: &mut Vec<u8>) {
    const IEEE_FLOAT: u16 = 3;
    let frame_bytes = channels * size_of::<f32>() as u16;
    let parts: [&[u8]; 12] = [
        b"RIFF",
        &(36 + data_bytes).to_le_bytes(),
        b"WAVEfmt ",
        &16u32.to_le_bytes(),
        &IEEE_FLOAT.to_le_bytes(),
        &channels.to_le_bytes(),
        &rate.to_le_bytes(),
        &(rate * u32::from(frame_bytes)).to_le_bytes(),
        &frame_bytes.to_le_bytes(),
        &32u16.to_le_bytes(),
        b"data",
        &data_bytes.to_le_bytes(),
    ];
    out.extend(parts.concat());
}
