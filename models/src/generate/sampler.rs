//! From logits to tokens, on the device.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use crate::options::Options;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Sampler {
    /// Zero is greedy.
    temperature: f64,
    top_k: Option<i64>,
    top_p: f64,
}

impl Sampler {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let temperature = options.get("temperature")?.unwrap_or(0.0);
        let (top_k, top_p) = (options.get("top_k")?, options.get("top_p")?.unwrap_or(1.0));
        ensure!((0.0..=100.0).contains(&temperature), "the temperature must be from 0 to 100");
        ensure!(top_k.is_none_or(|count| count > 0), "top_k must be at least 1");
        ensure!(top_p > 0.0 && top_p <= 1.0, "top_p must be above 0, and at most 1");
        Ok(Self { temperature, top_k, top_p })
    }

    pub(super) fn is_greedy(self) -> bool {
        self.temperature < 1e-4
    }

    /// `noise` is a column of uniform numbers, and 0 takes the likeliest token.
    pub(super) fn draw(self, logits: &Tensor, noise: &Tensor) -> Tensor {
        let count = self.top_k.unwrap_or(i64::MAX).min(logits.size()[1]);
        let (sorted, tokens) = logits.topk(count, 1, true, true);
        let chances = (sorted.to_kind(Kind::Float) / self.temperature).softmax(1, None);
        let is_kept = (chances.cumsum(1, None) - &chances).lt(self.top_p);
        let totals = (chances * is_kept).cumsum(1, None);
        let is_passed = totals.lt_tensor(&(noise * totals.narrow(1, count - 1, 1)));
        let rank = is_passed.sum_dim_intlist(1, true, Kind::Int64).clamp_max(count - 1);
        tokens.gather(1, &rank, false).squeeze_dim(1)
    }
}

#[cfg(test)]
mod tests {
    use tch::Device;

    use super::*;

    #[test]
    fn tokens_are_drawn_as_often_as_their_kept_chances_say() {
        let shares = |temperature, top_k, top_p| {
            let logits =
                Tensor::from_slice(&[0.1f32, 0.0, 0.6, 0.3]).log().expand([1000, 4], false);
            let noise = (Tensor::arange(1000, (Kind::Float, Device::Cpu)) + 0.5) / 1000;
            let tokens = Sampler { temperature, top_k, top_p }.draw(&logits, &noise.unsqueeze(1));
            Vec::<i64>::try_from(tokens.bincount::<Tensor>(None, 4)).unwrap()
        };
        assert_eq!(shares(1.0, None, 1.0), [100, 0, 600, 300]);
        assert_eq!(shares(1.0, Some(2), 1.0), [0, 0, 667, 333]);
        assert_eq!(shares(1.0, None, 0.7), [0, 0, 667, 333]);
        assert_eq!(shares(1.0, None, 0.5), [0, 0, 1000, 0]);
        assert_eq!(shares(0.5, None, 1.0), [22, 0, 783, 195]);
    }
}
