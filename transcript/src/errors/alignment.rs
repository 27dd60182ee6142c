//! Finds how many of the errors between two texts are substitutions, in memory that grows with their length.
//!
//! Alignments with equally few errors can differ in that. To give jiwer's counts, ties are settled
//! as its library RapidFuzz settles them, and long texts are halved (Hirschberg, 1975) where it halves them.

use super::distance::{Band, differing_parts, distance, last_row};

/// A table is halved if it has this many cells, and is neither very narrow nor very low.
const LARGE_TABLE: usize = 4 << 20;
const SHORT_REFERENCE: usize = 64;
const SHORT_HYPOTHESIS: usize = 9;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Edits {
    pub(super) all: usize,
    pub(super) substitutions: usize,
}

pub(super) fn edits(reference: &[u32], hypothesis: &[u32]) -> Edits {
    let all = distance(reference, hypothesis);
    Edits { all, substitutions: substitutions(reference, hypothesis, all, usize::MAX) }
}

/// The texts are `errors` apart. Their table is sized as if they might be `feared_errors` apart.
fn substitutions(
    reference: &[u32],
    hypothesis: &[u32],
    errors: usize,
    feared_errors: usize,
) -> usize {
    let (reference, hypothesis) = differing_parts(reference, hypothesis);
    let band = Band::new(hypothesis.len(), reference.len(), errors);
    let width = reference.len().min(feared_errors.saturating_mul(2).saturating_add(1));
    if width * hypothesis.len() < LARGE_TABLE
        || reference.len() <= SHORT_REFERENCE
        || hypothesis.len() <= SHORT_HYPOTHESIS
    {
        return fill_table(reference, hypothesis, band).substitutions;
    }
    let (first_half, second_half) = hypothesis.split_at(hypothesis.len() / 2);
    let (place, errors_before) = best_cut(reference, first_half, second_half, band);
    let errors_after = errors - errors_before;
    substitutions(&reference[..place], first_half, errors_before, errors_before)
        + substitutions(&reference[place..], second_half, errors_after, errors_after)
}

/// The first place in the reference at which a best alignment passes between the halves of the
/// hypothesis, and the errors up to there.
fn best_cut(
    reference: &[u32],
    first_half: &[u32],
    second_half: &[u32],
    band: Band,
) -> (usize, usize) {
    let reversed = |text: &[u32]| Vec::from_iter(text.iter().rev().copied());
    let before = last_row(first_half, reference, band);
    let after = last_row(&reversed(second_half), &reversed(reference), band);
    let errors_through = |&place: &usize| before[place] + after[reference.len() - place];
    let place = (0..=reference.len()).min_by_key(errors_through).unwrap_or_default();
    (place, before[place])
}

/// Each cell carries the counts of its own best alignment, so only one row is kept.
fn fill_table(reference: &[u32], hypothesis: &[u32], band: Band) -> Edits {
    let unpaired = |all| Edits { all, substitutions: 0 };
    let one_more = |edits: Edits| Edits { all: edits.all + 1, ..edits };
    let mut cells = Vec::from_iter((0..=reference.len()).map(unpaired));
    for (row, heard) in hypothesis.iter().enumerate() {
        let columns = band.columns_of(row..row + 1);
        let mut diagonal = cells[columns.start];
        let mut left = one_more(diagonal);
        cells[columns.start] = left;
        // A cell that the band has only now reached still has its first row's count, which is too low.
        let unreached = band.columns_of(0..row).end;
        for column in columns {
            let above = if column < unreached { cells[column + 1] } else { one_more(diagonal) };
            let deletion = one_more(left);
            let insertion = one_more(above);
            let substitution =
                Edits { all: diagonal.all + 1, substitutions: diagonal.substitutions + 1 };
            let better =
                |first: Edits, second: Edits| if second.all < first.all { second } else { first };
            left = match reference[column] == *heard {
                true => better(better(deletion, insertion), diagonal),
                false => better(better(deletion, substitution), insertion),
            };
            diagonal = above;
            cells[column + 1] = left;
        }
    }
    cells[reference.len()]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn the_band_changes_no_count() {
        let mut random = Random::new(5);
        for _ in 0..3000 {
            let [a, b] = [(); 2]
                .map(|()| Vec::from_iter((0..random.below(30)).map(|_| random.below(3) as u32)));
            let whole = fill_table(&a, &b, Band::new(b.len(), a.len(), 1000));
            assert_eq!(whole.all, distance(&a, &b));
            assert_eq!(fill_table(&a, &b, Band::new(b.len(), a.len(), whole.all)), whole);
        }
    }
}
