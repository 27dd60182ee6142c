//! Turns numbers that are written in words into digits.

use super::numeral::Numeral;
use super::vocabulary::{Meaning, Term, meaning_of};
use crate::characters::tokens;

const CURRENCIES: [char; 4] = ['$', '¢', '€', '£'];

#[derive(Clone, Copy)]
struct Word<'a> {
    text: &'a str,
    meaning: Option<Meaning>,
}

impl Word<'_> {
    fn is_in_digits(self) -> bool {
        Numeral::parse(self.text).is_some()
    }

    fn may_be_in_a_number(self) -> bool {
        self.meaning.is_some() || self.is_in_digits()
    }
}

/// Whether a word has used up the next one too, as "per" does "cent".
#[derive(PartialEq)]
enum Taken {
    One,
    Two,
}

/// The text so far, and the number that may yet go on.
#[derive(Default)]
struct Reader {
    written: String,
    number: Option<Numeral>,
    /// A sign or a currency, which goes before whatever is written next.
    prefix: Option<char>,
}

pub(super) fn to_digits(text: &str) -> String {
    let mut words = tokens(text).map(|text| Word { text, meaning: meaning_of(text) }).peekable();
    let mut reader = Reader::default();
    let mut previous = None;
    while let Some(word) = words.next() {
        let taken = reader.read(previous, word, words.peek().copied());
        previous = words.next_if(|_| taken == Taken::Two).unwrap_or(word).meaning;
    }
    reader.end_number("");
    reader.written
}

impl Reader {
    fn read(&mut self, previous: Option<Meaning>, word: Word<'_>, next: Option<Word<'_>>) -> Taken {
        let Some(meaning) = word.meaning else {
            self.read_other(word.text);
            return Taken::One;
        };
        let has_number = self.number.is_some();
        let goes_on = next.is_some_and(Word::may_be_in_a_number);
        match meaning {
            Meaning::Zero => self.append("0"),
            Meaning::Cardinal(term) => self.add(term, previous),
            Meaning::Inflected(term, letters) => {
                self.add(term, previous);
                self.end_number(letters);
            }
            Meaning::Sign(sign) if goes_on => {
                self.end_number("");
                self.prefix = Some(sign);
            }
            Meaning::Currency(symbol) if has_number => {
                self.prefix = Some(symbol);
                self.end_number("");
            }
            Meaning::Percent if has_number => self.end_number("%"),
            Meaning::Per if has_number && next.is_some_and(|next| next.text == "cent") => {
                self.end_number("%");
                return Taken::Two;
            }
            Meaning::And if goes_on && previous.is_some_and(Meaning::is_scale) => {}
            // Before a word such as "million" or "dollars", a point is lost.
            Meaning::Point if goes_on => {
                let is_decimal = |next: Word<'_>| {
                    next.meaning.is_some_and(Meaning::is_decimal) || next.is_in_digits()
                };
                if next.is_some_and(is_decimal) {
                    self.append(".");
                }
            }
            Meaning::Repeat(times) => {
                let digits = match next.and_then(|next| next.meaning) {
                    Some(Meaning::Zero) => 0,
                    Some(Meaning::Cardinal(Term::Unit(unit))) => unit,
                    _ => {
                        self.write_word(word.text);
                        return Taken::One;
                    }
                };
                self.append(&digits.to_string().repeat(times));
                return Taken::Two;
            }
            _ => self.write_word(word.text),
        }
        Taken::One
    }

    /// Reads a number in digits, or a word that has nothing to do with numbers.
    fn read_other(&mut self, word: &str) {
        let bare = word.strip_prefix(CURRENCIES).unwrap_or(word);
        let Some(numeral) = Numeral::parse(bare) else { return self.write_word(word) };
        if matches!(&self.number, Some(Numeral::Sequence(digits)) if digits.ends_with('.')) {
            return self.append(word);
        }
        self.end_number("");
        self.prefix = word.chars().next().filter(|c| CURRENCIES.contains(c)).or(self.prefix);
        self.number = Some(numeral);
    }

    /// A quantity of 0 gives way to what is appended, so "0 point five" is `.5`.
    fn append(&mut self, digits: &str) {
        let is_zero = |number: &Numeral| matches!(number, Numeral::Quantity(text) if text == "0");
        self.number = Some(match self.number.take().filter(|number| !is_zero(number)) {
            Some(number) => number.followed_by(digits),
            None => Numeral::Sequence(digits.into()),
        });
    }

    fn add(&mut self, term: Term, previous: Option<Meaning>) {
        let follows_unit = matches!(previous, Some(Meaning::Cardinal(Term::Unit(_))));
        let follows_tens = matches!(previous, Some(Meaning::Cardinal(Term::Tens(_))));
        self.number = Some(match (self.number.take(), term) {
            (None, Term::Unit(value) | Term::Tens(value)) => Numeral::Quantity(value.to_string()),
            (None, Term::Scale(exponent)) => Numeral::power_of_ten(exponent),
            (Some(Numeral::Sequence(mut digits)), Term::Unit(unit @ ..10)) if follows_tens => {
                digits.pop();
                Numeral::Sequence(digits + unit.to_string().as_str())
            }
            (Some(number), Term::Unit(unit)) if follows_unit => {
                number.followed_by(&unit.to_string())
            }
            (Some(number), Term::Unit(value) | Term::Tens(value)) => number.joined_with(value),
            (Some(number), Term::Scale(exponent)) => {
                number.scaled(exponent).unwrap_or_else(|number| {
                    self.write(&number.into_text());
                    Numeral::power_of_ten(exponent)
                })
            }
        });
    }

    fn end_number(&mut self, suffix: &str) {
        if let Some(number) = self.number.take() {
            self.write(&(number.into_text() + suffix));
        }
    }

    fn write_word(&mut self, word: &str) {
        self.end_number("");
        self.write(word);
    }

    fn write(&mut self, token: &str) {
        if !self.written.is_empty() {
            self.written.push(' ');
        }
        self.written.extend(self.prefix.take());
        self.written += token;
    }
}
