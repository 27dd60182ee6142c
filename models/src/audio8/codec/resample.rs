//! Halves or doubles the rate around the quantizer, and smooths the result with a ConvNeXt block.

use tch::Tensor;

use crate::backend::Frozen;
use crate::layers::Linear;
use crate::layers::conv::Depthwise;
use crate::probe;
use crate::weights::Weights;

pub(super) struct Resample {
    /// Its convolution has two taps and a stride of two, so it is a product over pairs of steps.
    pairs: Linear,
    taken: i64,
    mix: Depthwise,
    norm: [Frozen; 2],
    up: Linear,
    down: Linear,
    scale: Frozen,
}

impl Resample {
    pub(super) fn new(weights: &Weights<'_>, width: i64, doubles: bool) -> Self {
        let (conv, block) = (weights.under("0.conv"), weights.under(1));
        let (kernel, bias) = (conv.get("weight", &[width, width, 2]), conv.get("bias", &[width]));
        let (weight, bias) = weights.derive(|| match doubles {
            true => (kernel.permute([2, 1, 0]).flatten(0, 1), bias.repeat([2])),
            false => (kernel.transpose(1, 2).flatten(1, 2), bias),
        });
        let linear = |name, inputs, outputs| Linear::biased(&block.under(name), inputs, outputs);
        Self {
            pairs: Linear::unpacked(weights, weight, bias),
            taken: if doubles { width } else { 2 * width },
            mix: Depthwise::new(&block.under("dwconv.conv"), width),
            norm: ["norm.weight", "norm.bias"].map(|name| block.get(name, &[width]).into()),
            up: linear("pwconv1", width, 4 * width),
            down: linear("pwconv2", 4 * width, width),
            scale: block.get("gamma", &[width]).into(),
        }
    }

    pub(super) fn forward(&self, signal: &Tensor) -> Tensor {
        let (width, [gains, shift]) = (signal.size()[1], &self.norm);
        let signal = probe::noted(
            "pairs",
            self.pairs.forward(&signal.view([-1, self.taken])).view([-1, width]),
        );
        let normed = self.mix.forward(&signal).layer_norm(
            [width],
            Some(&**gains),
            Some(&**shift),
            1e-6,
            false,
        );
        let change = self.down.forward(&self.up.forward_with_gelu(&normed));
        probe::noted("next", signal.addcmul(&change, &self.scale))
    }
}
