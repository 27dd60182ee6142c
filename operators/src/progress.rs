//! How far a run over an input has got.

/// A run's counts so far. A job's include those of its earlier runs.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Progress {
    /// Input rows dealt with.
    pub rows: u64,
    /// Those of them that earlier runs did.
    pub resumed_rows: u64,
    /// An estimate, for a long manifest.
    pub total_rows: u64,
    /// The rows that were made of them, failed ones included. A step may make many of one.
    pub written_rows: u64,
    /// Rows that failed.
    pub errors: u64,
    /// Input rows that a table's steps left nothing of. Those dropped before any step ran don't count.
    pub dropped_rows: u64,
    /// Seconds of audio written.
    pub audio_s: f64,
}
