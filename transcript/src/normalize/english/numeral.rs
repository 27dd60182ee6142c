//! The digits of a number that is being read out. They are text, since there may be any number of them.

use crate::characters::{ascii_digit, is_digit};

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Numeral {
    /// A whole number, to which later words may add. It has no leading zeros.
    Quantity(String),
    /// Digits that are read out one after another, as in a year, a phone number or a fraction.
    Sequence(String),
}

impl Numeral {
    /// That of a word such as `12` or `0.50`.
    pub(super) fn parse(word: &str) -> Option<Self> {
        let are_digits = |text: &str| !text.is_empty() && text.chars().all(is_digit);
        let (whole, fraction) = word.split_once('.').unwrap_or((word, "0"));
        (are_digits(whole) && are_digits(fraction))
            .then(|| shifted(word, 0).map_or_else(|| Self::Sequence(word.into()), Self::Quantity))
    }

    pub(super) fn power_of_ten(exponent: u32) -> Self {
        Self::Quantity(10u128.pow(exponent).to_string())
    }

    pub(super) fn into_text(self) -> String {
        let (Self::Quantity(text) | Self::Sequence(text)) = self;
        text
    }

    pub(super) fn followed_by(self, digits: &str) -> Self {
        Self::Sequence(self.into_text() + digits)
    }

    /// A quantity takes a `term` under 100 into its last places if those are empty, as "twenty" takes
    /// "one". Otherwise the term's digits follow, as in "nineteen eighty".
    pub(super) fn joined_with(self, term: u32) -> Self {
        let places = if term < 10 { 1 } else { 2 };
        match self {
            Self::Quantity(digits) if last_places(&digits, places) == 0 => {
                Self::Quantity(sum(digits, term.into()))
            }
            other => other.followed_by(&term.to_string()),
        }
    }

    /// Applies a word such as "million". In a quantity, that multiplies only the part under 1,000.
    ///
    /// # Errors
    /// It is given back if the product would be no whole number.
    pub(super) fn scaled(self, exponent: u32) -> Result<Self, Self> {
        match self {
            Self::Quantity(digits) => {
                let gain = last_places(&digits, 3) * (10u128.pow(exponent) - 1);
                Ok(Self::Quantity(sum(digits, gain)))
            }
            Self::Sequence(text) => {
                shifted(&text, exponent as usize).map(Self::Quantity).ok_or(Self::Sequence(text))
            }
        }
    }
}

fn last_places(digits: &str, places: usize) -> u128 {
    digits[digits.len().saturating_sub(places)..].parse().unwrap_or(0)
}

fn sum(mut digits: String, mut carry: u128) -> String {
    let mut changed = Vec::new();
    while carry > 0 {
        carry += u128::from(digits.pop().and_then(|digit| digit.to_digit(10)).unwrap_or(0));
        changed.push(char::from(b'0' + (carry % 10) as u8));
        carry /= 10;
    }
    digits.extend(changed.iter().rev());
    digits
}

/// A decimal with its point moved so many `places` to the right, if that gives a whole number.
fn shifted(decimal: &str, places: usize) -> Option<String> {
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    let digits = whole.chars().chain(fraction.chars());
    let digits = digits.map(|c| is_digit(c).then(|| ascii_digit(c))).collect::<Option<String>>();
    let mut digits = digits.filter(|digits| !digits.is_empty())? + &"0".repeat(places);
    let left_over = digits.split_off(whole.chars().count() + places);
    let significant = digits.trim_start_matches('0');
    let is_whole = left_over.bytes().all(|digit| digit == b'0');
    is_whole.then(|| if significant.is_empty() { "0" } else { significant }.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn arithmetic_on_digits_is_that_of_integers() {
        let mut random = Random::new(2);
        for _ in 0..2000 {
            let number = (random.below(1 << 30) >> random.below(30)) as u128;
            let exponent = 2 + random.below(32) as u32;
            let expected = number / 1000 * 1000 + number % 1000 * 10u128.pow(exponent);
            let scaled = Numeral::Quantity(number.to_string()).scaled(exponent);
            assert_eq!(scaled, Ok(Numeral::Quantity(expected.to_string())));

            let decimal = format!("0{}.{:03}", number / 1000, number % 1000);
            let hundreds = number.is_multiple_of(10).then(|| (number / 10).to_string());
            assert_eq!(shifted(&decimal, 2), hundreds);
        }
    }
}
