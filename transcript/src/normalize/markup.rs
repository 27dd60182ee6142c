//! What both of Whisper's normalizers take for no speech: asides in brackets, and symbols.

use icu_properties::props::GeneralCategoryGroup;

use crate::characters::category;

/// Drops what is between square or angle brackets, and then what is between parentheses.
pub(super) fn without_asides(text: &str) -> String {
    let text = without_enclosed(text, &['[', '<'], &[']', '>'], |_| true);
    without_enclosed(&text, &['('], &[')'], |inside| !inside.is_empty())
}

/// The brackets must be ASCII. They don't nest, and one that is never closed stays.
fn without_enclosed(
    text: &str,
    openers: &[char],
    closers: &[char],
    is_dropped: fn(&str) -> bool,
) -> String {
    let mut kept = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once(openers)
        && let Some((inside, after)) = after.split_once(closers)
    {
        kept += if is_dropped(inside) { before } else { &rest[..rest.len() - after.len()] };
        rest = after;
    }
    kept + rest
}

/// Whether it is a symbol, a punctuation mark or a combining mark.
pub(super) fn is_symbol(c: char) -> bool {
    let symbols = GeneralCategoryGroup::Symbol
        .union(GeneralCategoryGroup::Punctuation)
        .union(GeneralCategoryGroup::Mark);
    symbols.contains(category(c))
}
