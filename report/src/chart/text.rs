//! Text in plots. The reader's browser chooses the font, so widths are generous estimates.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use pipeline_record::units::printable;

// `theme.css` names these three by value.
pub(super) const INK: RGBColor = RGBColor(0x1f, 0x23, 0x28);
const MUTED: RGBColor = RGBColor(0x59, 0x63, 0x6e);
const ALARM: RGBColor = RGBColor(0xb3, 0x26, 0x1e);
/// plotters divides a font's size by this.
const SIZE_PER_PIXEL: f64 = 1.24;

pub(super) const TITLE: Type = Type { pixels: 16, is_bold: true, colour: INK };
pub(super) const WARNING: Type = Type { pixels: 13, is_bold: true, colour: ALARM };
pub(super) const HEADING: Type = Type { pixels: 13, is_bold: true, colour: INK };
pub(super) const LABEL: Type = Type { pixels: 12, is_bold: false, colour: INK };
pub(super) const SMALL: Type = Type { pixels: 12, is_bold: false, colour: MUTED };

#[derive(Clone, Copy)]
pub(super) struct Type {
    pixels: i32,
    is_bold: bool,
    colour: RGBColor,
}

impl Type {
    pub(super) fn line_height(self) -> i32 {
        self.pixels * 7 / 5
    }

    pub(super) fn style(self, side: HPos) -> TextStyle<'static> {
        let weight = if self.is_bold { FontStyle::Bold } else { FontStyle::Normal };
        let size = f64::from(self.pixels) * SIZE_PER_PIXEL;
        let font = FontDesc::new(FontFamily::SansSerif, size, weight);
        font.color(&self.colour).pos(Pos::new(side, VPos::Center))
    }

    fn advance(self, character: char) -> f64 {
        let ems = match character {
            ' ' | 'i' | 'j' | 'l' | 'I' | '.' | ',' | ':' | ';' | '\'' | '/' => 0.33,
            'f' | 'r' | 't' | '(' | ')' | '-' => 0.41,
            'm' | 'w' | 'M' | 'W' | '%' | '@' | '\u{1100}'.. => 1.0,
            'a'..='z' | '_' => 0.62,
            '0'..='9' => 0.64,
            _ => 0.8,
        };
        ems * f64::from(self.pixels) * if self.is_bold { 1.14 } else { 1.0 }
    }

    pub(super) fn width(self, text: &str) -> i32 {
        tidy(text).chars().map(|character| self.advance(character)).sum::<f64>().ceil() as i32
    }

    /// Breaks between words, or within one that is too long for a line.
    pub(super) fn wrap(self, text: &str, width: i32) -> Vec<String> {
        let (mut lines, mut line, mut used) = (Vec::new(), String::new(), 0.0);
        for word in tidy(text).split_inclusive(' ') {
            let mut breaks = used + f64::from(self.width(word.trim_end())) > f64::from(width);
            for character in word.chars() {
                breaks |= character != ' ' && used + self.advance(character) > f64::from(width);
                if std::mem::take(&mut breaks) && !line.is_empty() {
                    lines.push(std::mem::take(&mut line).trim_end().into());
                    used = 0.0;
                }
                line.push(character);
                used += self.advance(character);
            }
        }
        lines.extend((!line.is_empty()).then_some(line));
        lines
    }
}

/// Without what XML can't hold.
pub(super) fn tidy(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapping_loses_nothing_and_every_line_fits() {
        let text = format!("a few words, {} 日本語の文 and more", "W".repeat(70));
        for width in (20..400).step_by(7) {
            let lines = LABEL.wrap(&text, width);
            assert!(lines.iter().all(|line| LABEL.width(line) <= width), "{lines:?}");
            assert_eq!(lines.concat().replace(' ', ""), text.replace(' ', ""));
        }
    }
}
