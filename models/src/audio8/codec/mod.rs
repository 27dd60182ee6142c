//! Audio8's codec: frames of codes to samples, and a voice's samples to frames. All of it is causal.

mod books;
mod resample;

use tch::Tensor;

use self::books::Books;
use self::resample::Resample;
use super::config::{Config, FRAME_SAMPLES};
use super::stack::transformer;
use crate::backend::Backend;
use crate::layers::causal::Transformer;
use crate::layers::causal_attention::{Places, Run};
use crate::layers::conv::{Conv, Convolved, Convs, Padding, Snake};
use crate::layers::dac::{Half, Stage, TAPS};
use crate::layers::{padded, round_up};
use crate::probe;
use crate::weights::Weights;

const UP_RATES: [i64; 4] = [8, 8, 4, 2];
/// The convolutions of either direction reach no further back than this many frames.
const CONTEXT: i64 = 10;
/// cuDNN plans anew for each length, so frames are padded to a multiple of this, or to half of it.
/// With either, every dilation divides its signal.
const WINDOW_STEP: i64 = 36;
/// Of the encoder's transformer, in a frame.
const INNER_STEPS: i64 = 4;

pub(super) struct Codec {
    backend: Backend,
    books: Books,
    pub(super) post: Transformer,
    upsample: [Resample; 2],
    decoder: Half,
    encoder: Half,
    pub(super) inner: Transformer,
    downsample: [Resample; 2],
    pub(super) pre: Transformer,
    /// The most frames that are worked on at once.
    window: i64,
    post_window: i64,
}

/// What one row's decoding remembers from a chunk to the next.
pub(super) struct Decoding {
    frames: i64,
    cache: Tensor,
    /// The transformer's result for the last frames.
    recent: Option<Tensor>,
}

/// The name that we know a tensor by, or `None` for one that is no weight of the codec's.
pub(super) fn plain_name(name: &str, has_generator: bool) -> Option<String> {
    let is_table = name.ends_with("freqs_cis") || name.ends_with("causal_mask");
    (!is_table && name.contains("generator.") == has_generator).then(|| {
        name.replace("generator.", "")
            .replace("parametrizations.weight.original0", "weight_g")
            .replace("parametrizations.weight.original1", "weight_v")
    })
}

/// A whole sequence through a transformer.
pub(super) fn transform(transformer: &Transformer, input: Tensor) -> Tensor {
    let steps = input.size()[0];
    continued(transformer, input, &transformer.cache(steps), 0)
}

fn continued(transformer: &Transformer, input: Tensor, cache: &Tensor, done: i64) -> Tensor {
    let (backend, positions) = (transformer.backend, done..done + input.size()[0]);
    let places = Places::of_runs(backend, vec![Run { base: 0, positions }]);
    transformer.norm.of_total(&mut transformer.forward(input.to_kind(backend.kind), cache, &places))
}

/// With zeros after it, up to a length that cuDNN has seen before.
fn bucketed(signal: &Tensor, steps_per_frame: i64) -> Tensor {
    let frames = signal.size()[0] / steps_per_frame;
    let step = if frames <= WINDOW_STEP / 2 { WINDOW_STEP / 2 } else { WINDOW_STEP };
    padded(signal, &[round_up(frames, step) * steps_per_frame, signal.size()[1]])
}

impl Codec {
    pub(super) fn new(weights: &Weights<'_>, config: &Config) -> Self {
        let (convs, latent) = (Convs(weights.clone(), Padding::Causal), config.codec_latent_dim);
        let (decoder, widest) = (convs.under("decoder.model"), config.codec_decoder_dim);
        let up =
            |(index, rate)| Stage::up(&decoder.under(index + 1), widest >> index, rate, [2, 3, 4]);
        let (encoder, narrowest) = (convs.under("encoder.block"), config.codec_encoder_dim);
        let down = |(index, rate)| Stage::down(&encoder.under(index + 1), narrowest << index, rate);
        let quantizer = weights.under("quantizer");
        let resample = |name, doubles| {
            [0, 1].map(|it| Resample::new(&quantizer.under(name).under(it), latent, doubles))
        };
        Self {
            backend: weights.backend,
            books: Books::new(&quantizer, config),
            post: transformer(&quantizer.under("post_module"), "", config.post()),
            upsample: resample("upsample", true),
            decoder: Half {
                first: Conv::new(&decoder.under(0), [latent, widest], TAPS, 1),
                stages: UP_RATES.into_iter().enumerate().map(up).collect(),
                snake: Snake::new(&decoder.0.under(5), widest >> 4),
                last: Conv::to_mono(&decoder.under(6), widest >> 4, TAPS),
            },
            encoder: Half {
                first: Conv::new(&encoder.under(0), [1, narrowest], TAPS, 1),
                stages: UP_RATES.into_iter().rev().enumerate().map(down).collect(),
                snake: Snake::new(&encoder.0.under(5), narrowest << 4),
                last: Conv::new(&encoder.under(6), [narrowest << 4, latent], 3, 1),
            },
            inner: transformer(&encoder.0.under("4.block.5"), "", config.inner()),
            downsample: resample("downsample", false),
            pre: transformer(&quantizer.under("pre_module"), "", config.pre()),
            window: Self::longest_window(weights.backend),
            post_window: config.post().window.unwrap_or(config.max_seq_len),
        }
    }

