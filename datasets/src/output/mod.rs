//! A job's folder, and the protocol that puts every row in it exactly once.
//!
//! One shard is one Parquet file with a fixed name and a [`Receipt`] in its footer. Publishing that
//! file is the commit, so a shard may be attempted any number of times, and nothing else records
//! progress. Tars and media files are published before the shard that lists them.

mod accepted;
mod causes;
mod checkpoints;
mod export;
mod failed;
mod finished;
mod folder;
mod integrity;
mod inventory;
mod lease;
mod lineage;
mod lock;
mod media;
mod origins;
mod ownership;
mod pages;
mod receipt;
mod scratch;
mod seal;
mod set_aside;
mod shard;
mod step_counts;
mod subtitles;
pub mod table;
mod tars;

pub use accepted::AcceptedChange;
pub use causes::Causes;
pub use checkpoints::{CheckpointFile, pack_rows, unpack_rows};
pub use export::Export;
pub use finished::FinishedJob;
pub(crate) use folder::JOB_FILE;
pub use folder::{Folder, JobFile, UpdateStart, media_path, sample_key, tar_name};
pub use integrity::{Condition, Depth};
pub use inventory::Inventory;
pub use lease::{LeaseToken, WriteLease};
pub use lineage::{Fate, Lineage};
pub use lock::Lock;
pub use media::Media;
pub use origins::{Origin, PackedOrigins};
pub use ownership::Ownership;
pub use pipeline_transcript::subtitles::SubtitleFormat;
pub use receipt::{Receipt, Tally};
pub use scratch::Scratch;
pub use shard::{Found, Shard};
pub use step_counts::{BusyTime, Counts, RowCounts, StepTimes, StepTotals};
pub use subtitles::TimedColumn;
pub use tars::{TarReader, TarWriter, json_rows, npy_header, sample_json};
