//! The stages of a codec in the style of DAC: three residual units, and a change of rate.

use super::conv::{Conv, Convolved, Snake};
use crate::probe;
use crate::weights::Weights;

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
    fn new(weights: &Weights<'_>, channels: i64, dilation: i64) -> Self {
        let part = |index: i64| weights.under("block").under(index);
        Self {
            snakes: [0, 2].map(|index| Snake::new(&part(index), channels)),
            wide: Conv::new(&part(1), [channels; 2], TAPS, dilation),
            narrow: Conv::new(&part(3), [channels; 2], 1, 1),
        }
    }

    fn forward<'a>(&'a self, input: Convolved<'a>) -> Convolved<'a> {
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
    pub(crate) fn up(weights: &Weights<'_>, channels: i64, rate: i64, parts: [i64; 3]) -> Self {
        let part = |index| weights.under("block").under(index);
        Self {
            snake: Snake::new(&part(0), channels),
            resample: Conv::up(&part(1), [channels, channels / 2], rate),
            units: [0, 1, 2].map(|it| Unit::new(&part(parts[it]), channels / 2, DILATIONS[it])),
        }
    }

    /// It doubles the channels.
    pub(crate) fn down(weights: &Weights<'_>, channels: i64, rate: i64) -> Self {
        let part = |index| weights.under("block").under(index);
        Self {
            units: [0, 1, 2].map(|it| Unit::new(&part(it), channels, DILATIONS[it])),
            snake: Snake::new(&part(3), channels),
            resample: Conv::down(&part(4), [channels, 2 * channels], rate),
        }
    }

    pub(crate) fn upsample<'a>(&'a self, input: Convolved<'a>) -> Convolved<'a> {
        self.refine(self.change_rate(input))
    }

    pub(crate) fn downsample<'a>(&'a self, input: Convolved<'a>) -> Convolved<'a> {
        self.change_rate(self.refine(input))
    }

    fn refine<'a>(&'a self, input: Convolved<'a>) -> Convolved<'a> {
        self.units.iter().fold(input, |signal, unit| unit.forward(signal))
    }

    fn change_rate(&self, input: Convolved<'_>) -> Convolved<'_> {
        self.resample.forward(&probe::noted("snake", self.snake.forward(input))).noted("resampled")
    }
}
