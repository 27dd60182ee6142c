//! Delay, padding, joins and cuts in Ogg, Matroska, MP4 and ADTS.

use pipeline_audio::{Channel, Span};
use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

use super::{fixture, position, refusal, samples, warning, whole};

const FRAME: usize = 960;

/// Packets of 20 ms of a gliding tone.
#[expect(unsafe_code, reason = "libopus takes raw pointers")]
pub(super) fn opus_packets(count: usize) -> Vec<Vec<u8>> {
    let tone =
        |index: usize| 0.3 * (0.03 * index as f64 + 1e-7 * (index as f64).powi(2)).sin() as f32;
    let samples: Vec<f32> = (0..count * FRAME).map(tone).collect();
    let application = opusic_sys::OPUS_APPLICATION_RESTRICTED_LOWDELAY;
    // SAFETY: Each buffer is as long as libopus is told, and the encoder outlives its calls.
    unsafe {
        let encoder = opusic_sys::opus_encoder_create(48_000, 1, application, &mut 0);
        let encode = |frame: &[f32]| {
            let mut packet = [0; 250];
            let out = packet.as_mut_ptr();
            let len =
                opusic_sys::opus_encode_float(encoder, frame.as_ptr(), FRAME as i32, out, 250);
            packet[..usize::try_from(len).unwrap()].to_vec()
        };
        let packets = samples.chunks(FRAME).map(encode).collect();
        opusic_sys::opus_encoder_destroy(encoder);
        packets
    }
}

/// Every sample of the packets. An empty packet is concealed as a lost one.
#[expect(unsafe_code, reason = "libopus takes raw pointers")]
fn untrimmed(packets: &[Vec<u8>]) -> Vec<f32> {
    let mut all = vec![0.0; packets.len() * FRAME];
    // SAFETY: Each buffer is as long as libopus is told, and the decoder outlives its calls.
    unsafe {
        let decoder = opusic_sys::opus_decoder_create(48_000, 1, &mut 0);
        for (packet, out) in packets.iter().zip(all.chunks_mut(FRAME)) {
            let len = packet.len() as i32;
            let out = out.as_mut_ptr();
            let frames =
                opusic_sys::opus_decode_float(decoder, packet.as_ptr(), len, out, FRAME as i32, 0);
            assert_eq!(frames, FRAME as i32);
        }
        opusic_sys::opus_decoder_destroy(decoder);
    }
    all
}

pub(super) fn opus_head(pre_skip: u16, gain: i16) -> Vec<u8> {
    [&b"OpusHead\x01\x01"[..], &pre_skip.to_le_bytes(), &[0; 4], &gain.to_le_bytes(), &[0]].concat()
}

/// Five packets to a page. The positions start at `origin`, and the last leaves out `padding`.
pub(super) fn ogg(head: &[u8], packets: &[Vec<u8>], origin: usize, padding: usize) -> Vec<u8> {
    let (headers, mut file) = ([head.to_vec(), b"OpusTags\0\0\0\0\0\0\0\0".into()], Vec::new());
    let pages: Vec<_> = headers.chunks(1).chain(packets.chunks(5)).collect();
    for (number, held) in pages.iter().enumerate() {
        let (flags, granule) = match number {
            0 | 1 => (2 - 2 * number as u8, 0),
            _ if number + 1 == pages.len() => (4, origin + packets.len() * FRAME - padding),
            _ => (0, origin + (number - 1) * 5 * FRAME),
        };
        let mut page = [&b"OggS\0"[..], &[flags], &(granule as u64).to_le_bytes()].concat();
        page.extend([7, number as u32, 0].map(u32::to_le_bytes).as_flattened());
        page.push(held.len() as u8);
        page.extend(held.iter().map(|packet| packet.len() as u8).chain(held.concat()));
        let mut checksum = Crc32::new(0);
        checksum.process_buf_bytes(&page);
        page[22..26].copy_from_slice(&checksum.crc().to_le_bytes());
        file.extend(page);
    }
    file
}

fn element(id: &[u8], body: &[u8]) -> Vec<u8> {
    [id, &(body.len() as u32 | 1 << 28).to_be_bytes(), body].concat()
}

