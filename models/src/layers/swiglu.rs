//! The gated feed-forward layer: `w2(silu(w1 x) × w3 x)`.

use tch::Tensor;

use super::rms::Modulated;
use super::{Linear, Residual, aligned, padded};
use crate::kernels::pointwise;
use crate::kernels::thin_product::Ending;
use crate::probe;
use crate::weights::Weights;

pub(crate) struct SwiGlu {
    /// `w1` and `w3` as one product.
    up: Linear,
    down: Linear,
    is_gelu: bool,
}

impl SwiGlu {
    pub(crate) fn new(weights: &Weights<'_>, width: i64, hidden: i64) -> Self {
        Self::named(weights, ["w1", "w3", "w2"], width, hidden)
    }

    /// The names of the gate's, the other up and the down product.
    pub(crate) fn named(
        weights: &Weights<'_>,
        [gate, up, down]: [&str; 3],
        width: i64,
        hidden: i64,
    ) -> Self {
        let ups = [gate, up].map(|name| weights.under(name).get("weight", &[hidden, width]));
        let (down, hidden) = (weights.under(down).get("weight", &[width, hidden]), aligned(hidden));
        let up = || Tensor::cat(&ups.map(|up| padded(&up, &[hidden, width])), 0);
        Self {
            up: Linear::unbiased(weights, up),
            down: Linear::unbiased(weights, || padded(&down, &[width, hidden])),
            is_gelu: false,
        }
    }

    /// With the tanh form of GELU in place of the SiLU.
    pub(crate) fn with_gelu(self) -> Self {
        Self { is_gelu: true, ..self }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.up.bytes() + self.down.bytes()
    }

    pub(crate) fn forward(&self, input: &Tensor) -> Tensor {
        self.down.forward(&self.hidden(input))
    }

    /// `total += gate × forward(norm(total))`.
    pub(crate) fn add_to(
        &self,
        residual: &mut Residual,
        norm: Modulated<'_>,
        gate: Option<&Tensor>,
    ) {
        let hidden = (!self.is_gelu)
            .then(|| norm.thin(residual, &self.up, Ending::SwiGlu))
            .flatten()
            .unwrap_or_else(|| self.hidden(&norm.of_total(residual)));
        probe::note("feed_forward", || self.down.forward(&hidden));
        residual.add_product(&self.down, &hidden, gate);
    }

    fn hidden(&self, input: &Tensor) -> Tensor {
        let both = self.up.forward(input);
        pointwise::swiglu(self.up.backend, &both, self.is_gelu).unwrap_or_else(|| {
            let halves = both.chunk(2, 1);
            (if self.is_gelu { halves[0].gelu("tanh") } else { halves[0].silu() }) * &halves[1]
        })
    }
}
