//! An MP4 of one video track. Its index comes first, so that it plays while it downloads.

use std::error::Error;

use mp4_atom::{
    Avc1, Avcc, Colr, Dinf, Dref, Encode, Ftyp, Hdlr, Mdhd, Mdia, Minf, Moov, Mvhd, Stbl, Stco,
    Stsc, StscEntry, Stsd, Stss, Stsz, StszSamples, Stts, SttsEntry, Tkhd, Trak, Url, Visual, Vmhd,
};

use crate::h264::Stream;

const BOX_HEADER_BYTES: usize = 8;
/// BT.709's primaries and matrix with sRGB's curve, as the stream itself says.
const COLOURS: Colr = Colr::Nclx {
    colour_primaries: 1,
    transfer_characteristics: 13,
    matrix_coefficients: 1,
    full_range_flag: false,
};

pub(crate) fn file(stream: &Stream, fps: f64) -> Result<Vec<u8>, Box<dyn Error>> {
    let head = |samples_at: usize| {
        let compatible_brands = [b"isom", b"iso2", b"avc1", b"mp41"].map(Into::into).into();
        let mut bytes = Vec::new();
        Ftyp { major_brand: b"isom".into(), minor_version: 512, compatible_brands }
            .encode(&mut bytes)?;
        movie(stream, fps, samples_at as u32)?.encode(&mut bytes)?;
        mp4_atom::Result::Ok(bytes)
    };
    let mut file = head(head(0)?.len() + BOX_HEADER_BYTES)?;
    let size = BOX_HEADER_BYTES + stream.samples.iter().map(|it| it.bytes.len()).sum::<usize>();
    file.extend(u32::try_from(size).map_err(|_| "it would be over 4 GiB")?.to_be_bytes());
    file.reserve_exact(size);
    file.extend(b"mdat");
    stream.samples.iter().for_each(|sample| file.extend_from_slice(&sample.bytes));
    Ok(file)
}

/// Ticks in a second, and in a frame. Television's rates are so many frames in 1.001 seconds.
fn clock(fps: f64) -> (u32, u32) {
    let error = |ticks: f64| (fps * ticks - (fps * ticks).round()).abs();
    let frame_ticks = if error(1001.0) + 1e-6 < error(1000.0) { 1001.0 } else { 1000.0 };
    ((fps * frame_ticks).round() as u32, frame_ticks as u32)
}

fn movie(stream: &Stream, fps: f64, samples_at: u32) -> mp4_atom::Result<Moov> {
    let ((timescale, frame_ticks), count) = (clock(fps), stream.samples.len() as u32);
    let duration = u64::from(count) * u64::from(frame_ticks);
    let (width, height) = (stream.width as u16, stream.height as u16);
    let codec = Avc1 {
        visual: Visual { data_reference_index: 1, width, height, ..Visual::default() },
        avcc: Avcc::new(&stream.sequence_parameters, &stream.picture_parameters)?,
        colr: Some(COLOURS),
        ..Avc1::default()
    };
    let keys = (1..).zip(&stream.samples).filter(|(_, sample)| sample.is_key);
    let sizes = stream.samples.iter().map(|sample| sample.bytes.len() as u32).collect();
    let one_chunk =
        StscEntry { first_chunk: 1, samples_per_chunk: count, sample_description_index: 1 };
    let stbl = Stbl {
        stsd: Stsd { codecs: vec![codec.into()] },
        stts: Stts { entries: vec![SttsEntry { sample_count: count, sample_delta: frame_ticks }] },
        stss: Some(Stss { entries: keys.map(|(number, _)| number).collect() }),
        stsc: Stsc { entries: vec![one_chunk] },
        stsz: Stsz { samples: StszSamples::Different { sizes } },
        stco: Some(Stco { entries: vec![samples_at] }),
        ..Stbl::default()
    };
    let dinf = Dinf { dref: Dref { entries: vec![Url::default().into()] } };
    let mdia = Mdia {
        mdhd: Mdhd { timescale, duration, language: "und".into(), ..Mdhd::default() },
        hdlr: Hdlr { handler: b"vide".into(), name: "VideoHandler".into() },
        minf: Minf { vmhd: Some(Vmhd::default()), dinf, stbl, ..Minf::default() },
    };
    let tkhd = Tkhd {
        track_id: 1,
        duration,
        enabled: true,
        in_movie: true,
        width: width.into(),
        height: height.into(),
        ..Tkhd::default()
    };
    let (rate, volume) = (1.into(), 1.into());
    Ok(Moov {
        mvhd: Mvhd { timescale, duration, rate, volume, next_track_id: 2, ..Mvhd::default() },
        trak: vec![Trak { tkhd, mdia, ..Trak::default() }],
        ..Moov::default()
    })
}
