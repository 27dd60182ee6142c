//! `wer(reference, hypothesis)`: the word error rate, whatever the case and punctuation.

use std::sync::Arc;

use arrow::array::{AsArray, Float64Array};
use arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};
use icu_normalizer::ComposingNormalizerBorrowed;
use icu_properties::CodePointMapData;
use icu_properties::props::{GeneralCategory, GeneralCategoryGroup, Script};

/// These are written with no spaces, so each character counts as a word.
const UNSPACED: [Script; 7] = [
    Script::Han,
    Script::Hiragana,
    Script::Katakana,
    Script::Thai,
    Script::Lao,
    Script::Khmer,
    Script::Myanmar,
];

pub(super) fn udf() -> ScalarUDF {
    let rates = |arguments: &[ColumnarValue]| -> Result<ColumnarValue> {
        let texts = ColumnarValue::values_to_arrays(arguments)?;
        let pairs = texts[0].as_string::<i64>().iter().zip(texts[1].as_string::<i64>());
        let rates: Float64Array =
            pairs.map(|(reference, hypothesis)| Some(wer(reference?, hypothesis?))).collect();
        Ok(ColumnarValue::Array(Arc::new(rates)))
    };
    create_udf(
        "wer",
        vec![DataType::LargeUtf8; 2],
        DataType::Float64,
        Volatility::Immutable,
        Arc::new(rates),
    )
}

/// Against an empty reference, it is the number of words inserted.
fn wer(reference: &str, hypothesis: &str) -> f64 {
    let (reference, hypothesis) = (words(reference), words(hypothesis));
    strsim::generic_levenshtein(&reference, &hypothesis) as f64 / reference.len().max(1) as f64
}

fn words(text: &str) -> Vec<String> {
    let kept = GeneralCategoryGroup::Letter
        .union(GeneralCategoryGroup::Mark)
        .union(GeneralCategoryGroup::Number);
    // An acute accent that stands for an apostrophe would be normalised to a space and a mark.
    let text = text.replace(['\'', '’', '‘', 'ʼ', '`', '´'], "");
    let mut spaced = String::new();
    for c in ComposingNormalizerBorrowed::new_nfkc().normalize(&text).to_lowercase().chars() {
        match CodePointMapData::<GeneralCategory>::new().get(c) {
            GeneralCategory::Format => {}
            // What lower case leaves of the differences between İ and i, and SS and ß.
            _ if c == '\u{307}' => {}
            _ if c == 'ß' => spaced += "ss",
            category if !kept.contains(category) => spaced.push(' '),
            _ if UNSPACED.contains(&CodePointMapData::<Script>::new().get(c)) => {
                spaced.extend([' ', c, ' '])
            }
            _ => spaced.push(c),
        }
    }
    spaced.split_whitespace().map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_differences_of_words_count() {
        assert_eq!(
            wer("DON'T STOP THE WELL KNOWN CAFÉ", " Don’t stop—the well-known cafe\u{301}!"),
            0.0
        );
        assert_eq!(wer("İyi STRASSE", "iyi straße"), 0.0);
        assert_eq!(wer("a b c d", "a x c"), 0.5);
        assert_eq!(wer("a", "x a y z"), 3.0);
        assert_eq!([wer("", ""), wer("...", "a b"), wer("a b", "")], [0.0, 2.0, 1.0]);
        assert_eq!(wer("雨の音だ", "雨の声だ。"), 0.25);
        assert_eq!(wer("नमस्ते दुनिया।", "नमस्ते दुनिय"), 0.5);
    }
}
