//! A convolution with a stride and no padding, as matrix products over time × channels.

use tch::Tensor;

use super::{Linear, gelu};
use crate::cpu;
use crate::weights::Weights;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) inputs: i64,
    pub(crate) outputs: i64,
    pub(crate) taps: i64,
    pub(crate) stride: i64,
    pub(crate) has_bias: bool,
}

/// Unlike cuDNN's, it needs no plan for each new length.
pub(crate) struct StridedConv {
    /// It takes a step's taps side by side.
    linear: Linear,
    shape: Shape,
}

impl StridedConv {
    pub(crate) fn new(weights: &Weights<'_>, shape: Shape) -> Self {
        let Shape { inputs, outputs, taps, has_bias, .. } = shape;
        let kernel = weights.get("weight", &[outputs, inputs, taps]);
        let matrix = weights.derive(|| kernel.transpose(1, 2).contiguous().view([outputs, -1]));
        let bias = match has_bias {
            true => weights.get("bias", &[outputs]),
            false => weights.derive(|| weights.backend.zeros(&[outputs])),
        };
        Self { linear: Linear::of(weights, matrix, bias), shape }
    }

    pub(crate) fn forward(&self, signal: &Tensor) -> Tensor {
        let windows = self.windows(signal);
        match self.linear.simd {
            Some(_) => self.linear.forward(&windows.contiguous()),
            None => self.multiply_in_phases(&windows),
        }
    }

    pub(crate) fn forward_with_gelu(&self, signal: &Tensor) -> Tensor {
        match self.linear.simd {
            Some(level) => {
                let windows = self.windows(signal).contiguous();
                cpu::linear(level, &windows, self.linear.parameters(), true)
            }
            None => gelu(self.linear.backend, self.forward(signal)),
        }
    }

    /// A view, whose rows overlap if there are more taps than the stride.
    fn windows(&self, signal: &Tensor) -> Tensor {
        let Shape { inputs, taps, stride, .. } = self.shape;
        signal.view([-1]).unfold(0, taps * inputs, stride * inputs)
    }

    /// BLAS takes no matrix whose rows overlap, and libtorch would copy it. Rows that are enough
    /// steps apart don't overlap, so each such set is multiplied where it lies.
    fn multiply_in_phases(&self, windows: &Tensor) -> Tensor {
        let Shape { outputs, taps, stride, has_bias, .. } = self.shape;
        let steps = windows.size()[0];
        let phases = (taps + stride - 1) / stride;
        let matrix = self.linear.weight.tr();
        let out = self.linear.backend.empty(&[steps, outputs]);
        for phase in 0..phases.min(steps) {
            let [from, to] = [windows, &out].map(|rows| rows.slice(0, phase, steps, phases));
            _ = match has_bias {
                true => self.linear.bias.addmm_out(&to, &from, &matrix),
                false => from.mm_out(&to, &matrix),
            };
        }
        out
    }
}
