//! Frames to files: a PNG for one, and an H.264 MP4 for more. Synchronous, with no file access.
//!
//! This crate serves the engine, and is no part of the stable interface.

#![forbid(unsafe_code)]

mod h264;
mod mp4;
mod planes;

use pipeline_stage::protocol::Frames;

/// The longer and the shorter side of the largest video that the encoder takes.
const MAX_SIDES: (usize, usize) = (3840, 2160);
const FPS: std::ops::RangeInclusive<f64> = 0.01..=1000.0;
/// Of zlib. Higher ones take several times as long, and save a few percent.
const PNG_LEVEL: u8 = 3;

/// A whole file.
#[derive(Debug)]
pub struct File {
    /// Its contents.
    pub bytes: Vec<u8>,
    /// How it differs from the frames, if it does by more than compression.
    pub warning: Option<String>,
}

/// That of the file of so many frames.
pub fn extension(count: usize) -> &'static str {
    if count == 1 { "png" } else { "mp4" }
}

/// It uses the threads of the present rayon pool. The bytes don't depend on how many there are.
///
/// # Errors
/// If there are no pixels, or a video's size or rate is past a limit.
pub fn encode(frames: &Frames) -> Result<File, String> {
    let &Frames { count, width, height, fps, .. } = frames;
    if frames.pixels.is_empty() || frames.bytes() != Some(frames.pixels.len()) {
        let bytes = frames.pixels.len();
        return Err(format!("{count} frames of {width}x{height} in {bytes} bytes are no picture"));
    }
    if count == 1 {
        let bytes = png(frames).map_err(|error| format!("can't make a PNG: {error}"))?;
        return Ok(File { bytes, warning: None });
    }
    let (long, short) = MAX_SIDES;
    if width.max(height) > long || width.min(height) > short {
        return Err(format!("a video is at most {long}x{short}, and this is {width}x{height}"));
    }
    if !FPS.contains(&fps) {
        return Err(format!("fps must be from {} to {}, not {fps}", FPS.start(), FPS.end()));
    }
    let stream = h264::encode(frames).map_err(|error| format!("can't make H.264: {error}"))?;
    let bytes = mp4::file(&stream, fps).map_err(|error| format!("can't make an MP4: {error}"))?;
    let warning = ((stream.width, stream.height) != (width, height)).then(|| {
        format!(
            "the video is padded from {width}x{height} to {}x{}, as its sides must be even and 16 or more",
            stream.width, stream.height
        )
    });
    Ok(File { bytes, warning })
}

fn png(frames: &Frames) -> Result<Vec<u8>, lodepng::Error> {
    let mut encoder = lodepng::Encoder::new();
    // Otherwise a picture with few colours would open as another mode than RGB.
    encoder.set_auto_convert(false);
    encoder.info_raw_mut().colortype = lodepng::ColorType::RGB;
    encoder.info_png_mut().color.colortype = lodepng::ColorType::RGB;
    encoder.settings_mut().set_level(PNG_LEVEL);
    encoder.encode(&frames.pixels, frames.width, frames.height)
}
