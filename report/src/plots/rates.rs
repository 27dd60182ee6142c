//! Throughput: result by result, and against what it costs.

use pipeline_record::statistics::quantile;
use pipeline_record::units::counted;
use pipeline_record::{Curve, Quantity, RowView, Status};

use super::sheet::{Sheet, grouped};
use crate::chart::{Axis, Bar, Bars, Chart, Figure, Point, Points, Series, Stroke, tint};

const WHISKERS: &str = "Whiskers run from the 10th to the 90th percentile of trials.";

fn rate_axis(sheet: &Sheet) -> Axis {
    Axis::new(format!("{}; more is better", sheet.record.description.rate.unit), Quantity::Number)
}

fn whisker(view: &RowView) -> Option<(f64, f64)> {
    let rates = view.trial_rates();
    quantile(&rates, 0.1).zip(quantile(&rates, 0.9)).filter(|_| rates.len() > 1)
}

fn has_fill(view: &RowView) -> bool {
    view.measured("samples_per_s_with_fill").is_some()
}

/// An eager result has two, since its replay alone would flatter it.
fn bars_of(sheet: &Sheet, view: &RowView) -> Vec<Bar> {
    let name = &view.row.name;
    let Some((rate, with_fill)) = view.rate().zip(view.judged_rate()) else {
        let label = if view.row.status == Status::Oom { "out of memory" } else { "failed" };
        return vec![Bar::new(name, Vec::new(), label.into())];
    };
    let colour = sheet.colour_of(view);
    let bar = |name: &str, colour, rate| {
        Bar::new(name, vec![(colour, rate)], Quantity::Number.show(rate))
    };
    let whisker = whisker(view);
    let mut bars = match has_fill(view) {
        true => vec![
            bar(&format!("{name}, with fill"), colour, with_fill),
            Bar { whisker, ..bar(&format!("{name}, replay"), tint(colour), rate) },
        ],
        false => vec![Bar { whisker, ..bar(name, colour, rate) }],
    };
    if sheet.record.tied.len() > 1 && sheet.record.tied.contains(&view.index) {
        bars[0].label += ", tied";
    }
    bars
}

pub(super) fn by_result(sheet: &Sheet, title: &str, note: &str) -> Option<Chart> {
    sheet.rated().next()?;
    let tried = sheet.views.iter().filter(|view| view.row.status != Status::Skipped);
    let bars: Vec<Bar> = tried.flat_map(|view| bars_of(sheet, view)).collect();
    let eager = sheet.rated().find(|view| has_fill(view));
    let epochs = sheet.record.workload.get("epochs").and_then(|epochs| epochs.as_u64());
    let notes = [
        (!note.is_empty()).then(|| note.into()),
        bars.iter().any(|bar| bar.whisker.is_some()).then(|| WHISKERS.into()),
        eager.map(|_| {
            format!("The fill is charged once over {}.", counted(epochs.unwrap_or(1), "epoch"))
        }),
        sheet
            .rated()
            .find(|view| view.row.is_bound)
            .map(|_| "Grey is a limit, and no placement.".into()),
    ];
    let note = Vec::from_iter(notes.into_iter().flatten()).join(" ");
    Some(Chart::new(title, note, Figure::Bars(Bars::new(rate_axis(sheet), &[], bars))))
}

pub(super) fn beside_rivals(sheet: &Sheet, title: &str, setting: &str) -> Option<Chart> {
    sheet.rated().next()?;
    let is_ours = |view: &RowView| view.get("is_ours") == true;
    let panel = |(heading, mut views): (String, Vec<&RowView>)| {
        let rate = |view: &RowView| view.rate().unwrap_or_default();
        views.sort_by(|a, b| rate(b).total_cmp(&rate(a)));
        let best_rival = views.iter().find(|view| !is_ours(view)).map(|view| rate(view));
        let bar = |view: &RowView| {
            let gain = best_rival
                .filter(|_| is_ours(view))
                .map(|rival| format!(" ({:.1}×)", rate(view) / rival));
            let label = Quantity::Number.show(rate(view)) + &gain.unwrap_or_default();
            let parts = vec![(sheet.colour_of(view), rate(view))];
            Bar { whisker: whisker(view), ..Bar::new(&view.row.mode, parts, label) }
        };
        (heading, views.into_iter().map(bar).collect())
    };
    let groups = grouped(sheet.rated(), |view| view.text(setting).unwrap_or_default());
    let bars = Bars::in_panels(rate_axis(sheet), groups.into_iter().map(panel).collect());
    let note = format!("Multiples are of the fastest other program. {WHISKERS}");
    Some(Chart::new(title, note, Figure::Bars(bars)))
}

/// A dot for each result that has the figure.
pub(super) fn against(
    sheet: &Sheet,
    title: &str,
    cost: &Curve,
    quantity: Quantity,
) -> Option<Chart> {
    let dot = |view: &RowView| {
        Some(Point {
            at: (view.measured(&cost.path)?, view.judged_rate()?),
            label: view.row.name.clone(),
        })
    };
    let shown = Vec::from_iter(sheet.placements().filter(|view| dot(view).is_some()));
    shown.get(1)?;
    let series = |(name, views): (String, Vec<&RowView>)| Series {
        name,
        colour: sheet.colour_of(views[0]),
        stroke: Stroke::Dots,
        points: views.into_iter().filter_map(dot).collect(),
    };
    let modes = grouped(shown.iter().copied(), |view| view.row.mode.clone());
    let y = Axis::new(&sheet.record.description.rate.unit, Quantity::Number);
    let points =
        Points::new(Axis::new(&cost.label, quantity), y, modes.into_iter().map(series).collect());
    let mut note = String::from("The top left is best.");
    if shown.iter().any(|view| has_fill(view)) {
        note += " Eager rates include the fill.";
    }
    if shown.iter().any(|view| view.row.starred.contains(&cost.path)) {
        note += " With so few requests, this percentile is about the slowest one's latency.";
    }
    Some(Chart::new(title, note, Figure::Points(points)))
}
