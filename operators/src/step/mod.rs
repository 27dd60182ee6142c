//! The trait that every step of a flow implements, ours and a user's alike.

mod context;
mod log;
mod meter;
mod metered;
pub(crate) mod node;
mod registry;

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use pipeline_audio::{Channel, Features};
use serde::{Deserialize, Serialize};

pub use self::context::StepContext;
pub(crate) use self::log::StepLog;
pub(crate) use self::meter::{Meters, Role};
pub(crate) use self::metered::metered;
pub use self::registry::Steps;
pub(crate) use self::registry::{AUDIO_INFO, SPEECH_SPANS};
use crate::columns::BatchStream;

/// How many rows a step gives for each that it takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rows {
    /// Exactly one.
    Same,
    /// One or none.
    Fewer,
    /// Any number.
    Many,
}

/// One stage of a flow: a stream of Arrow batches in, and one out, in the same order.
///
/// A step knows nothing of channels, workers or resuming. It is serialised to reach a worker, and
/// it may be run on the same rows more than once, so it must give the same rows each time.
/// Its `Display` is its line in a printed plan.
pub trait Step: Serialize + fmt::Debug + fmt::Display + Send + Sync + 'static {
    /// The name that flows, plans and workers know it by.
    const NAME: &'static str;

    /// Whether its output is its input with more columns at the end. SQL then keeps any sort order.
    const APPENDS_COLUMNS: bool = false;

    /// Whether rows stay, shrink or multiply.
    fn rows(&self) -> Rows {
        Rows::Same
    }

    /// What is to be decoded from each row's audio before it, if anything.
    fn hears(&self) -> Option<Features> {
        None
    }

    /// A step that opens its rows' files and decodes them bit by bit returns itself, set to hear that
    /// channel. Nothing is then decoded before it.
    #[doc(hidden)]
    fn decoding_itself(&self, _: Channel) -> Option<Self>
    where
        Self: Sized,
    {
        None
    }

    /// Runs on the client before a flow starts, and may block, as for a download.
    ///
    /// # Errors
    /// An error stops the flow from starting.
    fn prepare(&self) -> Result<(), crate::error::Error> {
        Ok(())
    }

    /// The columns that it gives.
    ///
    /// # Errors
    /// If it can't work on rows with the `input` columns.
    fn schema(&self, input: SchemaRef) -> Result<SchemaRef>;

    /// Starts the work. Dropping the stream must cancel it.
    ///
    /// # Errors
    /// An error, here or in the stream, fails the whole piece of work. A row's own failure belongs
    /// in that row's `error` column instead.
    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream>;
}

/// Any [`Step`], behind a pointer.
pub(crate) type AnyStep = Arc<dyn DynStep>;

/// [`Step`] without its constants and generics, which a trait object can't have.
pub(crate) trait DynStep: fmt::Debug + fmt::Display + Send + Sync + std::any::Any {
    fn name(&self) -> &'static str;
    /// What its work counts as, if it is [`metered()`].
    fn role(&self) -> Option<Role> {
        None
    }
    fn appends_columns(&self) -> bool;
    fn output_rows(&self) -> Rows;
    fn heard_features(&self) -> Option<Features>;
    fn with_own_decoding(&self, _: Channel) -> Option<AnyStep> {
        None
    }
    fn get_ready(&self) -> Result<(), crate::error::Error> {
        Ok(())
    }
    fn to_json(&self) -> serde_json::Result<String>;
    fn output_schema(&self, input: SchemaRef) -> Result<SchemaRef>;
    fn start(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream>;
}

impl<S: Step> DynStep for S {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn appends_columns(&self) -> bool {
        S::APPENDS_COLUMNS
    }

    fn output_rows(&self) -> Rows {
        self.rows()
    }

    fn heard_features(&self) -> Option<Features> {
        self.hears()
    }

    fn with_own_decoding(&self, channel: Channel) -> Option<AnyStep> {
        Some(Arc::new(self.decoding_itself(channel)?))
    }

    fn get_ready(&self) -> Result<(), crate::error::Error> {
        self.prepare()
    }

    fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string(self)
    }

    fn output_schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        self.schema(input)
    }

    fn start(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        self.execute(input, context)
    }
}