/// As a browser records it, with the `blocks` in one cluster of unknown size.
pub(super) fn webm(head: &[u8], blocks: &[u8]) -> Vec<u8> {
    let fields = [&b"\xd7\x81\x01\x83\x81\x02\x86\x86A_OPUS"[..], &element(b"\x63\xa2", head)];
    let tracks = element(b"\x16\x54\xae\x6b", &element(b"\xae", &fields.concat()));
    [&b"\x1a\x45\xdf\xa3\x80\x18\x53\x80\x67\xff"[..], &tracks, b"\x1f\x43\xb6\x75\xff", blocks]
        .concat()
}

pub(super) fn simple_blocks(packets: &[Vec<u8>]) -> Vec<u8> {
    packets.iter().flat_map(|it| element(b"\xa3", &[b"\x81\0\0\x80", &it[..]].concat())).collect()
}

#[test]
fn ogg_opus_is_trimmed_at_both_ends_of_every_link() {
    let packets = opus_packets(23);
    let all = untrimmed(&packets);
    for (pre_skip, origin, padding) in [(0, 0, 0), (312, 0, 700), (3840, 9_600_000, 1500)] {
        let file = ogg(&opus_head(pre_skip, 0), &packets, origin, padding);
        let expected = &all[pre_skip.into()..all.len() - padding];
        assert!(whole(&file).unwrap() == (expected.into(), 48_000) && warning(&file).is_none());
        let chained = [&file[..], &file, b"TAG and so on", &file].concat();
        assert!(whole(&chained).unwrap().0 == expected.repeat(3));
    }
}

#[test]
fn opus_conceals_frames_that_were_not_sent() {
    let mut packets = opus_packets(8);
    let (header, sound) = (packets[4][0], packets[4][1..].to_vec());
    packets[5].clear();
    let expected = untrimmed(&packets);
    for unsent in [vec![header], vec![header, 0], vec![header | 3, 0x41, 2, 0, 0]] {
        packets[5] = unsent;
        assert!(whole(&ogg(&opus_head(0, 0), &packets, 0, 0)).unwrap().0 == expected);
    }

    // One packet with a frame of sound and an empty one.
    packets.splice(4..6, [[&[header | 2, sound.len() as u8], &sound[..]].concat()]);
    assert!(whole(&webm(&opus_head(0, 0), &simple_blocks(&packets))).unwrap().0 == expected);
}

#[test]
fn opus_applies_its_gain_and_its_channel_map() {
    let packets = opus_packets(6);
    let (quiet, _) = whole(&ogg(&opus_head(0, -20 * 256), &packets, 0, 0)).unwrap();
    assert!(quiet.iter().zip(untrimmed(&packets)).all(|(a, b)| (a - b / 10.0).abs() < 1e-7));

    // Of Vorbis's left, centre and right, only the centre has sound. WAV's order puts it last.
    let mut head = opus_head(0, 0);
    (head[9], head[18]) = (3, 1);
    head.extend([1, 0, 255, 0, 255]);
    let file = ogg(&head, &packets, 0, 0);
    let channel = |index| samples(&file, Channel::Index(index), Span::default()).unwrap().0;
    assert!(channel(2) == untrimmed(&packets) && channel(1) == [0.0; 6 * FRAME]);
}

#[test]
fn matroska_blocks_may_be_laced_or_padded() {
    let packets = opus_packets(3);
    let ([a, b], all) = ([0, 1].map(|index| packets[index].len()), untrimmed(&packets));
    let signed = (0x4000 + 0x1fff + b - a) as u16;
    let xiph = vec![0x82, 2, a as u8, b as u8];
    let ebml = [&[0x86, 2, 0x40, a as u8][..], &signed.to_be_bytes()].concat();
    for lacing in [xiph, ebml] {
        let block = element(b"\xa1", &[b"\x81\0\0", &lacing[..], &packets.concat()].concat());
        let padding = element(b"\x75\xa2", &5_000_000u32.to_be_bytes());
        let file = webm(&opus_head(120, 0), &element(b"\xa0", &[block, padding].concat()));
        assert!(whole(&file).unwrap().0 == all[120..all.len() - 240]);
    }
}

#[test]
fn a_cut_stream_warns_or_fails_and_keeps_only_true_samples() {
    for name in
        ["opus_from_16k.opus", "opus_stereo.webm", "aac_adts.aac", "alac.m4a", "vorbis_chained.ogg"]
    {
        let file = fixture(&format!("audio/{name}"));
        let (all, _) = whole(&file).unwrap();
        for cut in (1..10).map(|tenth| &file[..file.len() * tenth / 10]) {
            let message = warning(cut).unwrap_or_else(|| refusal(cut));
            assert!(message.contains("truncated"), "{name}: {message}");
            assert!(whole(cut).ok().is_none_or(|(start, _)| all.starts_with(&start)), "{name}");
        }
    }
    let live = webm(&opus_head(0, 0), &simple_blocks(&opus_packets(4)));
    assert_eq!(whole(&live[..live.len() - 9]).unwrap().0.len(), 3 * FRAME);
    assert!(warning(&live[..live.len() - 9]).unwrap().contains("truncated"));
}

