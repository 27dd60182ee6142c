//! The layers that models share. Activations are rows × width.

pub(crate) mod attention;
pub(crate) mod causal;
pub(crate) mod causal_attention;
pub(crate) mod conv;
pub(crate) mod dac;
pub(crate) mod joint_attention;
mod modulated;
mod rms;
pub(crate) mod rotary;
pub(crate) mod span_attention;
pub(crate) mod streaming;
pub(crate) mod strided;
mod swiglu;
pub(crate) mod volume;

use fearless_simd::Level;
use tch::Tensor;

pub(crate) use self::rms::{RmsNorm, rms};
pub(crate) use self::swiglu::SwiGlu;
use crate::backend::{Backend, Frozen, cuda};
use crate::cpu;
use crate::kernels::thin_product::{self, Ending, Norm};
use crate::kernels::{self, Around};
use crate::weights::Weights;

/// Tensor cores and our kernels read eight values at a time, so widths are padded to this.
const ALIGNMENT: i64 = 8;

pub(crate) fn round_up(count: i64, step: i64) -> i64 {
    (count + step - 1) / step * step
}

pub(crate) fn aligned(width: i64) -> i64 {
    round_up(width, ALIGNMENT)
}

/// With zeros at the end of each axis, up to `shape`.
pub(crate) fn padded(tensor: &Tensor, shape: &[i64]) -> Tensor {
    let sizes = tensor.size().into_iter().zip(shape).rev();
    tensor.constant_pad_nd(sizes.flat_map(|(len, wanted)| [0, wanted - len]).collect::<Vec<_>>())
}

/// What a convolution sees at each step of … × time × channels: its taps side by side, in one row.
pub(crate) fn windows(signal: &Tensor, taps: i64, stride: i64, padding: i64) -> Tensor {
    let channels = signal.size()[signal.dim() - 1];
    let values = signal.constant_pad_nd([0, 0, padding, padding]).flatten(-2, -1);
    values.unfold(-1, taps * channels, stride * channels)
}

/// A matrix whose rows are heads of `width` values, with each head padded to `pitch`.
pub(crate) fn pad_heads(rows: &Tensor, width: i64, pitch: i64) -> Tensor {
    rows.unflatten(0, [-1, width]).constant_pad_nd([0, 0, 0, pitch - width]).flatten(0, 1)
}

/// The exact form, in place.
pub(crate) fn gelu(backend: Backend, mut values: Tensor) -> Tensor {
    kernels::gelu(backend, &values).unwrap_or_else(|| values.gelu_("none"))
}

pub(crate) struct Linear {
    backend: Backend,
    weight: Frozen,
    bias: Frozen,
    /// If the weight is laid out for our CPU kernel.
    simd: Option<Level>,
}

impl Linear {
    pub(crate) fn new(weights: &Weights<'_>, inputs: i64, outputs: i64) -> Self {
        Self::of(
            weights,
            weights.get("weight", &[outputs, inputs]),
            weights.get("bias", &[outputs]),
        )
    }

    /// The same, unpacked.
    pub(crate) fn biased(weights: &Weights<'_>, inputs: i64, outputs: i64) -> Self {
        Self::unpacked(
            weights,
            weights.get("weight", &[outputs, inputs]),
            weights.get("bias", &[outputs]),
        )
    }

