//! The convolutions that turn a waveform into frames.

use tch::Tensor;

use super::config::Config;
use super::first_layer::FirstLayer;
use super::pack::Pack;
use crate::backend::Backend;
use crate::layers::strided::{Shape, StridedConv};
use crate::layers::{LayerNorm, Residual, gelu};
use crate::weights::Weights;

/// The hops that go through at once. In the base model, the first layer gives 32,768 values for each.
/// On a CPU they should stay in cache.
const CPU_STRETCH: i64 = 64;
const GPU_STRETCH: i64 = 8192;

pub(super) struct Extractor {
    backend: Backend,
    first: FirstLayer,
    later: Vec<StridedConv>,
    /// There is one for each layer, or none if the first has a group norm.
    norms: Vec<LayerNorm>,
    overhang: i64,
}

impl Extractor {
    pub(super) fn new(weights: &Weights<'_>, config: &Config) -> Self {
        let layer = |index: usize| weights.under("conv_layers").under(index);
        let convolution = |index: usize| {
            let shape = Shape {
                inputs: config.conv_dim[index - 1],
                outputs: config.conv_dim[index],
                taps: config.conv_kernel[index],
                stride: config.conv_stride[index],
                has_bias: config.conv_bias,
            };
            StridedConv::new(&layer(index).under("conv"), shape)
        };
        let norm =
            |index| LayerNorm::new(&layer(index).under("layer_norm"), config.conv_dim[index]);
        let layers = config.conv_dim.len();
        Self {
            backend: weights.backend,
            first: FirstLayer::new(&layer(0), config),
            later: (1..layers).map(convolution).collect(),
            norms: (0..layers).filter(|_| !config.has_group_norm()).map(norm).collect(),
            overhang: config.framing().overhang(),
        }
    }

    pub(super) fn stretch(backend: Backend) -> i64 {
        backend.gpu.map_or(CPU_STRETCH, |_| GPU_STRETCH)
    }

    /// The clips' frames, one after another × channels.
    pub(super) fn forward(&self, pack: &Pack) -> Tensor {
        let kernels = self.first.kernels(pack);
        let stretch = Self::stretch(self.backend);
        let starts = (0..pack.hops()).step_by(stretch as usize);
        let convolve = |first: i64| {
            let hops = stretch.min(pack.hops() - first);
            let signal = self.first.forward(pack, &kernels, first, hops + self.overhang);
            self.after_first(signal).narrow(0, 0, hops)
        };
        let all = Tensor::cat(&starts.map(convolve).collect::<Vec<_>>(), 0);
        let whole = pack.places.iter().flat_map(|it| it.first_hop..it.first_hop + it.frames);
        all.index_select(0, &self.backend.upload_slice(&whole.collect::<Vec<_>>()))
    }

    fn after_first(&self, signal: Tensor) -> Tensor {
        let Some((first_norm, norms)) = self.norms.split_first() else {
            return self.later.iter().fold(signal, |signal, conv| conv.forward_with_gelu(&signal));
        };
        let activate =
            |signal, norm| gelu(self.backend, Residual::new(self.backend, signal).normed(norm));
        self.later.iter().zip(norms).fold(activate(signal, first_norm), |signal, (conv, norm)| {
            activate(conv.forward(&signal), norm)
        })
    }
}
