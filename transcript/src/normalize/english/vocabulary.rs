//! What each English word means to a number.

use std::collections::HashMap;
use std::sync::LazyLock;

const UNITS: &str = "one two three four five six seven eight nine ten eleven twelve thirteen \
    fourteen fifteen sixteen seventeen eighteen nineteen";
const TENS: &str = "twenty thirty forty fifty sixty seventy eighty ninety";
/// Each is a thousand times the one before.
const THOUSANDS: &str = "thousand million billion trillion quadrillion quintillion sextillion \
    septillion octillion nonillion decillion";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Term {
    /// From 1 to 19. Only "zeroth" makes it 0.
    Unit(u32),
    /// From 20 to 90.
    Tens(u32),
    /// A power of ten, by its exponent.
    Scale(u32),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Meaning {
    Zero,
    Cardinal(Term),
    /// An ordinal or a plural, with the letters that follow its digits. It ends its number.
    Inflected(Term, &'static str),
    Sign(char),
    Currency(char),
    Percent,
    Per,
    And,
    Point,
    /// "Double" or "triple".
    Repeat(usize),
}

impl Meaning {
    /// Whether it can be read out after a decimal point.
    pub(super) fn is_decimal(self) -> bool {
        matches!(self, Self::Zero | Self::Cardinal(Term::Unit(_) | Term::Tens(_)))
    }

    pub(super) fn is_scale(self) -> bool {
        matches!(self, Self::Cardinal(Term::Scale(_)))
    }
}

static NUMBER_WORDS: LazyLock<HashMap<String, Meaning>> = LazyLock::new(|| {
    let units = UNITS.split(' ').zip((1..).map(Term::Unit));
    let tens = TENS.split(' ').zip((20..).step_by(10).map(Term::Tens));
    let thousands = THOUSANDS.split(' ').zip((3..).step_by(3).map(Term::Scale));
    let mut words = HashMap::new();
    for (name, term) in units.chain(tens).chain([("hundred", Term::Scale(2))]).chain(thousands) {
        let stem = name.strip_suffix('y').map_or(name.into(), |start| format!("{start}ie"));
        let plural = if name == "six" { "sixes".into() } else { format!("{stem}s") };
        let (ordinal, letters) = ordinal_of(&stem);
        words.insert(name.into(), Meaning::Cardinal(term));
        words.insert(plural, Meaning::Inflected(term, "s"));
        words.insert(ordinal, Meaning::Inflected(term, letters));
    }
    words
});

/// Whisper's normalizer knows "nineth", and leaves "ninth" as a word.
fn ordinal_of(stem: &str) -> (String, &'static str) {
    match stem {
        "one" => ("first".into(), "st"),
        "two" => ("second".into(), "nd"),
        "three" => ("third".into(), "rd"),
        "five" => ("fifth".into(), "th"),
        "eight" => ("eighth".into(), "th"),
        "twelve" => ("twelfth".into(), "th"),
        _ => (format!("{stem}th"), "th"),
    }
}

pub(super) fn meaning_of(word: &str) -> Option<Meaning> {
    Some(match word {
        "zero" | "oh" | "o" => Meaning::Zero,
        "zeroth" => Meaning::Inflected(Term::Unit(0), "th"),
        "minus" | "negative" => Meaning::Sign('-'),
        "plus" | "positive" => Meaning::Sign('+'),
        "dollar" | "dollars" => Meaning::Currency('$'),
        "cent" | "cents" => Meaning::Currency('¢'),
        "euro" | "euros" => Meaning::Currency('€'),
        "pound" | "pounds" => Meaning::Currency('£'),
        "percent" => Meaning::Percent,
        "per" => Meaning::Per,
        "and" => Meaning::And,
        "point" => Meaning::Point,
        "double" => Meaning::Repeat(2),
        "triple" => Meaning::Repeat(3),
        _ => return NUMBER_WORDS.get(word).copied(),
    })
}
