//! How time shifts, scales and gates the DiT's layers. It depends on nothing else, so it is
//! worked out once for each step, in f32, and its weights are not kept.

use tch::{Device, Kind, Tensor};

use super::config::Config;
use crate::probe;
use crate::weights::Weights;

const FASTEST: f64 = 1000.0;
const BASE: f64 = 10_000.0;

/// Times × layers × attention and MLP × shift, scale and gate × width.
pub(super) fn table(weights: &Weights<'_>, config: &Config, times: &[f32]) -> Tensor {
    let (weights, width, rank) = (weights.exact(), config.dit().width, config.adaln_rank);
    let shapes = [(0, width, config.timestep_embed_dim), (2, width, width), (4, 3 * width, width)];
    let [first, second, third] = shapes.map(|(index, outputs, inputs)| {
        weights.get(&format!("cond_module.{index}.weight"), &[outputs, inputs])
    });
    let times_by = |rows: Tensor, matrix: &Tensor| rows.matmul(&matrix.tr());
    let shared = weights.derive(|| {
        let embedded = embed(times, config.timestep_embed_dim).to(weights.backend.device());
        let hidden = times_by(probe::noted("time_embedding", embedded), &first).silu();
        probe::noted("cond_module", times_by(times_by(hidden, &second).silu(), &third))
    });

    let mut parts = Vec::new();
    for (layer, site) in (0..config.dit().layers).flat_map(|it| [(it, "attention"), (it, "mlp")]) {
        let weights = weights.under(format_args!("blocks.{layer}.{site}_adaln"));
        for (index, part) in (0..).zip(["shift", "scale", "gate"]) {
            let down = weights.get(&format!("{part}_down.weight"), &[rank, width]);
            let up = weights.get(&format!("{part}_up.weight"), &[width, rank]);
            let bias = weights.get(&format!("{part}_up.bias"), &[width]);
            parts.push(weights.derive(|| {
                let start = shared.narrow(1, index * width, width);
                let value = times_by(times_by(start.silu(), &down), &up) + bias + start;
                match part {
                    "scale" => value + 1,
                    "gate" => value.tanh(),
                    _ => value,
                }
            }));
        }
    }
    weights.derive(|| Tensor::stack(&parts, 1).unflatten(1, [-1, 2, 3]))
}

fn embed(times: &[f32], width: i64) -> Tensor {
    let indices = Tensor::arange(width / 2, (Kind::Double, Device::Cpu));
    let rates = (indices * (-2.0 * BASE.ln() / width as f64)).exp() * FASTEST;
    let angles = Tensor::from_slice(times).to_kind(Kind::Double).outer(&rates);
    Tensor::cat(&[angles.cos(), angles.sin()], 1).to_kind(Kind::Float)
}
