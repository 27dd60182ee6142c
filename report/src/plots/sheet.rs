//! What every plot of one record draws on: its results, and their colours.

use std::cell::RefCell;

use pipeline_record::{Record, RowView};
use plotters::style::RGBColor;

use crate::chart::{GREY, Palette};

pub(super) struct Sheet<'a> {
    pub(super) record: &'a Record,
    pub(super) views: Vec<RowView<'a>>,
    palette: RefCell<&'a mut Palette>,
}

impl<'a> Sheet<'a> {
    pub(super) fn new(record: &'a Record, palette: &'a mut Palette) -> Self {
        let views = record.views();
        let coloured = views.iter().filter(|view| view.rate().is_some() && !is_grey(view));
        palette.start_section(&Vec::from_iter(coloured.map(|view| view.row.mode.as_str())));
        Self { record, views, palette: RefCell::new(palette) }
    }

    /// The results that have a rate.
    pub(super) fn rated(&self) -> impl Iterator<Item = &RowView<'a>> {
        self.views.iter().filter(|view| view.rate().is_some())
    }

    /// The results that have a rate, and are ways to run.
    pub(super) fn placements(&self) -> impl Iterator<Item = &RowView<'a>> {
        self.rated().filter(|view| !view.row.is_bound)
    }

    pub(super) fn colour(&self, meaning: &str) -> RGBColor {
        self.palette.borrow_mut().colour(meaning)
    }

    /// A result has its mode's colour in every plot.
    pub(super) fn colour_of(&self, view: &RowView) -> RGBColor {
        if is_grey(view) { GREY } else { self.colour(&view.row.mode) }
    }
}

fn is_grey(view: &RowView) -> bool {
    view.row.is_bound || view.get("is_ours") == false
}

/// Items by a key, with the keys in the order that they first come.
pub(super) fn grouped<K: PartialEq, T>(
    items: impl Iterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for item in items {
        let key = key(&item);
        match groups.iter_mut().find(|group| group.0 == key) {
            Some(group) => group.1.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups
}
