//! A layer norm whose scale and shift, like the gate before it, may differ for each sequence.

use tch::{Kind, Tensor};

use super::Residual;
use crate::kernels::video;

impl Residual {
    /// Sequences have `length` rows. The scale, the shift and any gate are f32, and have one row,
    /// or one for each sequence.
    pub(crate) fn modulated(&mut self, affine: [&Tensor; 2], length: i64, epsilon: f64) -> Tensor {
        let (addend, gate) = (self.addend.take(), self.gate.take());
        let pending = [addend.as_ref(), gate.as_ref()];
        video::add_modulated_norm(self.backend, &self.total, pending, affine, (length, epsilon))
            .unwrap_or_else(|| {
                let by_sequence = |rows: &Tensor| rows.unflatten(0, [-1, length]);
                let mut total = by_sequence(&self.total);
                match pending {
                    [Some(addend), Some(gate)] => total += by_sequence(addend) * gate.unsqueeze(1),
                    [Some(addend), None] => total += by_sequence(addend),
                    [None, _] => {}
                }
                let (width, none) = ([total.size()[2]], None::<&Tensor>);
                let normed =
                    total.to_kind(Kind::Float).layer_norm(width, none, none, epsilon, false);
                let [scale, shift] = affine.map(|values| values.unsqueeze(1));
                shift.addcmul(&normed, &scale).to_kind(self.backend.kind).flatten(0, 1)
            })
    }
}
