//! The header of a mono WAV file of integer samples.

const TAG_PCM: u16 = 1;
const TAG_EXTENSIBLE: u16 = 0xfffe;
/// `KSDATAFORMAT_SUBTYPE_PCM`.
const PCM_GUID: [u8; 16] = *b"\x01\0\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71";
/// Readers take larger sizes for the placeholder of a file that was written to a pipe.
const MOST_RIFF_BYTES: u64 = 0xfffe_ffff;

/// A file whose size needs more than 32 bits is RF64 (EBU Tech 3306), which states its sizes in a
/// `ds64` chunk.
pub(super) fn header(samples: u64, sample_rate: u32, bits: u16) -> Vec<u8> {
    let data_bytes = samples * u64::from(bits / 8);
    let format = chunk(b"fmt ", &format(sample_rate, bits));
    let riff_bytes = (b"WAVE".len() + format.len() + 8) as u64 + data_bytes;
    if riff_bytes <= MOST_RIFF_BYTES {
        let riff_size = (riff_bytes as u32).to_le_bytes();
        let data_size = (data_bytes as u32).to_le_bytes();
        return [b"RIFF", &riff_size, b"WAVE", &format[..], b"data", &data_size].concat();
    }
    const DS64_BYTES: u64 = 36;
    let sizes = [riff_bytes + DS64_BYTES, data_bytes, samples].map(u64::to_le_bytes);
    let no_table = 0u32.to_le_bytes();
    let ds64 = chunk(b"ds64", &[sizes.as_flattened(), &no_table].concat());
    let unknown = u32::MAX.to_le_bytes();
    [b"RF64", &unknown, b"WAVE", &ds64[..], &format, b"data", &unknown].concat()
}

fn chunk(id: &[u8; 4], body: &[u8]) -> Vec<u8> {
    [id, &(body.len() as u32).to_le_bytes(), body].concat()
}

/// More than 16 bits need the extensible form.
fn format(sample_rate: u32, bits: u16) -> Vec<u8> {
    const CHANNELS: u16 = 1;
    const EXTENSION_BYTES: u16 = 22;
    const CHANNEL_MASK: u32 = 1;
    let is_extensible = bits > 16;
    let frame_bytes = bits / 8;
    let mut body = Vec::new();
    body.extend(if is_extensible { TAG_EXTENSIBLE } else { TAG_PCM }.to_le_bytes());
    body.extend(CHANNELS.to_le_bytes());
    body.extend(sample_rate.to_le_bytes());
    body.extend(sample_rate.saturating_mul(frame_bytes.into()).to_le_bytes());
    body.extend(frame_bytes.to_le_bytes());
    body.extend(bits.to_le_bytes());
    if is_extensible {
        body.extend(EXTENSION_BYTES.to_le_bytes());
        body.extend(bits.to_le_bytes());
        body.extend(CHANNEL_MASK.to_le_bytes());
        body.extend(PCM_GUID);
    }
    body
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;
    use crate::{AudioFormat, Info};

    #[test]
    fn a_small_file_has_the_bytes_that_hound_writes() {
        for (format, bits) in [(AudioFormat::Wav, 16), (AudioFormat::Wav24, 24)] {
            let levels = [0, 1, -1, 12_345, -32_768];
            let sample_format = hound::SampleFormat::Int;
            let spec = hound::WavSpec {
                channels: 1,
                sample_rate: 22_050,
                bits_per_sample: bits,
                sample_format,
            };
            let mut expected = Cursor::new(Vec::new());
            let mut writer = hound::WavWriter::new(&mut expected, spec).unwrap();
            levels.iter().for_each(|&level| writer.write_sample(level).unwrap());
            writer.finalize().unwrap();
            let samples = levels.map(|level: i32| level as f32 / (1 << (bits - 1)) as f32);
            assert_eq!(format.encode(&samples, 22_050).unwrap().bytes, expected.into_inner());
        }
    }

    #[test]
    fn a_file_of_any_size_states_its_length() {
        for bits in [16, 24] {
            let width = u64::from(bits / 8);
            for bytes in [(4 << 30) - 100_000, (4 << 30) - 10, 4 << 30, 9 << 30] {
                let head = header(bytes / width, 48_000, bits);
                assert_eq!(head.starts_with(b"RF64"), bytes > MOST_RIFF_BYTES);
                let file_len = head.len() + (bytes / width * width) as usize;
                let info = Info::from_head(&head, file_len).unwrap();
                assert_eq!((info.num_samples, info.sample_rate), (bytes / width, 48_000));
            }
        }
    }
}
