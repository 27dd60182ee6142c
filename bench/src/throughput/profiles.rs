//! `--random-request-config`: kinds of request, drawn as Python's `random.Random(seed).choices` would.

use anyhow::{Context, Result, ensure};
use pipeline_stage::protocol::Values;
use rand_mt::Mt;

/// The settings of each of `count` requests.
pub(super) fn draw(json: &str, seed: i64, count: usize) -> Result<Vec<Values>> {
    let mut profiles: Vec<Values> = serde_json::from_str(json)
        .context(r#"expected a JSON list such as [{"weight": 1, "width": 64}]"#)?;
    let mut total = 0.0;
    let mut sums = Vec::new();
    for (number, profile) in (1..).zip(&mut profiles) {
        let weight = profile
            .remove("weight")
            .and_then(|weight| weight.as_f64())
            .filter(|weight| *weight >= 0.0);
        total += weight.with_context(|| format!("profile {number} needs a weight of 0 or more"))?;
        sums.push(total);
    }
    ensure!(total > 0.0 && f64::is_finite(total), "the weights must add up to a number above 0");
    let mut random = Random::new(seed);
    let choose = |_| {
        let point = random.fraction() * total;
        profiles[sums.partition_point(|&sum| sum <= point).min(sums.len() - 1)].clone()
    };
    Ok((0..count).map(choose).collect())
}

/// The Mersenne Twister, as Python seeds and reads it.
struct Random(Mt);

impl Random {
    fn new(seed: i64) -> Self {
        let (low, high) = (seed.unsigned_abs() as u32, (seed.unsigned_abs() >> 32) as u32);
        Self(Mt::new_with_key(if high == 0 { vec![low] } else { vec![low, high] }))
    }

    fn fraction(&mut self) -> f64 {
        let (high, low) = (self.0.next_u32() >> 5, self.0.next_u32() >> 6);
        (u64::from(high) << 26 | u64::from(low)) as f64 / (1u64 << 53) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generator_is_pythons_and_weights_are_checked() {
        assert_eq!(Random::new(42).fraction(), 0.6394267984578837);
        let drawn = draw(r#"[{"weight": 0, "a": 1}, {"weight": 2}, {"weight": 0, "a": 1}]"#, 1, 99);
        assert!(drawn.unwrap().iter().all(Values::is_empty));
        for json in ["", "{}", "[]", "[1]", "[{}]", r#"[{"weight": 0}]"#, r#"[{"weight": -1}]"#] {
            assert!(draw(json, 0, 1).is_err(), "{json}");
        }
    }
}
