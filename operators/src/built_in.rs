//! The steps that a `use` can name in any program: the command, its workers and Python alike.

use crate::step::Steps;
use crate::steps::vad::Vad;

/// A program's `own` steps, and ours. Every engine and every worker calls this, so a step that is
/// registered here runs anywhere. An own step of the same name gives way.
pub(crate) fn with_built_in(own: Steps) -> Steps {
    /// Each registers one step, as `Steps::with_row_step::<S>` does.
    const BUILT_IN: &[fn(Steps) -> Steps] = &[Steps::with::<Vad>];
    BUILT_IN.iter().fold(own, |steps, register| register(steps))
}
