//! The convolution that hears the waveform, with its group norm if it has one.
//!
//! That norm gives each channel a mean of 0 and a variance of 1 over a whole clip. A channel is
//! linear in its few taps, so its statistics follow from their means and covariances. The norm is
//! thus folded into a kernel for each clip, and the network's largest tensor is written only once.

use tch::{Kind, Tensor};

use super::config::{Config, EPSILON};
use super::pack::{Pack, Place};
use crate::backend::{Backend, Frozen};
use crate::kernels::waveform::{self, Shape};
use crate::layers::gelu;
use crate::weights::Weights;

struct GroupNorm {
    scale: Frozen,
    shift: Frozen,
}

/// Its parameters are all in f32.
pub(super) struct FirstLayer {
    backend: Backend,
    shape: Shape,
    /// Taps and then the bias × channels.
    kernel: Frozen,
    norm: Option<GroupNorm>,
}

impl FirstLayer {
    pub(super) fn new(layer: &Weights<'_>, config: &Config) -> Self {
        let (taps, stride) = (config.conv_kernel[0], config.conv_stride[0]);
        let channels = config.conv_dim[0];
        let weights = layer.exact();
        let weight = weights.get("conv.weight", &[channels, 1, taps]);
        let bias = config.conv_bias.then(|| weights.get("conv.bias", &[channels]));
        let kernel = weights.derive(|| {
            let bias = bias.unwrap_or_else(|| weights.backend.zeros(&[channels]));
            Tensor::cat(&[weight.squeeze_dim(1).tr(), bias.unsqueeze(0)], 0).contiguous()
        });
        let norm = config.has_group_norm().then(|| GroupNorm {
            scale: weights.get("layer_norm.weight", &[channels]).into(),
            shift: weights.get("layer_norm.bias", &[channels]).into(),
        });
        let shape = Shape { taps, stride, steps: config.framing().hop / stride, channels };
        Self { backend: layer.backend, shape, kernel: kernel.into(), norm }
    }

    /// Clips × taps and then the bias × channels.
    pub(super) fn kernels(&self, pack: &Pack) -> Tensor {
        let Some(GroupNorm { scale, shift }) = &self.norm else {
            return self.kernel.repeat([pack.places.len() as i64, 1, 1]);
        };
        // The norm takes away the convolution's own bias.
        let taps = self.kernel.narrow(0, 0, self.shape.taps).to_kind(Kind::Double);
        let (means, covariances) = self.moments(pack);
        let variances = (covariances.matmul(&taps) * &taps).sum_dim_intlist(1, true, None);
        let gains = (variances.clamp_min(0.0) + EPSILON).rsqrt() * &**scale;
        let biases = &**shift - means.matmul(&taps) * &gains;
        Tensor::cat(&[taps * gains, biases], 1).to_kind(Kind::Float).contiguous()
    }

    /// Of each clip's taps: clips × 1 × taps, and clips × taps × taps. They are in f64, since a
    /// channel may keep very little of the signal's variance.
    fn moments(&self, pack: &Pack) -> (Tensor, Tensor) {
        let Shape { taps, stride, steps, .. } = self.shape;
        let (hops, clips) = (pack.hops(), pack.places.len() as i64);
        let up_to = |count| Tensor::arange(count, (Kind::Int64, self.backend.device()));
        let steps_of = |place: &Place| (place.samples - taps) / stride + 1;
        let steps_left: Vec<i64> = (pack.places.iter())
            .flat_map(|place| (0..place.hops).map(move |hop| steps_of(place) - hop * steps))
            .collect();
        let is_own = up_to(steps).lt_tensor(&self.backend.upload_slice(&steps_left).unsqueeze(1));
        let heard = self.windows(&pack.samples, hops) * is_own.to_kind(Kind::Double).unsqueeze(2);

        // A product adds up each clip's hops in a fixed order, which a scatter would not.
        let counts: Vec<f64> = pack.places.iter().map(|place| steps_of(place) as f64).collect();
        let is_member = up_to(clips).unsqueeze(1).eq_tensor(&pack.owners.narrow(0, 0, hops));
        let shares = is_member / self.backend.upload_slice(&counts).unsqueeze(1);
        let means = shares.mm(&heard.sum_dim_intlist(1, false, None)).unsqueeze(1);
        let products = shares.mm(&heard.transpose(1, 2).bmm(&heard).flatten(1, 2));
        let covariances = products.view([clips, taps, taps]) - means.transpose(1, 2) * &means;
        (means, covariances)
    }

    /// A view of the first hops: hops × steps × taps.
    fn windows(&self, samples: &Tensor, hops: i64) -> Tensor {
        let Shape { taps, stride, steps, .. } = self.shape;
        samples.unfold(0, taps, stride).narrow(0, 0, hops * steps).unflatten(0, [hops, steps])
    }

    /// Steps × channels, for some of the hops. The GELU is included if the norm is.
    pub(super) fn forward(&self, pack: &Pack, kernels: &Tensor, first: i64, hops: i64) -> Tensor {
        let Shape { taps, stride, steps, .. } = self.shape;
        let applies_gelu = self.norm.is_some();
        let samples =
            pack.samples.narrow(0, first * steps * stride, (hops * steps - 1) * stride + taps);
        let owners = pack.owners.narrow(0, first, hops);
        let fused = waveform::convolve(
            self.backend,
            self.shape,
            [&samples, &owners, kernels],
            applies_gelu,
        );
        fused.unwrap_or_else(|| {
            let with_ones = self.windows(&samples, hops).pad([0, 1], "constant", 1.0);
            let out = with_ones.bmm(&kernels.index_select(0, &owners));
            let out = out.flatten(0, 1).to_kind(self.backend.kind);
            if applies_gelu { gelu(self.backend, out) } else { out }
        })
    }
}
