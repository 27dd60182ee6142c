//! Colours, each of which keeps its meaning all through a report.

use std::collections::{HashMap, HashSet};

use plotters::style::RGBColor;

/// It means a failure.
pub(crate) const RED: RGBColor = RGBColor(0xd6, 0x45, 0x5d);
/// It means what is there only for comparison: a bound, or another program.
pub(crate) const GREY: RGBColor = RGBColor(0x8b, 0x94, 0x9e);

/// Each has enough contrast on both themes, and neighbours differ most.
const COLOURS: [RGBColor; 14] = [
    RGBColor(0x2f, 0x7e, 0xd8),
    RGBColor(0xe0, 0x76, 0x1f),
    RGBColor(0x22, 0xa0, 0x88),
    RGBColor(0x94, 0x67, 0xd0),
    RGBColor(0xc9, 0xa8, 0x27),
    RGBColor(0xdb, 0x7f, 0xb4),
    RGBColor(0x5b, 0xc0, 0xde),
    RGBColor(0x96, 0x5f, 0x3c),
    RGBColor(0x86, 0xbd, 0x3f),
    RGBColor(0x52, 0x55, 0xb5),
    RGBColor(0xb0, 0x3c, 0xa0),
    RGBColor(0x3b, 0x7d, 0x3b),
    RGBColor(0xf0, 0x9c, 0x82),
    RGBColor(0x2a, 0x70, 0x85),
];

/// Gives a colour to each meaning, such as a mode or a stage, when it is first asked for.
#[derive(Default)]
pub(crate) struct Palette {
    by_meaning: HashMap<String, usize>,
    in_section: HashSet<usize>,
}

impl Palette {
    /// Starts a section that shows these modes. Once all colours are taken, a new meaning gets one
    /// that its own section does not use.
    pub(crate) fn start_section(&mut self, modes: &[&str]) {
        self.in_section =
            modes.iter().filter_map(|mode| self.by_meaning.get(*mode).copied()).collect();
        for mode in modes {
            self.colour(mode);
        }
    }

    pub(crate) fn colour(&mut self, meaning: &str) -> RGBColor {
        let uses = |index: &usize| self.by_meaning.values().filter(|used| *used == index).count();
        let freest = || {
            (0..COLOURS.len()).min_by_key(|index| (self.in_section.contains(index), uses(index)))
        };
        let index = self.by_meaning.get(meaning).copied().or_else(freest).unwrap_or(0);
        self.by_meaning.insert(meaning.into(), index);
        self.in_section.insert(index);
        COLOURS[index]
    }
}

/// The same hue, half-way to white.
pub(crate) fn tint(RGBColor(red, green, blue): RGBColor) -> RGBColor {
    RGBColor(red.midpoint(u8::MAX), green.midpoint(u8::MAX), blue.midpoint(u8::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_meaning_keeps_its_colour_and_shares_it_with_none_in_its_section() {
        let mut palette = Palette::default();
        let lazy = palette.colour("lazy");
        for section in 0..5 {
            let names = Vec::from_iter((0..8).map(|mode| format!("{section} {mode}")));
            let modes = Vec::from_iter(names.iter().map(String::as_str).chain(["lazy"]));
            palette.start_section(&modes);
            let colours: HashSet<_> = modes.iter().map(|mode| palette.colour(mode)).collect();
            assert_eq!((colours.len(), palette.colour("lazy")), (9, lazy));
        }
    }
}
