//! Layers over clips, which are items × frames × height × width × channels.
//!
//! Channels are padded with zeros to a multiple of eight. A convolution's bias is not added until
//! the next norm, so that one kernel does both.

use tch::{Kind, Tensor};

use super::{aligned, padded};
use crate::backend::{Backend, Frozen};
use crate::kernels::video;
use crate::weights::Weights;

const SMALLEST_NORM: f64 = 1e-12;
/// The frames before its own that a causal convolution sees.
pub(crate) const HISTORY: i64 = 2;

/// `product + bias + skip`, not yet added up. It may write to the product.
pub(crate) struct Clip {
    backend: Backend,
    product: Tensor,
    bias: Option<Tensor>,
    skip: Option<Tensor>,
}

impl Clip {
    pub(crate) fn new(backend: Backend, values: Tensor) -> Self {
        Self { backend, product: values.contiguous(), bias: None, skip: None }
    }

    /// The other may have a bias yet to be added too.
    pub(crate) fn plus(self, other: Self) -> Self {
        assert!(self.skip.is_none() && other.skip.is_none());
        let bias = self.bias.into_iter().chain(other.bias).reduce(|one, other| one + other);
        Self { bias, skip: Some(other.product), ..self }
    }

    pub(crate) fn value(&mut self) -> Tensor {
        self.add_up(None, true);
        self.product.shallow_clone()
    }

    /// Writes the SiLU of its norm to the second tensor. Unless it `keeps` its sum, it is spent.
    fn add_up(&mut self, normed: Option<[&Tensor; 2]>, keeps: bool) {
        let (bias, skip) = (self.bias.take(), self.skip.take());
        let (addends, is_summed) =
            ([bias.as_ref(), skip.as_ref()], bias.is_none() && skip.is_none());
        let settings = (keeps && !is_summed, SMALLEST_NORM);
        if is_summed && normed.is_none()
            || video::add_pixel_norm(self.backend, &self.product, addends, normed, settings)
                .is_some()
        {
            return;
        }
        addends.into_iter().flatten().for_each(|addend| self.product += addend);
        if let Some([gains, out]) = normed {
            out.shallow_clone().copy_(&normalized(&self.product, gains).silu_());
        }
    }
}

fn normalized(values: &Tensor, gains: &Tensor) -> Tensor {
    let values = values.to_kind(Kind::Float);
    let mut scaled = &values / values.norm_scalaropt_dim(2, [-1], true).clamp_min(SMALLEST_NORM);
    scaled *= gains;
    scaled
}

/// An RMS norm over each pixel's channels.
pub(crate) struct PixelNorm(Frozen);

impl PixelNorm {
    /// `shape` is that of the gains, which starts with the channels.
    pub(crate) fn new(weights: &Weights<'_>, shape: &[i64]) -> Self {
        let (gains, channels) = (weights.exact().get("gamma", shape), shape[0]);
        let scaled =
            || padded(&gains.flatten(0, -1), &[aligned(channels)]) * (channels as f64).sqrt();
        Self(weights.derive(scaled).into())
    }

    pub(crate) fn forward(&self, values: &Tensor) -> Tensor {
        normalized(values, &self.0).to_kind(values.kind())
    }
}

/// What the causal convolutions of a clip keep from one stretch of its frames for the next.
#[derive(Default)]
pub(crate) struct Past {
    /// For each in turn, up to two frames of its input. Before those there are zeros.
    kept: Vec<Option<Tensor>>,
    next: usize,
    is_last: bool,
}

impl Past {
    pub(crate) fn start_stretch(&mut self, is_last: bool) {
        (self.next, self.is_last) = (0, is_last);
    }

    /// Also stands for a convolution that has no frames in this stretch.
    pub(crate) fn next(&mut self) -> &mut Option<Tensor> {
        self.next += 1;
        self.kept.resize_with(self.kept.len().max(self.next), || None);
        &mut self.kept[self.next - 1]
    }
}

/// How a convolution computes.
#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    pub(crate) backend: Backend,
    /// Whether tensor cores may take f32 operands, which they cut to ten bits.
    pub(crate) allows_tf32: bool,
}

/// It keeps the size of a frame, or else doubles it.
pub(crate) struct Conv {
    arithmetic: Arithmetic,
    /// For each frame by itself. In a causal one, the taps for the newest frame.
    flat: Frozen,
    /// All the taps of a causal one.
    causal: Option<Frozen>,
    bias: Frozen,
    doubles: bool,
}

/// With the second axis fastest, so that cuDNN takes and gives clips as they are.
fn channels_last(weight: &Tensor) -> Tensor {
    weight.movedim(1, -1).contiguous().movedim(-1, 1)
}

