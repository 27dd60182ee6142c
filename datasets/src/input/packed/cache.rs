//! A few recent values, each made once however many threads ask for it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

/// Some hold files open.
const MAX_ENTRIES: usize = 64;
/// Neighbouring rows may be in two.
const MIN_ENTRIES: usize = 2;

struct Entry<K, V> {
    key: K,
    value: Arc<Mutex<Option<V>>>,
    bytes: u64,
}

pub(super) struct Cache<K, V> {
    /// The most recent first.
    entries: Mutex<VecDeque<Entry<K, V>>>,
    budget: u64,
}

impl<K: PartialEq, V: Clone> Cache<K, V> {
    pub(super) const fn new(budget: u64) -> Self {
        Self { entries: Mutex::new(VecDeque::new()), budget }
    }

    /// `make` gives the value and its size.
    pub(super) fn get<E>(
        &self,
        key: K,
        make: impl FnOnce() -> Result<(V, u64), E>,
    ) -> Result<V, E> {
        let slot = {
            let mut entries = self.entries.lock();
            let known =
                entries.iter().position(|it| it.key == key).and_then(|at| entries.remove(at));
            entries.push_front(known.unwrap_or_else(|| Entry {
                key,
                value: Arc::default(),
                bytes: 0,
            }));
            entries.truncate(MAX_ENTRIES);
            Arc::clone(&entries[0].value)
        };
        let mut held = slot.lock();
        if let Some(value) = &*held {
            return Ok(value.clone());
        }
        let (value, bytes) = make()?;
        let mut entries = self.entries.lock();
        entries
            .iter_mut()
            .filter(|it| Arc::ptr_eq(&it.value, &slot))
            .for_each(|it| it.bytes = bytes);
        while entries.len() > MIN_ENTRIES
            && entries.iter().map(|it| it.bytes).sum::<u64>() > self.budget
        {
            entries.pop_back();
        }
        Ok(held.insert(value).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_goes_first() {
        let cache = Cache::new(30);
        let is_made = |key: char| {
            let mut is_made = false;
            cache.get(key, || Ok::<_, ()>((is_made = true, 10))).unwrap();
            is_made
        };
        let made: String = "abcadacb".chars().filter(|&key| is_made(key)).collect();
        assert_eq!(made, "abcdb");
    }
}
