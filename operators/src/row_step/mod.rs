//! The plainer form of a step, which works on one row at a time. `docs/steps.md` is its manual.

mod driver;
mod input;
mod outputs;
mod parts;

use std::fmt;

use pipeline_audio::Features;
use pipeline_flow::StepSpec;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::driver::Driver;
pub use self::input::InputRow;
pub use self::outputs::{OutputValue, Outputs};
pub use self::parts::{Part, RowOutput};
use crate::step::Steps;

/// Why a step failed one row. A string becomes one with `.into()`, and any error with `?`.
pub type RowError = Box<dyn std::error::Error + Send + Sync>;

/// A step that works on one row at a time. Its fields are its settings.
///
/// The engine calls it on many threads, keeps the rows in order, and passes failed rows by. An error
/// or a panic fails only that row. A row may be done more than once, and must give the same each time.
///
/// ```
/// use pipeline_operators::{Features, InputRow, RowError, RowStep, Steps, outputs};
///
/// #[derive(Debug, serde::Serialize, serde::Deserialize)]
/// struct MeasurePeak {}
///
/// outputs! {
///     struct Level { peak: f32 }
/// }
///
/// impl RowStep for MeasurePeak {
///     const NAME: &'static str = "peak";
///     type Output = Level;
///
///     fn hears(&self) -> Option<Features> {
///         Some(Features::waveform())
///     }
///
///     fn apply(&self, row: &InputRow<'_>) -> Result<Level, RowError> {
///         Ok(Level { peak: row.audio().iter().fold(0.0, |peak, sample| sample.abs().max(peak)) })
///     }
/// }
///
/// let steps = Steps::default().with_row_step::<MeasurePeak>();
/// ```
pub trait RowStep: Serialize + DeserializeOwned + fmt::Debug + Send + Sync + 'static {
    /// The name that flows, plans and workers know it by.
    const NAME: &'static str;

    /// What it gives for a row: its [`Outputs`], an `Option` of them, or a `Vec` of [`Part`]s.
    type Output: RowOutput;

    /// What is decoded for [`InputRow::audio`], if anything.
    fn hears(&self) -> Option<Features>;

    /// Checks its settings, before any row is read.
    ///
    /// # Errors
    /// An error stops the flow from starting.
    fn check(&self) -> Result<(), RowError> {
        Ok(())
    }

    /// Does its work on one row.
    ///
    /// # Errors
    /// An error goes in that row's `error` column, after the row's line, its file and the step's name.
    fn apply(&self, row: &InputRow<'_>) -> Result<Self::Output, RowError>;

    /// This step with these settings, for a flow's list of steps.
    fn spec(&self) -> StepSpec {
        // Settings that JSON can't hold are refused when the flow is loaded.
        let settings = serde_json::to_value(self).unwrap_or_default();
        StepSpec::Use { name: Self::NAME.into(), settings }
    }
}

impl Steps {
    /// Registers `S` under its [name](RowStep::NAME).
    #[must_use]
    pub fn with_row_step<S: RowStep>(self) -> Self {
        self.with::<Driver<S>>()
    }
}
