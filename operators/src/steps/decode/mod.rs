//! Adds features to batches of paths: one row out for each row in, in the same order.
//!
//! A row that fails gets its cause in `error`, and no frames. [`job`] leads each batch through
//! two phases:
//!
//! | Phase | For the batch | For each row |
//! |---|---|---|
//! | Learn every length | [`read`] | [`fetch`], and then [`clip`] unless the header tells |
//! | Make the output | [`fill`] | [`clip`], or [`long`] |

mod clip;
mod context;
mod fetch;
mod fill;
mod job;
mod long;
mod read;
mod rows;
mod state;

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt, stream};
use pipeline_audio::AudioFormat;
use pipeline_runtime::backlog::Backlog;
use pipeline_runtime::models::spool::SpoolOrder;
use serde::{Deserialize, Serialize};

use self::context::{DecodeContext, Writer};
use crate::columns::BatchStream;
use crate::layout::{
    Destination, ENCODED_FILE, LENGTH, Layout, NUM_SAMPLES, SAMPLE_RATE, VOICE_LENGTHS,
    features_field,
};
use crate::prefetch::prefetch;
use crate::step::{Step, StepContext};
use crate::steps::row_source::{FileCounts, ObjectRequests};
use crate::timing::metric;

/// The most bytes of files that wait for a decoder, however much prefetch a plan is allowed.
const MOST_BACKLOG_BYTES: usize = 48 << 20;
/// Rows that come from a model have these columns already, and Decode replaces them.
pub(super) const MEASURES: [&str; 2] = [SAMPLE_RATE, NUM_SAMPLES];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Decode {
    pub(crate) layout: Layout,
    pub(crate) prefetch_bytes: Option<usize>,
    /// Whether the audio is a voice to speak in. A row may then name no file or several, and only the
    /// start of a long one is decoded.
    pub(crate) is_voice: bool,
    /// Set if its batches go straight to a job's writer.
    pub(crate) writer: Option<WriterTarget>,
}

/// What a job's writer does with the rows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct WriterTarget {
    /// Where long rows' files wait for it.
    pub(crate) spool: SpoolOrder,
    /// The kind of file that it makes of each row, if it writes audio.
    pub(crate) audio_format: Option<AudioFormat>,
    /// Whether it has each such file in memory, to put it in a tar or a table.
    pub(crate) holds_files: bool,
}

impl Step for Decode {
    const NAME: &'static str = "DecodeExec";

    fn schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        let added = [
            Field::new(SAMPLE_RATE, DataType::UInt32, true),
            Field::new(NUM_SAMPLES, DataType::UInt64, true),
            Field::new(LENGTH, DataType::UInt64, false),
            features_field(self.layout.features.dim()),
        ];
        let mut fields = input.fields().to_vec();
        fields.retain(|field| !MEASURES.contains(&field.name().as_str()));
        fields.extend(added.map(Arc::new));
        if self.is_voice {
            let length = Field::new_list_field(DataType::UInt64, true);
            fields.push(Field::new_list(VOICE_LENGTHS, length, true).into());
        }
        if self.writer.is_some() {
            fields.push(Field::new(ENCODED_FILE, DataType::UInt64, true).into());
        }
        Ok(Arc::new(Schema::new(fields)))
    }

    fn execute(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        context: StepContext,
    ) -> Result<BatchStream> {
        let limits = context.prefetch_limits(self.prefetch_bytes);
        let context = Arc::new(DecodeContext {
            layout: self.layout.clone(),
            is_voice: self.is_voice,
            writer: self.writer.clone().map(|target| Writer {
                spool: context.resources.spools.open(&target.spool),
                target,
            }),
            short_clip_bytes: context.resources.short_clip_bytes(),
            backlog: Backlog::new(
                MOST_BACKLOG_BYTES.min(limits.bytes / 2),
                context.resources.threads(),
            ),
            counts: FileCounts::new(&context),
            read_time: context.time(metric::READ),
            read_wall_time: context.time(metric::READ_WALL),
            decode_time: context.time(metric::DECODE),
            resample_time: context.time(metric::RESAMPLE),
            features_time: context.time(metric::FEATURES),
            batch_time: context.time(metric::BATCH),
            schema: context.schema,
            resources: context.resources,
        });
        // The next batch waits for room with its objects already on their way.
        let requesting = Arc::clone(&context);
        let input = input.map_ok(move |rows| {
            let requests = requesting.source(&rows, ObjectRequests::default()).into_requests();
            (rows, requests)
        });
        let start = move || {
            prefetch(input, limits, move |(rows, requests), ticket| {
                let context = Arc::clone(&context);
                tokio::task::spawn_blocking(move || job::run(&context, &rows, requests, ticket));
            })
        };
        Ok(match self.layout.destination {
            // A model may have no room yet, so this waits to be asked.
            Destination::Table => stream::once(async { start() }).flatten().boxed(),
            _ => self.layout.cut_for_destination(start()),
        })
    }
}

impl fmt::Display for Decode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "features=[{}], for={:?}", self.layout.features, self.layout.destination)
    }
}
