//! Rotary positions, which turn each pair of neighbouring values in a head.

use tch::{Device, Kind, Tensor};

/// Positions × pairs × cosine and sine, in f32 as models are trained. `pitch` is the width with
/// its padding.
pub(crate) fn turns(base: f64, [width, pitch]: [i64; 2], positions: i64) -> Tensor {
    let up_to = |end| Tensor::arange(end, (Kind::Float, Device::Cpu));
    let rates = Tensor::pow_scalar(base, &(up_to(pitch / 2) * 2 / width)).reciprocal();
    let angles = up_to(positions).outer(&rates);
    Tensor::stack(&[angles.cos(), angles.sin()], 2)
}

/// In place, in f32. The turns must broadcast over the pairs of `heads`' last axis.
pub(crate) fn rotate(heads: &Tensor, turns: &Tensor) {
    let mut pairs = heads.unflatten(-1, [-1, 2]).view_as_complex();
    pairs *= turns.view_as_complex();
}
