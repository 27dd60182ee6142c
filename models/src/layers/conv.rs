//! One-dimensional convolutions with a weight norm, and the snake that follows them.
//!
//! A signal is time × channels, with its channels [`aligned`] by zeros.

use tch::{Kind, Tensor};

use super::{aligned, padded, round_up, windows};
use crate::backend::{Backend, Frozen};
use crate::kernels::pointwise;
use crate::probe;
use crate::weights::Weights;

/// Where a convolution's zeros go.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Padding {
    Centred,
    /// All before the signal. Checkpoints keep such a convolution's tensors under `conv`.
    Causal,
}

/// The weights of some convolutions, and their padding.
#[derive(Clone)]
pub(crate) struct Convs<'a>(pub(crate) Weights<'a>, pub(crate) Padding);

impl<'a> Convs<'a> {
    pub(crate) fn under(&self, part: impl std::fmt::Display) -> Self {
        Self(self.0.under(part), self.1)
    }

    fn own(&self) -> Weights<'a> {
        if self.1 == Padding::Causal { self.0.under("conv") } else { self.0.clone() }
    }

    /// How many of `total` zeros go before the signal.
    fn before(&self, total: i64) -> i64 {
        if self.1 == Padding::Causal { total } else { total / 2 }
    }
}

pub(crate) struct Conv {
    backend: Backend,
    /// Outputs × taps × inputs.
    weight: Frozen,
    /// In f32.
    bias: Frozen,
    stride: i64,
    dilation: i64,
    /// Zeros before the input, or for a transposed one the samples that are dropped from its start.
    padding: i64,
    /// Each step of the product is this many of the result.
    spread: i64,
    /// Its result is one channel, in f32, which no snake can follow.
    is_mono: bool,
}

/// The kernel with its norm folded in, in f32.
pub(crate) fn folded(weights: &Weights<'_>, shape: [i64; 3]) -> Tensor {
    let size = weights.exact().get("weight_g", &[shape[0], 1, 1]);
    let direction = weights.exact().get("weight_v", &shape);
    weights.derive(|| size / direction.norm_scalaropt_dim(2, [1, 2], true) * direction)
}

/// A transposed convolution's kernel, for twice its rate in taps. A sample of its result has just two
/// inputs, so it can run as two taps that give `rate` samples side by side.
pub(super) fn by_phase(kernel: &Tensor) -> Tensor {
    let (inputs, outputs, taps) = kernel.size3().expect("it is a kernel");
    let kernel = kernel.unflatten(2, [2, taps / 2]).flip(2).permute([3, 1, 2, 0]);
    padded(&kernel, &[taps / 2, aligned(outputs), 2, aligned(inputs)]).flatten(0, 1)
}

impl Conv {
    /// It keeps the length.
    pub(crate) fn new(
        convs: &Convs<'_>,
        [inputs, outputs]: [i64; 2],
        taps: i64,
        dilation: i64,
    ) -> Self {
        let weights = &convs.own();
        let kernel = folded(weights, [outputs, inputs, taps]);
        let shape = [aligned(outputs), taps, aligned(inputs)];
        let conv = Self::of(weights, outputs, || padded(&kernel.transpose(1, 2), &shape));
        Self { dilation, padding: convs.before((taps - 1) * dilation), ..conv }
    }

    pub(crate) fn to_mono(convs: &Convs<'_>, inputs: i64, taps: i64) -> Self {
        Self { is_mono: true, ..Self::new(convs, [inputs, 1], taps, 1) }
    }

    /// It divides the length by `rate`, which is even.
    pub(crate) fn down(convs: &Convs<'_>, channels: [i64; 2], rate: i64) -> Self {
        Self {
            stride: rate,
            padding: convs.before(rate),
            ..Self::new(convs, channels, 2 * rate, 1)
        }
    }

    /// A transposed one, which multiplies the length by `rate`.
    pub(crate) fn up(convs: &Convs<'_>, [inputs, outputs]: [i64; 2], rate: i64) -> Self {
        let weights = &convs.own();
        let kernel = folded(weights, [inputs, outputs, 2 * rate]);
        Self {
            spread: rate,
            padding: rate - convs.before(rate),
            ..Self::of(weights, outputs, || by_phase(&kernel))
        }
    }

