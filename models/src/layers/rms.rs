//! RMS norms, whose parameters and arithmetic are f32 in any precision.

use tch::{Kind, Tensor};

use super::{Linear, Residual};
use crate::backend::Frozen;
use crate::kernels::pointwise;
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
        let scale = weights.exact().get("weight", &[width]);
        let gains = weights.derive(|| scale.to_kind(weights.backend.kind)).into();
        Self { scale: scale.into(), gains, epsilon }
    }

    pub(crate) fn of_total(&self, residual: &mut Residual) -> Tensor {
        residual.modulated(&self.scale, None, self.epsilon)
    }

    /// `linear(norm(total))`.
    pub(crate) fn project(&self, residual: &mut Residual, linear: &Linear) -> Tensor {
        self.thin(residual, linear, Ending::Plain)
            .unwrap_or_else(|| linear.forward(&self.of_total(residual)))
    }

    /// The same and its ending as one kernel, if there are few rows.
    pub(super) fn thin(
        &self,
        residual: &Residual,
        linear: &Linear,
        ending: Ending<'_>,
    ) -> Option<Tensor> {
        let norm = Norm { gains: &self.gains, epsilon: self.epsilon, modulation: None };
        linear.thin(residual.addend.is_none().then_some(&residual.total)?, Some(norm), ending)
    }
}

/// In f32. Only `width` values of a row count, and the rest are padding.
pub(super) fn rms(rows: &Tensor, width: i64, epsilon: f64) -> Tensor {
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
        if gate.is_some() || linear.thin(input, None, Ending::Adds(&self.total, None)).is_none() {
            self.add_gated(linear.forward(input), gate.map(Tensor::shallow_clone));
        }
    }

    /// `rms(total) × scale + shift`.
    pub(crate) fn modulated(
        &mut self,
        scale: &Tensor,
        shift: Option<&Tensor>,
        epsilon: f64,
    ) -> Tensor {
        let pending = [self.addend.as_ref(), self.gate.as_ref()];
        let fused =
            pointwise::add_rms_norm(self.backend, &self.total, pending, (scale, shift), epsilon);
        let normed = fused.unwrap_or_else(|| {
            self.total = self.value();
            let mut normed = rms(&self.total, scale.size()[0], epsilon) * scale;
            shift.inspect(|&shift| normed += shift);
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
