//! Eager against lazy, as the epochs add up.

use pipeline_record::statistics::plausible;
use pipeline_record::units::counted;
use pipeline_record::{Plot, Quantity, Record, RowView};

use super::sheet::{Sheet, grouped};
use crate::chart::{Axis, Chart, Figure, Points, Series, Stroke};

const FEWEST_EPOCHS: f64 = 5.0;
const MOST_EPOCHS: f64 = 1000.0;

#[derive(Clone, Copy)]
struct Cost<'a> {
    view: &'a RowView<'a>,
    fill_s: Option<f64>,
    epoch_s: f64,
}

impl<'a> Cost<'a> {
    fn of(view: &'a RowView<'a>) -> Option<Self> {
        let epoch_s = plausible(view.row.samples() as f64 / view.rate()?)?;
        (!view.row.is_bound).then_some(Self { view, fill_s: view.measured("fill_s"), epoch_s })
    }

    fn after(&self, epochs: f64) -> f64 {
        self.fill_s.unwrap_or(0.0) + epochs * self.epoch_s
    }

    fn epochs_run(&self) -> f64 {
        self.view.row.epochs.unwrap_or(1) as f64
    }
}

fn quickest<'a>(costs: impl Iterator<Item = Cost<'a>>) -> Option<Cost<'a>> {
    costs.min_by(|a, b| a.after(a.epochs_run()).total_cmp(&b.after(b.epochs_run())))
}

/// The best eager and lazy results, and the epochs after which eager is ahead, if it ever is.
fn crossing<'a>(views: &'a [RowView<'a>]) -> Option<(Cost<'a>, Cost<'a>, Option<f64>)> {
    let costs = || views.iter().filter_map(Cost::of);
    let eager = quickest(costs().filter(|cost| cost.fill_s.is_some()))?;
    let lazy = quickest(costs().filter(|cost| cost.fill_s.is_none()))?;
    Some((eager, lazy, plausible(eager.fill_s? / (lazy.epoch_s - eager.epoch_s))))
}

/// The point of the plot in a sentence, for a record that has that plot.
pub(crate) fn break_even(record: &Record) -> Option<String> {
    let views = record.description.plots.contains(&Plot::Epochs).then(|| record.views())?;
    let (eager, lazy, epochs) = crossing(&views)?;
    let when = match epochs {
        None => "never overtakes".into(),
        Some(epochs) => format!("takes {} to overtake", counted(epochs as u64 + 1, "epoch")),
    };
    Some(format!(
        "If nothing but loading takes time, {} {when} {}.",
        eager.view.row.name, lazy.view.row.name
    ))
}

pub(super) fn total_time(sheet: &Sheet) -> Option<Chart> {
    let (eager, _, crossing) = crossing(&sheet.views)?;
    let last = (2.0 * crossing.unwrap_or(0.0)).max(eager.epochs_run());
    let last = last.ceil().clamp(FEWEST_EPOCHS, MOST_EPOCHS);
    let modes = grouped(sheet.views.iter().filter_map(Cost::of), |cost| cost.view.row.mode.clone());
    let series =
        modes.into_iter().filter_map(|(_, costs)| quickest(costs.into_iter())).map(|cost| Series {
            name: cost.view.row.name.clone(),
            colour: sheet.colour_of(cost.view),
            stroke: Stroke::Line,
            points: [0.0, last].map(|epochs| (epochs, cost.after(epochs)).into()).into(),
        });
    let x = Axis::new("epochs", Quantity::Count);
    let y = Axis::new("total time; less is better", Quantity::Seconds);
    let note = "Worked out from each mode's measured fill and rate, at its best settings. \
        An eager line starts at its fill.";
    let figure = Figure::Points(Points::new(x, y, series.collect()));
    Some(Chart::new("Eager against lazy over the epochs", note, figure))
}
