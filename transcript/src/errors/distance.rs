//! Edit distances, 64 cells of the table at a time (Myers, 1999) and only near its diagonal (Ukkonen, 1985).
//!
//! Time grows with the length times the distance, and memory with the length.

use std::ops::Range;

const BLOCK: usize = u64::BITS as usize;

/// The diagonals of a table that an alignment with a limited number of errors can touch.
#[derive(Clone, Copy)]
pub(super) struct Band {
    /// How far left and right of the main diagonal it reaches.
    left: usize,
    right: usize,
    columns: usize,
}

impl Band {
    /// It is the same for both texts reversed.
    pub(super) fn new(rows: usize, columns: usize, errors: usize) -> Self {
        // Each step away from the diagonals between the corners needs another step back.
        let slack = errors.saturating_sub(rows.abs_diff(columns)) / 2;
        Self {
            left: rows.saturating_sub(columns) + slack,
            right: columns.saturating_sub(rows) + slack,
            columns,
        }
    }

    /// The columns that it has in any of these rows.
    pub(super) fn columns_of(self, rows: Range<usize>) -> Range<usize> {
        rows.start.saturating_sub(self.left)..(rows.end + self.right).min(self.columns)
    }
}

/// Both texts without the start and the end that they share.
pub(super) fn differing_parts<'a>(a: &'a [u32], b: &'a [u32]) -> (&'a [u32], &'a [u32]) {
    let start = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let (a, b) = (&a[start..], &b[start..]);
    let end = a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count();
    (&a[..a.len() - end], &b[..b.len() - end])
}

/// The fewest substitutions, deletions and insertions that make one text of the other.
pub(super) fn distance(a: &[u32], b: &[u32]) -> usize {
    let (a, b) = differing_parts(a, b);
    let mut limit = a.len().abs_diff(b.len()) + BLOCK;
    loop {
        let found = last_row(a, b, Band::new(a.len(), b.len(), limit))[b.len()];
        if found <= limit {
            return found;
        }
        limit = found.min(2 * limit);
    }
}

/// The distance from `rows` to each start of `columns`, from the empty one on. It is exact where a
/// best alignment stays in the band, and is never too low.
pub(super) fn last_row(rows: &[u32], columns: &[u32], band: Band) -> Vec<usize> {
    // For each column, this is how its cell in the latest row differs from the one to its left.
    let mut steps = vec![1i8; columns.len()];
    let symbols = rows.iter().chain(columns).max().map_or(0, |&last| last as usize + 1);
    let mut places = vec![0u64; symbols];
    for (start, block) in (0..).step_by(BLOCK).zip(rows.chunks(BLOCK)) {
        for (bit, &symbol) in block.iter().enumerate() {
            places[symbol as usize] |= 1 << bit;
        }
        let reached = band.columns_of(start..start + block.len());
        let mut column = Column { rises: !0, falls: 0, last_bit: block.len() - 1 };
        for (step, &symbol) in steps[reached.clone()].iter_mut().zip(&columns[reached]) {
            *step = column.advance(places[symbol as usize], *step);
        }
        block.iter().for_each(|&symbol| places[symbol as usize] = 0);
    }
    let mut distances = Vec::with_capacity(columns.len() + 1);
    let mut distance = rows.len();
    distances.push(distance);
    for step in steps {
        distance = distance.saturating_add_signed(step.into());
        distances.push(distance);
    }
    distances
}

/// A block's cells in one column. A bit tells whether its cell is one more, or one less, than the cell above.
struct Column {
    rises: u64,
    falls: u64,
    last_bit: usize,
}

impl Column {
    /// Moves to the next column, whose symbol the rows in `matches` have. It takes the step to
    /// that column in the row above the block, and returns the step in the block's last row.
    fn advance(&mut self, matches: u64, step_above: i8) -> i8 {
        let rises_above = u64::from(step_above > 0);
        let falls_above = u64::from(step_above < 0);
        let seeds = matches | falls_above;
        // These cells are equal to their neighbours up and to the left.
        let level =
            ((seeds & self.rises).wrapping_add(self.rises) ^ self.rises) | seeds | self.falls;
        let rises_across = self.falls | !(level | self.rises);
        let falls_across = self.rises & level;
        let last = |bits: u64| ((bits >> self.last_bit) & 1) as i8;
        let step_below = last(rises_across) - last(falls_across);

        let rises_across = (rises_across << 1) | rises_above;
        let falls_across = (falls_across << 1) | falls_above;
        self.rises = falls_across | !(level | rises_across);
        self.falls = rises_across & level;
        step_below
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    fn cell_by_cell(a: &[u32], b: &[u32]) -> usize {
        let mut row = Vec::from_iter(0..=b.len());
        for left in a {
            let above = row.clone();
            row[0] += 1;
            for (at, right) in b.iter().enumerate() {
                let paired = above[at] + usize::from(left != right);
                row[at + 1] = paired.min(above[at + 1] + 1).min(row[at] + 1);
            }
        }
        row[b.len()]
    }

    #[test]
    fn it_is_the_distance_of_the_whole_table() {
        let mut random = Random::new(4);
        for _ in 0..300 {
            let symbols = 2 + random.below(30);
            let a = Vec::from_iter((0..random.below(400)).map(|_| random.below(symbols) as u32));
            let mut b = a.clone();
            // Stretches are lost and made up, which takes the best alignment far from the diagonal.
            for _ in 0..random.below(8) {
                let start = random.below(b.len() + 1);
                let longest = 1 << random.below(8);
                let end = b.len().min(start + random.below(longest));
                let new = (0..random.below(longest)).map(|_| random.below(symbols) as u32);
                b.splice(start..end, new);
            }
            assert_eq!(distance(&a, &b), cell_by_cell(&a, &b), "{a:?} {b:?}");
        }
    }
}