    fn of(weights: &Weights<'_>, outputs: i64, weight: impl FnOnce() -> Tensor) -> Self {
        let (backend, bias) = (weights.backend, weights.exact().get("bias", &[outputs]));
        Self {
            backend,
            weight: weights.derive(|| weight().to_kind(backend.kind).contiguous()).into(),
            bias: weights.derive(|| padded(&bias, &[aligned(outputs)])).into(),
            stride: 1,
            dilation: 1,
            padding: 0,
            spread: 1,
            is_mono: false,
        }
    }

    pub(crate) fn forward(&self, input: &Tensor) -> Convolved {
        let [_, taps, inputs] = self.shape();
        let input = match input.size()[1] == inputs {
            true => input.to_kind(self.backend.kind).contiguous(),
            false => padded(input, &[input.size()[0], inputs]).to_kind(self.backend.kind),
        };
        let is_rounded_on_cpu = !input.device().is_cuda() && input.kind() != Kind::Float;
        let product = match (taps, self.spread) {
            (1, _) => input.matmul(&self.tap(0)),
            (_, 1) if self.is_mono => self.add_up_taps(&input),
            (_, 1) if self.stride > 1 && is_rounded_on_cpu => self.multiply_windows(&input),
            (_, 1) => self.slide(&input),
            _ => self.spread_out(&input),
        };
        Convolved { product, bias: self.bias.shallow_clone(), skip: None }
    }

    fn shape(&self) -> [i64; 3] {
        self.weight.size().try_into().expect("it was built so")
    }

    /// Inputs × outputs.
    fn tap(&self, index: i64) -> Tensor {
        self.weight.select(1, index).tr()
    }

    fn spread_out(&self, input: &Tensor) -> Tensor {
        let steps = input.size()[0];
        let product = self.backend.empty(&[steps + 1, self.shape()[0]]);
        _ = product.get(steps).zero_();
        _ = input.mm_out(&product.narrow(0, 0, steps), &self.tap(1));
        _ = product.narrow(0, 1, steps).addmm_(input, &self.tap(0));
        product.view([(steps + 1) * self.spread, -1]).narrow(0, self.padding, steps * self.spread)
    }

    /// With one output, the taps are a product's rows, which are then shifted and added.
    fn add_up_taps(&self, input: &Tensor) -> Tensor {
        let (steps, [_, taps, inputs]) = (input.size()[0], self.shape());
        let each = padded(&self.weight.get(0), &[aligned(taps), inputs]).matmul(&input.tr());
        let (each, pitch) = (each.constant_pad_nd([self.padding; 2]), steps + 2 * self.padding);
        let shifted = each.as_strided([taps, steps], [pitch + self.dilation, 1], 0);
        shifted.sum_dim_intlist(0, false, Kind::Float).unsqueeze(1)
    }

    /// On CPUs with AMX, oneDNN's strided bf16 convolution is silently wrong for few channels.
    fn multiply_windows(&self, input: &Tensor) -> Tensor {
        let rows = windows(input, self.shape()[1], self.stride, self.padding);
        rows.narrow(0, 0, input.size()[0] / self.stride).matmul(&self.weight.flatten(1, 2).tr())
    }

    /// As an image with its channels last, which is what cuDNN and oneDNN do fastest. With a dilation
    /// cuDNN may choose a kernel that is 500 times slower, so the image is then that many samples wide.
    fn slide(&self, input: &Tensor) -> Tensor {
        let (steps, channels, across) = (input.size()[0], input.size()[1], self.dilation);
        let whole = match steps % across {
            0 => input.shallow_clone(),
            _ => padded(input, &[round_up(steps, across), channels]),
        };
        let (image, kernel, stride, padding) = match across {
            1 => (
                whole.view([1, 1, -1, channels]),
                self.weight.unsqueeze(1),
                [1, self.stride],
                [0, self.padding],
            ),
            _ => (
                whole.view([1, -1, across, channels]),
                self.weight.unsqueeze(2),
                [1, 1],
                [self.padding / across, 0],
            ),
        };
        let (is_transposed, tries_all, is_repeatable, uses_cudnn, allows_tf32) =
            (false, false, true, true, false);
        let image = image.permute([0, 3, 1, 2]).internal_convolution::<Tensor>(
            &kernel.permute([0, 3, 1, 2]),
            None,
            stride,
            padding,
            [1, 1],
            is_transposed,
            [0, 0],
            1,
            tries_all,
            is_repeatable,
            uses_cudnn,
            allows_tf32,
        );
        image.permute([0, 2, 3, 1]).flatten(0, 2).narrow(0, 0, steps / self.stride).contiguous()
    }
}

