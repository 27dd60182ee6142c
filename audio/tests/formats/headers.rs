//! The same samples behind every header that a writer might leave.

use super::{fixture, refusal, warning, whole};

const RATE: u32 = 8000;

fn levels() -> Vec<i16> {
    (0..600).map(|index: i32| (index * 7919 % 60_000 - 30_000) as i16).collect()
}

fn body(to_bytes: fn(i16) -> [u8; 2]) -> Vec<u8> {
    levels().into_iter().flat_map(to_bytes).collect()
}

fn assert_clean(name: &str, file: &[u8]) {
    let expected = levels().into_iter().map(|level| f32::from(level) / 32768.0).collect();
    assert!(whole(file) == Ok((expected, RATE)), "{name}: {:?}", whole(file).map(|it| it.0.len()));
    assert_eq!(warning(file), None, "{name}");
}

fn chunk(id: &[u8], size: u32, body: &[u8]) -> Vec<u8> {
    [id, &size.to_le_bytes(), body].concat()
}

fn format(tag: u16, channels: u16, bits: u16) -> Vec<u8> {
    let fields = [tag, channels, RATE as u16, 0, 0, 0, channels * (bits / 8), bits];
    chunk(b"fmt ", 16, fields.map(u16::to_le_bytes).as_flattened())
}

fn riff(size: Option<u32>, chunks: &[&[u8]]) -> Vec<u8> {
    let body = [b"WAVE", &chunks.concat()[..]].concat();
    chunk(b"RIFF", size.unwrap_or(body.len() as u32), &body)
}

/// The header of a mono, 16-bit file.
pub(super) fn wav_header(riff_size: u32, data_size: u32) -> Vec<u8> {
    riff(Some(riff_size), &[&format(1, 1, 16), &chunk(b"data", data_size, &[])])
}

fn wav(riff_size: u32, data_size: u32) -> Vec<u8> {
    [wav_header(riff_size, data_size), body(i16::to_le_bytes)].concat()
}

#[test]
fn wav_sizes_that_are_unfinished_or_miscounted_lose_nothing() {
    for size in [0, u32::MAX, 0x7fff_ffff, 0x7fff_f000, 0x8000_0000, 1200, 1236, 1244] {
        for riff_size in [0, 36, 1228, 1236, 1244, u32::MAX] {
            assert_clean(&format!("{riff_size}, {size}"), &wav(riff_size, size));
        }
    }
}

#[test]
fn other_wav_chunks_and_tags_are_not_audio() {
    let (format, data) = (format(1, 1, 16), chunk(b"data", 1200, &body(i16::to_le_bytes)));
    let list = chunk(b"LIST", 2000, &[7; 2000]);
    assert_clean("format last", &riff(None, &[&data, &format]));
    assert_clean("padded", &riff(None, &[&format, &chunk(b"note", 3, b"abc\0"), &data]));
    assert_clean("unpadded", &riff(None, &[&format, &chunk(b"note", 3, b"abc"), &data]));
    assert_clean("uncounted list", &riff(Some(1236), &[&format, &data, &list]));
    assert_clean("ID3v1", &[&wav(1236, 1200), &b"TAG"[..], &[b' '; 125]].concat());
    assert_clean("ID3v2", &[&b"ID3\x03\0\0\0\0\0\x02ab"[..], &wav(1236, 1200)].concat());
    assert_clean("zeros", &[wav(1236, 1200), vec![0; 804]].concat());
    assert!(
        refusal(&riff(None, &[&format, &chunk(b"data", 0, &[]), &list])).contains("no samples")
    );
}

#[test]
fn bytes_that_a_wav_header_does_not_count_are_reported() {
    let joined = wav(1236, 1200).repeat(2);
    for (file, frames, cause) in [
        (wav(136, 100), 600, "counts only 100 of 1200"),
        (wav(1236, 600), 600, "counts only 600 of 1200"),
        (wav(1236, 1000), 600, "counts only 1000 of 1200"),
        (wav(1036, 1000), 500, "200 bytes past the end"),
        (joined, 600, "another WAV file"),
    ] {
        assert_eq!(whole(&file).unwrap().0.len(), frames);
        assert!(warning(&file).unwrap().contains(cause), "{cause}");
    }
}

#[test]
fn wav_holds_64_bit_integers_and_mp3() {
    let wide: Vec<u8> =
        levels().iter().flat_map(|&it| (i64::from(it) << 48).to_le_bytes()).collect();
    assert_clean("64 bits", &riff(None, &[&format(1, 1, 64), &chunk(b"data", 4800, &wide)]));
    let mp3 = fixture("audio/mp3_vbr_no_xing.mp3");
    let file = riff(None, &[&format(0x55, 2, 0), &chunk(b"data", mp3.len() as u32, &mp3)]);
    assert!(whole(&file).unwrap() == whole(&mp3).unwrap());
}

fn aiff(frames: u32, size: u32) -> Vec<u8> {
    let common =
        [&b"COMM\0\0\0\x12\0\x01"[..], &frames.to_be_bytes(), b"\0\x10\x40\x0b\xfa\0\0\0\0\0\0\0"];
    let sound = [&b"SSND"[..], &size.to_be_bytes(), &[0; 8], &body(i16::to_be_bytes)];
    [&b"FORM\0\0\0\0AIFF"[..], &common.concat(), &sound.concat()].concat()
}

fn au(size: u32) -> Vec<u8> {
    let fields = [24, size, 3, RATE, 1].map(u32::to_be_bytes);
    [b".snd", fields.as_flattened(), &body(i16::to_be_bytes)].concat()
}

