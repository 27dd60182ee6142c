//! Types that check a setting's value, whether it comes from a flag, a file or Python.

use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use pipeline_audio::Channel;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The most rows in a model's batch.
pub(crate) const MAX_BATCH: usize = 1 << 14;

/// Declares a wrapper that clap and serde both make with one function from `&str` to a `Result`.
#[macro_export]
macro_rules! setting {
    ($(#[$attribute:meta])* $visibility:vis $name:ident($inner:ty) = $parse:expr) => {
        $(#[$attribute])*
        #[derive(Debug, Clone, PartialEq)]
        $visibility struct $name(pub $inner);

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> std::result::Result<Self, String> {
                $parse(text).map(Self).map_err(|cause| cause.to_string())
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D>(value: D) -> std::result::Result<Self, D::Error>
            where
                D: serde::Deserializer<'de>,
            {
                let text: String = serde::Deserialize::deserialize(value)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

/// Clap's parser for a type that serde reads by these names, which help and completions then list.
pub fn one_of<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    names: impl IntoIterator<Item = &'static str>,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names).try_map(|name| serde_json::from_value(name.into()))
}

/// A whole number from `MIN` to `MAX`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Count<const MAX: usize, const MIN: usize = 1>(pub usize);

/// The rows in a model's batch.
pub type BatchSize = Count<MAX_BATCH>;
/// A model's replicas.
pub type Copies = Count<64>;
/// A model's streams. An async stage has one for each call that is under way.
pub type Streams = Count<1024>;
/// A number of threads.
pub type Threads = Count<1024>;
/// A number of workers, which may be none.
pub type WorkerCount = Count<256, 0>;

impl<const MAX: usize, const MIN: usize> FromStr for Count<MAX, MIN> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = text.trim().parse().ok().filter(|count| (MIN..=MAX).contains(count));
        count.map(Self).ok_or_else(|| format!("expected a whole number from {MIN} to {MAX}"))
    }
}

impl<const MAX: usize, const MIN: usize> TryFrom<String> for Count<MAX, MIN> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl<const MAX: usize, const MIN: usize> From<Count<MAX, MIN>> for usize {
    fn from(count: Count<MAX, MIN>) -> Self {
        count.0
    }
}

setting!(
    /// A number above 0.
    #[derive(Copy)]
    pub Positive(f64) = parse_positive
);
setting!(
    /// A time in seconds, which is also what a bare number is.
    #[derive(Copy)]
    pub Time(f64) = parse_time
);
setting!(
    /// A time in seconds. A bare number is milliseconds.
    #[derive(Copy)]
    pub Latency(f64) = parse_latency
);
setting!(
    /// A size in bytes.
    #[derive(Copy)]
    pub Size(u64) = parse_size
);
setting!(
    /// A rate in bytes a second.
    #[derive(Copy)]
    pub Rate(f64) = parse_rate
);
setting!(
    /// Text that is not blank.
    pub Text(String) = parse_text
);
setting!(
    /// `mean`, or a channel's number.
    #[derive(Copy)]
    pub ChannelName(Channel) = parse_channel
);

fn parse_positive(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (1e-9..=1e15).contains(number));
    number.ok_or("expected a number above 0")
}

fn parse_time(text: &str) -> Result<f64, &'static str> {
    let units = [("ms", 1e-3), ("us", 1e-6), ("s", 1.0), ("min", 60.0), ("m", 60.0), ("h", 3600.0)];
    let split = |&(name, unit): &(&str, f64)| Some((text.trim().strip_suffix(name)?, unit));
    let (number, unit) = units.iter().find_map(split).unwrap_or((text, 1.0));
    let seconds = parse_positive(number).ok().map(|number| number * unit);
    seconds.filter(|&seconds| seconds <= 1e7).ok_or("expected a time such as 250ms, 60s, 5m or 1h")
}

fn parse_latency(text: &str) -> Result<f64, &'static str> {
    parse_positive(text).map(|milliseconds| milliseconds * 1e-3).or_else(|_| parse_time(text))
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000.0), |prefix| (prefix, 1024f64));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number > 0.0 => Ok((number * base.powi(power as i32)) as u64),
        _ => Err("expected a size such as 500MB or 8GiB"),
    }
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let text = text.trim().trim_end_matches("/s");
    let bits = ["bit", "bps", "b"].into_iter().find_map(|unit| text.strip_suffix(unit));
    // `10Gb` is bits, but one who types `10gb` makes nothing of case.
    let bits =
        bits.filter(|rest| text.len() > rest.len() + 1 || rest.ends_with(char::is_uppercase));
    let rate = parse_size(bits.unwrap_or(text)).ok().filter(|&rate| rate > 0);
    let rate = rate.map(|rate| rate as f64 / if bits.is_some() { 8.0 } else { 1.0 });
    rate.ok_or("expected a rate such as 500MB or 10Gbit, for each second")
}

fn parse_text(text: &str) -> Result<String, &'static str> {
    (!text.trim().is_empty()).then(|| text.into()).ok_or("expected something to say")
}

fn parse_channel(text: &str) -> Result<Channel, &'static str> {
    if text == "mean" {
        return Ok(Channel::Mean);
    }
    text.parse().map(Channel::Index).map_err(|_| "expected `mean`, or a channel's number from 0")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        let sizes = ["500MB", "1.5 g", "2KiB", "77"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [500_000_000, 1_500_000_000, 2048, 77]);
        for bad in ["", "0", "-1GB", "1XB", "GB", "1e3", "NaN"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn times_and_rates_take_their_units() {
        for n in (1..5000).step_by(37).map(f64::from) {
            let time = |unit| parse_time(&format!("{n}{unit}")).unwrap();
            assert_eq!(
                ["", " s", "m", "min", "ms"].map(time),
                [n, n, n * 60.0, n * 60.0, n * 1e-3]
            );
            assert_eq!(
                ["", "ms"].map(|unit| parse_latency(&format!("{n}{unit}"))),
                [Ok(n * 1e-3); 2]
            );
            let rate = |unit| parse_rate(&format!("{n}{unit}")).unwrap() / 1e6;
            assert_eq!(["MB", "mb", " MB/s"].map(rate), [n; 3]);
            assert_eq!(["Mbit", "Mbps", "Mb/s"].map(rate), [n / 8.0; 3]);
        }
        for bad in ["", "0", "-1s", "s", "NaN", "infs", "1e99h", "1 day", "bit"] {
            assert!(parse_time(bad).is_err() && parse_rate(bad).is_err(), "{bad}");
        }
    }
}
