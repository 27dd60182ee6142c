//! Eager against lazy, as the epochs add up.

use super::{grouped, is_floor, rated};
use crate::chart::{Axis, Figure, Plot, Points, Series, Stroke, colour};
use crate::quantity::{Quantity, measured, plausible};
use crate::records::{Record, Row};
use crate::units::counted;

const FEWEST_EPOCHS: f64 = 5.0;
const MOST_EPOCHS: f64 = 1000.0;

struct Cost<'a> {
    row: &'a Row,
    fill_s: Option<f64>,
    epoch_s: f64,
}

impl Cost<'_> {
    fn after(&self, epochs: f64) -> f64 {
        self.fill_s.unwrap_or(0.0) + epochs * self.epoch_s
    }
}

fn epochs_run(record: &Record) -> f64 {
    measured(&record.json, "/workload/epochs").unwrap_or(1.0)
}

fn quickest<'a, 'b>(
    costs: impl Iterator<Item = &'b Cost<'a>>,
    epochs: f64,
) -> Option<&'b Cost<'a>> {
    costs.min_by(|a, b| a.after(epochs).total_cmp(&b.after(epochs)))
}

fn costs(record: &Record) -> Vec<Cost<'_>> {
    let placements = rated(record).filter(|(row, _)| !is_floor(row));
    let costs = placements.filter_map(|(row, rate)| {
        let samples = measured(&row.json, "/rows")? - measured(&row.json, "/errors").unwrap_or(0.0);
        Some(Cost {
            row,
            fill_s: measured(&row.json, "/fill_s"),
            epoch_s: plausible(samples / rate)?,
        })
    });
    costs.collect()
}

/// The best eager and lazy rows, and the epochs after which eager is ahead, if it ever is.
fn crossing(record: &Record) -> Option<(&Row, &Row, Option<f64>)> {
    let costs = costs(record);
    let best = |is_eager| {
        quickest(costs.iter().filter(|it| it.fill_s.is_some() == is_eager), epochs_run(record))
    };
    let (eager, lazy) = (best(true)?, best(false)?);
    Some((eager.row, lazy.row, plausible(eager.fill_s? / (lazy.epoch_s - eager.epoch_s))))
}

pub(crate) fn break_even(record: &Record) -> Option<String> {
    let (Row { name: eager, .. }, Row { name: lazy, .. }, epochs) = crossing(record)?;
    let when = match epochs {
        None => "never overtakes".into(),
        Some(epochs) => format!("takes {} to overtake", counted(epochs as u64 + 1, "epoch")),
    };
    Some(format!("If nothing but loading takes time, {eager} {when} {lazy}."))
}

pub(super) fn total_time(record: &Record) -> Option<Plot> {
    let (costs, (.., crossing)) = (costs(record), crossing(record)?);
    let last = (2.0 * crossing.unwrap_or(0.0)).max(epochs_run(record));
    let last = last.ceil().clamp(FEWEST_EPOCHS, MOST_EPOCHS);
    let modes = grouped(costs.iter().map(|cost| (cost.row.mode(), cost)));
    let best =
        modes.into_iter().filter_map(|(_, costs)| quickest(costs.into_iter(), epochs_run(record)));
    let series = best.enumerate().map(|(index, cost)| Series {
        name: cost.row.name.clone(),
        colour: super::mode_colour(cost.row.mode()).unwrap_or(colour(index)),
        stroke: Stroke::Line,
        points: [0.0, last].map(|epochs| (epochs, cost.after(epochs)).into()).into(),
    });
    let figure = Points {
        x: Axis::new("epochs", Quantity::Count),
        y: Axis::new("total time; less is better", Quantity::Seconds),
        series: series.collect(),
    };
    let note = "Worked out from each mode's measured fill and rate, at its best settings. \
        An eager line starts at its fill.";
    Some(Plot::new("Eager against lazy over the epochs", note, Figure::Points(figure)))
}
