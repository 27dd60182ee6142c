//! A row's data as files that a browser shows, small enough to go inside a page.

use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pipeline_audio::{AudioFormat, Decoder, Features, Request, Source};
use plotters::prelude::ViridisRGB;

use pipeline_record::statistics::quantile;
use pipeline_record::units::{bytes, count};

pub(super) const MOST_BYTES: usize = 4_000_000;
const MOST_SECONDS: f64 = 10.0;
const MOST_FRAMES: usize = 1000;

/// Each holds a data URL, and a spectrogram its caption too.
pub(crate) enum Media {
    Spectrogram(String, String),
    Audio(String),
    Picture(String),
    Video(String),
    /// Holds words instead.
    Note(String),
}

fn url(kind: &str, file: &[u8]) -> String {
    format!("data:{kind};base64,{}", STANDARD.encode(file))
}

pub(super) fn of_file(file: &[u8]) -> Result<Vec<Media>> {
    let (is_picture, is_video) = (file.starts_with(b"\x89PNG"), file.get(4..8) == Some(b"ftyp"));
    if !is_picture && !is_video {
        return of_audio(Source::of_bytes(file));
    }
    ensure!(file.len() <= MOST_BYTES, "its file is over {}", bytes(MOST_BYTES as u64));
    Ok(vec![match is_picture {
        true => Media::Picture(url("image/png", file)),
        false => Media::Video(url("video/mp4", file)),
    }])
}

/// Its start, to see and to play.
pub(super) fn of_audio(source: Source) -> Result<Vec<Media>> {
    let (mut decoder, mut samples, bands) =
        (Decoder::new(), Features::waveform(), Features::lhotse());
    samples.sample_rate = None;
    let mut start = |features| {
        let mut request = Request::new(features);
        request.span.duration = Some(MOST_SECONDS);
        decoder.load_from(source, &request).map(|mut clip| (clip.to_vec(), clip.sample_rate()))
    };
    let (clip, rate) = start(&samples)?;
    let seconds = clip.len() as f64 / f64::from(rate);
    let length = if seconds < MOST_SECONDS { "" } else { "The first " };
    let mut media = Vec::new();
    // A clip can be too short for a frame.
    if let Ok((values, _)) = start(&bands) {
        let what = format!("{length}{seconds:.1} s, as log mel bands up to 8 kHz");
        media.push(spectrogram(&values, bands.dim(), 0, &what)?);
    }
    media.push(Media::Audio(url("audio/flac", &AudioFormat::Flac.encode(&clip, rate)?.bytes)));
    Ok(media)
}

/// Time runs to the right, and the first band is at the bottom. The row has `all_frames`.
pub(super) fn spectrogram(
    values: &[f32],
    dim: usize,
    all_frames: u64,
    what: &str,
) -> Result<Media> {
    let frames = (values.len() / dim).min(MOST_FRAMES);
    let finite = values[..frames * dim].iter().filter(|it| it.is_finite());
    let finite: Vec<f64> = finite.step_by(1 + frames * dim / 20_000).map(|&it| it.into()).collect();
    // Digital silence lies far below all else, and would take most of the colours.
    let lowest = finite.iter().copied().fold(f64::MAX, f64::min);
    let heard: Vec<f64> = finite.into_iter().filter(|&value| value > lowest).collect();
    let [low, high] = [0.02, 0.998].map(|fraction| quantile(&heard, fraction).unwrap_or(lowest));
    let pixel = |value: f32| {
        let share = (f64::from(value) - low) / (high - low);
        let colour =
            ViridisRGB::get_color(if share.is_nan() { 0.0 } else { share.clamp(0.0, 1.0) });
        [colour.0, colour.1, colour.2]
    };
    let places = (0..dim).rev().flat_map(|band| (0..frames).map(move |frame| frame * dim + band));
    let pixels: Vec<u8> = places.flat_map(|place| pixel(values[place])).collect();
    let png = lodepng::encode24(&pixels, frames, dim)?;
    let caption = match all_frames > frames as u64 {
        true => {
            format!("{what}; the first {} of {} frames", count(frames as u64), count(all_frames))
        }
        false => what.into(),
    };
    Ok(Media::Spectrogram(url("image/png", &png), caption))
}
