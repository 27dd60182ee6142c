//! Frames as H.264, at a constant quality.
//!
//! A video is cut into runs that each start with a key frame, and these are encoded side by side.

use std::error::Error;

use openh264::OpenH264API;
use openh264::encoder::{
    BitRate, Complexity, Encoder, EncoderConfig, FrameRate, QpRange, RateControlMode, VuiConfig,
};
use pipeline_stage::protocol::Frames;
use rayon::prelude::*;

use crate::planes::{Planes, padded};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Those after the first are for frames of such noise that they would outgrow their pixels, which
/// the encoder refuses.
const QUANTISERS: [u8; 3] = [20, 32, 44];
/// It is fixed, so that a file is the same on any number of threads.
const RUNS: usize = 8;
/// Two key frames in a row would need different numbers, which separate encoders don't give them.
const MIN_RUN_FRAMES: usize = 2;
const MAX_RUN_FRAMES: usize = 32;
const START_CODE: [u8; 3] = [0, 0, 1];
const KEY_SLICE: u8 = 5;
const SEQUENCE_PARAMETERS: u8 = 7;
const PICTURE_PARAMETERS: u8 = 8;

#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) width: usize,
    pub(crate) height: usize,
    pub(crate) sequence_parameters: Vec<u8>,
    pub(crate) picture_parameters: Vec<u8>,
    /// One for each frame.
    pub(crate) samples: Vec<Sample>,
}

#[derive(Default)]
pub(crate) struct Sample {
    /// Its units, each after its length in four bytes.
    pub(crate) bytes: Vec<u8>,
    pub(crate) is_key: bool,
}

pub(crate) fn encode(frames: &Frames) -> Result<Stream> {
    let run_frames = frames.count.div_ceil(RUNS).clamp(MIN_RUN_FRAMES, MAX_RUN_FRAMES);
    let encode = |pixels| {
        let attempt = |quantiser| encode_run(frames, pixels, quantiser);
        let [best, coarser @ ..] = QUANTISERS;
        coarser.into_iter().fold(attempt(best), |run, next| run.or_else(|_| attempt(next)))
    };
    let runs = frames.pixels.par_chunks(run_frames * frame_bytes(frames)).map(encode);
    let mut runs = runs.collect::<Result<Vec<_>>>()?.into_iter();
    let mut whole = runs.next().unwrap_or_default();
    for run in runs {
        if (&run.sequence_parameters, &run.picture_parameters)
            != (&whole.sequence_parameters, &whole.picture_parameters)
        {
            return Err("its parts came out with different parameters".into());
        }
        whole.samples.extend(run.samples);
    }
    Ok(whole)
}

fn frame_bytes(frames: &Frames) -> usize {
    3 * frames.width * frames.height
}

fn config(frames: &Frames, quantiser: u8) -> EncoderConfig {
    // With the quantiser fixed, the two rates only choose the level that the stream declares.
    let fps = frames.fps.clamp(1.0, 60.0);
    let bits_per_s = ((frames.width * frames.height) as f64 * fps).clamp(64e3, 200e6);
    EncoderConfig::new()
        // The one mode that keeps to the range, never skips a frame and prints nothing.
        .rate_control_mode(RateControlMode::Bufferbased)
        .qp(QpRange::new(quantiser, quantiser))
        .max_frame_rate(FrameRate::from_hz(fps as f32))
        .bitrate(BitRate::from_bps(bits_per_s as u32))
        .complexity(Complexity::Low)
        .skip_frames(false)
        .scene_change_detect(false)
        .adaptive_quantization(false)
        .background_detection(false)
        .num_threads(1)
        .vui(VuiConfig::srgb().full_range(false))
}

fn encode_run(frames: &Frames, pixels: &[u8], quantiser: u8) -> Result<Stream> {
    let mut encoder =
        Encoder::with_api_config(OpenH264API::from_source(), config(frames, quantiser))?;
    let mut planes = Planes::new(frames.width, frames.height);
    let (width, height) = (padded(frames.width), padded(frames.height));
    let mut run = Stream { width, height, ..Stream::default() };
    for rgb in pixels.chunks(frame_bytes(frames)) {
        let (encoded, mut sample) = (encoder.encode(&planes.convert(rgb)?)?, Sample::default());
        for layer in (0..encoded.num_layers()).filter_map(|index| encoded.layer(index)) {
            for unit in (0..layer.nal_count()).filter_map(|index| layer.nal_unit(index)) {
                let unit = unit.strip_prefix(&[0]).and_then(|it| it.strip_prefix(&START_CODE));
                let unit = unit.filter(|it| !it.is_empty()).ok_or("a unit has no start code")?;
                match unit[0] & 0x1f {
                    SEQUENCE_PARAMETERS => run.sequence_parameters = unit.into(),
                    PICTURE_PARAMETERS => run.picture_parameters = unit.into(),
                    kind => {
                        sample.is_key |= kind == KEY_SLICE;
                        sample.bytes.extend((unit.len() as u32).to_be_bytes());
                        sample.bytes.extend_from_slice(unit);
                    }
                }
            }
        }
        if sample.bytes.is_empty() {
            return Err("the encoder skipped a frame".into());
        }
        run.samples.push(sample);
    }
    Ok(run)
}
