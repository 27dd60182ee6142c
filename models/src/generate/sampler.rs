//! From logits to tokens, on the device.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use crate::options::Options;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Sampler {
    top_k: Option<i64>,
    top_p: f64,
}

impl Sampler {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let (top_k, top_p) = (options.get("top_k")?, options.get("top_p")?.unwrap_or(1.0));
        ensure!(top_k.is_none_or(|count| count > 0), "top_k must be at least 1");
        ensure!(top_p > 0.0 && top_p <= 1.0, "top_p must be above 0, and at most 1");
        Ok(Self { top_k, top_p })
    }

    /// A token for each row, from its temperature and its uniform number, which are both columns.
    /// A row whose temperature is 0 takes its `likeliest`.
    pub(crate) fn draw(
        self,
        logits: &Tensor,
        likeliest: &Tensor,
        temperatures: &Tensor,
        noise: &Tensor,
    ) -> Tensor {
        let count = self.top_k.unwrap_or(i64::MAX).min(logits.size()[1]);
        // Sorting is slow, and only the filters need it.
        let is_filtered = self.top_k.is_some() || self.top_p < 1.0;
        let sorted = is_filtered.then(|| logits.topk(count, 1, true, true));
        let logits = sorted.as_ref().map_or(logits, |(values, _)| values).to_kind(Kind::Float);
        let mut chances = (logits / temperatures.clamp_min(1e-4)).softmax(1, None);
        if self.top_p < 1.0 {
            chances *= (chances.cumsum(1, None) - &chances).lt(self.top_p);
        }
        let totals = chances.cumsum(1, None);
        let is_passed = totals.le_tensor(&(noise * totals.narrow(1, count - 1, 1)));
        let place = is_passed.sum_dim_intlist(1, true, Kind::Int64).clamp_max(count - 1);
        // Rounding can land a draw on a token that has no chance.
        let stands = chances.gather(1, &place, false).gt(0.0).logical_and(&temperatures.gt(0.0));
        let drawn = match &sorted {
            Some((_, tokens)) => tokens.gather(1, &place, false),
            None => place,
        };
        drawn.squeeze_dim(1).where_self(&stands.squeeze_dim(1), likeliest)
    }
}

#[cfg(test)]
mod tests {
    use tch::Device;

    use super::*;

    #[test]
    fn tokens_are_drawn_as_often_as_their_kept_chances_say() {
        let shares = |temperature: f32, top_k, top_p| {
            let logits =
                Tensor::from_slice(&[0.1f32, 0.0, 0.6, 0.3]).log().expand([1000, 4], false);
            let noise = (Tensor::arange(1000, (Kind::Float, Device::Cpu)) + 0.5) / 1000;
            let temperatures = Tensor::from_slice(&[temperature]).expand([1000, 1], false);
            let likeliest = logits.argmax(1, false);
            let sampler = Sampler { top_k, top_p };
            let tokens = sampler.draw(&logits, &likeliest, &temperatures, &noise.unsqueeze(1));
            Vec::<i64>::try_from(tokens.bincount::<Tensor>(None, 4)).unwrap()
        };
        assert_eq!(shares(1.0, None, 1.0), [100, 0, 600, 300]);
        assert_eq!(shares(1.0, Some(2), 1.0), [0, 0, 667, 333]);
        assert_eq!(shares(1.0, None, 0.7), [0, 0, 667, 333]);
        assert_eq!(shares(1.0, None, 0.5), [0, 0, 1000, 0]);
        assert_eq!(shares(0.5, None, 1.0), [22, 0, 782, 196]);
        assert_eq!(shares(0.0, None, 1.0), [0, 0, 1000, 0]);
    }
}