fn caf(size: u64) -> Vec<u8> {
    let fields = [2, 2, 1, 1, 16].map(u32::to_be_bytes);
    let start = b"caff\0\x01\0\0desc\0\0\0\0\0\0\0\x20";
    let description = [&start[..], &f64::from(RATE).to_be_bytes(), b"lpcm", fields.as_flattened()];
    [&description.concat()[..], b"data", &size.to_be_bytes(), &[0; 4], &body(i16::to_le_bytes)]
        .concat()
}

fn sphere(fields: &str) -> Vec<u8> {
    let header = format!("NIST_1A\n   1024\nsample_rate -i 8000\n{fields}\nend_head\n");
    [format!("{header:1024}").into_bytes(), body(i16::to_be_bytes)].concat()
}

#[test]
fn other_headers_may_be_unfinished_but_not_cut() {
    let order = "sample_byte_format -s2 10";
    for file in
        [aiff(0, 0), aiff(0x3f80_0000, 0x7f00_0008), au(u32::MAX), caf(u64::MAX), sphere(order)]
    {
        assert_clean(&file[..4].escape_ascii().to_string(), &file);
    }
    for file in
        [aiff(600, 1208), au(1200), caf(1204), sphere(&format!("{order}\nsample_count -i 600"))]
    {
        assert_clean(&file[..4].escape_ascii().to_string(), &file);
        for len in 12..file.len() - 1 {
            assert!(refusal(&file[..len]).starts_with("truncated"), "{:?} {len}", &file[..4]);
        }
    }
}

#[test]
fn bytes_that_other_headers_do_not_count_are_reported() {
    let counting = |count| sphere(&format!("sample_byte_format -s2 10\nsample_count -i {count}"));
    for file in [aiff(100, 208), aiff(100, 1208), au(200), caf(204), counting(100)] {
        assert!(whole(&file).unwrap() == whole(&au(1200)).unwrap());
        assert!(warning(&file).unwrap().contains("counts only 200 of 1200"));
    }
    for file in [aiff(600, 1208), au(1200), caf(1204), counting(600)] {
        assert!(whole(&file.repeat(2)).unwrap() == whole(&file).unwrap());
        assert!(warning(&file.repeat(2)).unwrap().contains("file follows"));
        assert_clean("ID3v1", &[&file, &b"TAG"[..], &[b' '; 125]].concat());
    }
    assert_clean("AIFF chunk", &[&aiff(600, 1208), &b"ANNO\0\0\0\x04note"[..]].concat());
    assert_clean("CAF chunk", &[&caf(1204), &b"info\0\0\0\0\0\0\0\x04note"[..]].concat());
    let half = sphere("channel_count -i 2\nsample_count -i 600");
    assert!(warning(&half).unwrap().contains("truncated"));
}

#[test]
fn what_is_written_around_piped_samples_is_not_audio() {
    let (list, tag) = (chunk(b"LIST", 6, b"INFOab"), [&b"TAG"[..], &[b' '; 125]].concat());
    for size in [0, u32::MAX] {
        for trailer in [list.clone(), tag.clone(), [&list[..], &list, &tag].concat()] {
            assert_clean("trailer", &[wav(size, size), trailer].concat());
        }
    }
    let wide = |id: &[u8], size: u64| [id, &[0; 12][id.len() - 4..], &size.to_le_bytes()].concat();
    let wave64 = [
        &wide(b"riff\x2e\x91\xcf\x11", 0)[..],
        &wide(b"wave", 0)[..16],
        &wide(b"fmt ", 40),
        &format(1, 1, 16)[8..],
        &wide(b"data", 23),
    ];
    for header in [&caf(4)[..68], &wave64.concat()] {
        assert_clean("repeated", &[header, header, &body(i16::to_le_bytes), header].concat());
    }
}

#[test]
fn what_is_not_decoded_is_named() {
    let wav = |format: Vec<u8>| riff(None, &[&format, &chunk(b"data", 8, &[1; 8])]);
    let in_4_bytes = |bits: u16| {
        let fields = [1, 1, RATE as u16, 0, 4 * RATE as u16, 0, 4, bits];
        chunk(b"fmt ", 16, fields.map(u16::to_le_bytes).as_flattened())
    };
    let utf16: Vec<u8> = "\u{feff}path,text\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (file, name) in [
        (sphere("sample_coding -s26 pcm,embedded-shorten-v2.00"), "Shorten"),
        (wav(format(0x45, 1, 4)), "G.726"),
        (wav(in_4_bytes(16)), "16-bit samples in 4 bytes"),
        (wav(in_4_bytes(20)), "20-bit samples in 4 bytes"),
        (b"\x56\xe1\x31\x20\0\x12\x10\x1f".into(), "LATM"),
        (wav(format(1, 2000, 16)), "2000 channels"),
        (b"RIFF\0\0\0\0AVI LIST".into(), "AVI"),
        (b"\x30\x26\xb2\x75\x8e\x66\xcf\x11\xa6".into(), "WMA"),
        (b"\xef\xbb\xbf\r\n<!-- 404 --><HTML>".into(), "HTML"),
        (b"<?xml version=\"1.0\"?><Error>".into(), "XML"),
        (b"{\"error\": \"expired\"}".into(), "JSON"),
        (b"Not Found".into(), "text"),
        (utf16, "text"),
        (b"PK\x03\x04\x14\0".into(), "ZIP"),
        (vec![0; 50_000], "zeros"),
        (body(i16::to_le_bytes), "no header"),
    ] {
        assert!(refusal(&file).contains(name), "{name}: {}", refusal(&file));
    }
}