#[test]
fn a_stream_of_no_stated_length_may_end_in_tags_or_padding() {
    let live = webm(&opus_head(0, 0), &simple_blocks(&opus_packets(4)));
    let adts = fixture("audio/aac_adts.aac");
    for file in [&live, &adts, &fixture("audio/aac_fragmented.m4a")] {
        for trailer in [b"\r\n".into(), vec![0; 5000], [&b"TAG"[..], &[b'x'; 125]].concat()] {
            let longer = [&file[..], &trailer].concat();
            assert!(whole(&longer).unwrap() == whole(file).unwrap());
            assert_eq!(warning(&longer), None);
        }
    }
    let junk = [&adts[..], b"--boundary--"].concat();
    assert!(whole(&junk).unwrap() == whole(&adts).unwrap());
    assert!(warning(&junk).unwrap().contains("left out"));
    assert!(refusal(&[junk, adts].concat()).contains("no ADTS frame"));
}

#[test]
fn a_lost_ogg_page_is_an_error() {
    let file = ogg(&opus_head(0, 0), &opus_packets(20), 0, 0);
    let pages: Vec<usize> = (0..file.len()).filter(|&at| file[at..].starts_with(b"OggS")).collect();
    assert!(refusal(&[&file[..pages[3]], &file[pages[4]..]].concat()).contains("missing"));
}

fn mp4_box(kind: &[u8], body: &[u8]) -> Vec<u8> {
    [&(8 + body.len() as u32).to_be_bytes(), kind, body].concat()
}

#[test]
fn an_mp4_is_trimmed_by_its_edit_list_or_by_itunes() {
    let mut file = fixture("audio/aac_moov_last.m4a");
    let (edited, _) = whole(&file).unwrap();
    assert_eq!(edited.len(), 18_621);

    let (mut drifting, at) = (file.clone(), position(&file, b"stts") + 16);
    drifting[at..at + 4].copy_from_slice(&1000u32.to_be_bytes());
    assert!(whole(&drifting).unwrap().0 == edited && warning(&drifting).is_none());
    assert!(warning(&file.repeat(2)).unwrap().contains("another MP4 file"));

    for (old, new) in [(b"edts", b"free"), (b"udta", b"skip")] {
        let at = position(&file, old);
        file[at..at + 4].copy_from_slice(new);
    }
    let (all, _) = whole(&file).unwrap();
    assert!(all.len() == 20 * 1024 && all[1024..].starts_with(&edited));

    let text = b"\0\0\0\x01\0\0\0\0 00000000 00000840 000001C0 0000000000004600 00000000";
    let item = [mp4_box(b"name", b"\0\0\0\0iTunSMPB"), mp4_box(b"data", text)].concat();
    let items = mp4_box(b"ilst", &mp4_box(b"----", &item));
    file.extend(mp4_box(b"udta", &mp4_box(b"meta", &[&[0; 4], &items[..]].concat())));
    let at = position(&file, b"moov") - 4;
    let size = (file.len() - at) as u32;
    file[at..at + 4].copy_from_slice(&size.to_be_bytes());
    assert!(whole(&file).unwrap().0 == all[0x840..][..0x4600]);
}

#[test]
fn he_aac_is_refused_when_only_its_packets_show_it() {
    let mut file = fixture("audio/he_aac.m4a");
    let at = position(&file, b"mp4a") + 28;
    file[at..at + 2].copy_from_slice(&22_050u16.to_be_bytes());
    assert!(refusal(&file).contains("HE-AAC"));
}

#[test]
fn adts_may_start_inside_a_frame_and_have_tags_between_them() {
    let file = fixture("audio/aac_adts.aac");
    let frames = whole(&file).unwrap().0.len();
    let joined = [&file[..], b"ID3\x04\0\0\0\0\0\x01x", &file].concat();
    assert_eq!(whole(&joined).unwrap().0.len(), 2 * frames);
    assert_eq!(whole(&file[20..]).unwrap().0.len(), frames - 1024);
}
