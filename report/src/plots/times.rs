//! Where the time goes, and how far it is above the least that the work takes on that hardware.

use pipeline_record::statistics::plausible;
use pipeline_record::{Amount, Curve, Divisor, Quantity, RowView};

use super::sheet::Sheet;
use crate::chart::{Axis, Bar, Bars, Chart, Figure, GREY};

const TITLE: &str = "Where the time goes";

pub(super) fn stages(
    sheet: &Sheet,
    axis: &str,
    note: &str,
    stages: &[Curve],
    per: &Divisor,
) -> Option<Chart> {
    let is_timed = |stage: &&Curve| sheet.rated().any(|view| view.measured(&stage.path).is_some());
    let timed = Vec::from_iter(stages.iter().filter(is_timed));
    let legend = Vec::from_iter(
        timed.iter().map(|stage| (stage.label.as_str(), sheet.colour(&stage.label))),
    );
    let bar = |view: &RowView| {
        let divisor = match per {
            Divisor::One => 1.0,
            Divisor::Samples => plausible(view.row.amounts(Amount::Samples).iter().sum())?,
            Divisor::Field(path) => view.measured(path)?,
        };
        let part = |stage: &&Curve| {
            Some((sheet.colour(&stage.label), view.measured(&stage.path)? / divisor))
        };
        let parts: Vec<_> = timed.iter().filter_map(part).collect();
        let total = plausible(parts.iter().map(|part| part.1).sum())?;
        Some(Bar::new(&view.row.name, parts, Quantity::Seconds.show(total)))
    };
    let bars: Vec<Bar> = sheet.rated().filter_map(bar).collect();
    bars.first()?;
    Some(Chart::new(
        TITLE,
        note,
        Figure::Bars(Bars::new(Axis::new(axis, Quantity::Seconds), &legend, bars)),
    ))
}

/// These overlap in time, so they don't stack.
pub(super) fn shares(sheet: &Sheet, note: &str, busy: &[Curve], idle: &[Curve]) -> Option<Chart> {
    let panel = |curve: &Curve| {
        let bar = |view: &RowView| {
            let stored = view.get(&curve.path).as_f64()?.clamp(0.0, 1.0);
            let share = if idle.contains(curve) { 1.0 - stored } else { stored };
            Some(Bar::new(
                &view.row.name,
                vec![(sheet.colour_of(view), share)],
                Quantity::Share.show(share),
            ))
        };
        let bars: Vec<Bar> = sheet.placements().filter_map(bar).collect();
        (!bars.is_empty()).then(|| (curve.label.clone(), bars))
    };
    let panels: Vec<_> = idle.iter().chain(busy).filter_map(panel).collect();
    panels.first()?;
    let axis = Axis::new("share of the time", Quantity::Share).reaching([1.0]);
    Some(Chart::new(TITLE, note, Figure::Bars(Bars::in_panels(axis, panels))))
}

/// `times` gives a result's seconds, and the floor's.
pub(super) fn above_floor(
    sheet: &Sheet,
    axis: &str,
    note: &str,
    times: impl Fn(&RowView) -> Option<(f64, f64)>,
) -> Option<Chart> {
    let bar = |view: &RowView| {
        let (own, floor) = times(view)?;
        let parts = vec![(GREY, floor.min(own)), (sheet.colour_of(view), (own - floor).max(0.0))];
        Some(Bar::new(&view.row.name, parts, format!("{}×", Quantity::Number.show(own / floor))))
    };
    let bars: Vec<Bar> = sheet.placements().filter_map(bar).collect();
    bars.first()?;
    let axis = Axis::new(format!("{axis}, and its multiple of the floor"), Quantity::Seconds);
    let bars = Bars::new(axis, &[("the floor", GREY)], bars);
    Some(Chart::new("Distance from the floor", note, Figure::Bars(bars)))
}

pub(super) fn above_bound(sheet: &Sheet, note: &str, includes_eager: bool) -> Option<Chart> {
    above_floor(sheet, "time for a sample", note, |view| {
        let is_twin = |bound: &&RowView| bound.row.is_bound && bound.settings() == view.settings();
        let floor = sheet.rated().find(is_twin)?.rate()?;
        let is_shown = is_on_one_host(view) && (includes_eager || view.row.fill_s.is_none());
        is_shown.then_some((1.0 / view.judged_rate()?, 1.0 / floor))
    })
}

/// A bound says nothing of workers elsewhere, which are other hardware.
fn is_on_one_host(view: &RowView) -> bool {
    let processes = view.get("processes").as_array().into_iter().flatten();
    let mut hosts =
        processes.filter_map(|process| Some(process["name"].as_str()?.rsplit_once('/')?.0));
    hosts.next().is_none_or(|first| hosts.all(|host| host == first))
}
