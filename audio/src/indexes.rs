//! Seek indexes, kept for the whole process so that a recording's spans share one.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::Result;
use crate::forks::PerProcess;

/// Past this, the half that was used longest ago is dropped.
const KEPT_BYTES: usize = 128 << 20;
/// Counted for each entry, so that small ones are bounded too.
const ENTRY_BYTES: usize = 1 << 10;

/// What a format has learnt about one recording. To grow as it is used, it holds a mutex.
pub(crate) trait Index: Any + Send + Sync {
    /// About how much memory it takes, or will once it has grown.
    fn bytes(&self) -> usize;
}

/// A file's identity, and the start and length of the recording within it.
type Recording = (u128, u64, u64);
type Slot = Arc<Mutex<Option<Arc<dyn Any + Send + Sync>>>>;

#[derive(Default)]
struct Entry {
    slot: Slot,
    bytes: usize,
    last_use: u64,
}

#[derive(Default)]
struct Kept {
    entries: HashMap<(Recording, TypeId), Entry>,
    bytes: usize,
    uses: u64,
}

static KEPT: PerProcess<Mutex<Kept>> = PerProcess::new(Mutex::default);

pub(crate) fn get_or_build<T: Index>(
    recording: Recording,
    build: impl FnOnce() -> Result<T>,
) -> Result<Arc<T>> {
    let key = (recording, TypeId::of::<T>());
    let slot = lock(&KEPT).touch(key, ENTRY_BYTES);
    let mut slot = lock(&slot);
    if let Some(index) = slot.clone().and_then(|index| index.downcast().ok()) {
        return Ok(index);
    }
    let index = Arc::new(build()?);
    *slot = Some(index.clone());
    lock(&KEPT).touch(key, ENTRY_BYTES + index.bytes());
    Ok(index)
}

/// A codec's panic leaves an index incomplete, but not wrong.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Kept {
    fn touch(&mut self, key: (Recording, TypeId), bytes: usize) -> Slot {
        self.uses += 1;
        let entry = self.entries.entry(key).or_default();
        self.bytes += bytes.saturating_sub(entry.bytes);
        (entry.bytes, entry.last_use) = (entry.bytes.max(bytes), self.uses);
        let slot = Arc::clone(&entry.slot);
        while self.bytes > KEPT_BYTES && self.entries.len() > 1 {
            let mut uses: Vec<u64> = self.entries.values().map(|entry| entry.last_use).collect();
            let median = *uses.select_nth_unstable(self.entries.len() / 2).1;
            self.entries.retain(|_, entry| entry.last_use >= median);
            self.bytes = self.entries.values().map(|entry| entry.bytes).sum();
        }
        slot
    }
}
