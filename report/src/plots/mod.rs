//! Turns the plots that a record asks for into charts. Each gives `None` if its facts are missing.

mod counts;
mod epochs;
mod rates;
mod sheet;
mod times;
mod waits;

use pipeline_record::{Plot, Record};

pub(crate) use self::epochs::break_even;
use self::sheet::Sheet;
use crate::chart::{Chart, Palette};

/// The first is the one that shows the finding.
pub(crate) fn all(record: &Record, palette: &mut Palette) -> Vec<Chart> {
    let sheet = &Sheet::new(record, palette);
    let is_lone_run = record.description.joins_runs && record.results.len() == 1;
    let chart = |plot: &Plot| match plot {
        Plot::Rates { .. } if is_lone_run => None,
        Plot::Rates { title, note } => rates::by_result(sheet, title, note),
        Plot::Rivals { title, setting } => rates::beside_rivals(sheet, title, setting),
        Plot::RateAgainst { title, curves, quantity } => {
            curves.iter().find_map(|curve| rates::against(sheet, title, curve, *quantity))
        }
        Plot::Epochs => epochs::total_time(sheet),
        Plot::Stages { axis, note, stages, per } => times::stages(sheet, axis, note, stages, per),
        Plot::Shares { note, busy, idle } => times::shares(sheet, note, busy, idle),
        Plot::AboveBound { note, includes_eager } => {
            times::above_bound(sheet, note, *includes_eager)
        }
        Plot::AboveShare { axis, note, time, share } => {
            times::above_floor(sheet, axis, note, |view| {
                let seconds = view.measured(time)?;
                Some((seconds, seconds * view.measured(share)?))
            })
        }
        Plot::Waits { title, note, waits, modes, alarm } => {
            let figure = waits::by_batch_size(sheet, waits, modes, alarm.as_ref())?;
            Some(Chart::new(title, note, figure))
        }
        Plot::Requests => waits::of_each_request(sheet),
        Plot::Counts { title, axis, note, bars, are_failures } => {
            Some(Chart::new(title, note, counts::bars(sheet, axis, bars, *are_failures)?))
        }
        Plot::Progress { note, moments } => Some(counts::progress(sheet, note, moments)),
        Plot::Unknown => None,
    };
    record.description.plots.iter().filter_map(chart).collect()
}