    /// Several of those that take one input, as one product.
    pub(crate) fn joined(parts: &[Weights<'_>], inputs: i64, outputs: i64) -> Self {
        let join = |name, shape: &[i64]| {
            let each: Vec<Tensor> = parts.iter().map(|part| part.get(name, shape)).collect();
            parts[0].derive(|| Tensor::cat(&each, 0))
        };
        Self::unpacked(&parts[0], join("weight", &[outputs, inputs]), join("bias", &[outputs]))
    }

    pub(crate) fn unbiased(weights: &Weights<'_>, weight: impl FnOnce() -> Tensor) -> Self {
        Self::unpacked(weights, weights.derive(weight), Tensor::new())
    }

    /// On a CPU it runs on libtorch's threads. The bias may be undefined.
    pub(crate) fn unpacked(weights: &Weights<'_>, weight: Tensor, bias: Tensor) -> Self {
        Self { backend: weights.backend, weight: weight.into(), bias: bias.into(), simd: None }
    }

    pub(crate) fn of(weights: &Weights<'_>, weight: Tensor, bias: Tensor) -> Self {
        let simd = weights
            .backend
            .simd()
            .filter(|_| bias.defined() && bias.numel().is_multiple_of(cpu::COLUMNS));
        let weight = if simd.is_some() { cpu::pack(&weight) } else { weight };
        Self { backend: weights.backend, weight: weight.into(), bias: bias.into(), simd }
    }

    pub(crate) fn forward(&self, input: &Tensor) -> Tensor {
        match self.simd {
            Some(level) => cpu::linear(level, input, self.parameters(), false),
            None => input.linear(&self.weight, self.bias.defined().then_some(&*self.bias)),
        }
    }

    pub(crate) fn forward_with_gelu(&self, input: &Tensor) -> Tensor {
        match self.simd {
            Some(level) => cpu::linear(level, input, self.parameters(), true),
            None => gelu(self.backend, self.forward(input)),
        }
    }

    /// For a layer that is [`Linear::biased`].
    pub(crate) fn forward_with_tanh_gelu(&self, input: &Tensor) -> Tensor {
        self.thin(input, None, Ending::TanhGelu).unwrap_or_else(|| match self.backend.gpu {
            Some(_) => cuda::linear_gelu(input, self.parameters()),
            None => self.forward(input).gelu_("tanh"),
        })
    }

    /// With our own kernel if there are few rows, as in a step of generation.
    pub(crate) fn forward_few(&self, input: &Tensor) -> Tensor {
        self.thin(input, None, Ending::Plain).unwrap_or_else(|| self.forward(input))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.weight.numel() * self.backend.kind.elt_size_in_bytes()
    }

    /// For a few rows on a GPU.
    fn thin(&self, input: &Tensor, norm: Option<Norm<'_>>, ending: Ending<'_>) -> Option<Tensor> {
        let parameters = (&*self.weight, self.bias.defined().then_some(&*self.bias));
        thin_product::product(self.backend, input, norm, parameters, ending)
    }

    fn parameters(&self) -> [&Tensor; 2] {
        [&self.weight, &self.bias]
    }
}

pub(crate) struct LayerNorm {
    scale: Frozen,
    shift: Frozen,
}

impl LayerNorm {
    pub(crate) fn new(weights: &Weights<'_>, width: i64) -> Self {
        let (scale, shift) = (weights.get("weight", &[width]), weights.get("bias", &[width]));
        Self { scale: scale.into(), shift: shift.into() }
    }

    fn parameters(&self) -> [&Tensor; 2] {
        [&self.scale, &self.shift]
    }
}

/// A pre-norm transformer's running total. Adding to it is put off until the next norm, so that
/// one kernel does both.
pub(crate) struct Residual {
    backend: Backend,
    total: Tensor,
    addend: Option<Tensor>,
    /// What the addend is multiplied by: a row in f32, or else one for each of its own. Only an RMS or a modulated norm can follow one.
    gate: Option<Tensor>,
}

impl Residual {
    /// It writes to `total`.
    pub(crate) fn new(backend: Backend, total: Tensor) -> Self {
        Self { backend, total, addend: None, gate: None }
    }

    pub(crate) fn normed(&mut self, norm: &LayerNorm) -> Tensor {
        let (addend, [scale, shift]) = (self.addend.take(), norm.parameters());
        let fused =
            kernels::add_layer_norm(self.backend, &self.total, addend.as_ref(), [scale, shift]);
        fused.unwrap_or_else(|| {
            addend.inspect(|addend| self.total += addend);
            self.total.layer_norm(scale.size(), Some(scale), Some(shift), 1e-5, false)
        })
    }

    /// `linear(norm(total))`.
    pub(crate) fn project(&mut self, norm: &LayerNorm, linear: &Linear) -> Tensor {
        self.thin(norm, linear, false).unwrap_or_else(|| linear.forward(&self.normed(norm)))
    }

    /// `total += linear(input)`. A norm must come between two of these.
    pub(crate) fn add(&mut self, linear: &Linear, input: &Tensor) {
        let around = Around::Total(&self.total);
        if kernels::thin_linear(self.backend, input, linear.parameters(), around).is_none() {
            let earlier = self.addend.replace(linear.forward(input));
            assert!(earlier.is_none());
        }
    }

    fn thin(&self, norm: &LayerNorm, linear: &Linear, applies_gelu: bool) -> Option<Tensor> {
        let around = Around::Norm(norm.parameters(), applies_gelu);
        let total = self.addend.is_none().then_some(&self.total)?;
        kernels::thin_linear(self.backend, total, linear.parameters(), around)
    }
}

/// A norm and two linear layers, with a GELU between those.
pub(crate) struct FeedForward {
    pub(crate) norm: LayerNorm,
    pub(crate) up: Linear,
    pub(crate) down: Linear,
}

impl FeedForward {
    pub(crate) fn add_to(&self, residual: &mut Residual) {
        let hidden = (residual.thin(&self.norm, &self.up, true))
            .unwrap_or_else(|| self.up.forward_with_gelu(&residual.normed(&self.norm)));
        residual.add(&self.down, &hidden);
    }
}
