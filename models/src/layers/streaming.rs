//! Causal convolutions that take a piece of each of several signals, and remember the steps before.
//!
//! Pieces lie one after another in rows of channels, which are [`aligned`] by zeros.

use tch::{Kind, Tensor};

use super::conv::Depthwise;
use super::rms::rms;
use super::{Linear, Residual, aligned, padded, round_up};
use crate::backend::{Backend, Frozen};
use crate::kernels::streaming as kernel;
use crate::kernels::thin_product::Ending;
use crate::weights::Weights;

pub(crate) const MIXED_PAST: i64 = Depthwise::TAPS - 1;
/// The phase of a signal that has no past.
pub(crate) const FRESH: i64 = -1;

/// What one convolution remembers.
pub(crate) struct Past {
    /// Signals × 2 × steps × channels. One of the two is read, and the other written. So a piece
    /// counts only once the signal's phase moves on.
    pub(crate) steps: Tensor,
    /// Which to read, or [`FRESH`]. What is written is the second after phase 0, and else the first.
    pub(crate) phases: Tensor,
}

pub(crate) struct Pieces<'a> {
    pub(crate) count: i64,
    pub(crate) total: &'a Tensor,
    pub(crate) addend: Option<&'a Tensor>,
}

impl<'a> Pieces<'a> {
    fn of(signal: &'a Residual, past: Option<&Past>) -> Self {
        let count = past.map_or(1, |past| past.phases.size()[0]);
        Self { count, total: &signal.total, addend: signal.addend.as_ref() }
    }

    pub(crate) fn steps(&self) -> i64 {
        self.total.size()[0] / self.count
    }

    pub(crate) fn width(&self) -> i64 {
        self.total.size()[1]
    }
}

/// Signals × steps × channels, each after its last `kept` steps, which are then renewed.
fn after_past(pieces: &Tensor, past: Option<&Past>, kept: i64) -> Tensor {
    let Some(Past { steps, phases }) = past else {
        return pieces.unsqueeze(0).constant_pad_nd([0, 0, kept, 0]);
    };
    let (phases, shape) = (phases.view([-1, 1, 1]), steps.size());
    let earlier = steps.select(1, 1).where_self(&phases.eq(1), &steps.select(1, 0));
    let all = Tensor::cat(
        &[earlier.masked_fill(&phases.lt(0), 0), pieces.unflatten(0, [shape[0], -1])],
        1,
    );
    let later = all.slice(1, -kept, None, 1).unsqueeze(1);
    _ = steps.shallow_clone().scatter_(
        1,
        &phases.eq(0).to_kind(Kind::Int64).unsqueeze(1).expand_as(&later),
        &later,
    );
    all
}

/// A convolution as a product over windows of its input.
pub(crate) struct WindowConv {
    linear: Linear,
    taps: i64,
    stride: i64,
    /// Of its input and its output, with their padding.
    widths: [i64; 2],
}

impl WindowConv {
    /// One input channel is left unpadded, and gets taps of zero instead.
    pub(crate) fn new(
        weights: &Weights<'_>,
        [inputs, outputs]: [i64; 2],
        taps: i64,
        stride: i64,
    ) -> Self {
        let (kernel, bias) =
            (weights.get("weight", &[outputs, inputs, taps]), weights.get("bias", &[outputs]));
        let (all_taps, width) =
            if inputs == 1 { (aligned(taps), 1) } else { (taps, aligned(inputs)) };
        let (weight, bias) = weights.derive(|| {
            let kernel = kernel.constant_pad_nd([all_taps - taps, 0]).transpose(1, 2);
            let kernel = padded(&kernel, &[aligned(outputs), all_taps, width]);
            (kernel.flatten(1, 2).contiguous(), padded(&bias, &[aligned(outputs)]))
        });
        Self {
            linear: Linear::unpacked(weights, weight, bias),
            taps: all_taps,
            stride,
            widths: [width, aligned(outputs)],
        }
    }

    /// A transposed one, which multiplies the length by `rate`.
    pub(crate) fn up(weights: &Weights<'_>, [inputs, outputs]: [i64; 2], rate: i64) -> Self {
        let (kernel, bias) =
            (weights.get("weight", &[inputs, outputs, 2 * rate]), weights.get("bias", &[outputs]));
        let (weight, bias) = weights.derive(|| {
            (
                super::conv::by_phase(&kernel).flatten(1, 2).contiguous(),
                padded(&bias, &[aligned(outputs)]).repeat([rate]),
            )
        });
        Self {
            linear: Linear::unpacked(weights, weight, bias),
            taps: 2,
            stride: 1,
            widths: [inputs, outputs].map(aligned),
        }
    }

    /// The steps and channels of its past.
    pub(crate) fn past_shape(&self) -> [i64; 2] {
        [self.taps - self.stride, self.widths[0]]
    }

    pub(crate) fn bytes(&self) -> usize {
        self.linear.bytes()
    }