    /// It bounds the memory, and on a CPU suits the caches.
    pub(super) fn longest_window(backend: Backend) -> i64 {
        backend.gpu.map_or(2 * WINDOW_STEP, |_| 7 * WINDOW_STEP)
    }

    /// The lengths that the convolutions are run at, up to that for a chunk of `frames`.
    pub(super) fn lengths(&self, frames: i64) -> impl Iterator<Item = i64> {
        let longest = round_up(frames + CONTEXT, WINDOW_STEP).min(self.window);
        [WINDOW_STEP / 2].into_iter().chain((WINDOW_STEP..=longest).step_by(WINDOW_STEP as usize))
    }

    pub(super) fn decoding(&self) -> Decoding {
        Decoding { frames: 0, cache: self.post.cache(self.post_window + self.window), recent: None }
    }

    /// The samples of a row's next frames, in f32. How they are cut into chunks changes nothing.
    pub(super) fn decode(&self, state: &mut Decoding, codes: &Tensor) -> Tensor {
        let (mut parts, end) = (Vec::new(), state.frames + codes.size()[0]);
        let first = state.frames;
        while state.frames < end {
            let context = state.frames.min(CONTEXT);
            let count = (end - state.frames).min(self.window - context);
            let latent = probe::noted(
                "latent",
                self.books.latent(&codes.narrow(0, state.frames - first, count)),
            );
            let new =
                probe::noted("post", continued(&self.post, latent, &state.cache, state.frames));
            let all = Tensor::cat(&Vec::from_iter(state.recent.take().into_iter().chain([new])), 0);
            let signal =
                self.upsample.iter().fold(bucketed(&all, 1), |signal, it| it.forward(&signal));
            parts.push(self.decoder.decode(&signal).narrow(
                0,
                context * FRAME_SAMPLES,
                count * FRAME_SAMPLES,
            ));
            (state.frames, state.recent) =
                (state.frames + count, Some(all.slice(0, -CONTEXT, None, 1)));
        }
        Tensor::cat(&parts, 0).squeeze_dim(1)
    }

    /// Frames × books. The frames must be fewer than the model's longest sequence.
    pub(super) fn encode(&self, samples: &[f32]) -> Tensor {
        let frames = round_up(samples.len() as i64, FRAME_SAMPLES) / FRAME_SAMPLES;
        let wave =
            padded(&self.backend.upload_slice(samples), &[frames * FRAME_SAMPLES]).unsqueeze(1);
        let part = |done: i64| {
            let (start, end) = ((done - CONTEXT).max(0), frames.min(done + self.window - CONTEXT));
            let window = bucketed(
                &wave.slice(0, start * FRAME_SAMPLES, end * FRAME_SAMPLES, 1),
                FRAME_SAMPLES,
            );
            let signal = self.encoder.downsample(&window).value();
            signal.slice(0, (done - start) * INNER_STEPS, (end - start) * INNER_STEPS, 1)
        };
        let parts = Vec::from_iter((0..frames).step_by((self.window - CONTEXT) as usize).map(part));
        let convolved = probe::noted("convolved", Tensor::cat(&parts, 0));
        let inner = probe::noted("inner", transform(&self.inner, convolved));
        let signal = self.encoder.finish(Convolved::whole(bucketed(&inner, INNER_STEPS))).value();
        let signal = probe::noted(
            "encoder",
            signal.narrow(0, 0, frames * INNER_STEPS).to_kind(self.backend.kind),
        );
        let signal = self.downsample.iter().fold(signal, |signal, it| it.forward(&signal));
        self.books.codes(&probe::noted("pre", transform(&self.pre, signal)))
    }
}
