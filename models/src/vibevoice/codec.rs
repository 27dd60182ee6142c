//! The three causal networks between samples and latents: two encoders and a decoder.

use tch::Tensor;

use super::config;
use crate::backend::Backend;
use crate::layers::Residual;
use crate::layers::streaming::{MixerBlock, Past, WindowConv};
use crate::probe;
use crate::weights::Weights;

const TAPS: i64 = 7;

pub(super) struct Codec {
    backend: Backend,
    stages: Vec<(WindowConv, Vec<MixerBlock>)>,
    last: WindowConv,
    outputs: i64,
}

impl Codec {
    pub(super) fn encoder(weights: &Weights<'_>, config: &config::Codec) -> Self {
        let width = |stage: usize| config.encoder_n_filters << stage;
        let resample = |stage: usize| {
            let weights = weights.under(format_args!("downsample_layers.{stage}.0.conv.conv"));
            let conv = match stage
                .checked_sub(1)
                .and_then(|before| config.encoder_ratios.iter().nth_back(before))
            {
                None => WindowConv::new(&weights, [1, width(0)], TAPS, 1),
                Some(&rate) => {
                    WindowConv::new(&weights, [width(stage - 1), width(stage)], 2 * rate, rate)
                }
            };
            (conv, width(stage))
        };
        Self::new(weights, config, &config.encoder_depths(), resample, config.vae_dim)
    }

    pub(super) fn decoder(weights: &Weights<'_>, config: &config::Codec) -> Self {
        let ratios = config.decoder_ratios();
        let width = |stage: usize| config.decoder_filters() << (ratios.len() - stage);
        let resample = |stage: usize| {
            let weights = weights.under(format_args!("upsample_layers.{stage}.0"));
            let conv = match stage.checked_sub(1) {
                None => WindowConv::new(
                    &weights.under("conv.conv"),
                    [config.vae_dim, width(0)],
                    TAPS,
                    1,
                ),
                Some(before) => WindowConv::up(
                    &weights.under("convtr.convtr"),
                    [width(before), width(stage)],
                    ratios[before],
                ),
            };
            (conv, width(stage))
        };
        Self::new(weights, config, &config.decoder_depths(), resample, 1)
    }

    /// `resample` gives a stage's convolution, and its width.
    fn new(
        weights: &Weights<'_>,
        config: &config::Codec,
        depths: &[i64],
        resample: impl Fn(usize) -> (WindowConv, i64),
        outputs: i64,
    ) -> Self {
        let (mut stages, mut channels) = (Vec::new(), 0);
        for (stage, &depth) in depths.iter().enumerate() {
            let (conv, width) = resample(stage);
            let block = |it| {
                MixerBlock::new(
                    &weights.under("stages").under(stage).under(it),
                    width,
                    config.layernorm_eps,
                )
            };
            stages.push((conv, (0..depth).map(block).collect()));
            channels = width;
        }
        let last = WindowConv::new(&weights.under("head.conv.conv"), [channels, outputs], TAPS, 1);
        Self { backend: weights.backend, stages, last, outputs }
    }

    pub(super) fn bytes(&self) -> usize {
        let stage = |(conv, blocks): &(WindowConv, Vec<MixerBlock>)| {
            conv.bytes() + blocks.iter().map(MixerBlock::bytes).sum::<usize>()
        };
        self.stages.iter().map(stage).sum::<usize>() + self.last.bytes()
    }

    /// What each convolution remembers, for `slots` signals.
    pub(super) fn pasts(&self, slots: i64) -> Vec<Tensor> {
        let shapes = self.stages.iter().flat_map(|(conv, blocks)| {
            [conv.past_shape()].into_iter().chain(blocks.iter().map(MixerBlock::past_shape))
        });
        let past = |[steps, width]: [i64; 2]| self.backend.zeros(&[slots, 2, steps, width]);
        shapes.chain([self.last.past_shape()]).map(past).collect()
    }

    /// One whole signal, as steps × channels.
    pub(super) fn whole(&self, input: &Tensor) -> Tensor {
        self.forward(input, std::iter::empty())
    }

    /// The next piece of the first slots' signals, one after another.
    pub(super) fn next(&self, input: &Tensor, pasts: &[Tensor], phases: &Tensor) -> Tensor {
        let past = |all: &Tensor| Past {
            steps: all.narrow(0, 0, phases.size()[0]),
            phases: phases.shallow_clone(),
        };
        self.forward(input, pasts.iter().map(past))
    }

    fn forward(&self, input: &Tensor, mut pasts: impl Iterator<Item = Past>) -> Tensor {
        let missing = self.stages[0].0.past_shape()[1] - input.size()[1];
        let input = input.to_kind(self.backend.kind);
        let input =
            if missing > 0 { input.constant_pad_nd([0, missing]) } else { input.contiguous() };
        let mut signal = Residual::new(self.backend, input);
        for (conv, blocks) in &self.stages {
            signal = conv.forward(&signal, pasts.next().as_ref());
            probe::note("resample", || signal.value());
            signal = blocks
                .iter()
                .fold(signal, |signal, block| block.forward(&signal, pasts.next().as_ref()));
            probe::note("stage", || signal.value());
        }
        self.last.forward(&signal, pasts.next().as_ref()).value().narrow(1, 0, self.outputs)
    }
}