impl Conv {
    /// `taps` has two axes or three. The outputs are `groups` that are padded one by one.
    pub(crate) fn new(
        weights: &Weights<'_>,
        arithmetic: Arithmetic,
        [inputs, groups, outputs]: [i64; 3],
        taps: &[i64],
    ) -> Self {
        let weight = weights.get("weight", &[&[groups * outputs, inputs], taps].concat());
        let bias = weights.exact().get("bias", &[groups * outputs]);
        let pad = |values: &Tensor, rest: &[i64]| {
            let shape = [&[groups, aligned(outputs)], rest].concat();
            padded(&values.unflatten(0, [groups, outputs]), &shape).flatten(0, 1)
        };
        let (flat, causal, bias) = weights.derive(|| {
            let weight = pad(&weight, &[&[aligned(inputs)], taps].concat());
            let flat = if taps.len() == 3 { weight.select(2, -1) } else { weight.shallow_clone() };
            let is_causal = taps.len() == 3 && taps[0] == HISTORY + 1;
            (channels_last(&flat), is_causal.then(|| channels_last(&weight)), pad(&bias, &[]))
        });
        let causal = causal.map(Frozen::from);
        Self { arithmetic, flat: flat.into(), causal, bias: bias.into(), doubles: false }
    }

    /// Repeating each pixel and then taking 3 × 3 taps is one transposed convolution of 4 × 4,
    /// with 4/9 of the arithmetic.
    pub(crate) fn doubling(
        weights: &Weights<'_>,
        arithmetic: Arithmetic,
        [inputs, outputs]: [i64; 2],
    ) -> Self {
        let conv = Self::new(&weights.exact(), arithmetic, [inputs, 1, outputs], &[3, 3]);
        let flat = weights.derive(|| {
            let taps = conv.flat.flip([2, 3]).transpose(0, 1);
            let taps = taps.constant_pad_nd([0, 1]) + taps.constant_pad_nd([1, 0]);
            let taps = taps.constant_pad_nd([0, 0, 0, 1]) + taps.constant_pad_nd([0, 0, 1, 0]);
            channels_last(&taps.to_kind(weights.backend.kind))
        });
        Self { flat: flat.into(), doubles: true, ..conv }
    }

    /// Of each frame by itself.
    pub(crate) fn forward(&self, input: &Tensor) -> Clip {
        let frames = self.convolve(&input.flatten(0, 1), &self.flat);
        self.with_bias(frames.unflatten(0, &input.size()[..2]))
    }

    pub(crate) fn forward_causal(&self, input: &Tensor, past: &mut Past) -> Clip {
        self.after(past, input.size(), |place| place.shallow_clone().copy_(input))
    }

    /// The same, of the SiLU of a norm. Unless it `keeps` the input, that is spent.
    pub(crate) fn forward_normed(
        &self,
        norm: &PixelNorm,
        input: &mut Clip,
        keeps: bool,
        past: &mut Past,
    ) -> Clip {
        self.after(past, input.product.size(), |place| {
            input.add_up(Some([&norm.0, place]), keeps);
            if !keeps {
                input.product = Tensor::new();
            }
        })
    }

    /// `write` puts the new frames, of this `shape`, in their place after the earlier ones.
    fn after(&self, past: &mut Past, mut shape: Vec<i64>, write: impl FnOnce(&Tensor)) -> Clip {
        let (backend, frames, is_last) = (self.arithmetic.backend, shape[1], past.is_last);
        let kept = past.next();
        if kept.is_none() && frames == 1 {
            let input = backend.empty(&shape);
            write(&input);
            let output = self.forward(&input);
            *kept = (!is_last).then_some(input);
            return output;
        }
        shape[1] += HISTORY;
        let joined = backend.empty(&shape);
        let zeros = HISTORY - kept.as_ref().map_or(0, |earlier| earlier.size()[1]);
        _ = joined.narrow(1, 0, zeros).zero_();
        kept.take().inspect(|earlier| joined.narrow(1, zeros, HISTORY - zeros).copy_(earlier));
        write(&joined.narrow(1, HISTORY, frames));
        *kept = (!is_last).then(|| joined.narrow_copy(1, frames, HISTORY));
        self.with_bias(self.convolve(&joined, self.causal.as_ref().expect("it has taps in time")))
    }

    fn with_bias(&self, product: Tensor) -> Clip {
        Clip {
            bias: Some(self.bias.shallow_clone()),
            ..Clip::new(self.arithmetic.backend, product)
        }
    }

    fn convolve(&self, input: &Tensor, weight: &Tensor) -> Tensor {
        let (axes, side) = (weight.dim() - 2, weight.size()[weight.dim() - 1]);
        let (stride, padding) = (1 + i64::from(self.doubles), [0, (side - 1) / 2, (side - 1) / 2]);
        let (tries_all, is_repeatable, uses_cudnn) = (false, true, true);
        let output = input.movedim(-1, 1).internal_convolution(
            weight,
            None::<&Tensor>,
            &[stride; 3][..axes],
            &padding[3 - axes..],
            &[1; 3][..axes],
            self.doubles,
            &[0; 3][..axes],
            1,
            tries_all,
            is_repeatable,
            uses_cudnn,
            self.arithmetic.allows_tf32,
        );
        output.movedim(1, -1)
    }
}
