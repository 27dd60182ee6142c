//! Buffers that go back to their pool when they are dropped.
//!
//! Ours are large, vary in size, and are made on one thread and freed on another. An allocator
//! either gives such memory back, and a page fault for every 4 KB then costs as much as the
//! features do, or it hoards it for each thread.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::buffer::{Buffer, ScalarBuffer};
use bytemuck::Pod;
use bytes::Bytes;
use parking_lot::Mutex;

/// A free buffer serves a request down to this fraction of its size.
const LOOSEST_FIT: usize = 8;

pub(crate) struct Pool<T> {
    free: Mutex<FreeList<T>>,
    max_free_bytes: usize,
}

struct FreeList<T> {
    by_len: BTreeMap<usize, Vec<Vec<T>>>,
    bytes: usize,
}

impl<T> FreeList<T> {
    /// The last one back is the likeliest to be in the processor's cache.
    fn pop(&mut self, len: usize) -> Option<Vec<T>> {
        let alike = self.by_len.get_mut(&len)?;
        let items = alike.pop();
        if alike.is_empty() {
            self.by_len.remove(&len);
        }
        self.bytes -= len * size_of::<T>();
        items
    }
}

impl<T: Pod> Pool<T> {
    pub(crate) fn new(max_free_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            free: Mutex::new(FreeList { by_len: BTreeMap::new(), bytes: 0 }),
            max_free_bytes,
        })
    }

    pub(crate) fn free_bytes(&self) -> usize {
        self.free.lock().bytes
    }

    pub(crate) fn clear(&self) {
        *self.free.lock() = FreeList { by_len: BTreeMap::new(), bytes: 0 };
    }

    /// A buffer of `len` items, left as its last user wrote them.
    pub(crate) fn take(self: &Arc<Self>, len: usize) -> io::Result<Pooled<T>> {
        let mut free = self.free.lock();
        let fitting = free.by_len.range(len..=len.saturating_mul(LOOSEST_FIT)).next();
        // Failing that, a smaller one is given up, so the pool follows the sizes in use.
        let chosen = fitting.or_else(|| free.by_len.range(..len).next_back()).map(|(&len, _)| len);
        let found = chosen.and_then(|len| free.pop(len));
        drop(free);
        let items = match found.filter(|items| items.len() >= len) {
            Some(items) => items,
            // Rounding up lets one buffer serve clips and batches of about its size.
            None => zeroed(len.next_multiple_of((len.next_power_of_two() / 8).max(1)))?,
        };
        Ok(Pooled { items, len, home: Arc::downgrade(self) })
    }
}

fn zeroed<T: Pod>(len: usize) -> io::Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| io::ErrorKind::OutOfMemory.into())
}

pub(crate) struct Pooled<T> {
    items: Vec<T>,
    len: usize,
    home: Weak<Pool<T>>,
}

impl<T: Pod> Pooled<T> {
    /// A buffer that belongs to no pool.
    pub(crate) fn exact(len: usize) -> io::Result<Self> {
        Ok(Self { items: zeroed(len)?, len, home: Weak::new() })
    }
}

impl Pooled<f32> {
    pub(crate) fn into_arrow(self) -> ScalarBuffer<f32> {
        match self.len {
            // An empty `Bytes` may not be aligned for floats.
            0 => Vec::new().into(),
            _ => Buffer::from(Bytes::from_owner(self)).into(),
        }
    }
}

impl<T> Deref for Pooled<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items[..self.len]
    }
}

impl<T> DerefMut for Pooled<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items[..self.len]
    }
}

impl AsRef<[u8]> for Pooled<f32> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl<T> Drop for Pooled<T> {
    fn drop(&mut self) {
        let Some(pool) = self.home.upgrade() else { return };
        // In a forked child, the lock may be held by a thread that is not there.
        let Some(mut free) = pool.free.try_lock_for(Duration::from_millis(100)) else { return };
        let bytes = size_of_val(&self.items[..]);
        if free.bytes + bytes <= pool.max_free_bytes {
            free.bytes += bytes;
            free.by_len.entry(self.items.len()).or_default().push(std::mem::take(&mut self.items));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_comes_back_from_arrow_unless_the_pool_is_full() {
        let pool = Pool::<f32>::new(5000);
        let mark = |len| {
            let mut buffer = pool.take(len).unwrap();
            buffer[0] = 7.0;
            buffer.into_arrow()
        };
        drop((mark(1000), mark(1000)));
        let (first, second) = (pool.take(900).unwrap(), pool.take(900).unwrap());
        assert_eq!((first.len(), first[0], second[0]), (900, 7.0, 0.0));
    }
}
