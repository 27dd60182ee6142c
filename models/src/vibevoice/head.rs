//! The diffusion head, which turns the language model's state into a frame's latent.

use tch::{Device, Kind, Tensor};

use super::config::Config;
use super::solver::Schedule;
use crate::backend::{Backend, Frozen};
use crate::layers::{Linear, Residual, RmsNorm, SwiGlu};
use crate::probe;
use crate::weights::Weights;

const TIME_WIDTH: i64 = 256;

pub(super) struct Head {
    backend: Backend,
    /// Of each timestep, in f32.
    embedded_times: Frozen,
    /// See [`Schedule::matrix`].
    matrices: Frozen,
    condition: Linear,
    /// Every layer's shift, scale and gate, and the last norm's shift and scale, as one product.
    modulate: Linear,
    widen: Linear,
    layers: Vec<(RmsNorm, SwiGlu)>,
    norm: RmsNorm,
    narrow: Linear,
}

impl Head {
    /// `timesteps` are what the network is told of the schedule's.
    pub(super) fn new(
        weights: &Weights<'_>,
        config: &Config,
        schedule: &Schedule,
        timesteps: &Tensor,
        guidance: f64,
    ) -> Self {
        let (width, latent, backend) =
            (config.language.hidden_size, config.acoustic.vae_dim, weights.backend);
        let (count, epsilon) = (config.head.head_layers, config.head.rms_norm_eps);
        let linear = |name, inputs, outputs| {
            Linear::unpacked(
                weights,
                weights.under(name).get("weight", &[outputs, inputs]),
                Tensor::new(),
            )
        };
        let [first, second] = [(0, TIME_WIDTH), (2, width)].map(|(it, inputs)| {
            weights.exact().get(&format!("t_embedder.mlp.{it}.weight"), &[width, inputs])
        });
        let embedded_times = weights.derive(|| {
            let rates = (Tensor::arange(TIME_WIDTH / 2, (Kind::Float, Device::Cpu))
                * (-2.0 * 1e4f64.ln() / TIME_WIDTH as f64))
                .exp();
            let angles = timesteps.to_kind(Kind::Float).outer(&rates);
            let waves = Tensor::cat(&[angles.cos(), angles.sin()], 1).to(backend.device());
            probe::noted("t_embed", waves.matmul(&first.tr()).silu().matmul(&second.tr()))
        });
        let matrices = (0..schedule.timesteps.len())
            .flat_map(|step| schedule.matrix(step, guidance))
            .flatten();
        let matrices = Vec::from_iter(matrices.map(|weight| weight as f32));

        let owners =
            (0..count).map(|it| (format!("layers.{it}"), 3)).chain([("final_layer".into(), 2)]);
        let modulations = owners.map(|(name, parts)| {
            weights.get(&format!("{name}.adaLN_modulation.1.weight"), &[parts * width, width])
        });
        let modulations: Vec<Tensor> = modulations.collect();
        let layer = |index| {
            let weights = weights.under("layers").under(index);
            let names = ["gate_proj", "up_proj", "down_proj"];
            (
                RmsNorm::new(&weights.under("norm"), width, epsilon),
                SwiGlu::named(&weights.under("ffn"), names, width, config.head.hidden()),
            )
        };
        Self {
            backend,
            embedded_times: embedded_times.into(),
            matrices: weights.derive(|| backend.upload_slice(&matrices).view([-1, 2, 4])).into(),
            condition: linear("cond_proj", width, width),
            modulate: Linear::unbiased(weights, || Tensor::cat(&modulations, 0)),
            widen: linear("noisy_images_proj", latent, width),
            layers: (0..count).map(layer).collect(),
            norm: RmsNorm::without_gains(weights, width, epsilon),
            narrow: linear("final_layer.linear", width, latent),
        }
    }

    /// Of the weights that a frame reads.
    pub(super) fn bytes(&self) -> usize {
        let step = self.layers.iter().map(|(_, mlp)| mlp.bytes()).sum::<usize>();
        self.modulate.bytes() + self.embedded_times.size()[0] as usize * step
    }

    /// Timesteps × rows × all that modulates. It doesn't depend on the latent, so it is done at once.
    pub(super) fn modulations(&self, hidden: &Tensor) -> Tensor {
        let sums = self.condition.forward_few(hidden) + self.embedded_times.unsqueeze(1);
        let all = self.modulate.forward(&sums.silu().to_kind(self.backend.kind).flatten(0, 1));
        all.unflatten(0, [-1, hidden.size()[0]])
    }

    pub(super) fn velocity(&self, latents: &Tensor, modulation: &Tensor) -> Tensor {
        let widened = self.widen.forward_few(latents);
        let parts = modulation.split(widened.size()[1], 1);
        let mut residual = Residual::new(self.backend, widened);
        for ((norm, mlp), [shift, scale, gate]) in self.layers.iter().zip(parts.as_chunks().0) {
            mlp.add_to(&mut residual, norm.modulated([shift, scale]), Some(gate));
            probe::note("head_layer", || residual.value());
        }
        let [.., shift, scale] = &parts[..] else { unreachable!() };
        probe::noted(
            "velocity",
            self.norm.modulated([shift, scale]).project(&mut residual, &self.narrow),
        )
    }

    /// `hidden` is the rows with their prompts, and then without. The noise and the result are f32.
    pub(super) fn sample(&self, hidden: &Tensor, noise: &Tensor) -> Tensor {
        let (modulations, (rows, width)) =
            (self.modulations(hidden), noise.size2().expect("it is rows"));
        // The latent, the last estimate, and the two velocities. A step reads one and writes the other.
        let states = Tensor::zeros([2, 4, rows, width], (Kind::Float, noise.device()));
        states.get(0).get(0).copy_(noise);
        let steps = modulations.size()[0];
        for step in 0..steps {
            let [state, next] = [step, step + 1].map(|it| states.get(it % 2));
            let both = state.narrow(0, 0, 1).expand([2, -1, -1], false).to_dtype(
                self.backend.kind,
                false,
                true,
            );
            let velocities =
                self.velocity(&both.contiguous().flatten(0, 1), &modulations.get(step));
            state.narrow(0, 2, 2).copy_(&velocities.view([2, rows, width]));
            _ = self
                .matrices
                .get(step)
                .mm_out(&next.narrow(0, 0, 2).view([2, -1]), &state.view([4, -1]));
            probe::note("solved", || next.get(0));
        }
        states.get(steps % 2).get(0)
    }
}
