use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

/// The order of `rows` rows in one epoch: shuffled if there is a seed, else as listed.
///
/// It depends on its arguments alone, so a client and its workers each work it out.
pub fn epoch_order(rows: u32, seed: Option<u64>, epoch: u64) -> Vec<u32> {
    let mut order: Vec<u32> = (0..rows).collect();
    if let Some(seed) = seed {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(epoch);
        // Not `rand`'s shuffle, whose results may change between its versions.
        for last in (1..order.len()).rev() {
            let pick = (u128::from(random.next_u64()) * (last as u128 + 1)) >> 64;
            order.swap(last, pick as usize);
        }
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shuffle_is_a_permutation_that_changes_with_seed_and_epoch() {
        for rows in [0, 1, 2, 33, 1000] {
            let mut order = epoch_order(rows, Some(7), 3);
            order.sort_unstable();
            assert_eq!(order, epoch_order(rows, None, 3));
        }
        assert_ne!(epoch_order(50, Some(7), 0), epoch_order(50, Some(7), 1));
        assert_ne!(epoch_order(50, Some(7), 1), epoch_order(50, Some(8), 0));
    }

    #[test]
    fn every_order_is_about_as_likely() {
        let mut counts = std::collections::HashMap::new();
        for epoch in 0..6000 {
            *counts.entry(epoch_order(3, Some(1), epoch)).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 6);
        assert!(counts.values().all(|count| (880..1120).contains(count)), "{counts:?}");
    }

    /// Users rely on a seed giving the same epoch in every release.
    #[test]
    fn the_order_for_a_seed_is_fixed() {
        assert_eq!(epoch_order(8, Some(42), 1), [6, 3, 7, 0, 4, 2, 1, 5]);
    }
}
