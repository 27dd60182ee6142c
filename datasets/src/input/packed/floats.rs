//! Samples that lie in a file as bare floats, read as a WAV file. A job stores waveforms so.

use std::io;
use std::ops::Range;

use bytes::Bytes;

use crate::storage::{Reader, verify_bytes};

/// The length of a [`float_wav_header`].
pub const WAV_HEADER_BYTES: usize = 44;
const FORMAT_CHUNK_BYTES: u32 = 16;
const IEEE_FLOAT: u16 = 3;
const CHANNELS: u16 = 1;
const SAMPLE_BYTES: u16 = 4;

/// What makes so many bytes of little-endian floats a mono WAV file.
pub fn float_wav_header(data_bytes: u32, rate: u32) -> Vec<u8> {
    let riff_bytes = data_bytes.saturating_add(WAV_HEADER_BYTES as u32 - 8);
    let fields: [&[u8]; _] = [
        b"RIFF",
        &riff_bytes.to_le_bytes(),
        b"WAVEfmt ",
        &FORMAT_CHUNK_BYTES.to_le_bytes(),
        &IEEE_FLOAT.to_le_bytes(),
        &CHANNELS.to_le_bytes(),
        &rate.to_le_bytes(),
        &rate.saturating_mul(SAMPLE_BYTES.into()).to_le_bytes(),
        &SAMPLE_BYTES.to_le_bytes(),
        &(8 * SAMPLE_BYTES).to_le_bytes(),
        b"data",
        &data_bytes.to_le_bytes(),
    ];
    fields.concat()
}

/// The end of the floats' location: their rate, and their hash if their job kept one.
pub(super) fn name(rate: u64, hash: Option<u32>) -> String {
    hash.map_or(rate.to_string(), |hash| format!("{rate}-{hash:08x}"))
}

fn parse_name(name: &str) -> Option<(u32, Option<u32>)> {
    match name.split_once('-') {
        Some((rate, hash)) => Some((rate.parse().ok()?, Some(u32::from_str_radix(hash, 16).ok()?))),
        None => Some((name.parse().ok()?, None)),
    }
}

/// The WAV file of the floats in `range`, whose location ends with `name`.
pub(super) fn as_wav(file: &Reader, range: Range<u64>, name: &str) -> io::Result<Bytes> {
    let len = u32::try_from(range.end - range.start).ok().filter(|_| range.end <= file.size());
    let Some((len, (rate, hash))) = len.zip(parse_name(name)) else {
        return Err(io::Error::other("the file holds no such samples"));
    };
    let mut wav = float_wav_header(len, rate);
    wav.resize(WAV_HEADER_BYTES + len as usize, 0);
    let floats = &mut wav[WAV_HEADER_BYTES..];
    file.read_at(floats, range.start)?;
    hash.map_or(Ok(()), |hash| verify_bytes(floats, hash))?;
    Ok(wav.into())
}
