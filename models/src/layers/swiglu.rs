//! The gated feed-forward layer: `w2(silu(w1 x) × w3 x)`.

use tch::Tensor;

use super::{ALIGNMENT, Linear, padded, round_up};
use crate::kernels::pointwise;
use crate::weights::Weights;

pub(crate) struct SwiGlu {
    /// `w1` and `w3` as one product.
    up: Linear,
    down: Linear,
}

impl SwiGlu {
    pub(crate) fn new(weights: &Weights<'_>, width: i64, hidden: i64) -> Self {
        let ups = ["w1.weight", "w3.weight"].map(|name| weights.get(name, &[hidden, width]));
        let (down, hidden) =
            (weights.get("w2.weight", &[width, hidden]), round_up(hidden, ALIGNMENT));
        let up = || Tensor::cat(&ups.map(|up| padded(&up, &[hidden, width])), 0);
        Self {
            up: Linear::unbiased(weights, up),
            down: Linear::unbiased(weights, || padded(&down, &[width, hidden])),
        }
    }

    pub(crate) fn forward(&self, input: &Tensor) -> Tensor {
        let both = self.up.forward(input);
        self.down
            .forward(&pointwise::swiglu(self.up.backend, &both).unwrap_or_else(|| plain(&both)))
    }
}

fn plain(both: &Tensor) -> Tensor {
    let halves = both.chunk(2, 1);
    halves[0].silu() * &halves[1]
}
