//! RMS norms, whose parameters and arithmetic are f32 in any precision.

use tch::{Kind, Tensor};

use super::{Linear, Residual};
use crate::backend::Frozen;
use crate::kernels::pointwise::{self, Affine};
use crate::kernels::thin_product::{Ending, Norm};
use crate::weights::Weights;

pub(crate) struct RmsNorm {
    scale: Frozen,
    /// The same in the working precision, for thin products.
    gains: Frozen,
    epsilon: f64,
}

impl RmsNorm {
    pub(crate) fn new(weights: &Weights<'_>, width: i64, epsilon: f64) -> Self {
        Self::of(weights, weights.exact().get("weight", &[width]), epsilon)
    }

    pub(crate) fn without_gains(weights: &Weights<'_>, width: i64, epsilon: f64) -> Self {
        Self::of(weights, weights.backend.exact().zeros(&[width]) + 1, epsilon)
    }

    fn of(weights: &Weights<'_>, scale: Tensor, epsilon: f64) -> Self {
        let gains = weights.derive(|| scale.to_kind(weights.backend.kind)).into();
        Self { scale: scale.into(), gains, epsilon }
    }

    pub(crate) fn plain(&self) -> Modulated<'_> {
        Modulated(self, None)
    }

    /// With a shift, and a scale that is added to 1, for each row.
    pub(crate) fn modulated<'a>(&'a self, modulation: [&'a Tensor; 2]) -> Modulated<'a> {
        Modulated(self, Some(modulation))
    }

    pub(crate) fn of_total(&self, residual: &mut Residual) -> Tensor {
        self.plain().of_total(residual)
    }

    pub(crate) fn project(&self, residual: &mut Residual, linear: &Linear) -> Tensor {
        self.plain().project(residual, linear)
    }
}

/// A norm, and any modulation after it.
#[derive(Clone, Copy)]
pub(crate) struct Modulated<'a>(&'a RmsNorm, Option<[&'a Tensor; 2]>);

impl Modulated<'_> {
    pub(super) fn of_total(self, residual: &mut Residual) -> Tensor {
        residual.rms_normed(
            Affine { scale: &self.0.scale, shift: None, modulation: self.1 },
            self.0.epsilon,
        )
    }

    /// `linear(norm(total))`.
    pub(crate) fn project(self, residual: &mut Residual, linear: &Linear) -> Tensor {
        self.thin(residual, linear, Ending::Plain)
            .unwrap_or_else(|| linear.forward(&self.of_total(residual)))
    }

    /// The same and its ending as one kernel, if there are few rows.
    pub(super) fn thin(
        self,
        residual: &Residual,
        linear: &Linear,
        ending: Ending<'_>,
    ) -> Option<Tensor> {
        let norm = Norm { gains: &self.0.gains, epsilon: self.0.epsilon, modulation: self.1 };
        linear.thin(residual.addend.is_none().then_some(&residual.total)?, Some(norm), ending)
    }
}

/// In f32. Only `width` values of a row count, and the rest are padding.
pub(crate) fn rms(rows: &Tensor, width: i64, epsilon: f64) -> Tensor {
    let rows = rows.to_kind(Kind::Float);
    let squares = rows.square().sum_dim_intlist(-1, true, None);
    rows * (squares / width + epsilon).rsqrt()
}

impl Residual {
    /// `total += gate × addend`. An RMS norm must come next.
    pub(crate) fn add_gated(&mut self, addend: Tensor, gate: Option<Tensor>) {
        assert!(self.addend.replace(addend).is_none());
        self.gate = gate;
    }

    /// `total += gate × linear(input)`. An RMS norm must come next.
    pub(crate) fn add_product(&mut self, linear: &Linear, input: &Tensor, gate: Option<&Tensor>) {
        let is_by_column = gate.is_some_and(|gate| gate.dim() == 1);
        if is_by_column || linear.thin(input, None, Ending::Adds(&self.total, gate)).is_none() {
            self.add_gated(linear.forward(input), gate.map(Tensor::shallow_clone));
        }
    }

    pub(crate) fn rms_normed(&mut self, affine: Affine<'_>, epsilon: f64) -> Tensor {
        let pending = [self.addend.as_ref(), self.gate.as_ref()];
        let normed = pointwise::add_rms_norm(self.backend, &self.total, pending, affine, epsilon)
            .unwrap_or_else(|| {
                self.total = self.value();
                let mut normed = rms(&self.total, affine.scale.size()[0], epsilon) * affine.scale;
                affine.shift.inspect(|&shift| normed += shift);
                if let Some([shift, scale]) = affine.modulation {
                    normed = normed.addcmul(&normed, scale) + shift;
                }
                normed.to_kind(self.backend.kind)
            });
        (self.addend, self.gate) = (None, None);
        normed
    }

    /// The total, with whatever is yet to be added.
    pub(crate) fn value(&self) -> Tensor {
        match (&self.addend, &self.gate) {
            (Some(addend), Some(gate)) => self.total.addcmul(addend, gate).to_kind(addend.kind()),
            (Some(addend), None) => &self.total + addend,
            (None, _) => self.total.shallow_clone(),
        }
    }
}