/// A causal convolution of each channel by itself, with no weight norm.
pub(crate) struct Depthwise {
    /// Taps × channels, in f32 like the bias.
    weight: Frozen,
    bias: Frozen,
}

impl Depthwise {
    pub(crate) const TAPS: i64 = 7;

    pub(crate) fn new(weights: &Weights<'_>, channels: i64) -> Self {
        let kernel = weights.exact().get("weight", &[channels, 1, Self::TAPS]);
        let weight = weights.derive(|| kernel.squeeze_dim(1).tr().contiguous());
        Self { weight: weight.into(), bias: weights.exact().get("bias", &[channels]).into() }
    }

    pub(crate) fn forward(&self, signal: &Tensor) -> Tensor {
        let windows = signal.constant_pad_nd([0, 0, Self::TAPS - 1, 0]).unfold(0, Self::TAPS, 1);
        let sums = (windows.transpose(1, 2) * &*self.weight).sum_dim_intlist(1, false, None);
        (sums + &*self.bias).to_kind(signal.kind())
    }
}

/// A convolution's result, less the additions that the next snake does in the same pass.
pub(crate) struct Convolved {
    product: Tensor,
    bias: Tensor,
    skip: Option<Tensor>,
}

impl Convolved {
    /// A signal that is complete already.
    pub(crate) fn whole(signal: Tensor) -> Self {
        let bias = Tensor::zeros([signal.size()[1]], (Kind::Float, signal.device()));
        Self { product: signal, bias, skip: None }
    }

    pub(crate) fn plus(self, skip: Tensor) -> Self {
        Self { skip: Some(skip), ..self }
    }

    pub(crate) fn noted(self, name: &str) -> Self {
        probe::note(name, || self.value());
        self
    }

    /// In f32.
    pub(crate) fn value(&self) -> Tensor {
        self.channels(self.product.size()[1])
    }

    /// The value's first `count` channels.
    pub(crate) fn channels(&self, count: i64) -> Tensor {
        let mut sum = self.product.narrow(1, 0, count) + self.bias.narrow(0, 0, count);
        self.skip.as_ref().inspect(|skip| sum += skip.narrow(1, 0, count));
        sum
    }
}

/// `x + sin²(αx) / α`, with an α for each channel.
pub(crate) struct Snake {
    backend: Backend,
    alpha: Frozen,
    inverse: Frozen,
}

impl Snake {
    pub(crate) fn new(weights: &Weights<'_>, channels: i64) -> Self {
        let stored = weights.exact().get("alpha", &[1, channels, 1]);
        let alpha = weights.derive(|| padded(&stored.flatten(0, 2), &[aligned(channels)]));
        Self {
            backend: weights.backend,
            inverse: weights.derive(|| (&alpha + 1e-9).reciprocal()).into(),
            alpha: alpha.into(),
        }
    }

    pub(crate) fn forward(&self, input: Convolved) -> Tensor {
        self.apply(input, false).0
    }

    /// The result, and the input's value.
    pub(crate) fn forward_keeping(&self, input: Convolved) -> (Tensor, Tensor) {
        let (out, kept) = self.apply(input, true);
        (out, kept.expect("it was asked for"))
    }

    fn apply(&self, input: Convolved, keeps: bool) -> (Tensor, Option<Tensor>) {
        let (Convolved { product, bias, skip }, backend) = (&input, self.backend);
        let parameters = [bias, &self.alpha, &self.inverse];
        pointwise::add_snake(backend, product, skip.as_ref(), parameters, keeps).unwrap_or_else(
            || {
                let sum = input.value();
                let out = sum.addcmul(&(&sum * &*self.alpha).sin_().square_(), &self.inverse);
                (out.to_kind(backend.kind), keeps.then(|| sum.to_kind(backend.kind)))
            },
        )
    }
}