    /// With no past it is one whole signal, and zeros complete its last stride.
    pub(crate) fn forward(&self, signal: &Residual, past: Option<&Past>) -> Residual {
        let (&Self { taps, stride, .. }, pieces) = (self, Pieces::of(signal, past));
        let windows = kernel::gather_windows(signal.backend, &pieces, past, [taps, stride])
            .unwrap_or_else(|| {
                let all = after_past(&signal.value(), past, taps - stride);
                let all = all.constant_pad_nd([
                    0,
                    0,
                    0,
                    round_up(pieces.steps(), stride) - pieces.steps(),
                ]);
                all.unfold(1, taps, stride)
                    .transpose(2, 3)
                    .reshape([-1, taps * pieces.width()])
                    .contiguous()
            });
        Residual::new(signal.backend, self.linear.forward_few(&windows).view([-1, self.widths[1]]))
    }
}

/// A depthwise convolution and then a feed-forward layer, each after an RMS norm and times a scale.
pub(crate) struct MixerBlock {
    /// In f32: the taps and the bias with their scale in them, and then the two norms' gains.
    parameters: Frozen,
    /// The channels without their padding, and the epsilon.
    norm: (i64, f64),
    up: Linear,
    down: Linear,
}

impl MixerBlock {
    pub(crate) fn new(weights: &Weights<'_>, channels: i64, epsilon: f64) -> Self {
        let (exact, width, hidden) = (weights.exact(), aligned(channels), aligned(4 * channels));
        let names = [
            "mixer.conv.conv.conv.bias",
            "gamma",
            "norm.weight",
            "ffn_norm.weight",
            "ffn_gamma",
            "ffn.linear2.bias",
        ];
        let [bias, scale, gains, other_gains, other_scale, down_bias] =
            names.map(|name| exact.get(name, &[channels]));
        let kernel = exact.get("mixer.conv.conv.conv.weight", &[channels, 1, Depthwise::TAPS]);
        let parameters = weights.derive(|| {
            let rest = Tensor::stack(&[bias * &scale, gains, other_gains], 0);
            padded(
                &Tensor::cat(&[kernel.squeeze_dim(1).tr() * scale, rest], 0),
                &[MIXED_PAST + 4, width],
            )
            .contiguous()
        });
        let linear = |weight: &Tensor, bias: &Tensor, shape: [i64; 2]| {
            let fit = |tensor, shape| {
                weights.derive(|| padded(tensor, shape).to_kind(weights.backend.kind))
            };
            Linear::unpacked(weights, fit(weight, &shape[..]), fit(bias, &shape[..1]))
        };
        let up = weights.get("ffn.linear1.weight", &[4 * channels, channels]);
        let down = exact.get("ffn.linear2.weight", &[channels, 4 * channels]);
        let (down, down_bias) =
            weights.derive(|| (down * other_scale.unsqueeze(1), down_bias * other_scale));
        Self {
            parameters: parameters.into(),
            norm: (channels, epsilon),
            up: linear(&up, &weights.get("ffn.linear1.bias", &[4 * channels]), [hidden, width]),
            down: linear(&down, &down_bias, [width, hidden]),
        }
    }

    pub(crate) fn past_shape(&self) -> [i64; 2] {
        [MIXED_PAST, aligned(self.norm.0)]
    }

    pub(crate) fn bytes(&self) -> usize {
        self.up.bytes() + self.down.bytes()
    }

    pub(crate) fn forward(&self, signal: &Residual, past: Option<&Past>) -> Residual {
        let fused = kernel::mix_steps(
            signal.backend,
            &Pieces::of(signal, past),
            past,
            &self.parameters,
            self.norm,
        );
        let [sum, normed] =
            fused.unwrap_or_else(|| self.mix(signal.backend, &signal.value(), past));
        let hidden = self
            .up
            .thin(&normed, None, Ending::Gelu)
            .unwrap_or_else(|| self.up.forward_with_gelu(&normed));
        let mut sum = Residual::new(signal.backend, sum);
        sum.add_product(&self.down, &hidden, None);
        sum
    }

    fn mix(&self, backend: Backend, signal: &Tensor, past: Option<&Past>) -> [Tensor; 2] {
        let line = |index| self.parameters.get(MIXED_PAST + index);
        let normed = |rows: &Tensor, gains| {
            (rms(rows, self.norm.0, self.norm.1) * line(gains)).to_kind(backend.kind)
        };
        let all = after_past(&normed(signal, 2), past, MIXED_PAST);
        let steps = all.size()[1] - MIXED_PAST;
        let start = signal.unflatten(0, [-1, steps]) + line(1);
        let add_tap =
            |sum: Tensor, tap| sum.addcmul(&all.narrow(1, tap, steps), &self.parameters.get(tap));
        let sum = (0..Depthwise::TAPS).fold(start, add_tap).flatten(0, 1);
        [sum.to_kind(backend.kind), normed(&sum, 3)]
    }
}
