//! The figures that records have in common. They are the columns of a CSV report, and of the table
//! of a record that describes none.

use pipeline_record::Column;
use pipeline_record::Quantity::{self, Bytes, Count, Number, Seconds, Spread};

pub(crate) struct SharedColumn {
    /// Its heading in a CSV file.
    pub(crate) key: &'static str,
    pub(crate) path: &'static str,
    heading: &'static str,
    quantity: Quantity,
}

const fn column(key: &'static str, heading: &'static str, quantity: Quantity) -> SharedColumn {
    SharedColumn { key, path: key, heading, quantity }
}

/// Scripts read these, so new ones go at the end.
pub(crate) const SHARED_COLUMNS: [SharedColumn; 14] = [
    column("spread", "spread", Spread),
    column("samples_per_s_with_fill", "with fill", Number),
    column("fill_s", "fill", Seconds),
    column("first_batch_s", "first batch", Seconds),
    column("rtf", "RTF", Number),
    SharedColumn { path: "latency_s.p50", ..column("latency_p50_s", "p50", Seconds) },
    SharedColumn { path: "latency_s.p99", ..column("latency_p99_s", "p99", Seconds) },
    SharedColumn {
        path: "first_audio_s.mean",
        ..column("first_audio_mean_s", "first audio", Seconds)
    },
    column("dry_streams", "ran dry", Count),
    column("peak_memory_bytes", "memory", Bytes),
    column("peak_gpu_memory_bytes", "GPU memory", Bytes),
    column("wall_s", "time", Seconds),
    column("rows", "rows", Count),
    column("errors", "errors", Count),
];

impl SharedColumn {
    pub(crate) fn column(&self) -> Column {
        Column::new(self.heading, self.path, self.quantity).hiding_zero()
    }
}
