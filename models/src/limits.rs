//! What becomes of a row that a limit would cut short.
//!
//! Such a row fails, since its whole text would otherwise be stored beside a part of its speech.
//! It only gets a warning if the user set that limit, or if the weights are random.

/// Gives the row's warning if the cut is allowed, and otherwise the cause of its failure.
pub(crate) fn cut_short(is_allowed: bool, what: String, way_out: &str) -> Result<String, String> {
    if is_allowed { Ok(what) } else { Err(format!("{what}; {way_out}")) }
}

/// One warning for a row that may have several.
pub(crate) fn joined<const N: usize>(warnings: [Option<String>; N]) -> Option<String> {
    warnings.into_iter().flatten().reduce(|one, other| format!("{one}; {other}"))
}
