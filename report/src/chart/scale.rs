//! An axis: its range, its ticks and their labels.

use std::ops::Range;

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::prelude::Ranged;

use pipeline_record::Quantity;

#[derive(Clone)]
pub(crate) struct Axis {
    pub(super) title: String,
    pub(super) quantity: Quantity,
    /// Each tick is a multiple of the last. Such an axis takes only values above zero.
    is_doubling: bool,
    /// The least and the greatest value that it must hold, if it has any yet.
    range: Option<[f64; 2]>,
}

impl Axis {
    /// From zero.
    pub(crate) fn new(title: impl Into<String>, quantity: Quantity) -> Self {
        Self { title: title.into(), quantity, is_doubling: false, range: None }
    }

    pub(crate) fn doubling(title: impl Into<String>) -> Self {
        Self { is_doubling: true, ..Self::new(title, Quantity::Count) }
    }

    /// The same axis, made long enough for these values too.
    pub(crate) fn reaching(self, values: impl IntoIterator<Item = f64>) -> Self {
        let widen = |range: Option<[f64; 2]>, value: f64| {
            let [least, most] = range.unwrap_or([value; 2]);
            Some([least.min(value), most.max(value)])
        };
        Self { range: values.into_iter().fold(self.range, widen), ..self }
    }

    pub(super) fn ends(&self) -> impl Iterator<Item = f64> + use<> {
        self.range.into_iter().flatten()
    }

    /// Its range, in about so many steps.
    pub(super) fn scale(&self, steps: i32) -> Scale {
        let [least, most] = self.range.filter(|[_, most]| *most > 0.0).unwrap_or([1.0; 2]);
        let unit = unit(self.quantity, most);
        let steps = f64::from(steps.max(1));
        if self.is_doubling {
            let (first, last) =
                (least.clamp(1.0, most.max(1.0)).log2().floor(), most.log2().ceil());
            let stride = ((last - first) / steps).ceil().max(1.0) as usize;
            let ticks = (first as i32..=last as i32).step_by(stride).map(|it| 2f64.powi(it));
            let range = (first - 0.25).exp2()..(last.max(first) + 0.25).exp2();
            return Scale { range, ticks: ticks.collect(), unit: (1.0, ""), is_log: true };
        }
        let rough = most / unit.0 / steps;
        let power = 10f64.powf(rough.log10().floor());
        let round = [1.0, 2.0, 5.0].into_iter().find(|it| it * power >= rough).unwrap_or(10.0);
        let shortest = if self.quantity == Quantity::Count { 1.0 } else { 0.0 };
        let step = (round * power * unit.0).max(shortest);
        let ticks = (0..=(most / step + 1e-9) as i32).map(|index| f64::from(index) * step);
        Scale { range: 0.0..most, ticks: ticks.collect(), unit, is_log: false }
    }
}

/// The size and the suffix of the unit for an axis that reaches `most`.
fn unit(quantity: Quantity, most: f64) -> (f64, &'static str) {
    match (quantity, most) {
        (Quantity::Seconds, ..1e-3) => (1e-6, " µs"),
        (Quantity::Seconds, ..1.0) => (1e-3, " ms"),
        (Quantity::Seconds, ..600.0) => (1.0, " s"),
        (Quantity::Seconds, ..7200.0) => (60.0, " min"),
        (Quantity::Seconds, _) => (3600.0, " h"),
        (Quantity::Bytes, ..1e9) => (1e6, " MB"),
        (Quantity::Bytes, _) => (1e9, " GB"),
        (Quantity::Share, _) => (0.01, "%"),
        (_, 1e7..) => (1e6, "M"),
        (_, 1e4..) => (1e3, "k"),
        _ => (1.0, ""),
    }
}

#[derive(Clone)]
pub(super) struct Scale {
    range: Range<f64>,
    pub(super) ticks: Vec<f64>,
    unit: (f64, &'static str),
    is_log: bool,
}

impl Scale {
    /// One with no ticks, for what is laid out by hand.
    pub(super) fn pixels(length: i32) -> Self {
        Self { range: 0.0..length.into(), ticks: Vec::new(), unit: (1.0, ""), is_log: false }
    }

    pub(super) fn label(&self, tick: f64) -> String {
        if tick == 0.0 {
            return "0".into();
        }
        let digits = format!("{:.9}", tick / self.unit.0);
        format!("{}{}", digits.trim_end_matches('0').trim_end_matches('.'), self.unit.1)
    }
}

impl Ranged for Scale {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let place = |value: f64| if self.is_log { value.ln() } else { value };
        let (start, end) = (place(self.range.start), place(self.range.end));
        let share = ((place(*value) - start) / (end - start)).clamp(0.0, 1.0);
        from + (share * f64::from(to - from)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_gets_a_few_distinct_ticks_inside_it() {
        let quantities = [Quantity::Count, Quantity::Number, Quantity::Seconds, Quantity::Bytes];
        let axes = quantities.map(|it| Axis::new("", it)).into_iter().chain([Axis::doubling("")]);
        for axis in axes {
            for most in (0..300).map(|step| 1.1f64.powi(step)) {
                let scale = axis.clone().reaching([1.0, most]).scale(6);
                let mut labels: Vec<_> = scale.ticks.iter().map(|&it| scale.label(it)).collect();
                labels.dedup();
                assert!(labels.len() == scale.ticks.len() && (1..=7).contains(&labels.len()));
                assert!(scale.range.end >= most);
                assert!(scale.ticks.iter().all(|&tick| tick <= scale.range.end * 1.000_001));
            }
        }
    }
}
