//! The stages of a codec in the style of DAC: three residual units, and a change of rate.

use tch::Tensor;

use super::conv::{Conv, Convolved, Convs, Snake};
use crate::probe;

pub(crate) const TAPS: i64 = 7;
const DILATIONS: [i64; 3] = [1, 3, 9];
/// How many samples to each side a stage's units see.
pub(crate) const UNITS_REACH: i64 = TAPS / 2 * (DILATIONS[0] + DILATIONS[1] + DILATIONS[2]);

struct Unit {
    snakes: [Snake; 2],
    wide: Conv,
    narrow: Conv,
}

impl Unit {
    fn new(convs: &Convs<'_>, channels: i64, dilation: i64) -> Self {
        let part = |index: i64| convs.under("block").under(index);
        Self {
            snakes: [0, 2].map(|index| Snake::new(&part(index).0, channels)),
            wide: Conv::new(&part(1), [channels; 2], TAPS, dilation),
            narrow: Conv::new(&part(3), [channels; 2], 1, 1),
        }
    }

    fn forward(&self, input: Convolved) -> Convolved {
        let (mut hidden, skip) = self.snakes[0].forward_keeping(input);
        hidden = self.snakes[1].forward(self.wide.forward(&hidden));
        self.narrow.forward(&hidden).plus(skip).noted("unit")
    }
}

pub(crate) struct Stage {
    units: [Unit; 3],
    snake: Snake,
    resample: Conv,
}

impl Stage {
    /// It halves the channels. `parts` number its units in the checkpoint.
    pub(crate) fn up(convs: &Convs<'_>, channels: i64, rate: i64, parts: [i64; 3]) -> Self {
        let part = |index| convs.under("block").under(index);
        Self {
            snake: Snake::new(&part(0).0, channels),
            resample: Conv::up(&part(1), [channels, channels / 2], rate),
            units: [0, 1, 2].map(|it| Unit::new(&part(parts[it]), channels / 2, DILATIONS[it])),
        }
    }

    /// It doubles the channels.
    pub(crate) fn down(convs: &Convs<'_>, channels: i64, rate: i64) -> Self {
        let part = |index| convs.under("block").under(index);
        Self {
            units: [0, 1, 2].map(|it| Unit::new(&part(it), channels, DILATIONS[it])),
            snake: Snake::new(&part(3).0, channels),
            resample: Conv::down(&part(4), [channels, 2 * channels], rate),
        }
    }

    fn upsample(&self, input: Convolved) -> Convolved {
        self.refine(self.change_rate(input))
    }

    fn downsample(&self, input: Convolved) -> Convolved {
        self.change_rate(self.refine(input))
    }

    fn refine(&self, input: Convolved) -> Convolved {
        self.units.iter().fold(input, |signal, unit| unit.forward(signal))
    }

    fn change_rate(&self, input: Convolved) -> Convolved {
        self.resample.forward(&probe::noted("snake", self.snake.forward(input))).noted("resampled")
    }
}

/// An encoder or a decoder.
pub(crate) struct Half {
    pub(crate) first: Conv,
    pub(crate) stages: Vec<Stage>,
    pub(crate) snake: Snake,
    pub(crate) last: Conv,
}

impl Half {
    /// Samples × 1, in f32.
    pub(crate) fn decode(&self, input: &Tensor) -> Tensor {
        self.finish(self.through_stages(input, Stage::upsample)).noted("last").value().tanh()
    }

    /// An encoder, up to its last snake.
    pub(crate) fn downsample(&self, wave: &Tensor) -> Convolved {
        self.through_stages(wave, Stage::downsample)
    }

    pub(crate) fn finish(&self, signal: Convolved) -> Convolved {
        self.last.forward(&self.snake.forward(signal))
    }

    fn through_stages(&self, input: &Tensor, run: fn(&Stage, Convolved) -> Convolved) -> Convolved {
        let start = self.first.forward(input).noted("stage");
        self.stages.iter().fold(start, |signal, stage| run(stage, signal).noted("stage"))
    }
}
