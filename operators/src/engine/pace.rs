//! Sizes the pieces of a table by how the earlier ones went.
//!
//! A piece's rows are held until it ends, and a consumer may want only the first few. So pieces start
//! small, and grow while they stay quick and light.

use std::time::Duration;

const FIRST_ROWS: usize = 32;
pub(super) const MOST_ROWS: usize = 1 << 15;
const GROWTH: usize = 4;
const PIECE_TIME: Duration = Duration::from_secs(1);
const PIECE_BYTES: usize = 8 << 20;

#[derive(Debug)]
pub(super) struct Pace {
    /// Slow pieces keep this many rows, since most of their time is a wait in a model's queue.
    least: usize,
    rows: usize,
}

impl Pace {
    /// `most_at_first` is less than usual where rows are few or long.
    pub(super) fn new(most_at_first: usize) -> Self {
        let rows = most_at_first.clamp(1, FIRST_ROWS);
        Self { least: rows, rows }
    }

    /// The input rows for the next piece.
    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    /// A piece of so many input `rows` took `time`, and gave so many `bytes`.
    pub(super) fn note(&mut self, rows: usize, time: Duration, bytes: usize) {
        let in_time = (rows as f64 * PIECE_TIME.div_duration_f64(time)) as usize;
        let in_bytes = rows * PIECE_BYTES / bytes.max(1);
        let grown = self.rows.max(GROWTH * rows);
        self.rows = in_time.max(self.least).min(in_bytes).min(grown).clamp(1, MOST_ROWS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes of the first pieces, where each row takes so long and gives so many bytes.
    fn sizes(time: Duration, bytes: usize) -> Vec<usize> {
        let mut pace = Pace::new(usize::MAX);
        let next = |_| {
            let rows = pace.rows();
            pace.note(rows, time * rows as u32, bytes * rows);
            rows
        };
        (0..7).map(next).collect()
    }

    #[test]
    fn pieces_grow_while_they_are_quick_and_light() {
        assert_eq!(sizes(Duration::from_micros(1), 20), [32, 128, 512, 2048, 8192, 32768, 32768]);
        assert_eq!(sizes(Duration::from_nanos(3_906_250), 20)[..4], [32, 128, 256, 256]);
        assert_eq!(sizes(Duration::from_secs(5), 20), [32; 7]);
        assert_eq!(sizes(Duration::ZERO, 2 << 20)[..3], [32, 4, 4]);
        assert_eq!(sizes(Duration::from_secs(5), 1 << 30)[..3], [32, 1, 1]);
    }
}
